"""The engine's copy of the weights: laid out for decoding, and replaced as training goes on."""

import platform
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from agentrl.engines.embedded.cpu_layers import FusedLayer, PackedLinear
from agentrl.errors import EngineError
from agentrl.models.attention import agree
from agentrl.models.policy import Policy
from agentrl.private_apis.torch import onednn_takes_bfloat16


class EngineWeights:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._shapes = {name: parameter.shape for name, parameter in policy.trained_parameters().items()}
        self._packed: list[PackedLinear] = []

    def pack(self) -> None:
        """Packs the layers that a text pass calls. A model may read the weight of any other layer directly."""
        model = self._policy.model
        if model.device.type != "cpu" or platform.machine() != "x86_64" or not self._policy.shares_prefixes:
            return
        if model.dtype == torch.bfloat16 and not onednn_takes_bfloat16():
            return
        names = {parameter: name for name, parameter in model.named_parameters()}
        linears = {module: name for name, module in model.named_modules() if type(module) is torch.nn.Linear}
        called: set[torch.nn.Linear] = set()
        hooks = [module.register_forward_pre_hook(lambda module, _: called.add(module)) for module in linears]
        expected = self._probe()
        for hook in hooks:
            hook.remove()
        for fused in self._fuse(names, expected):
            self._packed += fused.linears
            called.difference_update(fused.replaced)
            for linear in fused.replaced:
                model.set_submodule(linears[linear], torch.nn.Identity())
        for linear in called:
            self._packed.append(PackedLinear([linear], names))
            model.set_submodule(linears[linear], self._packed[-1])

    def _fuse(self, names: Mapping[Tensor, str], expected: Tensor) -> list[FusedLayer]:
        """Layers stay as they are unless the model gives the same logits with them fused."""
        layers = [module for module in self._policy.model.modules() if FusedLayer.fits(module)]
        for layer in layers:
            layer.forward = FusedLayer(layer, names)
        with suppress(TypeError, RuntimeError):  # a model that calls its layers in another way
            if agree(self._probe(), expected):
                return [layer.forward for layer in layers]
        for layer in layers:
            del layer.forward
        return []

    def _probe(self) -> Tensor:
        return self._policy.logits([self._policy.probe(list(range(11, 19)))], range(4, 8))

    def check(self, weights: Mapping[str, Tensor]) -> None:
        for name, shape in self._shapes.items():
            if name not in weights:
                raise EngineError(f"the new weights have no tensor {name!r}")
            if weights[name].shape != shape:
                raise EngineError(f"the new {name!r} has shape {list(weights[name].shape)}, not {list(shape)}")

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self._policy.trained_parameters().items():
            parameter.copy_(weights[name])
        for packed in self._packed:
            packed.load(weights)
        self._policy.weights_changed()
