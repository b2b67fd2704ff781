"""The settings of the training loop and of the algorithms."""

from dataclasses import dataclass
from pathlib import Path

from agentrl.config import Config, SeedConfig, setting

ALGORITHMS = tuple(sorted(path.stem for path in Path(__file__).with_name("algorithms").glob("[!_]*.py")))
"""Every file in that folder."""


@dataclass(frozen=True, kw_only=True)
class PolicyLossConfig(Config):
    """For algorithms that learn from sampled tokens."""

    clip: float | None = setting(None, "how far a ratio may fall below 1; by default 0.2, or 3e-4 in gspo", above=0)
    clip_high: float | None = setting(None, "how far it may rise; by default the algorithm's, or clip", above=0)
    importance_cap: float = setting(2.0, "limit on the weight that corrects for stale samples", at_least=1)


@dataclass(frozen=True, kw_only=True)
class RewardConfig(Config):
    """For algorithms that learn from rewards."""

    kl_coef: float = setting(0.0, "weight of the KL penalty towards the starting model", at_least=0)
    kl_target: float | None = setting(None, "adapt kl_coef to hold the KL per token at this", above=0, needs="kl_coef")
    reward_clip: float | None = setting(None, "limit on a reward's size", above=0)
    overlong: float | None = setting(
        None, "penalise replies in this last share of max_new_tokens; 0.2 in dapo", at_least=0, at_most=1
    )
    refill_rounds: int = setting(3, "how often a step replaces groups that dapo or keep_group drops", at_least=0)
    max_task_rest: int = setting(
        0, "most epochs that a task sits out when its episodes keep getting equal rewards", at_least=0
    )
    reward_model: str | None = setting(None, "a sequence classifier whose score is added to the reward")
    reference_column: str | None = setting(None, "subtract its score of the task's reply here", needs="reward_model")


@dataclass(frozen=True, kw_only=True)
class TurnCreditConfig(Config):
    """For algorithms that compare episodes, and can give each turn its own advantage."""

    turn_credit: bool = setting(False, "give each turn an advantage, from its branches and from equal states")
    turn_discount: float = setting(1.0, "per turn, of later rewards", above=0, at_most=1, needs="turn_credit")


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(Config):
    """Training again on recent groups."""

    replay_steps: int = setting(0, "train again on groups from this many recent steps", at_least=0)
    replay_start: int = setting(2, "the first step that replays", at_least=2, needs="replay_steps")
    replay_groups: int | None = setting(
        None, "replayed in a step; by default groups_per_step", at_least=1, needs="replay_steps"
    )


@dataclass(frozen=True, kw_only=True)
class CriticConfig(Config):
    """For algorithms that learn values."""

    critic: str = setting("shared", "the value head's trunk", choices=("shared", "separate"))
    critic_learning_rate: float = setting(1e-5, "for what only the critic has", at_least=0, at_most=1)
    discount: float = setting(1.0, "per sampled token", at_least=0, at_most=1)
    gae_lambda: float = setting(1.0, "1 trusts the rewards, and 0 the critic", at_least=0, at_most=1)
    whiten: bool = setting(True, "standardise each step's advantages")
    value_clip: float = setting(0.2, "how far a value may move within a step", above=0)
    value_coef: float = setting(0.5, "weight of the value loss", at_least=0)


@dataclass(frozen=True, kw_only=True)
class TeacherConfig(Config):
    """For algorithms that learn from another model."""

    teacher: str | None = setting(None, "a model with the same tokenizer")
    teacher_url: str | None = setting(
        None, "a Completions endpoint that serves the teacher", needs="teacher", free=True
    )


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(TeacherConfig, CriticConfig, ReplayConfig, TurnCreditConfig, RewardConfig, PolicyLossConfig):
    """Each algorithm names the parts of this that it reads. Settings of the other parts are refused."""

    algorithm: str = setting("grpo", "how experience becomes updates", choices=ALGORITHMS)


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Config):
    """The optimizer and its learning rate."""

    learning_rate: float = setting(1e-6, "AdamW's, at its peak", at_least=0, at_most=1)
    warmup_steps: int = setting(0, "steps over which the learning rate rises to its peak", at_least=0)
    schedule: str = setting("constant", "the learning rate after that", choices=("constant", "cosine"))
    weight_decay: float = setting(0.0, "AdamW's", at_least=0)
    max_grad_norm: float = setting(1.0, "larger gradients are scaled down to this", above=0)


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Config):
    """Held-out evaluation."""

    eval_every: int = setting(0, "steps between evaluations; 0 for first and last only", at_least=0, free=True)
    eval_samples: int = setting(1, "episodes of each held-out task: the k of pass@k", at_least=1)
    eval_temperature: float | None = setting(
        None, "by default greedy; `temperature` with several samples, or in distill", at_least=0
    )
    pass_reward: float = setting(1.0, "the least reward that counts as a pass, and that sft imitates", free=True)


@dataclass(frozen=True, kw_only=True)
class LoopConfig(OptimizerConfig, SeedConfig):
    """The size of a run, of its steps and of their updates."""

    steps: int = setting(100, "training steps in all; raise it to continue a finished run", at_least=1, free=True)
    groups_per_step: int = setting(4, "tasks in each step", at_least=1)
    max_lag: int = setting(0, "steps that generation may run ahead of training", at_least=0, free=True)
    max_staleness: int | None = setting(
        None, "steps by which a slow group may be late; by default 16 x max_lag", at_least=0, free=True, needs="max_lag"
    )
    overlap: bool | None = setting(
        None, "learn from finished groups while a step's others run; by default on separate devices", free=True
    )
    epochs: int = setting(1, "passes over each step's groups", at_least=1)
    updates_per_step: int = setting(1, "optimizer steps that each pass is split into", at_least=1)
    data_per_step: int = setting(8, "supplied rows in each step", at_least=1)
    data_coef: float = setting(1.0, "weight of the loss on supplied rows", above=0)
