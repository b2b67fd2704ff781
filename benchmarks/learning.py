"""Every algorithm on a real model: the table and the plot of docs/algorithms.md. Finished runs are reused."""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

CALCULATOR = "calculator --steps 14"
RUNS = {
    "grpo": CALCULATOR,
    "lora": f"{CALCULATOR} --lora-rank 16 --learning-rate 4e-4",
    "ppo": f"{CALCULATOR} --algorithm ppo",
    "sentiment": "examples/sentiment_ppo.py",
    "dapo": f"{CALCULATOR} --algorithm dapo --refill-rounds 1",
    "replay": f"{CALCULATOR} --replay-steps 3 --replay-groups 1",
    "dr_grpo": f"{CALCULATOR} --algorithm dr_grpo",
    "gspo": f"{CALCULATOR} --algorithm gspo --updates-per-step 2",
    "cispo": f"{CALCULATOR} --algorithm cispo --updates-per-step 2",
    "rloo": f"{CALCULATOR} --algorithm rloo",
    "stragglers": "benchmarks/slow_calculator.py",
    "sft": "calculator --steps 4 --algorithm sft --data runs/learning/grpo --eval-data runs/learning/held-out",
    "distill": "calculator --steps 4 --algorithm distill --teacher runs/learning/grpo/model",
}
FOLDER = Path("runs/learning")


def agentrl(command: str) -> None:
    subprocess.run([sys.executable, "-m", "agentrl", *shlex.split(command)], check=True)


def metrics(name: str) -> list[dict]:
    if not (FOLDER / name / "model").exists():
        if name == "sft":  # what the GRPO model does on the held-out problems
            agentrl(f"eval calculator --model {FOLDER}/grpo/model --out {FOLDER}/held-out")
        agentrl(f"train {RUNS[name]} --out {FOLDER / name}")
    return [json.loads(line) for line in (FOLDER / name / "metrics.jsonl").read_text().splitlines()]


def plot(runs: dict[str, list[dict]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    calculator, sentiment = figure.subplots(1, 2, width_ratios=[2, 1], sharey=True)
    for name, rows in runs.items():
        points = [(row["step"], row["reward"]) for row in rows if row.get("reward") is not None]
        if points:
            (sentiment if name == "sentiment" else calculator).plot(*zip(*points, strict=True), label=name)
    calculator.set(title="calculator", xlabel="step", ylabel="training reward")
    sentiment.set(title="sentiment, with ppo", xlabel="step")
    calculator.legend(ncols=2, frameon=False, fontsize="small")
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--plot", type=Path, default=FOLDER / "learning.png")
    arguments = parser.parse_args()
    runs = {name: metrics(name) for name in arguments.names}
    for name, (first, *_, last) in runs.items():
        changes = (f"{first[k]:.2f} → {last[k]:.2f}" if k in last else "" for k in ("eval_reward", "eval_loss"))
        print(f"| {name} | `{RUNS[name]}` | {' | '.join(changes)} |")
    plot(runs, arguments.plot)


if __name__ == "__main__":
    main()
