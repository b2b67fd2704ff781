"""Where a model runs, in which type, and on which thread."""

import asyncio
import ctypes
import mmap
import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

from agentrl.errors import ConfigError

T = TypeVar("T")

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = 1, -1, -4, -8  # from glibc's malloc.h
KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
"""oneDNN keeps a kernel for each shape. Few shapes recur here, and its usual 1,024 take hundreds of megabytes."""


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
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors. Otherwise each large one is mapped afresh and pays a fault per page."""
    for name in KERNEL_CACHES:
        os.environ.setdefault(name, "96")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        mallopt = libc.mallopt
        mallopt(M_TRIM_THRESHOLD, -1)
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_ARENA_MAX, 1)  # only the main arena can hold blocks over 64 MB
        mallopt(M_MXFAST, 0)  # small free blocks must merge, or they wall in the large ones
        # The heap to come is marked for huge pages. It costs no memory until it is used.
        size = ctypes.c_size_t(os.sysconf("SC_PHYS_PAGES") // 4 * mmap.PAGESIZE)
        libc.valloc.restype = ctypes.c_void_p
        if block := ctypes.c_void_p(libc.valloc(size)):
            libc.madvise(block, size, mmap.MADV_HUGEPAGE)
            libc.free(block)


class ComputeThread:
    """Runs torch work off the event loop, one job at a time.

    Every thread that calls torch gets an OpenMP team of its own, and idle teams slow the busy one. So an engine and a
    trainer that take turns share one of these.
    """

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            keep_freed_memory()  # before the thread exists, or it gets an arena of its own
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="agentrl-compute")

    async def run(self, job: Callable[..., T], *args: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, job, *args)

    def call(self, job: Callable[[], T]) -> T:
        return self._executor.submit(job).result()

    def close(self) -> None:
        self._executor.shutdown()
