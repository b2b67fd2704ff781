"""Every number and switch of a run. One declaration gives the check, the flag, its help and the rule for resuming."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, get_args

from agentrl.errors import ConfigError

BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}


PPO = ("ppo",)
RL = ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", *PPO)
SAMPLED = (*RL, "distill")
_STARTING_VLLM = ("vllm_python", "vllm_args", "tensor_parallel", "colocate")


def setting(
    default: Any,
    about: str,
    *,
    choices: tuple[str, ...] = (),
    free: bool = False,
    only: tuple[str, ...] = (),
    needs: str = "",
    **bounds: float,
) -> Any:
    """A `free` setting may differ on resuming. One may have an effect `only` in some algorithms, or `needs` another."""
    rules = {"choices": choices, "free": free, "only": only, "needs": needs, "bounds": bounds}
    return field(default=default, metadata={"about": about, **rules})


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
    episode_timeout: float = setting(1800.0, "seconds until an episode is stopped, as a failure", above=0, free=True)
    retries: int = setting(5, "after an outage, with pauses that double from 1 s", at_least=0, free=True)
    episodes_at_once: int = setting(256, "in rollouts and evaluation, as whole groups", at_least=1, free=True)
    keep_reasoning: bool = setting(False, "keep old reasoning in the context, even if the template drops it")

    algorithm: str = setting("grpo", "how experience becomes updates", choices=(*RL, "distill", "sft"))
    clip: float | None = setting(
        None, "how far a ratio may fall below 1; by default 0.2, or 3e-4 in gspo", above=0, only=SAMPLED
    )
    clip_high: float | None = setting(
        None, "how far it may rise; by default the algorithm's, or clip", above=0, only=SAMPLED
    )
    importance_cap: float = setting(
        2.0, "limit on the weight that corrects for stale samples", at_least=1, only=SAMPLED
    )
    kl_coef: float = setting(0.0, "weight of the KL penalty towards the starting model", at_least=0, only=RL)
    kl_target: float | None = setting(None, "adapt kl_coef to hold the KL per token at this", above=0, needs="kl_coef")
    reward_clip: float | None = setting(None, "limit on a reward's size", above=0, only=RL)
    overlong: float | None = setting(
        None, "penalise replies in this last share of max_new_tokens; 0.2 in dapo", at_least=0, at_most=1, only=RL
    )
    refill_rounds: int = setting(
        3, "how often a step replaces groups that dapo or keep_group drops", at_least=0, only=RL
    )
    critic: str = setting("shared", "the value head's trunk", choices=("shared", "separate"), only=PPO)
    critic_learning_rate: float = setting(1e-5, "for what only the critic has", at_least=0, at_most=1, only=PPO)
    discount: float = setting(1.0, "per sampled token", at_least=0, at_most=1, only=PPO)
    gae_lambda: float = setting(1.0, "1 trusts the rewards, and 0 the critic", at_least=0, at_most=1, only=PPO)
    whiten: bool = setting(True, "standardise each step's advantages", only=PPO)
    value_clip: float = setting(0.2, "how far a value may move within a step", above=0, only=PPO)
    value_coef: float = setting(0.5, "weight of the value loss", at_least=0, only=PPO)
    reward_model: str | None = setting(None, "a sequence classifier whose score is added to the reward", only=RL)
    reference_column: str | None = setting(None, "subtract its score of the task's reply here", needs="reward_model")
    teacher: str | None = setting(None, "a model with the same tokenizer", only=("distill",))
    teacher_url: str | None = setting(
        None, "a Completions endpoint that serves the teacher", needs="teacher", free=True
    )
    data_per_step: int = setting(8, "supplied rows in each step", at_least=1)
    data_coef: float = setting(1.0, "weight of the loss on supplied rows", above=0)
    replay_steps: int = setting(0, "train again on groups from this many recent steps", at_least=0, only=RL)
    replay_start: int = setting(2, "the first step that replays", at_least=2, needs="replay_steps")
    replay_groups: int | None = setting(
        None, "replayed in a step; by default groups_per_step", at_least=1, needs="replay_steps"
    )

    learning_rate: float = setting(1e-6, "AdamW's, at its peak", at_least=0, at_most=1)
    warmup_steps: int = setting(0, "steps over which the learning rate rises to its peak", at_least=0)
    schedule: str = setting("constant", "the learning rate after that", choices=("constant", "cosine"))
    weight_decay: float = setting(0.0, "AdamW's", at_least=0)
    max_grad_norm: float = setting(1.0, "larger gradients are scaled down to this", above=0)
    epochs: int = setting(1, "passes over each step's groups", at_least=1)
    updates_per_step: int = setting(1, "optimizer steps that each pass is split into", at_least=1)
    lora_rank: int = setting(0, "train adapters of this rank, not the weights", at_least=0)
    lora_alpha: float = setting(32.0, "an adapter is scaled by this over its rank", above=0, needs="lora_rank")
    export: str = setting("merged", "the final model", choices=("merged", "adapter"), needs="lora_rank", free=True)
    freeze_layers: int = setting(0, "keep this many of the lowest layers, and the embeddings, as they are", at_least=0)
    train_vision: bool = setting(False, "train the vision tower and its projection too")
    activation_checkpointing: bool = setting(False, "recompute activations, to save memory", free=True)
    compile: bool = setting(False, "run the trainer's layers through torch.compile", free=True)

    eval_every: int = setting(0, "steps between evaluations; 0 for first and last only", at_least=0, free=True)
    eval_samples: int = setting(1, "episodes of each held-out task: the k of pass@k", at_least=1)
    eval_temperature: float | None = setting(
        None, "by default greedy; `temperature` with several samples, or in distill", at_least=0
    )
    pass_reward: float = setting(1.0, "the least reward that counts as a pass, and that sft imitates", free=True)
    checkpoint_every: int = setting(25, "steps between checkpoints", at_least=1, free=True)
    keep_checkpoints: int = setting(2, "how many of the newest checkpoints stay", at_least=1, free=True)
    retention_gb: float = setting(
        50.0, "in training, disk for episodes; the oldest go first, with a warning", above=0, free=True
    )
    tensorboard: bool = setting(False, "also write the metrics to DIR/tensorboard", free=True)
    wandb: bool = setting(False, "also send the metrics to Weights & Biases", free=True)

    max_lag: int = setting(0, "steps that generation may run ahead of training", at_least=0, free=True)
    workers: int = setting(0, "Ray actors that run episodes; 0 runs them in this process", at_least=0, free=True)
    engines: int = setting(1, "engine replicas, when there are workers", at_least=1, free=True)
    engine: str = setting("embedded", "what generates", choices=("embedded", "vllm"), free=True)
    vllm_urls: str | None = setting(None, "running vLLM servers to use, with commas between them", free=True)
    vllm_python: str | None = setting(None, "the Python that starts vLLM, if it has its own environment", free=True)
    vllm_args: str | None = setting(None, "more flags for each vLLM server that is started", free=True)
    tensor_parallel: int = setting(1, "GPUs for each vLLM server that is started", at_least=1, free=True)
    colocate: bool = setting(False, "vLLM and the trainer take turns on the same GPUs", free=True)
    weight_transfer: str = setting(
        "auto", "to vLLM; auto is lora with lora_rank, else disk", choices=("auto", "disk", "lora", "nccl"), free=True
    )
    ranks: int = setting(0, "Ray actors that train, under FSDP2; 0 trains in this process", at_least=0, free=True)
    endpoint: str | None = setting(None, "for rollout and eval: an OpenAI-compatible base URL that serves the model")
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
        self._check_engines()

    def _check_engines(self) -> None:
        given = [spec.name for spec in fields(Settings) if getattr(self, spec.name) != spec.default]
        for name in given:
            if name in (*_STARTING_VLLM, "vllm_urls", "weight_transfer") and self.engine != "vllm":
                raise ConfigError(f"{name} has no effect without engine='vllm'")
            if name in (*_STARTING_VLLM, "engines", "cache_gb") and self.vllm_urls is not None:
                raise ConfigError(f"{name} has no effect with vllm_urls, whose servers are already running")
        urls = self.vllm_servers
        contradictions = {
            f"vllm_urls needs distinct http or https URLs, not {self.vllm_urls!r:.200}": self.vllm_urls is not None
            and not (len(set(urls)) == len(urls) and all(url.startswith(("http://", "https://")) for url in urls)),
            f"engines={self.engines} needs workers: without them there is one engine, in this process": (
                self.engines > 1 and not self.workers
            ),
            "several vllm_urls need workers: without them there is one engine": len(urls) > 1 and not self.workers,
            "an endpoint does the generating, so it takes no engine='vllm'": self.endpoint and self.engine == "vllm",
            "with colocate, generation and training take turns, so max_lag must be 0": self.colocate and self.max_lag,
            "NCCL cannot send to the GPU that it sends from: with colocate, use weight_transfer disk or lora": (
                self.colocate and self.weight_transfer == "nccl"
            ),
            "weight_transfer='nccl' is for servers that agentrl starts, not for vllm_urls": (
                urls and self.weight_transfer == "nccl"
            ),
            "weight_transfer='lora' needs lora_rank, and a vision tower that is not trained": (
                self.weight_transfer == "lora" and (not self.lora_rank or self.train_vision)
            ),
        }
        _refuse(contradictions)

    @property
    def vllm_servers(self) -> list[str]:
        """The base URL of each. One for an OpenAI client ends in /v1."""
        urls = [] if self.vllm_urls is None else self.vllm_urls.split(",")
        return [url.strip().rstrip("/").removesuffix("/v1") for url in urls]

    @property
    def starts_vllm(self) -> bool:
        return self.engine == "vllm" and not self.vllm_urls

    @property
    def compares_episodes(self) -> bool:
        """Whether an episode's advantage comes from the others of its group."""
        return self.algorithm in RL and self.algorithm not in PPO

    @property
    def evaluation_temperature(self) -> float:
        if self.eval_temperature is not None:
            return self.eval_temperature
        return self.temperature if self.eval_samples > 1 or self.algorithm == "distill" else 0.0

    def check_trainable(self) -> None:
        """Refuses settings that contradict each other, or that would silently do nothing."""
        for spec in fields(Settings):
            only, needs = spec.metadata["only"], spec.metadata["needs"]
            if getattr(self, spec.name) == spec.default:
                continue
            if only and self.algorithm not in only:
                raise ConfigError(f"{spec.name} has no effect in {self.algorithm}, only in {', '.join(only)}")
            if needs and not getattr(self, needs):
                raise ConfigError(f"{spec.name} has no effect without {needs}")
        batch = "data_per_step" if self.algorithm == "sft" else "groups_per_step"
        contradictions = {
            "training needs a temperature above 0 and top_p=1: otherwise samples do not follow the policy, "
            "and the gradient is biased": self.algorithm in SAMPLED and (self.temperature == 0 or self.top_p < 1),
            f"{self.algorithm} compares episodes of one task, so group_size must be at least 2": (
                self.compares_episodes and self.group_size < 2
            ),
            f"updates_per_step cannot exceed {batch}": self.updates_per_step > getattr(self, batch),
            "distill needs a teacher": self.algorithm == "distill" and not self.teacher,
            "greedy samples are all alike: eval_samples needs an eval_temperature above 0": (
                self.eval_samples > 1 and self.eval_temperature == 0
            ),
            "cosine decay needs more steps than warmup_steps": self.schedule == "cosine"
            and self.warmup_steps >= self.steps,
        }
        _refuse(contradictions)


def _refuse(contradictions: Mapping[str, object]) -> None:
    for message, holds in contradictions.items():
        if holds:
            raise ConfigError(message)
