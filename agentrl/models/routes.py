"""Router replay: recording the experts that a sampler used for each token, and making the trainer use the same.

In bfloat16, rounding alone makes the two choose differently for some tokens, whose logprobs then lie far apart.
"""

import copy
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agentrl.errors import ConfigError
from agentrl.models.attention import ReadRows
from agentrl.models.hardware import upload
from agentrl.models.routers import Choose, Routers
from agentrl.trajectory import Segment, experts_by_token


class Recording:
    """The experts of the token in each slot. It is written on the device, so that a CUDA graph can do that too."""

    def __init__(self, routers: Routers, slots: int, device: torch.device) -> None:
        self._table = torch.zeros(slots, routers.layers, routers.k, dtype=routers.dtype, device=device)

    def into(self, slots: Tensor) -> Choose:
        """For a pass whose tokens have these slots."""
        return partial(self._write, slots)

    def read(self, slots: np.ndarray) -> tuple[bytes, ...]:
        return experts_by_token(self._table[upload(slots, self._table.device)].cpu().numpy())

    def _write(self, slots: Tensor, layer: int, own: Tensor) -> Tensor:
        self._table[slots, layer] = own.to(self._table.dtype)
        return own


class RouteReplay:
    """Chooses the recorded experts in one pass. For a token without a record, the router has its way."""

    def __init__(self, routers: Routers, experts: Sequence[bytes], device: torch.device) -> None:
        size = routers.bytes_per_token
        if sizes := {len(each) for each in experts} - {0, size}:
            raise ConfigError(f"these tokens were sampled by another model: {sizes.pop()} bytes of experts, not {size}")
        blank = bytes(size)
        table = torch.frombuffer(bytearray().join(each or blank for each in experts), dtype=routers.dtype)
        self._table = upload(table.view(len(experts), routers.layers, routers.k), device)
        self._known = np.array([bool(each) for each in experts])
        self._is_known = upload(self._known, device)
        self._overruled: dict[int, Tensor] = {}
        """By layer, so that one which is run again in the backward pass counts once."""
        self._replayed: dict[int, int] = {}

    def __call__(self, layer: int, own: Tensor, read: ReadRows | None = None) -> Tensor:
        """With `read`, the router was given only those rows."""
        rows = read.rows if read else slice(None)
        chosen = torch.where(self._is_known[rows, None], self._table[rows, layer].long(), own)
        self._overruled[layer] = (own[:, :, None] != chosen[:, None]).all(2).any(1).sum()
        self._replayed[layer] = int((self._known[read.mask] if read else self._known).sum())
        return chosen

    def counts(self) -> tuple[Tensor | int, int]:
        """How many choices the routers would have made otherwise, and how many were replayed."""
        return sum(self._overruled.values()), sum(self._replayed.values())


def warn_of_no_replay(config: Any) -> None:
    """For a mixture whose routers `Routers.install` cannot follow."""
    warnings.warn(
        f"the experts of a {config.model_type} model cannot be replayed, so the trainer will choose its own, which in "
        "bfloat16 can unsettle training. --no-router-replay silences this",
        stacklevel=1,
    )


def without_experts(segments: Sequence[Segment]) -> list[Segment]:
    """For a model that did not sample them, such as a reference or a teacher, and so routes by itself."""
    copies = [copy.copy(segment) for segment in segments]  # unlike `replace`, this leaves a folded segment folded
    for segment in copies:
        if any(segment.peek("experts")):
            segment.experts = [b""] * segment.length
    return copies
