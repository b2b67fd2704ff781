"""Low-rank adapters on a model's weights, as the trainer and the embedded engine both apply them.

A weight keeps its name and its value. Its two factors are parameters of the same module: A is `[rank, inputs]` and B is
`[outputs, rank]`, each with a leading axis where the weight is a stack of experts.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Module, ModuleDict, Parameter
from transformers import Conv1D

from agentrl.models.adapted_weight import AdaptedWeight

_FACTOR = re.compile(r"(?P<module>.+)\.lora_[AB]\.(?P<key>\w+)\.weight")


class Factor(Module):
    def __init__(self, weight: Tensor, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = Parameter(weight)
        self.scale = scale
        """B's multiplies the change. 0 switches the adapter off."""


def factor_names(weight: str) -> tuple[str, str]:
    """The parameter names of a weight's A and B."""
    module, _, name = weight.rpartition(".")
    return f"{module}.lora_A.{_key(name)}.weight", f"{module}.lora_B.{_key(name)}.weight"


def weight_adapted_by(name: str) -> str | None:
    """The weight that this parameter is a factor of, if it is one."""
    match = _FACTOR.fullmatch(name)
    return match and f"{match['module']}.{'weight' if match['key'] == 'default' else match['key']}"


def factor_shapes(module: Module, shape: Size, rank: int) -> tuple[Size, Size]:
    *experts, outputs, inputs = shape
    if _inputs_first(module):
        inputs, outputs = outputs, inputs
    return Size([*experts, rank, inputs]), Size([*experts, outputs, rank])


def add_adapter(model: Module, weight: str, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
    """From now on the model computes with that weight changed by `scale * b @ a`."""
    path, _, name = weight.rpartition(".")
    module: Any = model.get_submodule(path)
    if "lora_A" not in dict(module.named_children()):
        module.lora_A = ModuleDict()
        module.lora_B = ModuleDict()
    module.lora_A[_key(name)] = Factor(a).eval()
    module.lora_B[_key(name)] = Factor(b, scale).eval()
    by_parent = read_by_parent(model, weight)
    if type(module) is torch.nn.Linear and not by_parent:
        module.forward = partial(_adapted_linear, module)  # type: ignore[method-assign]
        return
    reader = model.get_submodule(path.rpartition(".")[0]) if by_parent else module
    reader.register_forward_pre_hook(partial(_stand_in, module, name))
    reader.register_forward_hook(partial(_step_aside, module, name), always_call=True)


def read_by_parent(model: Module, weight: str) -> bool:
    """Whether the module above its own multiplies by it: Mamba 1's time steps, and DBRX's matrix of all experts."""
    if weight.endswith(".weight"):
        return weight.endswith(".dt_proj.weight")
    return model.get_parameter(weight).ndim == 2


def adapted(module: Module, base: Tensor, a: Tensor, b: Tensor) -> AdaptedWeight:
    """A weight of this module, changed by `b @ a`."""
    return AdaptedWeight(base, a.mT, b.mT) if _inputs_first(module) else AdaptedWeight(base, b, a)


def adapted_weights(tensors: Mapping[str, Tensor]) -> list[str]:
    """The weights that have a factor among these tensors."""
    return list(dict.fromkeys(filter(None, map(weight_adapted_by, tensors))))


def _key(name: str) -> str:
    return "default" if name == "weight" else name


def _inputs_first(module: Module) -> bool:
    return isinstance(module, Conv1D) or getattr(module, "is_transposed", False)


def _current(module: Any, name: str) -> AdaptedWeight | None:
    base = _local(getattr(module, name))
    a = module.lora_A[_key(name)]
    b = module.lora_B[_key(name)]
    if not b.scale:
        return None
    return adapted(module, base, _local(a.weight).to(base.dtype), (_local(b.weight) * b.scale).to(base.dtype))


def _local(weight: Tensor) -> Tensor:
    """Of a weight that ranks split, this rank's part."""
    return weight.to_local() if isinstance(weight, DTensor) else weight


def _adapted_linear(module: torch.nn.Linear, inputs: Tensor) -> Tensor:
    weight = _current(module, "weight")
    return torch.nn.Linear.forward(module, inputs) if weight is None else weight.linear(inputs, module.bias)


def _stand_in(module: Module, name: str, *_: Any) -> None:
    """An instance's own attribute hides the parameter of that name, for the length of one call."""
    if (weight := _current(module, name)) is not None:
        vars(module)[name] = weight


def _step_aside(module: Module, name: str, *_: Any) -> None:
    vars(module).pop(name, None)
