"""What each rank holds, and how long a group takes to move its state: python benchmarks/ranks.py [MODEL] [RANKS]"""

import asyncio
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch

from agentrl.cluster import ray_cluster
from agentrl.models.hardware import ComputeThread
from agentrl.models.layerwise_loading import load_large
from agentrl.settings import Settings
from agentrl.trainers.backend import Batch, Needs
from agentrl.trainers.torch.rank_group import RankGroup
from agentrl.trainers.torch.rank_learner import RankLearner
from agentrl.trajectory import Segment


def private_mb() -> float:
    """Memory that is this process's alone: pages mapped from a file are shared. Linux only."""
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1e3


def timed(label: str, work: Callable[[], object]) -> None:
    start = time.perf_counter()
    work()
    print(f"{label}: {time.perf_counter() - start:.2f} s")


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", ranks: str = "2") -> None:
    before, policy = private_mb(), load_large(model, torch.device("cpu"))
    print(
        f"{policy.model.num_parameters() / 1e6:.0f}M parameters; loading keeps {private_mb() - before:.0f} MB private"
    )
    segment = Segment(ids=[*range(32)], mask=[0] + [1] * 31).fill()
    batch = Batch(segments=[segment], columns={}, weights=torch.ones(31))  # for each rank
    places = [{"num_gpus": int(torch.cuda.is_available())}] * int(ranks)
    with (
        ray_cluster(),
        tempfile.TemporaryDirectory() as folder,
        closing(RankGroup.start(places, threads=torch.get_num_threads())) as group,
    ):
        group.load_model(model, Settings(), Needs())
        learner = RankLearner(group, ComputeThread())
        timed("start", group.ready)
        print("MB of masters:", group.run(lambda backend: sum(m.nbytes for m in backend.masters.values()) // 10**6))
        timed(
            "an update", lambda: group.run(lambda backend: backend.update(batch, lambda logprobs, _: (-logprobs, {})))
        )
        timed(
            "gather for an engine", lambda: asyncio.run(learner.weights()).send(lambda tensors: sum(1 for _ in tensors))
        )
        timed("save", lambda: learner.start_save(Path(folder))())
        timed("load", lambda: asyncio.run(learner.load(Path(folder))))
        timed("offload", lambda: asyncio.run(learner.offload()))
        timed("reload", lambda: group.run(lambda backend: backend.reload()))


if __name__ == "__main__":
    main(*sys.argv[1:])
