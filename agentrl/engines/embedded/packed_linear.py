"""Linear layers for decoding on x86 CPUs, where laying a weight out anew for each product costs more than the sums."""

import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import Linear, Module

from agentrl.models.adapters import factor_names
from agentrl.models.attention import agree
from agentrl.models.policy import Policy
from agentrl.private_apis.torch import onednn_linear, onednn_linear_plus, onednn_pack, onednn_takes_bfloat16

TYPICAL_BATCH = 32
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""transformers' names for layers that usually share their input."""


class Product(Protocol):
    """A weight and a bias, laid out for one kernel."""

    weight: Tensor

    def __call__(self, inputs: Tensor, addend: Tensor | None) -> Tensor: ...

    def write(self, weight: Tensor, bias: Tensor | None) -> None:
        """Take new values in place. With a new block for each version, the heap would keep growing."""

    def unpacked(self) -> tuple[Tensor, Tensor | None]: ...


Layout = Callable[[Tensor, Tensor | None], Product]


class OneDnnProduct:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = onednn_pack(weight, TYPICAL_BATCH)
        self._bias = bias

    def __call__(self, inputs: Tensor, addend: Tensor | None) -> Tensor:
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], self.weight.shape[0])
        if addend is None:
            return onednn_linear(inputs, self.weight, self._bias)
        return onednn_linear_plus(inputs, self.weight, self._bias, addend)

    def write(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight.copy_(onednn_pack(weight, TYPICAL_BATCH))
        self._bias = bias

    def unpacked(self) -> tuple[Tensor, Tensor | None]:
        return self.weight.to_dense(), self._bias


class PackedLinear(Module):
    """Linear layers that share an input, as one."""

    def __init__(self, linears: Sequence[Linear], names: Mapping[Tensor, str]) -> None:
        super().__init__()
        self.in_features = linears[0].in_features
        self.widths = [linear.out_features for linear in linears]
        self._dtype = linears[0].weight.dtype
        self._weights = [names[linear.weight] for linear in linears]
        self._biases = [names[linear.bias] for linear in linears if linear.bias is not None]
        weights = {names[tensor]: tensor for linear in linears for tensor in linear.parameters()}
        self._product: Product = OneDnnProduct(*self._joined(weights))
        self._adapter: tuple[Tensor, Tensor] | None = None

    @property
    def weight(self) -> Tensor:
        """Some models ask for its type."""
        return self._product.weight

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._product.write(*self._joined(weights))
        self._adapter = None

    def _joined(self, weights: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        def joined(names: list[str]) -> Tensor:
            parts = [weights[name].detach().to("cpu", self._dtype) for name in names]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return joined(self._weights), joined(self._biases).clone() if self._biases else None

    def load_adapter(self, factors: Mapping[str, Tensor]) -> None:
        """The layers' adapters become one. They lie in one decoder layer, so all of them have one, or none has."""
        a_names, b_names = zip(*map(factor_names, self._weights), strict=True)
        if a_names[0] in factors:
            a = torch.cat([factors[name] for name in a_names])
            b = torch.block_diag(*(factors[name] for name in b_names))
            self._adapter = (a.to("cpu", self._dtype).T, b.to("cpu", self._dtype).T)

    def repack(self, layout: Layout) -> None:
        self._product = layout(*self._product.unpacked())

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product(inputs, inputs @ self._adapter[0] @ self._adapter[1] if self._adapter else None)


class Sibling(Module):
    """One of a `PackedLinear`'s layers. The first to be called computes them all, and the others take their parts."""

    def __init__(self, packed: PackedLinear, place: int, waiting: dict[int, tuple[Tensor, Tensor]]) -> None:
        """The siblings share `waiting`: by place, an input and its output."""
        super().__init__()
        self.packed = packed
        self._place = place
        self._waiting = waiting

    def forward(self, inputs: Tensor) -> Tensor:
        if self._place not in self._waiting or self._waiting[self._place][0] is not inputs:
            packed = self.packed
            for place, part in enumerate(packed.forward(inputs).split_with_sizes(packed.widths, -1)):
                self._waiting[place] = inputs, part
        return self._waiting.pop(self._place)[1]


def pack_linears(policy: Policy) -> list[PackedLinear]:
    """Replace the linear layers that a text pass calls. Others stay, since a model may read their weights directly."""
    model = policy.model
    if model.device.type != "cpu" or platform.machine() != "x86_64" or not policy.shares_prefixes:
        return []
    if model.dtype == torch.bfloat16 and not onednn_takes_bfloat16():
        return []
    names = {parameter: name for name, parameter in model.named_parameters()}
    paths = {module: name for name, module in model.named_modules() if type(module) is Linear}
    inputs: dict[Linear, Tensor] = {}
    hooks = [each.register_forward_pre_hook(lambda linear, given: inputs.update({linear: given[0]})) for each in paths]
    expected = _probe_logits(policy)
    for hook in hooks:
        hook.remove()

    alone = set(inputs)
    groups = list(_sibling_groups(model, inputs))
    for group in groups:
        packed = PackedLinear(group, names)
        waiting: dict[int, tuple[Tensor, Tensor]] = {}
        for place, linear in enumerate(group):
            model.set_submodule(paths[linear], Sibling(packed, place, waiting))
    with suppress(AttributeError, RuntimeError):  # a model that needs each output to be contiguous, or reads a weight
        if groups and agree(_probe_logits(policy), expected):
            alone.difference_update(*groups)
    for linear in alone:
        model.set_submodule(paths[linear], PackedLinear([linear], names))
    return [module for module in model.modules() if isinstance(module, PackedLinear)]


def _sibling_groups(model: Module, inputs: Mapping[Linear, Tensor]) -> Iterator[list[Linear]]:
    for module in model.modules():
        for names in SIBLINGS:
            group = [getattr(module, name) for name in names if getattr(module, name, None) in inputs]
            if len(group) > 1 and len({(id(inputs[linear]), linear.bias is None) for linear in group}) == 1:
                yield group


def _probe_logits(policy: Policy) -> Tensor:
    return policy.logits([policy.probe(list(range(11, 19)))], range(4, 8))
