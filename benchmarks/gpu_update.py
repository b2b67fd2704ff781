"""One model's update on `long`, on a GPU, beside TRL's forward and backward pass. benchmarks/gpu.py runs this."""

import argparse
import gc
import math
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self
from unittest.mock import patch

import numpy as np
import torch
import transformers

from agentrl import Recipe
from agentrl.models.policy import Policy
from agentrl.models.process import tuned_for
from agentrl.planning.estimate import Estimate
from agentrl.planning.hardware import Hardware
from agentrl.planning.search import Planner
from agentrl.trainers.backend import Batch, Needs
from agentrl.trainers.losses import Objective
from agentrl.trainers.torch.backend import TorchBackend
from agentrl.trajectory import Segment
from benchmarks.limits import distinct_depths
from benchmarks.long import VOCABULARY, long_episodes
from tests.real_configs import REAL_CONFIGS
from tests.standin import standin_cuda

GPU = torch.device("cuda", 0)
PLANNED = ("token_budget", "activation_checkpointing", "offload_optimizer")
NOT_IN_AN_UPDATE = ("engine's", "more while loading")
SIZES = [(2, 4), (1, 4), (1, 2), (1, 1)]
"""Tasks, and episodes of each. The first is `long`."""
PASSES_SECONDS = 25
"""If the passes would take longer, as with recurrent layers that have no kernel, a smaller size is timed."""
TRL_SECONDS = 8
"""TRL is timed on a sample of the rows for this long, and the time is scaled to all of them by their FLOPs."""
SHALLOW = {"num_hidden_layers": 4, "vocab_size": VOCABULARY}
"""A model like this needs the same kernels."""
TINY = SHALLOW | {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "linear_key_head_dim": 8}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_value_head_dim": 8}
TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


@dataclass(frozen=True, kw_only=True)
class Flops:
    """Of a forward and backward pass. Recomputing is not counted, and nor are the scans of recurrent layers."""

    per_token: int
    per_sampled_token: int
    per_pair: int
    """Of a token and one that it attends to."""

    @classmethod
    def of(cls, model: Any) -> Self:
        config = model.config
        attending = config.layer_types.count("full_attention")
        return cls(
            per_token=6 * model.num_parameters(exclude_embeddings=True),  # the head is tied to the embeddings
            per_sampled_token=6 * config.vocab_size * config.hidden_size,
            per_pair=12 * attending * config.num_attention_heads * config.head_dim,
        )

    def of_tree(self, segments: list[Segment]) -> float:
        """With each shared token computed once."""
        return self._total(distinct_depths([SimpleNamespace(segments=segments)]), segments)

    def of_rows(self, segments: list[Segment]) -> float:
        return self._total(np.concatenate([np.arange(len(each.ids)) for each in segments]), segments)

    def _total(self, depths: np.ndarray, segments: list[Segment]) -> float:
        attention = self.per_pair * float(depths.sum())
        return self.per_token * len(depths) + attention + self.per_sampled_token * sampled_tokens(segments)


def sampled_tokens(segments: list[Segment]) -> int:
    return sum(sum(segment.mask) for segment in segments)


def workload(**sizes: int) -> list[Segment]:
    return [segment for episode in long_episodes(**sizes) for segment in episode]


def config_of(name: str, changes: dict[str, int]) -> Any:
    config = REAL_CONFIGS[name]()
    config.update(changes)
    config.layer_types = config.layer_types[: config.num_hidden_layers]
    return config


