"""Attention over a prefix tree, for the engine and the trainer alike."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from agentrl.models.attention_blocks import BlockLayout, Blocks, Paths, lay_out
from agentrl.models.hardware import upload
from agentrl.models.recurrent import Mixers
from agentrl.private_apis.torch import tree_map

KEPT_PAIRS = 2**18
"""With more pairs of query and key, the backward pass computes their scores again, so that memory stays linear."""

LARGE_SCORE = 64
"""bfloat16 rounds larger attention scores too coarsely for a softmax. Qwen2's key biases make them far larger."""

Kernel = Callable[..., Tensor]
"""From queries `[token, head, dim]`, and every slot's keys and values, to the same shape as the queries."""


class KeyValues(Protocol):
    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store `[token, head, dim]` at `slots`, and return those of every slot."""
        ...


def new_slots(paths: Paths) -> Tensor:
    return torch.from_numpy(np.concatenate([path[-length:] for path, length in paths]))


class ReadRows(NamedTuple):
    """The rows of a pass whose output of the last layer is read."""

    layer: int
    mask: np.ndarray
    rows: Tensor

    @classmethod
    def of(cls, rows: Sequence[int], count: int, layer: int, device: torch.device) -> Self:
        mask = np.zeros(count, bool)
        mask[list(rows) or [0]] = True  # never none, since ranks must all go through the same modules
        return cls(layer, mask, upload(np.flatnonzero(mask), device))


@dataclass
class TreePlan:
    """How tokens see each other in one forward pass. Without a cache, a token's slot is its place in the row."""

    paths: Paths
    windows: list[int | None]
    slots: Tensor
    large_scores: dict[int, bool]
    """By layer, whether its scores need float32. A model's first pass fills it in."""
    cache: KeyValues | None
    kernels: dict[int | None, Kernel]
    """By window. Each is made for the first layer that needs it."""
    mixers: Mixers | None = None
    images: Sequence[tuple[int, int, np.ndarray]] = ()
    """For each image whose tokens look ahead: its first row, its length, and the path to its end."""
    looks_ahead: Collection[int | None] = ()
    """The windows of the layers in which they do."""
    read: ReadRows | None = None
    """If set, the last layer may leave the other rows out."""
    calls: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make this the plan that attention and mixers follow. Not every model hands its keywords down to them."""
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)

    def from_here(self) -> Self:
        """A copy with which the coming layers can be run again."""
        return replace(self, calls=self.calls.copy())

    def next_call(self, kind: str) -> int:
        """Calls are counted, not named by their layer: some models attend twice in a layer, or loop over layers."""
        self.calls[kind] += 1
        return self.calls[kind] - 1

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, **extras: Any) -> Tensor:
        if layer not in self.large_scores:
            scores = torch.einsum("qhrd,khd->qhrk", query.unflatten(1, (key.shape[1], -1)), key)
            self.large_scores[layer] = bool(scores.abs().max() * scale > LARGE_SCORE)
        return self.by_kernel(layer, query, key, value, scale, **extras)

    def by_kernel(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, **extras: Any) -> Tensor:
        window = self.windows[layer]
        if window not in self.kernels:
            self.kernels[window] = BlockAttention.of(self.paths, window, query.device)
        if self.large_scores[layer]:
            extras["wide"] = True
        if self.cache is not None:
            key, value = self.cache.write(self.next_call("attention"), self.slots, key, value)
        output = self.kernels[window](query, key, value, scale, **extras)
        for row, length, path in self.images if window in self.looks_ahead else ():
            whole = _attend_to_all(query[row : row + length], key, value, path, window, scale=scale, **extras)
            output = output.slice_scatter(whole, 0, row, row + length)
        return output


_running: ContextVar[TreePlan | None] = ContextVar("plan", default=None)


def current_plan() -> TreePlan | None:
    return _running.get()


@dataclass
class BlockAttention:
    """Attention by matrix products, on any device and in any type. It reads a prefix once for all who share it.

    Every head is a row of its own, so a gather also lays the heads out. Query heads that share a key head become extra
    queries of it, so keys are never repeated.
    """

    layout: BlockLayout
    window: int | None
    _prepared: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    """What the layers share."""

    @classmethod
    def of(cls, paths: Paths, window: int | None, device: torch.device) -> Self:
        return cls(tree_map(lambda tensor: tensor.to(device, non_blocking=True), lay_out(paths, window)), window)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **extras: Any) -> Tensor:
        shape = (key.shape[1], query.shape[1] // key.shape[1])
        rows = [x.flatten(0, 1) for x in (query, key, value)]
        if shape not in self._prepared:
            self._prepared[shape] = self._prepare(*shape, query.dtype)
        prepared, places = self._prepared[shape]
        outputs = []
        for blocks, ready in zip(self.layout.batches, prepared, strict=True):
            attend = partial(self._attend, blocks, ready, shape, scale=scale, **extras)
            outputs.append(attend(*rows) if ready else checkpoint(attend, *rows, use_reentrant=False))
        return _gather(torch.cat(outputs) if len(outputs) > 1 else outputs[0], places)

    def _prepare(self, key_heads: int, repeats: int, dtype: torch.dtype) -> tuple[list[Any], Tensor]:
        """Each batch's indices and mask, and where each token's heads are in the outputs."""
        batches = self.layout.batches
        heads = key_heads * repeats
        pairs = sum(blocks.query_rows.numel() * blocks.key_slots.shape[1] for blocks in batches)
        keep = pairs <= KEPT_PAIRS or not torch.is_grad_enabled()
        places = []
        offset = 0
        for blocks in batches:
            count, width = blocks.query_rows.shape
            rows = torch.arange(offset, offset + count * width * heads, device=self.layout.places.device)
            places.append(rows.view(count, heads, width).transpose(1, 2).flatten(0, 1))
            offset += len(rows)
        prepared = [self._select(blocks, key_heads, repeats, dtype) if keep else None for blocks in batches]
        return prepared, torch.cat(places)[self.layout.places]

    def _select(self, blocks: Blocks, key_heads: int, repeats: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Rows of queries and of keys, each `[block * key head, row]`, and an additive `[block, 1, query, key]`."""

        def by_head(tokens: Tensor, heads: int) -> Tensor:
            rows = tokens[:, None] * heads + torch.arange(heads, device=tokens.device)[:, None]
            return rows.view(len(tokens) * key_heads, -1)

        visible = blocks.visible(self.window)[:, None]
        mask = torch.full(visible.shape, -torch.inf, dtype=dtype, device=visible.device).masked_fill_(visible, 0)
        return by_head(blocks.query_rows, key_heads * repeats), by_head(blocks.key_slots, key_heads), mask

    def _attend(
        self, blocks: Blocks, ready: Any, shape: tuple[int, int], query: Tensor, key: Tensor, value: Tensor, **how: Any
    ) -> Tensor:
        query_rows, key_rows, mask = ready or self._select(blocks, *shape, query.dtype)
        output = _attend(_gather(query, query_rows), _gather(key, key_rows), _gather(value, key_rows), mask, **how)
        return output.flatten(0, 1)


