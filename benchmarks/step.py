"""A whole GRPO step beside TRL, on the same model, tasks and compute type. Each side gets a fresh process.

Rewards are random, so neither side can skip a group.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from agentrl.models.hardware import pick_dtype
from benchmarks.workloads import GROUP_SIZE, GROUPS, MODEL, TOOLS, math_tasks, staff_tasks

TURNS, TURN_TOKENS, MATH_TOKENS = 5, 64, 128


def time_agentrl(model: str, tasks: list[dict], staff: bool, device: str, out: str) -> dict:
    import agentrl

    recipe = agentrl.Recipe(
        model=model,
        agent=agentrl.AgentLoop(tools=TOOLS if staff else [], max_turns=TURNS if staff else 1),
        reward=lambda trajectory, task: random.random(),
        tasks=tasks,
        steps=len(tasks) // GROUPS,
        groups_per_step=GROUPS,
        group_size=GROUP_SIZE,
        max_new_tokens=TURN_TOKENS if staff else MATH_TOKENS,
        device=device,
    )
    rows = agentrl.train(recipe, out).metrics
    return {"seconds": [row["step_seconds"] for row in rows], "tokens": sum(row["tokens"] for row in rows)}


def time_trl(model: str, tasks: list[dict], staff: bool, device: str, out: str) -> dict:
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    starts, seconds = [], []

    class Clock(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            starts.append(time.perf_counter())

        def on_step_end(self, *args, **kwargs):
            if device == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - starts[-1])

    # TRL gets the type that is fastest here, no activation checkpointing, and a micro-batch that suits the device.
    dtype, micro_batch = pick_dtype(torch.device(device)), 4 if device == "cpu" else GROUPS * GROUP_SIZE
    config = GRPOConfig(
        output_dir=out,
        use_cpu=device == "cpu",
        bf16=dtype == torch.bfloat16,
        model_init_kwargs={"dtype": dtype},
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=GROUPS * GROUP_SIZE // micro_batch,
        num_generations=GROUP_SIZE,
        max_completion_length=TURNS * TURN_TOKENS if staff else MATH_TOKENS,
        max_tool_calling_iterations=TURNS - 1,
        learning_rate=1e-6,
        max_steps=len(tasks) // GROUPS,
        logging_steps=1,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model=model,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": task["prompt"]}]} for task in tasks]),
        reward_funcs=lambda completions, **_: [random.random() for _ in completions],
        tools=TOOLS if staff else None,
        processing_class=AutoTokenizer.from_pretrained(model),
        callbacks=[Clock()],
    )
    trainer.train()
    return {"seconds": seconds, "tokens": max(row.get("num_tokens", 0) for row in trainer.state.log_history)}


SIDES = {"agentrl": time_agentrl, "trl": time_trl}


def run_side(arguments: argparse.Namespace) -> None:
    staff, count = arguments.workloads == ["staff"], GROUPS * arguments.steps
    tasks = staff_tasks(count, arguments.seed) if staff else math_tasks(count, arguments.seed, arguments.gsm8k)
    with tempfile.TemporaryDirectory() as out:
        result = SIDES[arguments.side](arguments.model, tasks, staff, arguments.device, out)
    print(json.dumps(result | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}))


def compare(workload: str, arguments: argparse.Namespace) -> None:
    from benchmarks.staff_model import staff_model

    model, means = staff_model() if workload == "staff" else MODEL, {}
    for side in SIDES:
        options = [*sys.argv[1:], "--workloads", workload, "--side", side, "--model", str(model)]
        done = subprocess.run([sys.executable, "-m", "benchmarks.step", *options], stdout=subprocess.PIPE, check=True)
        result = json.loads(done.stdout.splitlines()[-1])
        # A GPU's first step also loads its kernels.
        means[side] = statistics.fmean(result["seconds"][arguments.device == "cuda" and arguments.steps > 1 :])
        tokens = result["tokens"] / arguments.steps
        print(
            f"{workload} {side}: {means[side]:.1f} s a step, {tokens:.0f} tokens, {result['peak_gb']:.1f} GB",
            flush=True,
        )
    print(f"{workload}: {means['trl'] / means['agentrl']:.1f}x TRL", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=["staff", "math"], default=["staff", "math"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl; by default it comes from the hub")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print("skipped: there is no CUDA device")
    elif arguments.side:
        run_side(arguments)
    else:
        for workload in arguments.workloads:
            compare(workload, arguments)


if __name__ == "__main__":
    main()
