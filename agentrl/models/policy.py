"""A transformers model, as the engine and the trainer both run it."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from agentrl.errors import ConfigError
from agentrl.models.attention import KeyValues, TreePlan, agree, new_slots, register_tree_attention
from agentrl.models.attention_blocks import Paths
from agentrl.models.hardware import upload
from agentrl.models.last_layer import LastLayer
from agentrl.models.layer_kinds import RECURRENT, TRIAL_WINDOW, attention_windows, layer_kinds, narrow_window
from agentrl.models.mixers import StateCheck, TreeMixer, find_mixers
from agentrl.models.norms import fuse_norms
from agentrl.models.pretrained import load_model, takes_images
from agentrl.models.recurrent import Mixers, Runs
from agentrl.models.rotary import Stages, rotate_by_stage, rotating
from agentrl.models.routers import Routers, choosing
from agentrl.models.routes import RouteReplay
from agentrl.models.scans import route_scans
from agentrl.models.tree import Span, image_rows
from agentrl.models.vision import caching_encoder, encode_image, encoder_inputs, placeholder_ids, token_positions
from agentrl.private_apis.transformers import float32_modules, swap_attention
from agentrl.trajectory import PlacedImage

ORDINARY_IDS = 1000
"""Lower ids are often special tokens, on which bfloat16 is too noisy to compare two ways of computing."""
TOKEN_TYPES = {"token_type_ids", "mm_token_type_ids"}
"""The arguments that tell a model which tokens are an image's."""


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
        self.recurrent = False
        """Whether its trees also go through recurrent or convolution layers."""
        self.looks_ahead: set[int | None] = set()
        """The windows of the layers in which an image's tokens see each other ahead."""
        self.stages = Stages.of(model.config.get_text_config())
        self.large_scores: dict[int, bool] = {}
        self.logit_scale: float | None = None
        """What the model multiplies its logits by, if `project` can stand in for the end of its forward pass."""
        self.routers: Routers | None = None
        """Set if it is a mixture whose experts are recorded and replayed."""
        self.last_layer: LastLayer | None = None
        """Set if that layer can leave out the tokens that predict nothing."""
        self._route_counts: tuple[Tensor | int, int] = 0, 0

    @classmethod
    def load(cls, name: str, device: torch.device, *, train_vision: bool = False) -> Self:
        return cls.adopt(load_model(name).to(device), train_vision=train_vision)

    @classmethod
    def adopt(cls, model: Any, *, train_vision: bool = False) -> Self:
        """Take over a float32 model, switching it to tree attention where that gives the same results."""
        policy = cls(model.eval(), train_vision=train_vision)
        if train_vision:
            model.get_input_embeddings().register_forward_hook(_needing_gradient)
        else:
            freeze_vision(model)
        if policy.stages:
            rotate_by_stage(model, policy.stages)
        fuse_norms(model)
        route_scans(model)
        policy._check_causal()
        probe = policy.probe([11, 12, 13, 14, 15, 16, 17])
        policy.routers = Routers.install(model, partial(policy.logits, [probe], [0]), len(probe))
        windows = attention_windows(model)
        if windows is not None:
            policy._try_trees(windows)
        if policy.shares_prefixes:
            policy.last_layer = LastLayer.of(
                model, policy._whole_plan([probe]), lambda plan: policy.logits([probe], [len(probe) - 1], plan=plan)
            )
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

    def rotary_stage(self, length: int) -> int:
        """The stage of the frequencies under which a prefix of this length predicts its next token."""
        return self.stages.stage(length) if self.stages else 0

    def logits(
        self, spans: Sequence[Span], rows: Sequence[int], cache: KeyValues | None = None, plan: TreePlan | None = None
    ) -> Tensor:
        """`[row, vocabulary]`, for the given rows of the spans laid end to end."""
        options = {} if self.windows is None else {"tree": plan or self._whole_plan(spans, cache)}
        # Unlike an index, `squeeze` does not copy the logits' gradient.
        return self.forward(spans, rows, use_cache=False, **options).logits.squeeze(0)

    def _whole_plan(self, spans: Sequence[Span], cache: KeyValues | None = None) -> TreePlan:
        paths = [(span.path, len(span)) for span in spans]
        runs = Runs(paths, self.device) if self.recurrent else None
        return self.plan(paths, new_slots(paths).to(self.device), cache, {}, runs)

    def plan(
        self,
        paths: Paths,
        slots: Tensor,
        cache: KeyValues | None,
        kernels: dict[int | None, Any],
        mixers: Mixers | None = None,
    ) -> TreePlan:
        return TreePlan(paths, self.windows or [], slots, self.large_scores, cache, kernels, mixers)

    def logits_and_hidden(
        self, spans: Sequence[Span], rows: Sequence[int], plan: TreePlan | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logits at those rows, and the hidden states that the output projection made them from."""
        seen: list[Tensor] = []
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
            logits = self.logits(spans, rows, plan=plan)
        return logits, seen[0] if "logits_to_keep" in self.arguments else seen[0][list(rows)]

    def hidden(self, spans: Sequence[Span], rows: Sequence[int], plan: TreePlan | None = None) -> Tensor:
        """What the output projection would be given at those rows, without running it."""
        if "logits_to_keep" not in self.arguments:
            return self.logits_and_hidden(spans, rows, plan)[1]
        seen: list[Tensor] = []

        def intercept(_: Any, inputs: tuple[Tensor]) -> Tensor:
            seen.append(inputs[0][0])
            return inputs[0][:, :0]

        with self.model.get_output_embeddings().register_forward_pre_hook(intercept):
            self.logits(spans, rows, plan=plan)
        return seen[0]

    def project(self, hidden: Tensor) -> Tensor:
        """Logits from hidden states. Needs `logit_scale`."""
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
        options |= {name: upload(tensor, self.device) for name, tensor in self.token_inputs(spans).items()}
        images = [
            placed.image for span in spans for placed in span.images if span.start <= placed.start < len(span.path)
        ]
        if images:
            learning = self.train_vision and torch.is_grad_enabled()
            options |= encoder_inputs(self.model, images, encode_image if learning else self.encode_cached)
        if takes_images(self.model.config) and not self.shares_prefixes:
            for name in self.arguments & TOKEN_TYPES:
                options[name] = (options["input_ids"] == self.model.config.image_token_id).long()
        plan = options.get("tree")
        if plan and self.looks_ahead:
            plan.looks_ahead = self.looks_ahead
            plan.images = image_rows(spans, self.model.config.image_token_id)
        kept = upload(rows, self.device, torch.long)
        with rotating(spans), self._replaying(spans), plan.running() if plan else nullcontext():
            if "logits_to_keep" in self.arguments:
                return self.model(logits_to_keep=kept, **options)
            output = self.model(**options)
        output.logits = output.logits[:, kept]
        return output

    @contextmanager
    def _replaying(self, spans: Sequence[Span]) -> Iterator[None]:
        """Within the block, routers take the experts that the spans have recorded."""
        experts = [each for span in spans for each in span.experts[span.start : len(span.path)]]
        if not (self.routers and any(experts)):
            yield
            return
        replay = RouteReplay(self.routers, experts, self.device)
        with choosing(replay):
            yield
        if torch.is_grad_enabled():
            overruled, replayed = replay.counts()
            self._route_counts = self._route_counts[0] + overruled, self._route_counts[1] + replayed

    def take_route_counts(self) -> tuple[int, int]:
        """Of the training passes since the last call: how many choices were overruled, and how many replayed."""
        overruled, replayed = self._route_counts
        self._route_counts = 0, 0
        return int(overruled), replayed

    def probe(self, ids: list[int], path: Sequence[int] | None = None, start: int = 0) -> Span:
        """A span of made-up text, for checking how the model behaves."""
        vocabulary = self.model.config.get_text_config().vocab_size
        ids = [ORDINARY_IDS + each if vocabulary > 2 * ORDINARY_IDS else each % vocabulary for each in ids]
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
        """Switch to trees if a small one matches the stock model. A config alone cannot tell."""
        config = self.model.config.get_text_config()
        first = self.probe([11, 12, 13, 14, 15, 16])
        second = self.probe([11, 12, 17, 18], [0, 1, 6, 7], start=2)
        with narrow_window(config):
            expected = self.logits([self.probe([11, 12, 17, 18])], [2, 3])
        image = self._image_probe()
        expected_of_image: Any = None if image is None else self.logits([image], [1])
        recurrent = RECURRENT.intersection(layer_kinds(config))
        mixers = find_mixers(self.model, partial(self.forward, [first], [0])) if recurrent else []
        for module in mixers:
            module.forward = TreeMixer(module)
        self.windows = [window and TRIAL_WINDOW for window in windows]
        self.recurrent = bool(mixers)
        stock = swap_attention(config, register_tree_attention())
        with suppress(TypeError, AttributeError, RuntimeError, ValueError):  # as when it makes its own mask
            packed = self.logits([first, second], [6, 7])
            self.windows = windows
            slack = 30 if any(self.large_scores.values()) else 1  # even float32 rounds large attention scores
            exact = agree(packed, expected, slack) and (not mixers or self._continues_states(first))
            if exact and (
                image is None or agree(self._fit_look_ahead(image, expected_of_image), expected_of_image, slack)
            ):
                return
        self.windows = None
        self.recurrent = False
        swap_attention(config, stock)
        for module in mixers:
            del module.forward

    def _continues_states(self, span: Span) -> bool:
        check = StateCheck()
        paths = [(span.path, len(span))]
        self.logits([span], [0], plan=self.plan(paths, new_slots(paths).to(self.device), None, {}, check))
        return check.passed

    def _image_probe(self) -> Span | None:
        """Placeholders between two words, if the model may treat an image's tokens differently from text."""
        if not (takes_images(self.model.config) and self.arguments & TOKEN_TYPES):
            return None
        span = self.probe([11, 12, 13, 14, 15])
        return replace(span, ids=[span.ids[0], *[self.model.config.image_token_id] * 3, span.ids[4]])

    def _fit_look_ahead(self, image: Span, expected: Any) -> Tensor:
        """Set `looks_ahead` to no layers, the sliding ones or all, whichever fits best. Returns its logits."""
        windows = set(self.windows or ())
        tried = []
        for self.looks_ahead in (set(), windows - {None}, windows):
            tried.append((self.looks_ahead, self.logits([image], [1])))
        self.looks_ahead, logits = min(tried, key=lambda pair: float((pair[1] - expected).norm()))
        return logits


def freeze_vision(model: Any) -> None:
    """Leave only the decoder and its output projection to be trained."""
    if takes_images(model.config):
        model.requires_grad_(False)
        model.get_decoder().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)


def _needing_gradient(_: Any, args: Any, embedded: Tensor) -> Tensor:
    """Frozen layers would otherwise have a backward pass only where there is an image, and not in the text after it."""
    if embedded.requires_grad or not torch.is_grad_enabled():
        return embedded
    return embedded + embedded.new_zeros((), requires_grad=True)
