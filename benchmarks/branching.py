"""Does branching reach GRPO's held-out reward on half of its sampled tokens? The table of docs/branching.md.

Finished runs are reused.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import agentrl

CREDIT = {"turn_credit": True, "turn_discount": 0.5}
# All but the first sample about half of its tokens, in as many steps.
METHODS = {
    "grpo": {},
    "branches": {"group_size": 10, "branches": 5, **CREDIT},
    "grpo-half": {"group_size": 8},
    "credit-half": {"group_size": 8, **CREDIT},
}


def metrics(method: str, seed: int, folder: Path) -> list[dict]:
    file = folder / f"{method}-{seed}.json"
    if not file.exists():
        with tempfile.TemporaryDirectory(dir=folder) as out:
            run = agentrl.train(agentrl.Recipe.load("maze"), out, seed=seed, **METHODS[method])
        file.write_text(json.dumps(run.metrics))
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/branching"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    by_seed = [
        {method: metrics(method, seed, arguments.out) for method in arguments.methods}
        for seed in range(arguments.seeds)
    ]
    print("| Method | Sampled tokens | Held-out reward | By seed |")
    for method in arguments.methods:
        tokens = statistics.fmean(sum(row.get("sampled_tokens", 0) for row in runs[method]) for runs in by_seed)
        rewards = [runs[method][-1]["eval_reward"] for runs in by_seed]
        each = ", ".join(f"{reward:.2f}" for reward in rewards)
        print(f"| `{method}` | {tokens:,.0f} | {statistics.fmean(rewards):.2f} | {each} |")


if __name__ == "__main__":
    main()
