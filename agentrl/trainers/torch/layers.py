"""Trading the decoder's layers for memory or speed."""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from agentrl.errors import ConfigError
from agentrl.models.pretrained import decoder_layers


def freeze_lower_layers(model: Any, count: int) -> None:
    """The embeddings freeze too, and a head that is tied to them: or the backward pass would go all the way."""
    layers = decoder_layers(model)
    if count >= len(layers):
        raise ConfigError(f"freeze_layers is {count}, but the model has only {len(layers)} layers")
    for module in (*layers[:count], *(m for m in model.get_decoder().modules() if isinstance(m, torch.nn.Embedding))):
        module.requires_grad_(False)


def checkpoint_activations(model: Any) -> None:
    """transformers' own switch works only in training mode, which would also turn dropout on."""
    for layer in decoder_layers(model):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def compile_layers(model: Any) -> None:
    """Layer by layer, so that they share one compilation."""
    for layer in decoder_layers(model):
        layer.compile(dynamic=True)
