"""An algorithm is a choice of advantage, loss, averaging and sampling rule. All run in the one loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from agentrl.settings import Settings
from agentrl.trainers import advantages, losses


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    advantage: Callable[[Sequence[float]], Sequence[float]] = advantages.standardized
    """From a group's rewards. `ppo` asks its critic instead, and `distill` its teacher."""
    loss: losses.PolicyLoss = losses.clipped
    keep_group: Callable[[Sequence[float]], bool] | None = None
    """Groups that fail it are replaced by new ones."""
    average: Literal["token", "sequence", "episode", "budget"] = "token"
    clip: float = 0.2
    clip_high: float | None = None
    overlong: float = 0.0

    @classmethod
    def of(cls, settings: Settings, **functions: Any) -> Self:
        """The named algorithm, with whatever the recipe gives in place of its parts."""
        given = functions | {name: getattr(settings, name) for name in ("clip", "clip_high", "overlong")}
        return cls(**ALGORITHMS[settings.algorithm] | {k: v for k, v in given.items() if v is not None})

    def token_weights(self, lengths: Sequence[int], budget: int) -> list[float]:
        """The weight of each token of each episode in one optimizer step, from how many tokens each sampled."""
        episodes, tokens = sum(length > 0 for length in lengths), sum(lengths)
        divisors = {"token": tokens, "episode": episodes, "budget": episodes * budget}
        return [1 / divisors.get(self.average, episodes * length) if length else 0.0 for length in lengths]


ALGORITHMS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": advantages.centred, "average": "budget"},
    "dapo": {"clip_high": 0.28, "overlong": 0.2, "keep_group": advantages.differ},
    "gspo": {"loss": losses.sequence_clipped, "average": "sequence", "clip": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": losses.clipped_weight, "clip_high": 4.0},
    "rloo": {"advantage": advantages.leave_one_out, "average": "episode"},
    "ppo": {},
    "distill": {},
    "sft": {},
}
