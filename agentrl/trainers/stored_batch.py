"""A batch by its keys, so that whoever computes on a row can read it from the store."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Any, Self

import torch
from torch import Tensor

from agentrl.rollouts.group import Group
from agentrl.store import Episodes
from agentrl.trainers.backend import Backend, Batch
from agentrl.trajectory import Segment


def sampler_logprobs(segments: Sequence[Segment]) -> Tensor:
    return torch.tensor([p for segment in segments for p in compress(segment.logprobs, segment.mask)])


@dataclass(frozen=True, kw_only=True)
class Row:
    source: str | Segment
    """An episode's key, or a supplied segment, which no store holds."""
    tokens: int
    """Those with mask 1."""
    group: int | None = None
    weight: float = 0.0


def stored_rows(groups: Sequence[Group], keys: Collection[str]) -> list[Row]:
    return [
        Row(source=key, tokens=group.episodes[key]["sampled_tokens"], group=number)
        for number, group in enumerate(groups)
        for key in group.rewards
        if key in keys
    ]


def supplied_rows(segments: Sequence[Segment], weight: float = 0.0) -> list[Row]:
    return [Row(source=segment, tokens=sum(segment.mask), weight=weight) for segment in segments]


@dataclass(frozen=True, kw_only=True)
class Rows:
    rows: Sequence[Row]
    """The supplied ones come last."""
    episodes: Episodes | None = None
    columns: Sequence[str] = ()
    schedule: float = 1.0

    def select(self, indices: Sequence[int]) -> Self:
        return replace(self, rows=[self.rows[index] for index in indices])

    async def segments(self) -> list[Segment]:
        stored = await self.episodes.segments(self._keys) if self.episodes else []
        return [*chain(*stored), *(row.source for row in self.rows if isinstance(row.source, Segment))]

    async def batch(self) -> Batch:
        assert self.episodes
        segments, extra = await self.segments(), [row for row in self.rows if isinstance(row.source, Segment)]
        zeros = torch.zeros(sum(row.tokens for row in extra))
        columns = {name: torch.cat([*await self.episodes.column(self._keys, name), zeros]) for name in self.columns}
        sizes = torch.tensor([sum(segment.mask) for segment in segments], dtype=torch.long)
        columns["sampler_logprobs"] = sampler_logprobs(segments)
        columns["sequences"] = torch.arange(len(segments)).repeat_interleave(sizes)
        columns["supplied"] = columns["sequences"] >= len(segments) - len(extra)
        weights = torch.cat([torch.empty(0), *(torch.full([row.tokens], row.weight) for row in self.rows)])
        return Batch(segments=segments, columns=columns, weights=weights, schedule=self.schedule)

    async def segments_for(self, backend: Backend) -> Any:
        """A backend that sets `reads_rows` takes these rows in place of their segments, or of their batch."""
        return self if getattr(backend, "reads_rows", False) else await self.segments()

    async def batch_for(self, backend: Backend) -> Any:
        return self if getattr(backend, "reads_rows", False) else await self.batch()

    @property
    def _keys(self) -> list[str]:
        return [row.source for row in self.rows if isinstance(row.source, str)]
