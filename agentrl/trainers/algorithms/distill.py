"""On-policy distillation: a token's advantage is how much likelier the teacher finds it."""

import statistics
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from torch import Tensor

from agentrl.trainers.algorithm import Algorithm
from agentrl.trainers.config import PolicyLossConfig, TeacherConfig
from agentrl.trainers.experience import Experience
from agentrl.trainers.frozen.host import FrozenHost
from agentrl.trainers.frozen.teacher import open_teacher
from agentrl.trainers.stored_batch import sampler_logprobs
from agentrl.trajectory import Segment


class Distill(Algorithm):
    reads = (PolicyLossConfig, TeacherConfig)
    judges_groups_alone = True

    @asynccontextmanager
    async def started(self, host: FrozenHost, tokenizer: Any) -> AsyncIterator[None]:
        async with open_teacher(self.config, host, tokenizer) as self._teacher_logprobs:
            yield

    async def prepare(self, experience: Experience) -> None:
        await experience.add_old_logprobs()
        with experience.timed("teacher"):
            gains = await self._gains(await experience.batch().segments())
            await experience.put("advantages", gains)
        experience.add_to_mean("teacher_kl", -gains)

    async def held_out_loss(self, segments: Sequence[Segment]) -> float | None:
        return -statistics.fmean((await self._gains(segments)).tolist()) if segments else None

    async def _gains(self, segments: Sequence[Segment]) -> Tensor:
        return await self._teacher_logprobs(segments) - sampler_logprobs(segments)


ALGORITHM = Distill
