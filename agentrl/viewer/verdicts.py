"""How an episode was counted, from its tags. `rollouts/outcomes.py` has the rule."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from agentrl.render.markup import number
from agentrl.rollouts.outcomes import Outcome
from agentrl.store.catalog import Entry
from agentrl.store.cells import Tags
from agentrl.trajectory import StopReason

_CAUSES = {StopReason.TIMEOUT: "its time ran out", StopReason.MAX_TOKENS: "its context filled up"}


def step_of(tags: Tags) -> int | None:
    """The step whose metrics count it, whether or not that step trained on it."""
    return tags.get("taken") or tags.get("step")


def is_dropped(tags: Tags) -> bool:
    """Whether a step took it, and did not train on it."""
    return bool(tags.get("taken")) and tags.get("step") is None


def parent_of(tags: Tags) -> str | None:
    """For a branch, the key of the same seat in the episode that it continues."""
    return "/".join(filter(None, [tags["parent"], tags.get("role")])) if tags.get("parent") else None


def outcome_in(tags: Tags) -> str:
    """Release 0.1.0 named no outcome, and left out every failure."""
    if outcome := tags.get("outcome"):
        return outcome
    has_failed = tags.get("error") or tags.get("stop_reason") == StopReason.ERROR
    return Outcome.LEFT_OUT if has_failed and tags.get("reward") is None else Outcome.FINISHED


def verdict(tags: Tags) -> str:
    """Why an episode did not simply finish, and what that did to its reward. Empty if it did."""
    cause = tags.get("error") or _CAUSES.get(tags.get("stop_reason", ""), "it got no reward")
    counts = f"It counts as {number(tags.get('reward'))}"
    if tags.get("env_reward") not in (None, tags.get("reward")):
        counts += f", though its env or agent gave {number(tags['env_reward'])}"
    match outcome_in(tags):
        case Outcome.FAILED:
            return f"Failed: {cause}\n{counts}: no more than 0, or than any episode of its group that did not fail."
        case Outcome.CUT_SHORT:
            return f"Cut short: it left its env early.\n{counts}: no more than any episode of its group that played on."
        case Outcome.LEFT_OUT:
            return f"Left out: {cause}\nIt has no reward, and is in no mean and no loss."
    return str(tags.get("error") or "")


@dataclass(frozen=True)
class TableTotals:
    """Some rows of the table, counted as metrics.jsonl counts them."""

    episodes: int
    """The seats of one episode are one."""
    rewards: list[float]
    """Without those of branches, which were not played from their start."""
    branches: int
    unfinished: dict[str, int]
    """How many rows have each other outcome."""
    dropped: int

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> Self:
        every = [entry.tags for entry in entries]
        seats = [entry.key.removesuffix(f"/{entry.tags['role']}") for entry in entries if "role" in entry.tags]
        outcomes = Counter(map(outcome_in, every))
        return cls(
            episodes=len(entries) - len(seats) + len(set(seats)),
            rewards=[reward for tags in every if (reward := tags.get("reward")) is not None and "parent" not in tags],
            branches=sum("parent" in tags for tags in every),
            unfinished={outcome: outcomes[outcome] for outcome in Outcome if outcome != Outcome.FINISHED},
            dropped=sum(map(is_dropped, every)),
        )
