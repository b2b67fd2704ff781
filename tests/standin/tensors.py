"""The Python calls that make tensors on a device, move them, and say where they are."""

import sys
from functools import wraps

import pytest
import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from tests.standin.state import CUDA, Place, on_device, place_of, put, sync, transfer

BASE = torch._C.TensorBase
FROM_NOTHING = (
    "empty",
    "empty_strided",
    "zeros",
    "ones",
    "full",
    "arange",
    "linspace",
    "eye",
    "rand",
    "randn",
    "randint",
)
FROM_ANOTHER = ("empty_like", "zeros_like", "ones_like", "full_like")
METHODS = ("new_empty", "new_zeros", "new_ones", "new_full")
RUNS_ON_THE_CPU = ("torch.distributed.fsdp", "torch.distributed.tensor")
"""These hand devices to C++, which has no CUDA. They are shown the CPU, and what they put there is on the device."""


def install(patch: pytest.MonkeyPatch) -> None:
    _device_constructors()  # torch remembers these functions for good, so it must see the real ones
    for name in FROM_NOTHING:
        patch.setattr(torch, name, _factory(getattr(torch, name), follows=False))
    for owner, names in ((torch, FROM_ANOTHER), (Tensor, METHODS)):
        for name in names:
            patch.setattr(owner, name, _factory(getattr(owner, name), follows=True))
    for name in ("tensor", "as_tensor"):
        patch.setattr(torch, name, _from_data(getattr(torch, name)))
    deep_copy = Tensor.__deepcopy__
    replacements = {
        "device": property(_device),
        "is_cuda": property(on_device),
        "is_cpu": property(lambda tensor: BASE.is_cpu.__get__(tensor) and not on_device(tensor)),
        "to": _to,
        "cuda": lambda tensor, device=None, **options: _to(tensor, CUDA, **options),
        "cpu": lambda tensor: _to(tensor, "cpu"),
        "new_tensor": lambda like, data, dtype=None: torch.tensor(data, dtype=dtype or like.dtype, device=like.device),
        "is_pinned": lambda tensor: getattr(tensor.untyped_storage(), "pinned", False),
        "pin_memory": lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor),
        "tolist": _tolist,
        "numpy": _numpy,
        "__deepcopy__": lambda x, memo: memo.setdefault(id(x), x.clone()) if on_device(x) else deep_copy(x, memo),
    }
    for name, replacement in replacements.items():
        patch.setattr(Tensor, name, replacement)
    patch.setattr(
        torch._C, "_group_tensors_by_device_and_dtype", _grouping(torch._C._group_tensors_by_device_and_dtype)
    )


def _caller_runs_on_the_cpu() -> bool:
    """Of whoever called the function that asks."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(RUNS_ON_THE_CPU)


def _wanted_device(options):
    """The one that is named, or else that of the innermost `with device:`."""
    defaults = [mode.device for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
    return options.get("device") or (defaults[-1] if defaults else None)


def _is_cuda(device) -> bool:
    return device is not None and torch.device(device).type == "cuda"


def _device(tensor: Tensor) -> torch.device:
    return CUDA if on_device(tensor) and not _caller_runs_on_the_cpu() else BASE.device.__get__(tensor)


def _factory(make, *, follows: bool):
    """If it `follows`, its first argument gives the device that is not named."""

    @wraps(make)
    def placed(*arguments, pin_memory=False, **options):
        if follows and options.get("device") is None:
            return make(*arguments, **options)
        device = _wanted_device(options)
        wanted = _is_cuda(device) or (device is not None and _caller_runs_on_the_cpu())
        tensor = make(*arguments, **options | {"device": "cpu"} if _is_cuda(device) else options)
        if pin_memory:
            tensor.untyped_storage().pinned = True
        return put(tensor, Place.DEVICE if wanted else Place.HOST)

    return placed


def _from_data(make):
    @wraps(make)
    def placed(data, *arguments, **options):
        if not _is_cuda(_wanted_device(options)):
            return make(data, *arguments, **options)
        tensor = make(data, *arguments, **options | {"device": "cpu"})
        if tensor.numel() and not on_device(tensor):
            transfer("a tensor from Python's values", non_blocking=False)
        return tensor if on_device(tensor) else put(tensor.clone(), Place.DEVICE)

    return placed


def _to(tensor: Tensor, *arguments, copy=False, **options) -> Tensor:
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
    if arguments and isinstance(arguments[0], Tensor):
        device = arguments[0].device
    source = place_of(tensor)
    if device is None:
        target = source
    else:
        target = Place.DEVICE if device.type == "cuda" or _caller_runs_on_the_cpu() else Place.HOST
    crosses = (source is Place.DEVICE) != (target is Place.DEVICE)
    real = "cpu" if _is_cuda(device) else device
    with torch._C.DisableTorchFunction():  # a function mode would come back here
        result = BASE.to(tensor, real, dtype, False, copy or crosses, memory_format=layout or torch.preserve_format)
    if not crosses:
        return result
    if source is not Place.UNDECIDED and tensor.numel():
        transfer(f"a copy to {target.value}", non_blocking)
    if result.requires_grad:
        result.register_hook(lambda gradient: put(gradient.clone(), source))
    return put(result, target)


def _tolist(tensor: Tensor):
    if on_device(tensor):
        sync("tolist")
    return BASE.tolist(tensor)


def _numpy(tensor: Tensor, *, force=False):
    if on_device(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return BASE.numpy(tensor.cpu(), force=force)


def _grouping(group):
    """Optimizers and clipping sort tensors by device in C++."""

    def placed(lists, with_indices=False):
        groups = group(lists, with_indices).items()
        return {(members[0][0][0].device, dtype): members for (_, dtype), members in groups}

    return placed
