"""The small operations of a layer, each in one pass over its rows, computed in float32."""

import math
from typing import NamedTuple

from torch import Tensor

from agentrl.engines.embedded.kernels.lanes import LANES, LOG2_E, at, exp2, load, next_task, spread, store, total
from agentrl.engines.embedded.kernels.launch import CpuKernel, Floats, dense_rows

TASK_ROWS = 8


class _Norm(NamedTuple):
    inputs: Floats
    weight: Floats
    output: Floats
    rows: int
    width: int
    epsilon: float
    offset: float


@CpuKernel
def _normalize(job: _Norm) -> None:
    while True:
        first = next_task(job) * TASK_ROWS
        if first >= job.rows:
            return
        for row in range(first, min(first + TASK_ROWS, job.rows)):
            inputs = at(job.inputs, row * job.width)
            squares = spread(0.0)
            for i in range(0, job.width, LANES):
                squares = squares + load(inputs, i) * load(inputs, i)
            scale = 1 / math.sqrt(total(squares) / job.width + job.epsilon)
            for i in range(0, job.width, LANES):
                store(job.output, row * job.width + i, load(inputs, i) * scale * (load(job.weight, i) + job.offset))


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor | None:
    """Normalize the last axis, and multiply it by `weight + offset`. None if the kernel cannot take these tensors."""
    width = weight.numel()
    if width % LANES or inputs.shape[-1] != width or inputs.dtype is not weight.dtype:
        return None
    output = inputs.new_empty(inputs.shape)
    size = inputs.numel()
    _normalize(_Norm(inputs.contiguous(), weight, output, size // width, width, epsilon, offset), inputs.dtype, size)
    return output


class _Gate(NamedTuple):
    inputs: Floats
    output: Floats
    rows: int
    width: int


@CpuKernel
def _gate(job: _Gate) -> None:
    while True:
        first = next_task(job) * TASK_ROWS
        if first >= job.rows:
            return
        for row in range(first, min(first + TASK_ROWS, job.rows)):
            inputs = at(job.inputs, 2 * row * job.width)
            for i in range(0, job.width, LANES):
                gate = load(inputs, i)
                store(
                    job.output, row * job.width + i, gate / (1.0 + exp2(gate * -LOG2_E)) * load(inputs, job.width + i)
                )


def silu_gate(inputs: Tensor) -> Tensor:
    """`silu(gate) * up`, where those are the halves of the last axis."""
    *leading, both = inputs.shape
    if both % (2 * LANES):
        raise ValueError(f"the halves of {both} are not whole numbers of vectors")
    output = inputs.new_empty((*leading, both // 2))
    size = inputs.numel()
    _gate(_Gate(inputs.contiguous(), output, size // both, both // 2), inputs.dtype, size)
    return output


class _Rotation(NamedTuple):
    inputs: Floats
    cos: Floats
    sin: Floats
    output: Floats
    tokens: int
    heads: int
    width: int
    turned: int
    token_stride: int
    head_stride: int


@CpuKernel
def _rotate(job: _Rotation) -> None:
    half = job.turned // 2
    while True:
        first = next_task(job) * TASK_ROWS
        if first >= job.tokens:
            return
        for token in range(first, min(first + TASK_ROWS, job.tokens)):
            cos = at(job.cos, token * job.turned)
            sin = at(job.sin, token * job.turned)
            for head in range(job.heads):
                inputs = at(job.inputs, token * job.token_stride + head * job.head_stride)
                output = at(job.output, (token * job.heads + head) * job.width)
                for i in range(0, half, LANES):
                    low = load(inputs, i)
                    high = load(inputs, half + i)
                    store(output, i, low * load(cos, i) - high * load(sin, i))
                    store(output, half + i, high * load(cos, half + i) + low * load(sin, half + i))
                for i in range(job.turned, job.width, LANES):
                    store(output, i, load(inputs, i))


def rotate(inputs: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    """Rotary positions on `[1, head, token, dim]`, by `[1, token, turned]`. None if the kernel cannot take these.

    The first half of the turned dimensions is paired with the second, and any further ones stay as they are.
    """
    if inputs.ndim != 4 or not inputs.dtype is cos.dtype is sin.dtype:
        return None
    batch, heads, tokens, width = inputs.shape
    turned = cos.shape[-1]
    if not cos.shape == sin.shape == (1, tokens, turned):
        return None
    if batch != 1 or turned > width or turned % (2 * LANES) or width % LANES:
        return None
    inputs = dense_rows(inputs)
    size = heads * tokens * width
    output = inputs.new_empty_strided(inputs.shape, (size, width, heads * width, 1))
    _, head_stride, token_stride, _ = inputs.stride()
    sizes = tokens, heads, width, turned, token_stride, head_stride
    _rotate(_Rotation(inputs, cos.contiguous(), sin.contiguous(), output, *sizes), inputs.dtype, size)
    return output
