"""The update on long episodes that fork at every turn, for a dense and a hybrid model of about 11M parameters.

python benchmarks/long.py [--against OLDER_CHECKOUT]      time, and computed tokens over distinct ones
python benchmarks/long.py --memory                        peak memory of one episode, from 8k to 64k tokens

Each measurement runs in a process of its own.
"""

import argparse
import json
import operator
import os
import random
import resource
import subprocess
import sys
import time
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import torch
import transformers

from agentrl.models.policy import Policy
from agentrl.settings import Settings
from agentrl.trainers.backend import Batch
from agentrl.trajectory import Segment

VOCABULARY = 12288
PROMPT, REASONING, ANSWER, OBSERVATION = 2000, 150, 50, 300
SIZES = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 6}
SIZES |= {"num_key_value_heads": 2, "head_dim": 64, "vocab_size": VOCABULARY, "tie_word_embeddings": True}
DELTA = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4}


def long_model(kind: str) -> Any:
    """A random `dense` Qwen3, or a `hybrid` Qwen3.5, in which one layer of four has attention."""
    config = transformers.Qwen3Config(**SIZES) if kind == "dense" else transformers.Qwen3_5TextConfig(**SIZES, **DELTA)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def long_episodes(tasks: int = 2, episodes: int = 4, turns: int = 30, seed: int = 0) -> list[list[Segment]]:
    """Each episode's segments. The template drops a reply's reasoning, so every turn begins another."""
    rng = random.Random(seed)
    found = []
    for _ in range(tasks):
        prompt = _words(rng, PROMPT)
        for _ in range(episodes):
            context = prompt
            found.append([])
            for _ in range(turns):
                reply = _words(rng, REASONING + ANSWER)
                found[-1].append(_segment(context + reply, [0] * len(context) + [1] * len(reply)))
                context = context + reply[REASONING:] + _words(rng, OBSERVATION)
    return found


def unforked_episode(length: int) -> Segment:
    """One sequence of such turns, with the reasoning kept."""
    turn = REASONING + ANSWER + OBSERVATION
    mask = [int(depth >= PROMPT and (length - 1 - depth) % turn < REASONING + ANSWER) for depth in range(length)]
    return _segment(_words(random.Random(0), length), mask)


def distinct_tokens(segments: list[Segment]) -> int:
    """Of those that predict a sampled one. The count is independent of the trainer's tree."""
    rows = sorted(segment.ids[:-1] for segment in segments)
    shared = sum(sum(takewhile(bool, map(operator.eq, *pair))) for pair in pairwise(rows))
    return sum(map(len, rows)) - shared


def _words(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(VOCABULARY), k=count)


def _segment(ids: list[int], mask: list[int]) -> Segment:
    count = len(ids)
    return Segment(ids=ids, mask=mask, logprobs=[0.0] * count, versions=[0] * count, temperatures=[1.0] * count)


def _backend(kind: str, settings: Settings, older: bool) -> Any:
    """The backend of whichever checkout is on the path, in a process that is tuned as a run would tune it."""
    device = torch.device("cpu")
    if older:
        from agentrl.trainers.torch_backend import TorchBackend as Older

        from agentrl.models.hardware import keep_freed_memory, pick_dtype

        keep_freed_memory()
        return Older.of(Policy.adopt(long_model(kind)), pick_dtype(device, settings.dtype), settings)
    from agentrl.models.process import tune_actor
    from agentrl.trainers.backend import Needs
    from agentrl.trainers.torch.backend import TorchBackend

    tune_actor(device)
    return TorchBackend.of(Policy.adopt(long_model(kind)), settings, Needs())


def _update(backend: Any, segments: list[Segment]) -> dict[str, float]:
    count = sum(sum(segment.mask) for segment in segments)
    batch = Batch(segments=segments, columns={}, weights=torch.full([count], 1 / count))
    return backend.update(batch, lambda logprobs, _: (-logprobs, {}))


def measure(job: dict[str, Any]) -> dict[str, float]:
    transformers.logging.set_verbosity_error()
    backend = _backend(
        job["kind"], Settings(device="cpu", dtype=job["dtype"], token_budget=job["budget"]), job["older"]
    )
    if job["length"]:
        segments = [unforked_episode(job["length"])]
    else:
        segments = [each for episode in long_episodes(job["tasks"], job["episodes"], job["turns"]) for each in episode]
    _update(backend, [_segment([1] * 300, [0] + [1] * 299)])
    start = time.perf_counter(), time.process_time()
    metrics = _update(backend, segments)
    config = backend.policy.model.config
    layers = config.layer_types.count("full_attention")
    cache_per_token = 2 * layers * config.num_key_value_heads * config.head_dim * backend.dtype.itemsize
    return metrics | {
        "seconds": time.perf_counter() - start[0],
        "cpu_seconds": time.process_time() - start[1],
        "distinct": distinct_tokens(segments),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        "cache_mb": job["length"] * cache_per_token / 1e6,
    }


def _in_a_process(options: argparse.Namespace, kind: str, older: bool = False, length: int = 0) -> dict[str, float]:
    job = vars(options) | {"kind": kind, "older": older, "length": length}
    checkout = options.against if older else str(Path(__file__).parents[1])
    command = [sys.executable, __file__, "--job", json.dumps(job)]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": checkout})
    return json.loads(output.splitlines()[-1])


def compare_updates(options: argparse.Namespace, kind: str) -> None:
    results = {"this": _in_a_process(options, kind)}
    if options.against:
        results["older"] = _in_a_process(options, kind, older=True)
    for name, found in results.items():
        print(
            f"{kind}, {name} checkout: {found['seconds']:.1f} s ({found['cpu_seconds']:.1f} CPU-s), computed "
            f"{found['computed_tokens'] / found['distinct']:.3f} times the {found['distinct']} distinct tokens, "
            f"gradient norm {found['grad_norm']:.5f}, peak {found['peak_mb']:.0f} MB",
            flush=True,
        )
    if options.against:
        print(f"{kind}: {results['older']['seconds'] / results['this']['seconds']:.1f} times as fast")


def compare_memory(options: argparse.Namespace, kind: str) -> None:
    first = None
    for length in options.lengths:
        found = _in_a_process(options, kind, length=length)
        line = f"{kind}, {length} tokens: peak {found['peak_mb']:.0f} MB, of which the cache is {found['cache_mb']:.0f}"
        if first:
            growth = (found["peak_mb"] - first["peak_mb"]) / (found["cache_mb"] - first["cache_mb"])
            line += f"; grew by {growth:.2f} times the added cache"
        first = first or found
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kinds", nargs="+", default=["dense", "hybrid"], choices=["dense", "hybrid"])
    parser.add_argument("--against", help="a checkout of version 0.1, whose update is timed too")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--lengths", nargs="+", type=int, default=[8000, 64000])
    parser.add_argument("--dtype", default="auto")
    for name, default in {"budget": None, "tasks": 2, "episodes": 4, "turns": 30}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(measure(options.job)))
        return
    for kind in options.kinds:
        (compare_memory if options.memory else compare_updates)(options, kind)


if __name__ == "__main__":
    main()
