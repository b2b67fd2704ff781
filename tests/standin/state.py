"""Where each tensor is, and what happens when the host waits for the device."""

import threading
import warnings
import weakref
from enum import Enum

import torch
from torch import Tensor

CUDA = torch.device("cuda", 0)
SYNC_MESSAGE = "called a synchronizing CUDA operation"
"""As torch words it."""


class Place(Enum):
    HOST = "cpu"
    DEVICE = "cuda:0"
    UNDECIDED = "either"
    """Made inside torch "on the device of that tensor", which its C++ takes for the CPU. It goes with any other."""


class _Thread(threading.local):
    graph = None
    """The graph that this thread is recording."""
    in_kernel = False


class _Process:
    sync_mode = 0


thread = _Thread()
process = _Process()
device_storages = weakref.WeakSet()


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    local = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
    return local.untyped_storage()


def place_of(tensor: Tensor) -> Place:
    try:
        return getattr(_storage(tensor), "place", Place.HOST)
    except RuntimeError:  # a layout that has no storage
        return Place.HOST


def on_device(tensor: Tensor) -> bool:
    return place_of(tensor) is Place.DEVICE


def put(tensor: Tensor, place: Place) -> Tensor:
    """Mark the tensor, and so all views of it."""
    storage = _storage(tensor)
    if getattr(storage, "place", Place.HOST) is not place and storage.device.type == "cpu":
        storage.place = place
        (device_storages.add if place is Place.DEVICE else device_storages.discard)(storage)
    return tensor


def sync(cause: str) -> None:
    """The host would wait here until the device has done all that it was given."""
    if thread.in_kernel:
        return
    if thread.graph:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
    if process.sync_mode == 2:
        raise RuntimeError(f"{SYNC_MESSAGE} ({cause})")
    if process.sync_mode == 1:
        warnings.warn(f"{SYNC_MESSAGE} ({cause})", stacklevel=1)


def transfer(cause: str, non_blocking: bool) -> None:
    """A copy between host and device. A graph cannot hold one, whether it waits or not."""
    if thread.graph or not non_blocking:
        sync(cause)