def random_model(config: Any, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with GPU:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def seconds_of(job: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    job()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def plan_for(config: Any, longest: int) -> Estimate:
    """What a run would choose on this GPU, which it shares with the embedded engine."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        recipe = Recipe(model=folder, device=str(GPU), max_tokens=longest)
        return Planner.of(recipe, Needs(), Hardware.found(recipe)).choose()


def update(backend: TorchBackend, segments: list[Segment]) -> None:
    """GRPO's, with every advantage 1."""
    zeros = torch.zeros(sampled_tokens(segments))
    columns = {"advantages": zeros + 1, "sampler_logprobs": zeros - 12, "sequences": zeros.long(), "supplied": zeros}
    metrics = backend.update(Batch(segments=segments, columns=columns, weights=zeros + 1 / len(zeros)), Objective())
    if metrics["skipped_updates"]:
        raise RuntimeError(f"the gradient is not finite: {metrics}")


def warmed_up(config: Any, plan: Estimate, segments: list[Segment]) -> TorchBackend:
    """A backend that has compiled its kernels and made its optimizer's state."""
    backend = TorchBackend.of(Policy.adopt(random_model(config, torch.float32)), plan.settings, Needs())
    update(backend, segments)
    return backend


def size_that_fits(backend: TorchBackend, sample: list[Segment]) -> tuple[int, int]:
    """Judged by the passes over a sample."""
    with patch.object(backend.optimizer, "step"):
        seconds = seconds_of(lambda: update(backend, sample))
    flops = Flops.of(backend.policy.model)
    episode_seconds = seconds * flops.of_tree(workload(tasks=1, episodes=1)) / flops.of_tree(sample)
    return next((size for size in SIZES if math.prod(size) * episode_seconds <= PASSES_SECONDS), SIZES[-1])


def time_agentrl(backend: TorchBackend, plan: Estimate, segments: list[Segment], peak: float) -> float:
    """Prints its figures, and returns the seconds of its passes."""
    steps = []
    step = backend.optimizer.step
    backend.optimizer.step = lambda share: steps.append(seconds_of(lambda: step(share)))
    torch.cuda.reset_peak_memory_stats()
    whole = seconds_of(lambda: update(backend, segments))
    passes = whole - sum(steps)
    flops = Flops.of(backend.policy.model).of_tree(segments)
    planned = sum(size for part, size in plan.usages[0].parts.items() if not part.startswith(NOT_IN_AN_UPDATE))
    chosen = (f"{name}={vars(plan.settings)[name]}" for name in PLANNED)
    print(f"  plan     {', '.join(chosen)}")
    print(f"  update   {whole:.2f} s, {flops / whole / peak:.0%} of peak")
    print(f"  passes   {passes:.2f} s, {flops / passes / peak:.0%} of peak (the update without the optimizer's step)")
    print(f"  memory   {torch.cuda.max_memory_allocated() / 1e9:.1f} GB at its peak; the plan says {planned / 1e9:.1f}")
    return passes


def trl_pass(model: Any, segment: Segment) -> None:
    """The call that GRPOTrainer makes for a micro-batch of one row. Each turn is a row, since its history differs."""
    ids = torch.tensor([segment.ids], device=GPU)
    labels = ids.masked_fill(torch.tensor([segment.mask], device=GPU) == 0, -100)
    outputs = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels, fused_lm_head=True)
    outputs.log_probs.sum().backward()


def trl_seconds(model: Any, segments: list[Segment]) -> tuple[float, int]:
    """The estimate for all rows, and how many were timed."""
    trl_pass(model, max(segments, key=lambda each: len(each.ids)))  # it compiles, and shows that the longest fits
    timed = []
    seconds = 0.0
    for segment in random.Random(0).sample(segments, len(segments)):
        seconds += seconds_of(lambda segment=segment: trl_pass(model, segment))
        timed.append(segment)
        if seconds > TRL_SECONDS:
            break
    flops = Flops.of(model)
    return seconds * flops.of_rows(segments) / flops.of_rows(timed), len(timed)


def compare_with_trl(config: Any, segments: list[Segment], own_seconds: float) -> str:
    """TRL gets bfloat16 weights and no optimizer, and recomputes activations only if it must.

    Its recurrent layers take the same scans as ours, which stay in place for the whole process.
    """
    try:
        from trl.trainer.utils import add_fused_lm_head
    except ImportError as error:
        return f"not timed, since it is missing: {error}"
    model = random_model(config, torch.bfloat16).train()
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    for how in ("", ", recomputing activations"):
        free_memory()
        try:
            seconds, rows = trl_seconds(model, segments)
        except torch.OutOfMemoryError:
            model.gradient_checkpointing_enable()
        else:
            sample = f"scaled from {rows} of {len(segments)} rows{how}"
            return f"{seconds:.2f} s for its passes ({sample}): {seconds / own_seconds:.1f} times agentrl's"
    return "ran out of memory on one row, even when recomputing activations"


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def measure(options: argparse.Namespace) -> None:
    changes = TINY if options.rehearse else SHALLOW if options.compile_only else {}
    turns = {"turns": 1} if options.rehearse else {}
    sample = workload(tasks=1, episodes=2, turns=1 if options.rehearse else 7)  # more than one piece
    config = config_of(options.model, changes)
    plan = plan_for(config, len(workload(tasks=1, episodes=1)[-1].ids))
    backend = warmed_up(config, plan, sample)
    if options.compile_only:
        return
    tasks, episodes = size_that_fits(backend, sample)
    segments = workload(tasks=tasks, episodes=episodes, **turns)
    print(f"{options.model} on {torch.cuda.get_device_name()}, taking its peak as {options.peak_tflops:.0f} TFLOP/s")
    print(f"  with     torch {torch.__version__}, transformers {transformers.__version__}")
    print(
        f"  work     {tasks * episodes} of the {math.prod(SIZES[0])} episodes of `long`, {len(segments)} turns in all"
    )
    passes = time_agentrl(backend, plan, segments, options.peak_tflops * 1e12)
    del backend
    free_memory()
    print(f"  TRL      {compare_with_trl(config_of(options.model, changes), segments, passes)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=REAL_CONFIGS)
    parser.add_argument("--peak-tflops", type=float, required=True)
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    with standin_cuda() if options.rehearse else nullcontext(), tuned_for(GPU):
        measure(options)


if __name__ == "__main__":
    main()
