"""Where a model runs, in which type, and on which thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from agentrl.errors import ConfigError

T = TypeVar("T")


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}") from error
    if device.type != "cpu" and not (device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()):
        raise ConfigError(f"there is no device {name!r}: torch sees {torch.cuda.device_count()} CUDA devices")
    return device


def pick_dtype(device: torch.device, name: str = "auto") -> torch.dtype:
    """bfloat16 only where the hardware multiplies it natively: emulated, it is several times slower than float32."""
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_tile"))
    return torch.bfloat16 if native else torch.float32


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A list, an array or a host tensor, on the device. A plain copy would first wait for all the work queued there."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


class ComputeThread:
    """Runs torch work off the event loop, one job at a time.

    Every thread that calls torch gets an OpenMP team of its own, and idle teams slow the busy one. So an engine and a
    trainer that take turns share one of these.
    """

    def __init__(self, threads: int | None = None) -> None:
        """`threads` is how many torch may use on it."""
        self.threads = threads
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="agentrl-compute")
        if threads:
            self.call(torch.get_num_threads)  # a thread's first use of torch resets its count to the process's
            self.call(lambda: torch.set_num_threads(threads))

    async def run(self, job: Callable[..., T], *args: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, job, *args)

    def call(self, job: Callable[[], T]) -> T:
        return self._executor.submit(job).result()

    def close(self) -> None:
        self._executor.shutdown()
