"""What one token takes in a training pass. It is measured on the meta device, since families differ threefold."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from agentrl.models.attention import register_tree_attention
from agentrl.models.layer_kinds import RECURRENT, attention_windows, layer_kinds
from agentrl.models.mixers import cache_argument
from agentrl.models.norms import fuse_norms
from agentrl.models.policy import Policy
from agentrl.models.pretrained import decoder_layers
from agentrl.models.routers import expert_count
from agentrl.models.scans import counted_for, route_scans
from agentrl.private_apis.torch import tree_leaves
from agentrl.private_apis.transformers import swap_attention

TOKENS = 2048
"""Enough that what a pass keeps of adapters hardly counts."""


@dataclass(frozen=True, kw_only=True)
class PassSizes:
    """In bytes. Each list has an entry for each layer."""

    kept: list[float]
    """For the backward pass, for one token."""
    cache: list[float]
    """One token's keys and values."""
    states: float
    """The recurrent states of all layers, at one point of a path."""
    takes_pieces: bool
    """If not, an episode is always one pass."""


def measure_pass(skeleton: Any, dtype: torch.dtype, device: str) -> PassSizes | None:
    """As on that kind of device. None if the model's code needs the values of its tensors. It spoils the skeleton."""
    text = skeleton.config.get_text_config()
    # On the meta device, experts multiply only in bfloat16.
    measured_as = torch.bfloat16 if expert_count(skeleton.config) > 1 else dtype
    windows = attention_windows(skeleton)
    policy = Policy(skeleton.eval(), train_vision=False)
    policy.windows = windows or [None] * len(layer_kinds(text))
    policy.large_scores = dict.fromkeys(range(len(policy.windows)), False)
    policy.cast(measured_as)
    fuse_norms(skeleton)
    route_scans(skeleton)
    swap_attention(text, register_tree_attention())
    tally = _Tally(skeleton)
    try:
        copy_context().run(tally.run, policy, device)
    except (RuntimeError, TypeError, ValueError, AttributeError, KeyError):
        return None
    each = dtype.itemsize / measured_as.itemsize / TOKENS
    return PassSizes(
        kept=[tally.kept[group] * each for group in tally.groups],
        cache=[tally.cache[group] * each for group in tally.groups],
        states=sum(tally.states[group] for group in tally.groups),
        takes_pieces=windows is not None,
    )


class _Tally:
    """Runs the first layer of each group of like ones, and adds up its bytes."""

    def __init__(self, skeleton: Any) -> None:
        self.kept: Counter[Hashable] = Counter()
        self.cache: Counter[Hashable] = Counter()
        self.states: Counter[Hashable] = Counter()
        self.groups: list[Hashable] = []
        self._kinds = layer_kinds(skeleton.config.get_text_config())
        self._running: Hashable = None
        self._outputs: dict[Hashable, Any] = {}
        self._counted = {parameter.untyped_storage() for parameter in skeleton.parameters()}
        for layer, kind in zip(decoder_layers(skeleton), self._kinds, strict=False):
            shapes = tuple((each.shape, each.requires_grad) for each in layer.parameters())
            self.groups.append((kind, shapes))
            layer.forward = partial(self._layer, self.groups[-1], partial(type(layer).forward, layer))

    def run(self, policy: Policy, device: str) -> None:
        counted_for.set(device)
        span = policy.probe([11] * TOKENS)
        kernels = dict.fromkeys(policy.windows or (), self._attend)
        plan = policy.plan([(span.path, TOKENS)], torch.arange(TOKENS), None, kernels)
        cache = DynamicCache(config=policy.model.config) if RECURRENT.intersection(self._kinds) else None
        options = {cache_argument(policy.model) or "cache": cache, "use_cache": cache is not None}
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(self._keep, lambda nothing: nothing):
            policy.forward([span], [0], tree=plan, **options)
        for group, layer in zip(self.groups, cache.layers if cache is not None else (), strict=False):
            states = tree_leaves(vars(layer).get("recurrent_states"))
            self.states[group] += sum(torch.float32.itemsize * each.numel() for each in states if each is not None)

    def _layer(self, group: Hashable, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if group not in self._outputs:
            self._running = group
            self._outputs[group] = forward(*args, **kwargs)
            self._running = None
        return self._outputs[group]

    def _keep(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._counted:
            self._counted.add(storage)
            self.kept[self._running] += storage.nbytes()

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, s_aux: Any = None, **_: Any) -> Tensor:
        """Attention keeps its queries and its output. Its keys and values are the episode's cache."""
        self.cache[self._running] += key.nbytes + value.nbytes
        output = query.sum(-1, keepdim=True).expand(-1, -1, value.shape[2]).contiguous()
        if output.requires_grad:
            self._keep(query.contiguous())
            self._keep(output)
        return output if s_aux is None else output.clone()
