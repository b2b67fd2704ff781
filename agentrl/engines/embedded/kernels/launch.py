"""Compiling a kernel, and running it on torch's own threads.

A kernel is a function of one job: a record of tensors' addresses and of numbers. Every thread runs it, and takes tasks
until none is left. Numba's own threads would be a second team, which competes with torch's while either one spins.
"""

import ctypes
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from types import FunctionType
from typing import Annotated, Any, Generic, NamedTuple, TypeVar, get_type_hints

import numba
import numpy as np
import torch
from numba import types
from numba.core.datamodel import models
from numba.core.registry import CPUDispatcher, cpu_target
from numba.extending import register_model
from torch import Tensor

from agentrl.engines.embedded.kernels.lanes import LANES
from agentrl.private_apis.torch import openmp_parallel

Floats = Annotated[Any, "in the model's type"]
Singles = Annotated[Any, torch.float32]
Integers = Annotated[Any, torch.int32]
"""Each of these fields is given a tensor, and the kernel sees a pointer to its first element."""

Job = TypeVar("Job", bound=tuple[Any, ...])

FEWEST_SHARED = 2**15
"""With fewer elements than this, waking the other threads costs more than they save."""
_ELEMENTS = {torch.float32: types.float32, torch.bfloat16: types.uint16, torch.int32: types.int32}
_NUMBERS = {int: (types.int64, ctypes.c_int64), float: (types.float32, ctypes.c_float)}
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
_parallel = openmp_parallel()


class _Helper(CPUDispatcher):
    """Numba would compile a function anew for each constant that it is given."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template([types.unliteral(each) for each in args], kws)


def helper(function: Callable[..., Any], **options: bool) -> Any:
    """Decorates a function that only kernels call."""
    options |= {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return _Helper(function, targetoptions=options | _OPTIONS)


inlined = partial(helper, forceinline=True)


class _Record(types.Record):
    """Numba's own records hold no pointers."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype((np.void, self.size))

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        """The usual name is a count within one process, so cached code from two processes could clash."""
        return f"Job{zlib.crc32(self.name.encode())}", ()


register_model(_Record)(models.RecordModel)


class _Compiled(NamedTuple):
    code: Any
    record: type[ctypes.Structure]
    dtypes: list[torch.dtype | None]
    """Of each field that is a tensor."""


class CpuKernel(Generic[Job]):
    """Decorates a function whose one argument, `job`, is annotated with a NamedTuple."""

    def __init__(self, function: Callable[[Job], None]) -> None:
        self._function = function
        self._compiled: dict[torch.dtype, _Compiled] = {}

    def __call__(self, job: Job, dtype: torch.dtype, elements: int) -> None:
        """`dtype` is that of the job's `Floats`, and `elements` roughly how many it reads."""
        code, record, dtypes = self._compiled.get(dtype) or self._compile(dtype)
        fields = record(0, *map(_field, job, dtypes))
        threads = torch.get_num_threads() if elements >= FEWEST_SHARED else 1
        _parallel(code.address, ctypes.addressof(fields), threads, 0)

    def _compile(self, dtype: torch.dtype) -> _Compiled:
        fields: dict[str, tuple[Any, Any]] = {"tasks_taken": _NUMBERS[int]}
        dtypes = []
        for name, hint in get_type_hints(get_type_hints(self._function)["job"], include_extras=True).items():
            element = None if hint in _NUMBERS else dtype if hint == Floats else hint.__metadata__[0]
            fields[name] = (types.CPointer(_ELEMENTS[element]), ctypes.c_void_p) if element else _NUMBERS[hint]
            dtypes.append(element)
        record: Any = type("Record", (ctypes.Structure,), {"_fields_": [(name, c) for name, (_, c) in fields.items()]})
        layout: list[Any] = [
            (name, {"type": kind, "offset": getattr(record, name).offset}) for name, (kind, _) in fields.items()
        ]
        signature = types.void(_Record(layout, ctypes.sizeof(record), aligned=True))
        function = _named_for_cache(self._function, dtype)
        try:
            code = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
        except (RuntimeError, OSError, EOFError, UnpicklingError):  # the cache has no folder or room, or is damaged
            code = numba.cfunc(signature, **_OPTIONS)(function)
        self._compiled[dtype] = _Compiled(code, record, dtypes)
        return self._compiled[dtype]


def _named_for_cache(function: Callable[..., None], dtype: torch.dtype) -> Callable[..., None]:
    """A copy whose name, and so whose files in Numba's cache, differ with all that its code depends on.

    Numba numbers the variants of one name without a lock, so processes that compile at once could get each other's
    code. It also overlooks a change in a helper from another file.
    """
    processor = cpu_target.target_context.codegen().magic_tuple()
    variant = repr((_SOURCES, numba.__version__, processor, LANES, dtype))
    copy = FunctionType(function.__code__, function.__globals__)
    copy.__qualname__ = f"{function.__name__}_{zlib.crc32(variant.encode())}"
    return copy


def _field(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    if value.dtype is not dtype or not value.is_cpu:
        raise TypeError(f"a kernel needs {dtype} on the CPU, and was given {value.dtype} on {value.device}")
    return value.data_ptr()


def dense_rows(tensor: Tensor) -> Tensor:
    """The tensor, copied only if its last axis has gaps."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
