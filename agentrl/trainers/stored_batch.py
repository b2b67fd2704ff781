"""A batch by its keys, so that whoever computes on a row can read it from the store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import torch
from torch import Tensor

from agentrl.rollouts.group import Group
from agentrl.store import Episodes
from agentrl.trainers.backend import Batch
from agentrl.trajectory import BYTES, PER_TOKEN, Segment

_COLUMNS = [name for name, declared in PER_TOKEN.items() if declared["dtype"] != BYTES and name not in ("ids", "mask")]


def sampler_logprobs(segments: Sequence[Segment]) -> Tensor:
    return _sampled(segments, "logprobs")


def _sampled(segments: Sequence[Segment], name: str) -> Tensor:
    return torch.tensor([value for segment in segments for value in segment.sampled(name)])


@dataclass(frozen=True, kw_only=True)
class BatchRow:
    """An episode by its `key`, or a `segment` that no store holds, such as a demonstration."""

    key: str = ""
    segment: Segment | None = None
    tokens: int
    """Those with mask 1."""
    shared: int = 0
    """How many of them a branch has from its parent. The column `shared` marks them, and they weigh nothing here."""
    group: int | None = None
    weight: float = 0.0


def episode_rows(groups: Sequence[Group]) -> list[BatchRow]:
    """A row for each episode that has a reward."""
    return [
        BatchRow(key=key, tokens=summary["sampled_tokens"], shared=summary.get("shared_tokens", 0), group=number)
        for number, group in enumerate(groups)
        for key, summary in group.episodes.items()
        if summary.get("reward") is not None
    ]


def segment_rows(segments: Sequence[Segment], weight: float = 0.0) -> list[BatchRow]:
    return [BatchRow(segment=segment, tokens=sum(segment.mask), weight=weight) for segment in segments]


@dataclass(frozen=True, kw_only=True)
class StoredBatch:
    rows: Sequence[BatchRow]
    """Those with a key come first."""
    episodes: Episodes | None = None
    columns: Sequence[str] = ()
    schedule: float = 1.0

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> Self:
        return cls(rows=segment_rows(segments))

    def select(self, indices: Sequence[int]) -> Self:
        return replace(self, rows=[self.rows[index] for index in indices])

    async def segments(self) -> list[Segment]:
        stored = await self.episodes.segments(self._keys) if self.episodes else []
        return [*chain(*stored), *(row.segment for row in self.rows if row.segment)]

    async def read(self) -> Batch:
        """The batch with its tokens and columns. Each numeric per-token field is the column `sampler_FIELD`."""
        assert self.episodes
        segments = await self.segments()
        supplied = [row for row in self.rows if row.segment]
        zeros = torch.zeros(sum(row.tokens for row in supplied))
        columns = {name: torch.cat([*await self.episodes.column(self._keys, name), zeros]) for name in self.columns}
        columns |= {f"sampler_{name}": _sampled(segments, name) for name in _COLUMNS}
        sizes = torch.tensor([len(segment.sampled_positions()) for segment in segments], dtype=torch.long)
        columns["sequences"] = torch.arange(len(segments)).repeat_interleave(sizes)
        columns["supplied"] = columns["sequences"] >= len(segments) - len(supplied)
        weights = torch.cat([torch.empty(0), *(torch.full([row.tokens], row.weight) for row in self.rows)])
        if "shared" in columns:
            weights *= 1 - columns["shared"]
        return Batch(segments=segments, columns=columns, weights=weights, schedule=self.schedule)

    @property
    def _keys(self) -> list[str]:
        return [row.key for row in self.rows if row.key]
