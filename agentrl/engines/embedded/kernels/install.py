"""Putting the kernels into a model. Each takes the place of an operation that it matches, in whatever family."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import silu

from agentrl.engines.embedded.kernels.pointwise import rms_norm, rotate, silu_gate
from agentrl.engines.embedded.kernels.products import Panels
from agentrl.engines.embedded.packed_linear import OneDnnProduct, PackedLinear, Sibling
from agentrl.models.attention import agree
from agentrl.private_apis.transformers import forward_with_rotary, rotary_function


def install_kernels(model: Module, undo: ExitStack) -> None:
    """`undo` is told how to take each one out again."""
    for module in model.modules():
        if isinstance(module, PackedLinear) and Panels.suits(module):
            module.repack(Panels)
            undo.callback(module.repack, OneDnnProduct)
    rotations: dict[Callable[..., Any], _RotaryStandIn] = {}
    for module in model.modules():
        if "forward" in vars(module):
            continue
        forward = _norm_forward(module) or _gated_forward(module)
        if stock := rotary_function(module):
            forward = forward_with_rotary(module, rotations.setdefault(stock, _RotaryStandIn(stock)))
        if forward:
            module.forward = forward
            undo.callback(delattr, module, "forward")


def _random(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[-1])).to(dtype)


def _norm_forward(module: Any) -> Callable[[Tensor], Tensor] | None:
    """For an RMS norm that multiplies by its weight, or by one more than that."""
    if not type(module).__name__.endswith("RMSNorm") or len(inspect.signature(module.forward).parameters) != 1:
        return None
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not epsilon or list(dict(module.named_parameters())) != ["weight"] or module.weight.ndim != 1:
        return None
    stock = module.forward
    weight = module.weight

    def forward(offset: float, inputs: Tensor) -> Tensor:
        output = rms_norm(inputs, weight, epsilon, offset)
        return stock(inputs) if output is None else output

    # The row has a mean and a slope, which a centred or a grouped norm would remove. The weight is the trial's own,
    # since the model's may be too large to show an offset.
    row = torch.linspace(0, 2, len(weight))
    sample = torch.stack([row, row * epsilon**0.5]).to(weight)[None]
    trial_weight = _random(len(weight), dtype=weight.dtype)
    expected = torch.func.functional_call(module, {"weight": trial_weight}, sample)
    for offset in (0.0, 1.0):
        found = rms_norm(sample, trial_weight, epsilon, offset)
        if found is not None and found.dtype == expected.dtype and agree(found, expected):
            return partial(forward, offset)
    return None


def _gated_forward(module: Any) -> Callable[[Tensor], Tensor] | None:
    """For a feed-forward layer that is exactly `down(silu(gate) * up)`."""
    gate, down = getattr(module, "gate_proj", None), getattr(module, "down_proj", None)
    if not isinstance(gate, Sibling) or not isinstance(down, PackedLinear):
        return None
    both = gate.packed

    def plain(inputs: Tensor) -> Tensor:
        gates, ups = both.forward(inputs).chunk(2, -1)
        return down.forward(silu(gates) * ups)

    def forward(inputs: Tensor) -> Tensor:
        return down.forward(silu_gate(both.forward(inputs)))

    sample = _random(1, 2, both.in_features, dtype=both.weight.dtype)
    sample[0, 1] *= 1000  # some models clamp large values
    with suppress(TypeError, ValueError):  # it takes other arguments, or the kernel does not take its width
        if torch.equal(module.forward(sample), expected := plain(sample)) and agree(forward(sample), expected):
            return forward
    return None


class _RotaryStandIn:
    """Stands in for a family's `apply_rotary_pos_emb`, at the widths at which the kernel gives the same."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self._stock = stock
        self._matches: dict[tuple[int, int], bool] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 4 or not all(isinstance(each, Tensor) for each in args):
            return self._stock(*args, **kwargs)
        query, key, cos, sin = args
        widths = query.shape[-1], cos.shape[-1]
        if widths not in self._matches:
            self._matches[widths] = self._try(*widths, query.dtype)
        if self._matches[widths]:
            turned = rotate(query, cos, sin), rotate(key, cos, sin)
            if turned[0] is not None and turned[1] is not None:
                return turned
        return self._stock(*args)

    def _try(self, width: int, turned: int, dtype: torch.dtype) -> bool:
        heads = _random(1, 2, 3, width, dtype=dtype)
        cos, sin = _random(2, 1, 3, turned, dtype=dtype)
        if (found := rotate(heads, cos, sin)) is not None:
            with suppress(TypeError, RuntimeError):
                return all(agree(found, expected) for expected in self._stock(heads, heads, cos, sin))
        return False
