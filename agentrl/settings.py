"""Every number and switch of a run. One declaration gives the check, the flag, its help and the rule for resuming."""

import math
import operator
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, get_args

from agentrl.errors import ConfigError

BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}


def setting(default: Any, about: str, *, choices: tuple[str, ...] = (), free: bool = False, **bounds: float) -> Any:
    """A `free` setting may differ when a run resumes."""
    return field(default=default, metadata={"about": about, "choices": choices, "free": free, "bounds": bounds})


def value_type(annotation: Any) -> type:
    """`int` for `int | None`."""
    return (get_args(annotation) or (annotation,))[0]


@dataclass(frozen=True, kw_only=True)
class Settings:
    steps: int = setting(100, "training steps in all; raise it to continue a finished run", at_least=1, free=True)
    groups_per_step: int = setting(4, "tasks in each step", at_least=1)
    group_size: int = setting(8, "episodes of each task, compared with each other", at_least=1)
    seed: int = setting(0, "fixes the task order and the sampling", at_least=0)

    max_new_tokens: int = setting(256, "limit on one reply", at_least=1)
    max_tokens: int | None = setting(None, "limit on an episode's context; by default the model's", at_least=2)
    temperature: float = setting(1.0, "for training and rollouts", at_least=0)
    top_p: float = setting(1.0, "for rollouts and evaluation; training needs 1", above=0, at_most=1)
    episode_timeout: float = setting(1800.0, "seconds until an episode is stopped and scored", above=0, free=True)
    keep_reasoning: bool = setting(False, "keep old reasoning in the context, even if the template drops it")

    algorithm: str = setting("grpo", "how rewards become updates", choices=("grpo",))
    learning_rate: float = setting(1e-6, "AdamW's", at_least=0, at_most=1)
    weight_decay: float = setting(0.0, "AdamW's", at_least=0)
    max_grad_norm: float = setting(1.0, "larger gradients are scaled down to this", above=0)
    clip: float = setting(0.2, "how far a token's probability ratio may move from 1 within a step", above=0)
    kl_coef: float = setting(0.0, "weight of the KL penalty towards the starting model", at_least=0)
    updates_per_step: int = setting(1, "optimizer steps that each step's groups are split over", at_least=1)
    importance_cap: float = setting(2.0, "limit on the weight that corrects for stale samples", at_least=1)
    train_vision: bool = setting(False, "train the vision tower and its projection too")

    eval_every: int = setting(0, "steps between evaluations; 0 for first and last only", at_least=0, free=True)
    eval_temperature: float = setting(0.0, "for evaluation; 0 is greedy", at_least=0)
    checkpoint_every: int = setting(25, "steps between checkpoints", at_least=1, free=True)
    keep_checkpoints: int = setting(2, "how many of the newest checkpoints stay", at_least=1, free=True)
    retention_gb: float = setting(50.0, "disk for trained episodes; the oldest go first", above=0, free=True)

    max_lag: int = setting(0, "steps that generation may run ahead of training", at_least=0, free=True)
    workers: int = setting(0, "Ray actors that run episodes; 0 runs them in this process", at_least=0, free=True)
    engines: int = setting(1, "engine replicas, when there are workers", at_least=1, free=True)
    shards: int = setting(0, "Ray actors that hold the store; 0 picks the fewest that work", at_least=0, free=True)
    ray_address: str | None = setting(None, "a Ray cluster to join, in place of a private local one", free=True)
    device: str = setting("auto", "cpu, cuda or cuda:N; auto takes a GPU if there is one", free=True)
    dtype: str = setting("auto", "for compute; auto is the fastest", choices=("auto", "float32", "bfloat16"), free=True)
    cache_gb: float | None = setting(None, "for the KV cache; by default 2, or a quarter of a GPU", above=0, free=True)
    token_budget: int | None = setting(
        None, "distinct tokens in one backward pass; by default 1024, or 8192 on a GPU", at_least=1, free=True
    )

    def __post_init__(self) -> None:
        for spec in fields(Settings):
            value, kind = getattr(self, spec.name), value_type(spec.type)
            if value is None and spec.default is None:
                continue
            accepted: Any = {int: Integral, float: Real}.get(kind, kind)
            if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
                raise ConfigError(f"{spec.name} must be of type {kind.__name__}, not {value!r}")
            object.__setattr__(self, spec.name, kind(value))  # numpy's numbers, from a sweep, become plain ones
            if kind is float and not math.isfinite(value):
                raise ConfigError(f"{spec.name} must be finite, not {value}")
            for bound, limit in spec.metadata["bounds"].items():
                if not BOUNDS[bound](value, limit):
                    raise ConfigError(f"{spec.name} must be {bound.replace('_', ' ')} {limit}, not {value}")
            if spec.metadata["choices"] and value not in spec.metadata["choices"]:
                raise ConfigError(f"{spec.name} must be one of {', '.join(spec.metadata['choices'])}, not {value!r}")
        if self.engines > 1 and not self.workers:
            raise ConfigError(
                f"engines={self.engines} needs workers: without them there is one engine, in this process"
            )

    def check_trainable(self) -> None:
        if self.temperature == 0 or self.top_p < 1:
            raise ConfigError(
                "training needs a temperature above 0 and top_p=1: otherwise samples do not follow the policy, "
                "and the gradient is biased"
            )
        if self.group_size < 2:
            raise ConfigError(f"{self.algorithm} compares episodes of one task, so group_size must be at least 2")
        if self.updates_per_step > self.groups_per_step:
            raise ConfigError(f"updates_per_step cannot exceed groups_per_step, which is {self.groups_per_step}")
