"""The settings of episodes."""

from dataclasses import dataclass

from agentrl.config import SeedConfig, setting
from agentrl.sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class EpisodeConfig(SeedConfig):
    """How episodes are sampled, and their limits."""

    group_size: int = setting(8, "episodes of each task, compared with each other", at_least=1)
    branches: int = setting(
        0, "how many of a trained group go on from an earlier turn of the others", at_least=0, needs="turn_credit"
    )
    share_results: bool = setting(
        False, "a branch takes the results of plain tools and `once` from its parent", needs="branches"
    )
    max_new_tokens: int = setting(256, "limit on one reply", at_least=1)
    max_tokens: int | None = setting(
        None, "limit on an episode's context; by default the model's, if that fits", at_least=2
    )
    temperature: float = setting(1.0, "for training and rollouts", at_least=0)
    top_p: float = setting(1.0, "sample among the likeliest tokens that have this share", above=0, at_most=1)
    top_k: int = setting(0, "sample among this many of the likeliest tokens; 0 is all", at_least=0)
    episode_timeout: float = setting(1800.0, "seconds until an episode is stopped, as a failure", above=0, free=True)
    retries: int = setting(5, "after an outage, with pauses that double from 1 s", at_least=0, free=True)
    episodes_at_once: int = setting(256, "in rollouts and evaluation, as whole groups", at_least=1, free=True)
    keep_reasoning: bool = setting(False, "keep old reasoning in the context, even if the template drops it")
    endpoint: str | None = setting(None, "for rollout and eval: an OpenAI-compatible base URL that serves the model")

    def episode_sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            max_new_tokens=self.max_new_tokens,
            seed=self.seed,
        )