@contextmanager
def apart_from_checkpoints() -> Iterator[None]:
    """For a kernel's trial: gradients are on, and its tensors stay out of any activation checkpoint around it."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        yield


def agree(found: Tensor, expected: Tensor, slack: float = 1) -> bool:
    """Whether two ways of computing the same thing differ by no more than rounding."""
    tolerance = 1e-4 if expected.dtype == torch.float32 else 5e-2
    return bool((found - expected).float().norm() <= slack * tolerance * expected.float().norm())


def _gather(rows: Tensor, places: Tensor) -> Tensor:
    return rows.index_select(0, places.view(-1)).view(*places.shape, *rows.shape[1:])


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float = 0,
    s_aux: Any = None,
    wide: bool = False,
) -> Tensor:
    """Plain matrix products: on a CPU they are several times faster in bfloat16 than torch's fused kernel."""
    if wide:
        query, key, mask = query.float(), key.float(), mask.float()
    scores = torch.baddbmm(mask[0, 0, 0, 0], query, key.transpose(1, 2), beta=0, alpha=scale)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    by_head = scores.view(len(mask), -1, *mask.shape[2:])
    by_head = by_head + mask if scores.requires_grad else by_head.add_(mask)
    if s_aux is None:
        weights = by_head.softmax(-1)
    else:  # sinks take a share of each head's attention
        total = torch.logaddexp(by_head.float().logsumexp(-1, keepdim=True), s_aux.float()[:, None, None])
        weights = (by_head - total).exp()
    return torch.bmm(weights.view_as(scores).to(value.dtype), value)


def _attend_to_all(
    query: Tensor, key: Tensor, value: Tensor, path: np.ndarray, window: int | None, **how: Any
) -> Tensor:
    """Attention for a path's last tokens, which also see each other ahead."""
    depths = torch.arange(len(path), device=query.device)
    too_old = depths <= depths[-len(query) :, None] - (window or len(path))
    slots = upload(path, query.device)
    return masked_attention(query, key[slots], value[slots], too_old, **how)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, hidden: Tensor, **how: Any) -> Tensor:
    """Plain attention on `[token, head, dim]`. `hidden` is `[query, key]`."""
    mask = query.new_zeros(1, 1, *hidden.shape).masked_fill_(hidden, -torch.inf)
    key, value = key.transpose(0, 1), value.transpose(0, 1)
    output = _attend(query.transpose(0, 1).reshape(len(key), -1, query.shape[2]), key, value, mask, **how)
    return output.view(query.shape[1], len(query), -1).transpose(0, 1)


@torch.compiler.disable  # a plan is plain Python, and differs in every pass
def _tree_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    layer = getattr(module, "layer_idx", None) or 0
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    extras = {name: options[name] for name in ("softcap", "s_aux") if options.get(name) is not None}
    plan = current_plan()
    assert plan
    return plan.attend(layer, query, key, value, scale, **extras)[None].contiguous(), None  # some models view it


def register_tree_attention() -> str:
    """Add tree attention to transformers' table, and return its name. Only a config that names it is affected."""
    AttentionInterface.register("agentrl_tree", _tree_attention)
    return "agentrl_tree"
