"""torch's oneDNN and ATen kernels, and its helpers for nested containers and jagged tensors."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

# The public `torch.nested.nested_tensor_from_jagged` is this call, plus a stray warning on stderr.
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets as nested_view_from_values_offsets
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map


def cuda_ipc_handle(tensor: Tensor) -> tuple[object, ...]:
    """What another process on this GPU needs to map the tensor's memory."""
    return reduce_tensor(tensor)[1]


def openmp_parallel() -> Callable[[int, int, int, int], None]:
    """`GOMP_parallel(function, argument, threads, flags)`, from the OpenMP library that torch itself is linked to."""
    parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    return parallel


def onednn_takes_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def onednn_pack(weight: Tensor, typical_batch: int) -> Tensor:
    """A linear layer's weight in oneDNN's blocked layout, for `onednn_linear`."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, typical_batch)


def onednn_linear(inputs: Tensor, packed_weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, packed_weight, bias, "none", [], "")


def layer_norm_backward(gradient: Tensor, inputs: Tensor, mean: Tensor, scale: Tensor, weight: Tensor) -> list[Tensor]:
    """The gradients of the inputs and of the weight, from one kernel. `scale` is 1 over the standard deviation."""
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(gradient, inputs, weight.shape, mean, scale, weight, None, [True, True, False])[:2]


def onednn_linear_plus(inputs: Tensor, packed: Tensor, bias: Tensor | None, addend: Tensor) -> Tensor:
    """Like `onednn_linear`, with `addend` added before the result is rounded."""
    return torch.ops.mkldnn._linear_pointwise.binary(inputs, addend, packed, bias, "add")


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Attention on a CPU, on `[batch, head, token, dim]`. Unlike the public call, it gives the log-sum-exp."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)


def flash_backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    totals: Tensor,
    mask: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value. `totals` is the log-sum-exp."""
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(upstream, query, key, value, output, totals, 0.0, False, attn_mask=mask, scale=scale)
