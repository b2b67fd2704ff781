"""Branches: episodes that go on from an earlier turn of another in their group.

A branch is resumed from the start of its parent's journal. So the agent runs from its task, and gets each of the
parent's replies only for the very prompt that it was sampled for.
"""

import copy
import functools
import logging
import math
import random
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentrl.rollouts.config import EpisodeConfig
from agentrl.rollouts.group import Job
from agentrl.rollouts.logged_reply import unpacked
from agentrl.rollouts.outcomes import Outcome
from agentrl.rollouts.summary import Summary, by_episode, stored_outcome
from agentrl.sampling import derive_seed
from agentrl.store.journal import EpisodeJournal, Journals

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Branch:
    parent: EpisodeJournal
    at: int
    """The entry of the reply that is sampled anew."""
    shares_results: bool

    def begin(self, journal: EpisodeJournal) -> list[dict[str, Any]]:
        """Copy what is shared into the branch's own journal, which can then be resumed like any other."""
        # A result may stand for something outside, such as a container, which the parent has since changed or closed.
        taken = (entry for entry in self.parent.earlier[: self.at] if "reply" in entry or self.shares_results)
        entries = [copy.deepcopy(entry) | {"shared": True} for entry in taken]  # an agent may change a result
        journal.tags = self.parent.tags | {"parent": self.parent.key}
        for entry in entries:
            journal.note(entry)
        return entries


async def choose_branches(
    job: Job, summaries: Mapping[str, Summary], journals: Journals, config: EpisodeConfig
) -> dict[int, Branch]:
    """Where each of a group's last episodes begins, by its index. Empty if no earlier one has a second turn.

    A turn is drawn in proportion to the policy's doubt of its reply, and to how far its episode's outcome stands out.
    """
    first = job.size - config.branches
    episodes = by_episode(summaries)
    parents = {
        key: list(episodes[key].values())
        for key in job.keys[:first]
        if all(stored_outcome(seat) != Outcome.LEFT_OUT for seat in episodes[key].values())
    }
    weights: list[float] = []
    candidates: list[Branch] = []
    for key, contrast in _contrasts(parents).items():
        parent = await journals.open(key)
        replies = [at for at, entry in enumerate(parent.earlier) if entry.get("trained")]
        for at in replies[1:]:
            weights.append(contrast * _doubt(parent.earlier[at]["reply"]))
            candidates.append(Branch(parent=parent, at=at, shares_results=config.share_results))
    if not any(weights):
        return {}
    rng = random.Random(derive_seed(job.sampling.seed, "branches"))
    return dict(enumerate(rng.choices(candidates, weights, k=config.branches), first))


def _contrasts(parents: Mapping[str, list[Summary]]) -> dict[str, float]:
    """How far each parent's reward is from their mean, or 1 if all are equal. With roles, the first role's counts.

    Only what an env or agent gave is known yet: reward functions run once, on the whole group.
    """
    firsts = {key: min(seats, key=lambda seat: seat.get("role", "")) for key, seats in parents.items()}
    rewards = {key: seat.get("env_reward", 0.0) for key, seat in firsts.items()}
    if len(set(rewards.values())) < 2:
        return dict.fromkeys(parents, 1.0)
    mean = statistics.fmean(rewards.values())
    return {key: abs(reward - mean) for key, reward in rewards.items()}


def _doubt(reply: dict[str, Any]) -> float:
    """One less the geometric mean of its tokens' probabilities."""
    logprobs = [token.logprob for token in unpacked(reply).tokens]
    return max(0.0, -math.expm1(statistics.fmean(logprobs or [0.0])))


@functools.cache
def warn_of_leaving_early() -> None:
    logger.warning(
        "a branch left its parent early, as its env, tools or agent did not repeat themselves. Its history is true, "
        "but fewer turns are shared. The metric `unrepeatable` counts such episodes"
    )
