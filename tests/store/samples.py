"""Rows and episodes for the store's tests."""

import psutil
import torch
from tensordict import TensorDict

from agentrl.store import LocalStore
from agentrl.trajectory import Image, PlacedImage, Segment, StopReason, Trajectory, Turn


def names(count, prefix="k"):
    return [f"{prefix}{index}" for index in range(count)]


def dense(**columns):
    columns = {name: torch.as_tensor(column) for name, column in columns.items()}
    return TensorDict(columns, batch_size=len(next(iter(columns.values()))))


def ragged(**columns):
    return dense(**{name: torch.nested.as_nested_tensor(rows, layout=torch.jagged) for name, rows in columns.items()})


def listed(column):
    return [row.tolist() for row in column.unbind()]


def picture(seed, side=64):
    pixels = torch.rand(1, 3, side, side, generator=torch.Generator().manual_seed(seed))
    return Image(digest=f"picture{seed}", inputs={"pixel_values": pixels, "grid": torch.tensor([[1, side, side]])})


def trajectory(tokens=6, image=None, url=None, reward=None):
    sampled = tokens - 3
    first = Segment(
        ids=list(range(tokens)),
        mask=[0] * 3 + [1] * sampled,
        logprobs=[0.0] * 3 + [-0.1] * sampled,
        versions=[-1] * 3 + [7] * sampled,
        temperatures=[1.0] * 3 + [0.7] * sampled,
        images=[PlacedImage(start=1, end=3, image=image)] if image else [],
    )
    second = Segment(ids=[200_000, 9], mask=[0, 1], logprobs=[0.0, -2.5], versions=[-1, 8], temperatures=[1.0, 0.7])
    question = [{"type": "image_url", "image_url": {"url": url}}] if url else "What is \ud800 é?"
    return Trajectory(
        messages=[{"role": "user", "content": question}, {"role": "assistant", "content": "4"}],
        segments=[first, second],
        turns=[Turn(segment=0, start=3, end=tokens, reward=0.5), Turn(segment=1, start=1, end=2)],
        stop_reason=StopReason.MAX_TURNS,
        reward=reward,
        counters={"forks": 1},
    )


def disk_use(folder, pattern="*"):
    return sum(path.stat().st_size for path in folder.glob(pattern))


def in_shards(store, function):
    """Run a function of the `Shard` in each shard's process."""
    if isinstance(store, LocalStore):
        return [function(store._shard)]
    import ray

    return ray.get([actor.__ray_call__.remote(function) for actor in store._actors])


def shard_processes(store):
    return [psutil.Process(pid) for pid in in_shards(store, lambda _: __import__("os").getpid())]
