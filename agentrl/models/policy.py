"""A transformers model, as the engine and the trainer both run it."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from agentrl.errors import ConfigError
from agentrl.models.attention import KeyValues, TreePlan, agree, new_slots, register_tree_attention
from agentrl.models.attention_blocks import Paths
from agentrl.models.norms import fuse_norms
from agentrl.models.pretrained import load_model, takes_images
from agentrl.models.tree import Span
from agentrl.models.vision import caching_encoder, encode_image, encoder_inputs, placeholder_ids, token_positions
from agentrl.private_apis.transformers import float32_modules, swap_attention
from agentrl.trajectory import PlacedImage

ORDINARY_IDS = 1000
"""Lower ids are often special tokens, on which bfloat16 is too noisy to compare two ways of computing."""


class Policy:
    """Computes a model's logits for spans of tokens. It stays in eval mode, or sampler and trainer would disagree."""

    def __init__(self, model: Any, *, train_vision: bool) -> None:
        self.model = model
        self.train_vision = train_vision
        self.encode_cached = caching_encoder()
        """Copies of a model share it while their vision tower is frozen."""
        self.banned_ids = placeholder_ids(model.config)
        self.arguments = set(inspect.signature(model.forward).parameters)
        self.windows: list[int | None] | None = None
        """Each layer's sliding window if the model can run as a tree. If None, it takes one sequence per row."""
        self.large_scores: dict[int, bool] = {}
        self.logit_scale: float | None = None
        """What the model multiplies its logits by, if `project` can stand in for the end of its forward pass."""

    @classmethod
    def load(cls, name: str, device: torch.device, *, train_vision: bool = False) -> Self:
        return cls.adopt(load_model(name).to(device), train_vision=train_vision)

    @classmethod
    def adopt(cls, model: Any, *, train_vision: bool = False) -> Self:
        """Take over a float32 model, switching it to tree attention where that gives the same results."""
        policy = cls(model.eval(), train_vision=train_vision)
        if takes_images(model.config) and not train_vision:
            model.requires_grad_(False)
            model.get_decoder().requires_grad_(True)
            model.get_output_embeddings().requires_grad_(True)
        fuse_norms(model)
        policy._check_causal()
        windows = _attention_windows(model)
        if windows is not None:
            policy._try_trees(windows)
        if "logits_to_keep" in policy.arguments and model.get_output_embeddings() is not None:
            policy._try_projecting()
        return policy

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def shares_prefixes(self) -> bool:
        return self.windows is not None

    def trained_parameters(self) -> dict[str, torch.nn.Parameter]:
        """Tied weights appear once, under their first name."""
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def cast(self, dtype: torch.dtype) -> None:
        """Convert the parameters. Buffers stay as they are: rotary frequencies lose too much in bfloat16."""
        for parameter in self.castable():
            parameter.data = parameter.data.to(dtype)

    def castable(self) -> list[torch.nn.Parameter]:
        exact = float32_modules(self.model)
        return [p for name, p in self.model.named_parameters() if not any(part in name for part in exact)]

    def copy(self, dtype: torch.dtype | None = None) -> Self:
        """An independent model for an engine or a reference. Frozen weights, and what they encoded, stay shared."""
        ready = {id(parameter): parameter for parameter in self.model.parameters() if not parameter.requires_grad}
        for parameter in self.castable():
            if parameter.requires_grad:
                ready[id(parameter)] = torch.nn.Parameter(parameter.detach().to(dtype=dtype, copy=True))
            else:
                parameter.data = parameter.data.to(dtype=dtype)
        return self.copy_with(ready)

    def copy_with(self, parameters: dict[int, Any]) -> Self:
        """A copy whose model has these parameters, each given by the `id` of the one that it stands for."""
        twin = copy.copy(self)
        twin.model = copy.deepcopy(self.model, parameters)
        twin.weights_changed()
        return twin

    def weights_changed(self) -> None:
        if self.train_vision:
            self.encode_cached = caching_encoder()

    def positions(self, ids: Sequence[int], images: Sequence[PlacedImage]) -> np.ndarray:
        return token_positions(self.model, ids, images)

    def logits(self, spans: Sequence[Span], rows: Sequence[int], cache: KeyValues | None = None) -> Tensor:
        """`[row, vocabulary]`, for the given rows of the spans laid end to end."""
        if self.windows is None:
            return self.forward(spans, rows, use_cache=False).logits[0]
        paths = [(span.path, len(span)) for span in spans]
        plan = self.plan(paths, new_slots(paths).to(self.device), cache, {})
        return self.forward(spans, rows, use_cache=False, tree=plan).logits[0]

    def plan(self, paths: Paths, slots: Tensor, cache: KeyValues | None, kernels: dict[int | None, Any]) -> TreePlan:
        return TreePlan(paths, self.windows or [], slots, self.large_scores, cache, kernels)

    def logits_and_hidden(self, spans: Sequence[Span], rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The logits at those rows, and the hidden states that the output projection made them from."""
        seen: list[Tensor] = []
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
            logits = self.logits(spans, rows)
        return logits, seen[0] if "logits_to_keep" in self.arguments else seen[0][list(rows)]

    def hidden(self, spans: Sequence[Span], rows: Sequence[int]) -> Tensor:
        """What the output projection would be given at those rows, for `project`. Needs `logit_scale`."""
        seen: list[Tensor] = []

        def intercept(_: Any, inputs: tuple[Tensor]) -> Tensor:
            seen.append(inputs[0][0])
            return inputs[0][:, :0]

        with self.model.get_output_embeddings().register_forward_pre_hook(intercept):
            self.logits(spans, rows)
        return seen[0]

    def project(self, hidden: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(hidden)
        if cap := getattr(self.model.config.get_text_config(), "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits if self.logit_scale == 1 else logits * self.logit_scale

    def token_inputs(self, spans: Sequence[Span]) -> dict[str, Tensor]:
        """The model's ids and positions, on the CPU, with the tokens along the last axis."""
        inputs = {"input_ids": torch.tensor([[i for span in spans for i in span.ids[span.start : len(span.path)]]])}
        if "position_ids" in self.arguments:
            positions = np.concatenate([span.positions[:, span.start : len(span.path)] for span in spans], 1)
            inputs["position_ids"] = torch.tensor(positions if len(positions) == 1 else positions[:, None]).long()
        return inputs

    def forward(self, spans: Sequence[Span], rows: Sequence[int], **options: Any) -> Any:
        options |= {name: tensor.to(self.device) for name, tensor in self.token_inputs(spans).items()}
        images = [
            placed.image for span in spans for placed in span.images if span.start <= placed.start < len(span.path)
        ]
        if images:
            learning = self.train_vision and torch.is_grad_enabled()
            options |= encoder_inputs(self.model, images, encode_image if learning else self.encode_cached)
        if takes_images(self.model.config) and not self.shares_prefixes:
            for name in self.arguments & {"token_type_ids", "mm_token_type_ids"}:
                options[name] = (options["input_ids"] == self.model.config.image_token_id).long()
        kept = torch.tensor(rows, dtype=torch.long, device=self.device)
        if "logits_to_keep" in self.arguments:
            return self.model(logits_to_keep=kept, **options)
        output = self.model(**options)
        output.logits = output.logits[:, kept]
        return output

    def probe(self, ids: list[int], path: Sequence[int] | None = None, start: int = 0) -> Span:
        """A span of made-up text, for checking how the model behaves."""
        if self.model.config.get_text_config().vocab_size > 2 * ORDINARY_IDS:
            ids = [ORDINARY_IDS + each for each in ids]
        slots = np.array(path) if path else np.arange(len(ids))
        return Span(ids=ids, images=(), positions=self.positions(ids, ()), path=slots, start=start)

    @torch.no_grad()
    def _check_causal(self) -> None:
        """Refuse encoders such as BERT, which load as causal models but would train with the answer in sight."""
        first, second = (self.logits([self.probe([11, 12, *later])], [0, 1]) for later in ([13, 14], [15, 16]))
        if (first - second).norm() > 1e-2 * first.norm():
            raise ConfigError(f"{type(self.model).__name__} is not a causal language model: its tokens see later ones")

    @torch.no_grad()
    def _try_projecting(self) -> None:
        """Set `logit_scale`. It is measured, since configs name it in many ways."""
        expected, hidden = self.logits_and_hidden([self.probe([11, 12, 13, 14])], [2, 3])
        self.logit_scale = 1.0
        plain = self.project(hidden)
        if plain.shape == expected.shape and not torch.equal(plain, expected):
            self.logit_scale = float(expected.double().norm() / plain.double().norm())
        if plain.shape != expected.shape or not agree(plain.float() * self.logit_scale, expected.float()):
            self.logit_scale = None

    @torch.no_grad()
    def _try_trees(self, windows: list[int | None]) -> None:
        """Switch to tree attention if a small tree matches the stock model. A config alone cannot tell."""
        config = self.model.config.get_text_config()
        first = [11, 12, 13, 14, 15, 16]
        second = [11, 12, 17, 18]
        expected = self.logits([self.probe(second)], [2, 3])
        self.windows = windows
        stock = swap_attention(config, register_tree_attention())
        try:
            packed = self.logits([self.probe(first), self.probe(second, [0, 1, 6, 7], start=2)], [6, 7])
        except (TypeError, AttributeError, RuntimeError):  # the model drops the plan, or handles its own mask
            packed = None
        slack = 30 if any(self.large_scores.values()) else 1  # even float32 rounds large attention scores
        if packed is None or not agree(packed, expected, slack):
            self.windows = None
            swap_attention(config, stock)


def rescales_positions(config: Any) -> bool:
    """Whether rotary positions depend on the longest sequence in the pass."""
    return any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("'dynamic'", "'longrope'"))


def _attention_windows(model: Any) -> list[int | None] | None:
    """Each layer's sliding window, or None if the config shows that a token sees more than its ancestors."""
    config = model.config.get_text_config()
    # A converted checkpoint may carry a window that its model knows nothing of.
    knows_windows = hasattr(config, "layer_types") or "sliding_window" in inspect.signature(type(config)).parameters
    window = (getattr(config, "sliding_window", None) or None) if knows_windows else None
    only_kind = "sliding_attention" if window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [only_kind] * getattr(config, "num_hidden_layers", 0)
    images_look_ahead = takes_images(model.config) and "token_type_ids" in inspect.signature(model.forward).parameters
    if (
        not model.is_backend_compatible()
        or not set(kinds) <= {"full_attention", "sliding_attention"}
        or rescales_positions(config)
        or getattr(config, "attn_temperature_tuning", None)  # it uses a token's place in the row, not its depth
        or getattr(config, "use_bidirectional_attention", None)
        or images_look_ahead
    ):
        return None
    return [window if kind == "sliding_attention" else None for kind in kinds]
