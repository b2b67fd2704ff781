"""A whole GRPO step beside TRL, on the same model, tasks and compute type. Each side gets a fresh process.

Rewards are random, so neither side can skip a group.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from agentrl.models.hardware import pick_dtype
from agentrl.models.pretrained import model_skeleton
from benchmarks.limits import Machine, distinct_depths, forward_operations
from benchmarks.workloads import GROUP_SIZE, GROUPS, MODEL, TOOLS, math_tasks, staff_tasks

TURNS, TURN_TOKENS, MATH_TOKENS = 5, 64, 128
TUNED_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_MAX_": "0"}


def time_agentrl(model: str, tasks: list[dict], staff: bool, device: str, out: str) -> dict:
    import agentrl
    from agentrl.store import read_episodes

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
    rows, episodes = agentrl.train(recipe, out).metrics, list(read_episodes(Path(out, "store")))
    steps = [[each.trajectory for each in episodes if each.tags["step"] == row["step"]] for row in rows]
    skeleton = model_skeleton(model)
    return {
        "seconds": [row["step_seconds"] for row in rows],
        "tokens": sum(row["tokens"] for row in rows),
        "update": [row["seconds/update"] for row in rows],
        "distinct": [len(distinct_depths(step)) for step in steps],
        "passes": [max(sum(sum(s.mask) for s in each.segments) for each in step) for step in steps],
        "operations": [forward_operations(skeleton, (s for each in step for s in each.segments)) for step in steps],
        "parameters": skeleton.num_parameters(),
    }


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
        shuffle_dataset=False,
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
    # Not `ru_maxrss`, which starts at the peak of the parent: that may have trained the `staff` model.
    peak_kb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(json.dumps(result | {"peak_gb": peak_kb * 1024 / 1e9}))


def compare(workload: str, arguments: argparse.Namespace) -> None:
    from benchmarks.staff_model import staff_model

    model = staff_model(arguments.model) if workload == "staff" else arguments.model

    def mean(values: list[float]) -> float:
        """A GPU's first step also loads its kernels."""
        return statistics.fmean(values[arguments.device == "cuda" and arguments.steps > 1 :])

    def run(name: str, side: str, variables: dict[str, str]) -> dict:
        options = [*sys.argv[1:], "--workloads", workload, "--side", side, "--model", str(model)]
        command = [sys.executable, "-m", "benchmarks.step", *options]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=os.environ | variables)
        result = json.loads(done.stdout.splitlines()[-1])
        seconds, tokens = mean(result["seconds"]), result["tokens"] / arguments.steps
        ratio = f": agentrl is {seconds / mean(own['seconds']):.1f}x" if side == "trl" else ""
        each, peak = ", ".join(f"{step:.1f}" for step in result["seconds"]), result["peak_gb"]
        print(f"{workload}, {name}: {seconds:.1f} s a step ({each}), {tokens:.0f} tokens, {peak:.2f} GB{ratio}")
        return result

    own, machine = run("agentrl", "agentrl", {}), Machine.measure(torch.device(arguments.device))
    operations = mean(own["operations"])
    least = machine.step_seconds(operations, mean(own["passes"]), own["parameters"])
    share = 3 * operations / mean(own["update"]) / machine.flops
    print(f"{machine}\n{workload}, limit: {least:.1f} s for {mean(own['distinct']):.0f} distinct tokens")
    print(f"{workload}, update: {mean(own['update']):.1f} s, {share:.0%} of the matrix rate", flush=True)
    if not arguments.alone:
        run("TRL", "trl", {})
        if arguments.device == "cpu":
            run("TRL with a tuned allocator", "trl", TUNED_ALLOCATOR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=["staff", "math"], default=["staff", "math"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl; by default it comes from the hub")
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder; `staff` first teaches it the tools")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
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
