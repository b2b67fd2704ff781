"""Trading the decoder's layers for memory or speed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from agentrl.errors import ConfigError
from agentrl.models.attention import TreePlan, current_plan
from agentrl.models.pretrained import decoder_layers
from agentrl.models.routers import Choose, choosing, current_choice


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
    return nullcontext(), _again(plan and plan.from_here(), current_choice())


@contextmanager
def _again(plan: TreePlan | None, choose: Choose | None) -> Iterator[None]:
    with choosing(choose), plan.running() if plan else nullcontext():
        yield


def compile_layers(model: Any) -> None:
    """Compile each layer on its own, so that they share one compilation.

    Call this before `checkpoint_activations`: torch compiles nothing of a checkpoint that has a graph break inside.
    """
    for layer in decoder_layers(model):
        layer.forward = torch.compile(layer.forward, dynamic=True)
