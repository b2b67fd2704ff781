"""Rotary frequencies that depend on a sequence's length.

The stock modules choose them by the longest sequence in the pass, so sampler and trainer would differ. Here lengths
fall into stages. A token is predicted from its whole prefix under the frequencies of that prefix's stage. Stage 0 is
the original context. LongRoPE has one more stage, as in transformers. Dynamic scaling has one for each doubling.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from agentrl.models.tree import Span
from agentrl.private_apis.torch import tree_map

_spans: ContextVar[Sequence[Span]] = ContextVar("spans", default=())


@dataclass(frozen=True)
class Stages:
    original: int
    """The length of the context that the model was first trained on."""
    doubles: bool

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """None if the frequencies are fixed."""
        parameters = getattr(config, "rope_parameters", None) or {}
        for each in (parameters, *parameters.values()):  # some configs have one set for each kind of layer
            kind = each.get("rope_type") if isinstance(each, dict) else None
            if kind == "longrope":
                return cls(each["original_max_position_embeddings"], doubles=False)
            if kind == "dynamic":
                return cls(config.max_position_embeddings, doubles=True)
        return None

    def stage(self, length: int) -> int:
        doublings = (max(length - 1, 0) // self.original).bit_length()
        return doublings if self.doubles else min(doublings, 1)


@contextmanager
def rotating(spans: Sequence[Span]) -> Iterator[None]:
    """Within the block, rotary modules give each of these spans the frequencies of its stage."""
    token = _spans.set(spans)
    try:
        yield
    finally:
        _spans.reset(token)


def rotate_by_stage(model: Any, stages: Stages) -> None:
    for module in model.get_decoder().modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.forward = _StagedRotary(module, stages)


@dataclass(frozen=True)
class _StagedRotary:
    module: torch.nn.Module
    stages: Stages

    @torch.compiler.disable
    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        def stock(positions: Tensor) -> Any:
            return type(self.module).forward(self.module, x, positions, *args, **kwargs)

        def at(stage: int) -> Any:
            longest = self.stages.original << stage
            extra = torch.full_like(position_ids[..., :1], longest - 1)
            stock(extra * 0)  # dynamic scaling keeps its longest frequencies until it sees a short sequence
            # Only the highest position decides, and LongRoPE's last stage has no end.
            own = position_ids.clamp(max=longest - 1) if self.stages.doubles or not stage else position_ids
            return tree_map(lambda each: each[..., :-1, :], stock(torch.cat([own, extra], -1)))

        spans = _spans.get()
        if not spans:
            return stock(position_ids)
        first, *others = {span.stage for span in spans}
        rotation = at(first)
        for stage in others:
            chosen = torch.tensor([span.stage == stage for span in spans for _ in range(len(span))], device=x.device)
            rotation = tree_map(lambda old, new, rows=chosen[:, None]: new.where(rows, old), rotation, at(stage))
        return rotation
