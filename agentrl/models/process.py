"""Everything that agentrl changes about its whole process. Only commands and actors call this."""

import ctypes
import mmap
import os
import platform
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from transformers.utils import logging

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = 1, -1, -4, -8  # from glibc's malloc.h
KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
"""oneDNN keeps a kernel for each shape. Few shapes recur here, and its usual 1,024 take hundreds of megabytes."""

_loop = threading.local()
_tuned_runs: list[torch.device] = []
_undo_tuning = ExitStack()


@contextmanager
def tuned_for(device: torch.device) -> Iterator[None]:
    """Tune the process for a run. When the last run ends, all is undone but the allocator's settings.

    Enter it before any compute thread exists, or that gets a heap of its own.
    """
    _tuned_runs.append(device)
    try:
        _tune(device)
        yield
    finally:
        _tuned_runs.remove(device)
        if not _tuned_runs:
            _undo_tuning.close()


def tune_actor(device: torch.device) -> None:
    """Tune a process that is agentrl's own, for good."""
    logging.disable_progress_bar()
    _tune(device)


@contextmanager
def default_variables(defaults: Mapping[str, str]) -> Iterator[None]:
    """Within the block, set those of these environment variables that the user has not set."""
    missing = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            os.environ.pop(name, None)


@contextmanager
def serial_loop() -> Iterator[int]:
    """Leave this thread, the event loop's, one torch thread, and give the number that it had. Runs may overlap.

    A single parallel operation here would start a second OpenMP team, and with more threads than cores, those of the
    busy team go to sleep after every operation.
    """
    state = vars(_loop)
    if not state.get("runs"):
        state.update(runs=0, threads=torch.get_num_threads())
    state["runs"] += 1
    torch.set_num_threads(1)
    try:
        yield state["threads"]
    finally:
        state["runs"] -= 1
        if not state["runs"]:
            torch.set_num_threads(state["threads"])


def _tune(device: torch.device) -> None:
    if device.type == "cpu":
        _undo_tuning.enter_context(default_variables(dict.fromkeys(KERNEL_CACHES, "96")))
        _keep_freed_memory()
    elif torch.backends.cuda.cudnn_sdp_enabled():
        # cuDNN's attention plans anew for every shape, which takes far longer than a pass, and most shapes are new.
        torch.backends.cuda.enable_cudnn_sdp(False)
        _undo_tuning.callback(torch.backends.cuda.enable_cudnn_sdp, True)


@cache
def _keep_freed_memory() -> None:
    """Have glibc reuse freed tensors. Otherwise each large one is mapped afresh and pays a fault per page."""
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
