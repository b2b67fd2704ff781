"""The logprobs of sampled tokens under a policy, computed on prefix trees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from agentrl.models.logprobs import target_logprobs
from agentrl.models.policy import Policy
from agentrl.models.tree import Run, node_keys, pack_trees
from agentrl.trajectory import Segment


@dataclass(frozen=True, kw_only=True)
class Scores:
    """What one forward pass found. `places` index the sampled tokens of all the segments, laid end to end."""

    places: Tensor
    logprobs: Tensor
    entropy: Tensor
    computed_tokens: int


def score(policy: Policy, segments: Sequence[Segment], token_budget: int) -> Iterator[Scores]:
    """One tree at a time, so that the caller can run its backward pass before the next is built."""
    sampled = [np.flatnonzero(segment.mask) for segment in segments]
    offsets = np.cumsum([0, *map(len, sampled)])
    scored = [index for index, depths in enumerate(sampled) if len(depths)]
    # The last sampled token is only a target, and whatever follows it predicts nothing that is trained.
    keys = [node_keys(segments[index].ids, segments[index].images)[: sampled[index][-1]] for index in scored]
    for tree in pack_trees(keys, token_budget if policy.shares_prefixes else 0):
        runs, pairs = [], []
        for branch in tree:
            index = scored[branch.index]
            segment, depths = segments[index], sampled[index]
            if branch.shared < len(branch.path):
                positions = policy.positions(segment.ids, segment.images)
                ids, images = segment.ids, segment.images
                runs.append(Run(ids=ids, images=images, positions=positions, path=branch.path, start=branch.shared))
            nodes, places = branch.path[depths - 1].tolist(), range(offsets[index], offsets[index + 1])
            pairs += [
                ((node, segment.temperatures[depth]), segment.ids[depth], place)
                for node, depth, place in zip(nodes, depths.tolist(), places, strict=True)
            ]
        predictors, targets, tree_places = zip(*sorted(pairs), strict=True)
        rows = {predictor: row for row, predictor in enumerate(dict.fromkeys(predictors))}
        logprobs, entropy = target_logprobs(
            policy.logits(runs, [node for node, _ in rows]),
            torch.tensor([temperature for _, temperature in rows], dtype=torch.float32, device=policy.device),
            policy.banned_ids,
            torch.tensor([rows[predictor] for predictor in predictors], device=policy.device),
            torch.tensor(targets, device=policy.device),
        )
        yield Scores(
            places=torch.tensor(tree_places, device=policy.device),
            logprobs=logprobs,
            entropy=entropy,
            computed_tokens=sum(map(len, runs)),
        )
