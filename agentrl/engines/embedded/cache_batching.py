"""One batched pass over sequences that each have a transformers cache of their own."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agentrl.models.policy import Policy, rescales_positions
from agentrl.models.tree import Span
from agentrl.private_apis.torch import tree_map

GROWING = ("keys", "values")
"""These are `[row, head, token, dim]`, and are padded on the left. All other tensors have one size in every row."""
LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer")


def may_stack(policy: Policy, cache: Any) -> bool:
    """Whether batching is worth a trial, which would not show other cached state, or effects of the longest row."""
    config = policy.model.config.get_text_config()
    return (
        type(cache).__name__ == "DynamicCache"
        and all(type(layer).__name__ in LAYERS for layer in cache.layers)
        and not (rescales_positions(config) or getattr(config, "attention_chunk_size", None))
    )


def step_together(policy: Policy, spans: Sequence[Span], caches: Sequence[Any], argument: str) -> Tensor:
    """The logits after spans of one token each. Afterwards each cache is a view of its row of the batch's."""
    lengths = torch.tensor([len(span.path) for span in spans])
    longest = caches[int(lengths.argmax())]
    stacked = copy.copy(longest)
    stacked.layers = [copy.copy(layer) for layer in longest.layers]
    for layer, *rows in zip(stacked.layers, *(cache.layers for cache in caches), strict=True):
        for name, value in vars(layer).items():
            vars(layer)[name] = tree_map(partial(_stack, name), value, *(vars(row)[name] for row in rows))
    before = [dict(vars(layer)) for layer in longest.layers]
    inputs = {name: tokens.transpose(-1, -2) for name, tokens in policy.token_inputs(spans).items()}
    if any("keys" in layer for layer in before):
        inputs["attention_mask"] = (torch.arange(int(lengths.max()), 0, -1) <= lengths[:, None]).long()
    inputs = {name: tensor.contiguous().to(policy.device) for name, tensor in inputs.items()}
    logits = policy.model(**inputs, use_cache=True, **{argument: stacked}).logits[:, -1]
    for row, (cache, length) in enumerate(zip(caches, lengths.tolist(), strict=True)):
        for own, old, new in zip(cache.layers, before, stacked.layers, strict=True):
            for name, value in vars(new).items():
                vars(own)[name] = tree_map(partial(_row, name, row, length), vars(own)[name], old[name], value)
    return logits


def _stack(name: str, longest: Any, *rows: Any) -> Any:
    if not isinstance(longest, Tensor) or not longest.ndim:
        return copy.deepcopy(longest)
    if name not in GROWING:
        return torch.cat(rows)
    return torch.cat([torch.nn.functional.pad(row, (0, 0, longest.shape[2] - row.shape[2], 0)) for row in rows])


def _row(name: str, row: int, length: int, own: Any, before: Any, after: Any) -> Any:
    if isinstance(after, Tensor) and after.ndim:
        return after[row : row + 1, :, -length:] if name in GROWING else after[row : row + 1]
    counts = type(after) is int or isinstance(after, Tensor)
    return own + (after - before) if counts else after
