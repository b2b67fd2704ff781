"""Loading a model that a device cannot hold in float32."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from agentrl.errors import ConfigError
from agentrl.models.policy import Policy
from agentrl.models.pretrained import decoder_layers, load_model


def load_large(
    name: str, device: torch.device, *, stored_as: torch.dtype | str = "auto", train_vision: bool = False
) -> Policy:
    """A policy whose weights are still on the host, for a model that the device cannot hold in float32.

    In the checkpoint's own type they stay mapped from its files, so the processes of a node share them. The checks that
    `adopt` makes still run on the device in float32: each layer visits it for its own forward pass.
    """
    model = load_model(name, stored_as)
    layers = torch.nn.ModuleList()
    with suppress(ConfigError):
        layers = decoder_layers(model)
    stored = {parameter: parameter.data for parameter in model.parameters()}

    def fetch(tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            tensor.data = tensor.data.to(device, torch.float32 if tensor.is_floating_point() else None)

    def release(module: torch.nn.Module, *_: Any) -> None:
        for parameter in module.parameters():
            parameter.data = stored[parameter]

    with ExitStack() as stack:
        stack.callback(release, model)
        fetch([*model.buffers(), *stored.keys() - set(layers.parameters())])
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda module, _: fetch(module.parameters())))
            stack.enter_context(layer.register_forward_hook(release, always_call=True))
        return Policy.adopt(model, train_vision=train_vision)


def load_frozen(name: str, device: torch.device, dtype: torch.dtype, *, train_vision: bool = False) -> Policy:
    """A policy whose weights will not be trained. The device holds them in the compute type only."""
    policy = load_large(name, device, stored_as=dtype if dtype == torch.float32 else "auto", train_vision=train_vision)
    policy.cast(dtype)
    policy.model.to(device)
    return policy


def frozen_twin(policy: Policy, dtype: torch.dtype) -> Policy:
    """A model for an engine that is sent only adapters. It shares the weights that are in the compute type already."""
    castable = set(policy.castable())
    twins = {
        id(parameter): torch.nn.Parameter(
            parameter.data.to(dtype if parameter in castable else parameter.dtype), parameter.requires_grad
        )
        for parameter in policy.model.parameters()
    }
    return policy.copy_with(twins)
