"""Vectors of float32 for Numba's code. Its own vectorizer neither keeps sums in registers nor reads bfloat16."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 32 if binding.get_host_cpu_features().get("avx512f") else 16
"""Two of the processor's registers."""
HAS_PAIR_PRODUCTS = LANES == 32 and "+avx512bf16" in cpu_target.target_context.codegen().magic_tuple()[2]
"""Whether Numba may use the instruction that multiplies two bfloat16 terms in each lane, and adds them to a float32."""
LOG2_E = math.log2(math.e)

_FLOAT, _INT, _SHORT = ir.FloatType(), ir.IntType(32), ir.IntType(16)
_FLOATS, _INTS, _SHORTS = (ir.VectorType(kind, LANES) for kind in (_FLOAT, _INT, _SHORT))


class _Lanes(types.Type):
    pass


_lanes = _Lanes("lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _instruction(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable in Numba's code. `result` gives its type, from those of the arguments."""

    def register(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if value is None else value

        type_callable(emit)(lambda context: result)
        lower_builtin(emit, types.VarArg(types.Any))(lower)
        return emit

    return register


def _call(builder: Any, name: str, result: Any, *values: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **flags)


def _spread(builder: Any, value: Any) -> Any:
    """A vector as it is, or a float in every lane."""
    if value.type == _FLOATS:
        return value
    single = value if value.type == _FLOAT else builder.fptrunc(value, _FLOAT)
    return builder.shuffle_vector(builder.insert_element(_FLOATS(None), single, _INT(0)), _FLOATS(None), _INTS(None))


def _define_operator(function: Callable[..., Any], name: str) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, name)(*(_spread(builder, value) for value in values), flags=["contract"])

    type_callable(function)(lambda context: lambda left, right: _lanes if _lanes in (left, right) else None)
    for kinds in ((_Lanes, _Lanes), (_Lanes, types.Float), (types.Float, _Lanes)):
        lower_builtin(function, *kinds)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
spread = _instruction(lambda value: _lanes)(_spread)


@_instruction(lambda pointer, offset: pointer)
def at(builder: Any, pointer: Any, offset: Any) -> Any:
    """The pointer that is `offset` elements further."""
    return builder.gep(pointer, [offset])


@_instruction(lambda pointer, offset: _lanes)
def load(builder: Any, pointer: Any, offset: Any) -> Any:
    """From float32, or from bfloat16, which Numba knows as uint16."""
    place = builder.gep(pointer, [offset])
    if pointer.type.pointee == _FLOAT:
        return builder.load(builder.bitcast(place, _FLOATS.as_pointer()), align=4)
    halves = builder.load(builder.bitcast(place, _SHORTS.as_pointer()), align=2)
    return builder.bitcast(builder.shl(builder.zext(halves, _INTS), _INTS(16)), _FLOATS)


@_instruction(lambda pointer, offset, vector: types.none)
def store(builder: Any, pointer: Any, offset: Any, vector: Any) -> None:
    """To bfloat16, it rounds to the nearest, and ties to even."""
    if pointer.type.pointee == _SHORT:
        bits = builder.bitcast(vector, _INTS)
        is_odd = builder.and_(builder.lshr(bits, _INTS(16)), _INTS(1))
        rounded = builder.lshr(builder.add(builder.add(bits, _INTS(0x7FFF)), is_odd), _INTS(16))
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        vector = builder.trunc(builder.select(is_nan, _INTS(0x7FC0), rounded), _SHORTS)
    builder.store(vector, builder.bitcast(builder.gep(pointer, [offset]), vector.type.as_pointer()), align=2)


@_instruction(lambda left: types.int64)
def terms_at_once(builder: Any, left: Any) -> Any:
    """How many of `left`'s elements `add_products` takes."""
    return ir.IntType(64)(1 if left.type.pointee == _FLOAT else 2)


@_instruction(lambda sums, left, right: _lanes)
def add_products(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """Add one float32 times a vector. Or add two bfloat16, each times a vector: those two vectors are interleaved."""
    if left.type.pointee == _FLOAT:
        product = builder.fmul(_spread(builder, builder.load(left)), load(builder, right, _INT(0)), flags=["contract"])
        return builder.fadd(sums, product, flags=["contract"])
    pair = _spread(builder, builder.load(builder.bitcast(left, _FLOAT.as_pointer()), align=2))
    pairs = builder.load(builder.bitcast(right, _INTS.as_pointer()), align=2)
    halves = zip(*(_halves(builder, each) for each in (sums, builder.bitcast(pair, _INTS), pairs)), strict=True)
    low, high = (_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", half[0].type, *half) for half in halves)
    return builder.shuffle_vector(low, high, _INTS(list(range(LANES))))


@_instruction(lambda pointer, offset: types.none)
def prefetch(builder: Any, pointer: Any, offset: Any) -> None:
    """Start to read a vector that is needed later. The address need not be valid."""
    first = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    for line in range(0, LANES * (4 if pointer.type.pointee == _FLOAT else 2), 64):
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(first, [_INT(line)]), _INT(0), _INT(2), _INT(1))


@_instruction(lambda count: types.CPointer(types.float32))
def scratch(builder: Any, count: Any) -> Any:
    """Room for so many float32 on this thread's stack, until the function returns."""
    room = builder.alloca(_FLOAT, count)
    room.align = 64
    return room


@_instruction(lambda first, second: _lanes)
def larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@_instruction(lambda vector: types.float32)
def largest(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, lambda first, second: larger(builder, first, second))


@_instruction(lambda vector: types.float32)
def total(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, builder.fadd)


def _fold(builder: Any, vector: Any, join: Callable[[Any, Any], Any]) -> Any:
    while vector.type.count > 1:
        vector = join(*_halves(builder, vector))
    return builder.extract_element(vector, _INT(0))


def _halves(builder: Any, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    places = (ir.VectorType(_INT, half)(list(range(first, first + half))) for first in (0, half))
    return [builder.shuffle_vector(vector, vector, each) for each in places]


@_instruction(lambda vector: _lanes)
def exp2(builder: Any, vector: Any) -> Any:
    """2 to the power of each lane, which is capped at 126. Below -100 it gives 0, since denormal numbers are slow."""
    capped = builder.select(builder.fcmp_ordered(">", vector, _FLOATS(126.0)), _FLOATS(126.0), vector)
    # This sum has no bits for a fraction, so its lowest are the nearest integer, as a float's exponent holds it.
    shift = _FLOATS(1.5 * 2**23 + 127)
    shifted = builder.fadd(capped, shift)
    whole_power = builder.bitcast(builder.shl(builder.bitcast(shifted, _INTS), _INTS(23)), _FLOATS)
    fraction = builder.fsub(capped, builder.fsub(shifted, shift))
    series, *terms = (_FLOATS(math.log(2) ** order / math.factorial(order)) for order in range(6, -1, -1))
    for term in terms:
        series = _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, series, fraction, term)
    is_tiny = builder.fcmp_ordered("<", vector, _FLOATS(-100.0))
    return builder.select(is_tiny, _FLOATS(0.0), builder.fmul(series, whole_power))


@_instruction(lambda job: types.int64)
def next_task(builder: Any, job: Any) -> Any:
    """0, 1, 2 and so on, each to one thread. The count is the job's first field."""
    count = ir.IntType(64)
    return builder.atomic_rmw("add", builder.bitcast(job, count.as_pointer()), count(1), "monotonic")
