"""Whether the engine and the trainer compute the same model.

vLLM leaves out weights or adapters whose names it does not know, which shows only once training has changed them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from agentrl.concurrency import gather_or_cancel
from agentrl.engines.protocol import Engine, Request
from agentrl.sampling import Sampling
from agentrl.trajectory import Segment

FLOAT32_LIMIT = 0.05
BFLOAT16_LIMIT = 0.1
"""Rounding alone gives a mean gap of 0.02 to 0.05, and more on single replies."""
PROBE_PROMPT_TOKENS = 1024
PROBE_REPLY_TOKENS = 32


@dataclass(frozen=True)
class Gap:
    """The absolute difference between the sampler's logprobs and the trainer's, over some tokens."""

    mean: float
    standard_error: float

    @classmethod
    def between(cls, sampler: Tensor, trainer: Tensor) -> Self:
        gaps = (trainer - sampler).abs()
        return cls(gaps.mean().item(), gaps.std(correction=0).item() / math.sqrt(len(gaps)))

    def exceeds(self, limit: float) -> bool:
        """Whether it is above the limit by more than the luck of a few tokens explains."""
        return not self.mean - 2 * self.standard_error <= limit


def gap_limit(dtype: str) -> float:
    """The largest mean gap that rounding explains, under the `dtype` setting."""
    return FLOAT32_LIMIT if dtype == "float32" else BFLOAT16_LIMIT


async def sample_afresh(engine: Engine, segments: Sequence[Segment]) -> list[Segment]:
    """Short replies from the engine's current weights, to the text that each of these segments begins with."""

    async def sample(seed: int, segment: Segment) -> Segment:
        start = segment.mask.index(1)
        prompt = segment.ids[: min(start, PROBE_PROMPT_TOKENS, *(placed.start for placed in segment.images))]
        # As long as the segment at most, so that it fits the context.
        sampling = Sampling(max_new_tokens=min(PROBE_REPLY_TOKENS, len(segment.ids) - len(prompt)), seed=seed)
        tokens = (await engine.generate(Request(prompt=prompt, sampling=sampling))).tokens
        return Segment(
            ids=prompt + [token.id for token in tokens],
            mask=[0] * len(prompt) + [1] * len(tokens),
            logprobs=[0.0] * len(prompt) + [token.logprob for token in tokens],
            versions=[-1] * len(prompt) + [token.version for token in tokens],
            temperatures=[1.0] * (len(prompt) + len(tokens)),
        )

    usable = [each for each in segments if 1 in each.mask and all(placed.start for placed in each.images)]
    return await gather_or_cancel(sample(seed, segment) for seed, segment in enumerate(usable))
