"""`torch.cuda`, for one H100. All work is done at once, so streams have nothing to order."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from tests.standin.graphs import Graph, recording
from tests.standin.state import CUDA, device_storages, process, thread

PROPERTIES = SimpleNamespace(
    name="a stand-in H100",
    uuid="stand-in",
    total_memory=85 * 10**9,
    major=9,
    minor=0,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)
SYNC_MODES = {"default": 0, "warn": 1, "error": 2}


class Stream:
    device = CUDA

    def __init__(self, device=None) -> None:
        pass

    def wait_stream(self, other) -> None:
        pass


def install(patch: pytest.MonkeyPatch) -> None:
    constants = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": True,
        "get_device_properties": PROPERTIES,
        "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
        "get_device_name": PROPERTIES.name,
        "max_memory_allocated": math.nan,  # it is not tracked
        "reset_peak_memory_stats": None,
        "current_stream": Stream(),
        "stream": nullcontext(),
        "device": nullcontext(),
    } | dict.fromkeys(["set_device", "synchronize", "empty_cache", "ipc_collect", "graph_pool_handle"])
    for name, value in constants.items():
        patch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    replacements = {
        "Stream": Stream,
        "CUDAGraph": Graph,
        "graph": recording,
        "is_current_stream_capturing": lambda: thread.graph is not None,
        "memory_allocated": lambda device=None: sum(storage.nbytes() for storage in list(device_storages)),
        "get_sync_debug_mode": lambda: process.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(process, "sync_mode", SYNC_MODES.get(mode, mode)),
    }
    for name, replacement in replacements.items():
        patch.setattr(torch.cuda, name, replacement)
    patch.setattr(process, "sync_mode", 0)
