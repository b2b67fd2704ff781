"""The engine's copy of the weights: laid out for decoding, and replaced as training goes on."""

import platform
from collections.abc import Mapping

import torch
from torch import Tensor

from agentrl.errors import EngineError
from agentrl.models.policy import Policy

TYPICAL_BATCH = 32


class PackedLinear(torch.nn.Module):
    """A linear layer in oneDNN's blocked layout. A plain one is repacked per call, which dominates small batches."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        self.load(linear.weight.detach())

    def load(self, weight: Tensor) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_BATCH)

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], self.weight.shape[0])
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


class EngineWeights:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._shapes = {name: parameter.shape for name, parameter in policy.trained_parameters().items()}
        self._packed: list[tuple[str, PackedLinear]] = []

    def pack(self) -> None:
        """Packs the layers that a text pass calls. A model may read the weight of any other layer directly."""
        model = self._policy.model
        if model.device.type != "cpu" or platform.machine() != "x86_64" or not self._policy.shares_prefixes:
            return
        if model.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return
        names = {parameter: name for name, parameter in model.named_parameters()}
        linears = {module: name for name, module in model.named_modules() if type(module) is torch.nn.Linear}
        called: set[torch.nn.Linear] = set()
        hooks = [module.register_forward_pre_hook(lambda module, _: called.add(module)) for module in linears]
        self._policy.logits([self._policy.probe([11])], [0])
        for hook in hooks:
            hook.remove()
        for linear in called:
            packed = PackedLinear(linear)
            self._packed.append((names[linear.weight], packed))
            model.set_submodule(linears[linear], packed)

    def check(self, weights: Mapping[str, Tensor]) -> None:
        for name, shape in self._shapes.items():
            if name not in weights:
                raise EngineError(f"the new weights have no tensor {name!r}")
            if weights[name].shape != shape:
                raise EngineError(f"the new {name!r} has shape {list(weights[name].shape)}, not {list(shape)}")

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self._policy.trained_parameters().items():
            parameter.copy_(weights[name])
        for name, packed in self._packed:
            packed.load(weights[name].to("cpu", packed.weight.dtype))
        self._policy.weights_changed()
