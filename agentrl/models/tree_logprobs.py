"""The logprobs of sampled tokens under a policy, computed on prefix trees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True, kw_only=True)
class TreeLogprobs:
    """What one forward pass found. `places` index the sampled tokens of all the segments, laid end to end."""

    places: Tensor
    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None
    computed_tokens: int


def end_to_end(trees: Sequence[TreeLogprobs], name: str) -> Tensor:
    """One field of every tree's scores, on the CPU and in the order of the segments."""
    if not trees:
        return torch.empty(0)
    return torch.cat([getattr(tree, name) for tree in trees])[
        torch.cat([tree.places for tree in trees]).argsort()
    ].cpu()


def logprobs_by_tree(
    policy: Policy, segments: Sequence[Segment], token_budget: int | None, value_head: torch.nn.Module | None = None
) -> Iterator[TreeLogprobs]:
    """One tree at a time, so that the caller can run its backward pass before the next is built."""
    usual, scale = TREE_TOKENS[policy.device.type], 8 if policy.device.type == "cuda" else 1
    sampled = [np.flatnonzero(segment.mask) for segment in segments]
    offsets = np.cumsum([0, *map(len, sampled)])
    scored = [index for index, depths in enumerate(sampled) if len(depths)]
    # The last sampled token is only a target, and whatever follows it predicts nothing that is trained.
    keys = [node_keys(segments[index].ids, segments[index].images)[: sampled[index][-1]] for index in scored]
    # The longest sequence has to fit in any case, and with a little more room its siblings share its prefix.
    token_budget = token_budget or max(usual, max(map(len, keys), default=0) + usual // 2)
    for tree in pack_trees(keys, token_budget if policy.shares_prefixes else 0):
        spans, pairs = [], []
        for branch in tree:
            index = scored[branch.index]
            segment, depths = segments[index], sampled[index]
            if branch.shared < len(branch.path):
                positions = policy.positions(segment.ids, segment.images)
                ids, images = segment.ids, segment.images
                spans.append(Span(ids=ids, images=images, positions=positions, path=branch.path, start=branch.shared))
            nodes, places = branch.path[depths - 1].tolist(), range(offsets[index], offsets[index + 1])
            pairs += [
                ((node, segment.temperatures[depth]), segment.ids[depth], place)
                for node, depth, place in zip(nodes, depths.tolist(), places, strict=True)
            ]
        predictors, targets, tree_places = zip(*sorted(pairs), strict=True)
        rows = {predictor: row for row, predictor in enumerate(dict.fromkeys(predictors))}
        readers = torch.tensor([rows[predictor] for predictor in predictors], device=policy.device)
        nodes = [node for node, _ in rows]
        temperatures = torch.tensor([temperature for _, temperature in rows], dtype=torch.float32, device=policy.device)
        wanted = temperatures, policy.banned_ids, readers, torch.tensor(targets, device=policy.device)
        at_once = max(1, LOGITS_AT_ONCE * scale // policy.model.config.get_text_config().vocab_size)
        hidden: Tensor | None
        if len(nodes) > at_once and policy.logit_scale:
            hidden = policy.hidden(spans, nodes)
            logprobs, entropy = projected_logprobs(policy.project, at_once, hidden, *wanted)
        else:
            logits, hidden = (
                policy.logits_and_hidden(spans, nodes) if value_head else (policy.logits(spans, nodes), None)
            )
            logprobs, entropy = target_logprobs(logits, *wanted)
            del logits  # the next tree's must not be made beside them
        yield TreeLogprobs(
            places=torch.tensor(tree_places, device=policy.device),
            logprobs=logprobs,
            entropy=entropy,
            values=value_head(hidden.float())[readers, 0] if value_head and hidden is not None else None,
            computed_tokens=sum(map(len, spans)),
        )
