"""The logprobs of sampled tokens under a policy, computed on prefix trees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from agentrl.models.logprobs import projected_logprobs, target_logprobs
from agentrl.models.policy import Policy
from agentrl.models.tree import Span, node_keys, pack_trees
from agentrl.trajectory import Segment

TREE_TOKENS = {"cpu": 1024, "cuda": 8192}
LOGITS_AT_ONCE = 2**27
"""On a CPU. A GPU takes eight times as many."""

Target = tuple[tuple[int, float, bytes], int, int]
"""A sampled token: the node and the temperature that predict it, its id, and its place."""


@dataclass(frozen=True, kw_only=True)
class TreeLogprobs:
    """What one forward pass found. `places` index the sampled tokens of all the segments, laid end to end."""

    places: Tensor
    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None
    computed_tokens: int


def end_to_end(trees: Sequence[TreeLogprobs], name: str) -> Tensor:
    """One field of every tree, on the CPU and in the order of the segments."""
    if not trees:
        return torch.empty(0)
    order = torch.cat([tree.places for tree in trees]).argsort()
    return torch.cat([getattr(tree, name) for tree in trees])[order].cpu()


def logprobs_by_tree(
    policy: Policy, segments: Sequence[Segment], token_budget: int | None, value_head: torch.nn.Module | None = None
) -> Iterator[TreeLogprobs]:
    """Compute one tree at a time, so that the caller can run its backward pass before the next is built."""
    segments = [segment for segment in segments if any(segment.mask)]
    sampled = [np.flatnonzero(segment.mask) for segment in segments]
    offsets = np.cumsum([0, *map(len, sampled)])
    # The last sampled token is only a target, and whatever follows it predicts nothing that is trained.
    keys = [node_keys(each.ids, each.images)[: depths[-1]] for each, depths in zip(segments, sampled, strict=True)]
    # The longest sequence has to fit in any case, and with a little more room its siblings share its prefix.
    usual = TREE_TOKENS[policy.device.type]
    token_budget = token_budget or max(usual, max(map(len, keys), default=0) + usual // 2)
    for tree in pack_trees(keys, token_budget if policy.shares_prefixes else 0):
        spans = []
        targets = []
        for branch in tree:
            segment = segments[branch.index]
            if branch.shared < len(branch.path):
                positions = policy.positions(segment.ids, segment.images)
                spans.append(Span(segment.ids, segment.images, positions, branch.path, branch.shared))
            depths = sampled[branch.index]
            predictors = zip(branch.path[depths - 1].tolist(), depths.tolist(), strict=True)
            for place, (node, depth) in enumerate(predictors, offsets[branch.index]):
                targets.append(((node, segment.temperatures[depth], segment.allowed[depth]), segment.ids[depth], place))
        yield _forward(policy, spans, sorted(targets), value_head)


def _forward(
    policy: Policy, spans: list[Span], targets: list[Target], value_head: torch.nn.Module | None
) -> TreeLogprobs:
    """One pass over a tree. Targets with the same node and temperature read one row of logits."""
    on_device = partial(torch.tensor, device=policy.device)
    predictors, ids, places = zip(*targets, strict=True)
    rows = {predictor: row for row, predictor in enumerate(dict.fromkeys(predictors))}
    readers = on_device([rows[predictor] for predictor in predictors])
    nodes = [node for node, *_ in rows]
    temperatures = on_device([temperature for _, temperature, _ in rows], dtype=torch.float32)
    wanted = temperatures, policy.banned_ids, readers, on_device(ids), [allowed for *_, allowed in rows]
    logits_at_once = LOGITS_AT_ONCE * (8 if policy.device.type == "cuda" else 1)
    rows_at_once = max(1, logits_at_once // policy.model.config.get_text_config().vocab_size)
    if len(nodes) > rows_at_once and policy.logit_scale:
        hidden = policy.hidden(spans, nodes)
        logprobs, entropy = projected_logprobs(policy.project, rows_at_once, hidden, *wanted)
    elif value_head:
        logits, hidden = policy.logits_and_hidden(spans, nodes)
        logprobs, entropy = target_logprobs(logits, *wanted)
    else:
        logprobs, entropy = target_logprobs(policy.logits(spans, nodes), *wanted)
    return TreeLogprobs(
        places=on_device(places),
        logprobs=logprobs,
        entropy=entropy,
        values=value_head(hidden.float())[readers, 0] if value_head else None,
        computed_tokens=sum(map(len, spans)),
    )
