"""What the training loop relies on in a backend, as tests that pytest collects from a subclass."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import SkipTest

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from agentrl.errors import ConfigError
from agentrl.models.allowed import from_ids
from agentrl.settings import Settings
from agentrl.trainers.backend import Backend, Batch, check_reads_allowed
from agentrl.trajectory import Segment


def _segment(ids: list[int], mask: list[int], temperature: float = 1.0) -> Segment:
    size = len(ids)
    return Segment(ids=ids, mask=mask, logprobs=[0.0] * size, versions=[0] * size, temperatures=[temperature] * size)


SEGMENTS = [
    _segment([5, 6, 7, 8, 9, 10], [0, 0, 1, 1, 0, 1]),
    _segment([5, 6, 7, 11], [0, 0, 1, 1], temperature=0.5),
    _segment([5, 6], [0, 0]),
    _segment([3, 4, 12], [0, 1, 0]),
]
TOKENS = 6


def _likelihood(logprobs: Tensor, columns: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    return -logprobs * columns["sign"], {"sign": columns["sign"], "entropy": columns["entropy"]}


def _batch(sign: float = 1.0, schedule: float = 1.0) -> Batch:
    columns = {"sign": sign * torch.arange(1.0, TOKENS + 1)}
    return Batch(segments=SEGMENTS, columns=columns, weights=torch.linspace(0.1, 0.3, TOKENS), schedule=schedule)


def _plain_logprobs(model: Any) -> Tensor:
    return torch.stack(
        [
            (model(torch.tensor([s.ids])).logits[0, at - 1].detach() / s.temperatures[at]).log_softmax(0)[s.ids[at]]
            for s in SEGMENTS
            for at in range(len(s.ids))
            if s.mask[at]
        ]
    )


def _assert_close(found: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


class BackendContract:
    """Subclass it under a name that starts with `Test`, and give it `make_backend(model, settings)`."""

    settings = Settings(learning_rate=1e-2, kl_coef=0.1, device="cpu", dtype="float32")

    def make_backend(self, model: str, settings: Settings) -> Backend:
        raise NotImplementedError("a subclass returns its backend here")

    def setup_method(self) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=32, attention_dropout=0.5, initializer_range=0.3, **sizes)
        torch.manual_seed(0)
        self.model = AutoModelForCausalLM.from_config(config).eval()
        self.model.save_pretrained(self.folder / "start")
        self.backend = self._new_backend()

    def teardown_method(self) -> None:
        self._scratch.cleanup()

    def _new_backend(self) -> Backend:
        return self.make_backend(str(self.folder / "start"), self.settings)

    def test_logprobs_are_the_models_at_each_tokens_temperature(self) -> None:
        _assert_close(self.backend.logprobs(SEGMENTS), _plain_logprobs(self.model))
        assert len(self.backend.logprobs([])) == 0

    def test_logprobs_are_normalised_over_the_allowed_tokens(self) -> None:
        try:
            check_reads_allowed(self.backend)
        except ConfigError as error:  # It is right for plain samples, and a run refuses it for any other.
            raise SkipTest(str(error)) from error
        segment = _segment([5, 6, 7], [0, 1, 1])
        segment.allowed = [b"", from_ids(np.array([6])), from_ids(np.array([7, 9]))]
        logits = self.model(torch.tensor([[5, 6]])).logits[0, 1].detach()
        expected = torch.tensor([0.0, logits[[7, 9]].log_softmax(0)[0]])
        _assert_close(self.backend.logprobs([segment]), expected)
        _assert_close(self.backend.logprobs([segment], reference=True), expected)

    def test_an_update_reports_the_weighted_loss_and_lowers_it(self) -> None:
        batch = _batch()
        expected = -(_plain_logprobs(self.model) * batch.columns["sign"] * batch.weights).sum()
        first, second = (self.backend.update(batch, _likelihood) for _ in range(2))
        _assert_close(torch.tensor([first["loss"], first["sign"]]), torch.tensor([expected, 3.5]))
        assert second["loss"] < first["loss"]

    def test_the_reference_stays_the_starting_model(self) -> None:
        self.backend.update(_batch(), _likelihood)
        _assert_close(self.backend.logprobs(SEGMENTS, reference=True), _plain_logprobs(self.model))

    def test_an_empty_batch_a_rate_of_zero_and_an_infinite_loss_change_nothing(self) -> None:
        self.backend.update(_batch(), _likelihood)
        before = self.backend.logprobs(SEGMENTS)
        empty = Batch(segments=SEGMENTS[2:3], columns={"sign": torch.empty(0)}, weights=torch.empty(0))
        for batch in (empty, _batch(schedule=0.0), _batch(sign=torch.inf)):
            self.backend.update(batch, _likelihood)
            _assert_close(self.backend.logprobs(SEGMENTS), before)

    def test_the_weights_and_the_export_are_the_trained_model(self) -> None:
        self.backend.update(_batch(), _likelihood)
        trained, weights = self.backend.logprobs(SEGMENTS), self.backend.weights()
        self.model.load_state_dict({name: weights[name] for name, _ in self.model.named_parameters()})
        _assert_close(_plain_logprobs(self.model), trained)
        self.backend.export(self.folder / "export")
        _assert_close(_plain_logprobs(AutoModelForCausalLM.from_pretrained(self.folder / "export")), trained)

    def test_a_loaded_backend_goes_on_exactly(self) -> None:
        self.backend.update(_batch(), _likelihood)
        (self.folder / "checkpoint").mkdir()
        self.backend.save(self.folder / "checkpoint")
        loaded = self._new_backend()
        loaded.load(self.folder / "checkpoint")
        for backend in (self.backend, loaded):
            backend.update(_batch(sign=-0.5), _likelihood)
        _assert_close(loaded.logprobs(SEGMENTS), self.backend.logprobs(SEGMENTS))
