"""Writing a trainer's new weights into the engine's model."""

from collections.abc import Mapping

import torch
from torch import Size, Tensor

from agentrl.engines.embedded.packed_linear import pack_linears
from agentrl.errors import EngineError
from agentrl.models.adapters import adapted_weights, add_adapter, factor_names, factor_shapes, weight_adapted_by
from agentrl.models.policy import Policy
from agentrl.models.weights import check_shapes


class WeightLoader:
    """Takes all trained weights, or a LoRA adapter's factors.

    An adapter stays beside the weights. Added to them in bfloat16, most of a small update would be rounded away.
    """

    def __init__(self, policy: Policy) -> None:
        """Packs the model's layers, after noting the weights that they had."""
        self._policy = policy
        self._shapes = {name: parameter.shape for name, parameter in policy.trained_parameters().items()}
        self._packed = pack_linears(policy)
        self._factors: dict[str, Size] = {}
        """The shapes of the adapter's factors, once there has been one."""

    def check(self, weights: Mapping[str, Tensor]) -> None:
        targets = adapted_weights(weights)
        if not targets:
            check_shapes(weights, self._shapes)
            return
        if unknown := set(targets) - self._shapes.keys():
            raise EngineError(f"the new adapter is for {min(unknown)!r}, which this model does not train")
        rank = next(tensor.shape[-2 if ".lora_A." in name else -1] for name, tensor in weights.items())
        shapes: dict[str, Size] = {}
        for name in targets:
            module = self._policy.model.get_submodule(name.rpartition(".")[0])
            shapes.update(zip(factor_names(name), factor_shapes(module, self._shapes[name], rank), strict=True))
        check_shapes(weights, shapes | self._factors)

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> bool:
        """Returns whether the model has gained operations, which a recorded pass would lack."""
        targets = adapted_weights(weights)
        parameters = self._policy.trained_parameters()
        new = [name for name in targets if factor_names(name)[0] not in self._factors]
        for name, parameter in parameters.items():
            if name in weights:
                parameter.copy_(weights[name])
            elif weight_adapted_by(name):  # whole weights have their adapter merged in
                parameter.zero_()
        for name in parameters.keys() & set(new):
            a, b = (weights[factor].to(parameters[name], copy=True) for factor in factor_names(name))
            add_adapter(self._policy.model, name, a, b)
        for packed in self._packed:
            if targets:
                packed.load_adapter(weights)
            else:
                packed.load(weights)
        self._factors |= {factor: weights[factor].shape for name in new for factor in factor_names(name)}
        self._policy.weights_changed()
        return bool(new)
