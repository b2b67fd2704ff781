"""Trading the decoder's layers for memory or speed."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from agentrl.errors import ConfigError
from agentrl.models.attention import current_plan
from agentrl.models.pretrained import decoder_layers


def freeze_lower_layers(model: Any, count: int) -> None:
    """Freeze the first layers and the embeddings (so also a tied head), which lets the backward pass stop early."""
    layers = decoder_layers(model)
    if count >= len(layers):
        raise ConfigError(f"freeze_layers is {count}, but the model has only {len(layers)} layers")
    for module in (*layers[:count], *(m for m in model.get_decoder().modules() if isinstance(m, torch.nn.Embedding))):
        module.requires_grad_(False)


def checkpoint_activations(model: Any) -> None:
    """Recompute each layer in the backward pass. transformers' own switch needs training mode, and so dropout."""
    for layer in decoder_layers(model):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, context_fn=_same_plan_again)


def _same_plan_again() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """The contexts of a layer's first run, and of its second."""
    plan = current_plan()
    return nullcontext(), plan.from_here().running() if plan else nullcontext()


def compile_layers(model: Any) -> None:
    """Compile each layer on its own, so that they share one compilation.

    Call this before `checkpoint_activations`: torch compiles nothing of a checkpoint that has a graph break inside.
    """
    for layer in decoder_layers(model):
        layer.forward = torch.compile(layer.forward, dynamic=True)
