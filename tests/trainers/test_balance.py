"""How long ranks wait for each other: a simulation of their passes, with the sizes of a real model."""

import random
from itertools import chain

import numpy as np
import pytest
import torch
import transformers as tf

from agentrl.models.pieces import cut_tree, down_and_up, grow_tree
from agentrl.models.tree_logprobs import Work
from agentrl.trainers.torch.balance import RowCost, TokenCost, balanced
from tests.architectures import segment, stock_model
from tests.real_configs import REAL_CONFIGS

RANKS = 8
SCALE = 64
"""One simulated token stands for this many."""
TIMES = {Work.DOWN: 1, Work.UP: 3, Work.LEAF: 3}


def cost_of(name):
    with torch.device("meta"):
        cost = TokenCost.of(tf.AutoModelForCausalLM.from_config(REAL_CONFIGS[name]()))
    return TokenCost(cost.matrices, cost.per_key * SCALE, cost.windows)


def episodes(seed, groups=16, size=8):
    """Groups whose lengths go from 8,000 to 64,000 tokens, after a prompt of 2,000."""
    rng = random.Random(seed)
    found = []
    for group in range(groups):
        typical = 8000 * 8 ** rng.random()
        for member in range(size):
            length = int(np.clip(typical * rng.uniform(0.7, 1.3), 8000, 64_000))
            ids = [group] * (2000 // SCALE) + [groups + member] * ((length - 2000) // SCALE)
            found.append(segment(ids, [0] * len(ids)))
    return found, [list(range(first, first + size)) for first in range(0, len(found), size)]


def passes(segments, cost):
    """The kind and the work of each pass of one rank."""
    root, _ = grow_tree(each.ids for each in segments)
    for piece, going_down in down_and_up(cut_tree(root, 8192 // SCALE, [()] * len(segments))):
        limbs = piece.stem if going_down else piece.stem + piece.twigs
        if limbs:
            work = sum(cost.up_to(limb.end) - cost.up_to(limb.start) for limb in limbs)
            yield Work.DOWN if going_down else Work.UP if piece.stem else Work.LEAF, work


def time_in_step(queues):
    time = 0
    while queues := [queue for queue in queues if queue]:
        work = max(queue[0][0] for queue in queues)
        time += TIMES[work] * max(queue.pop(0)[1] for queue in queues if work.serves(queue[0][0]))
    return time


def slowdowns(name, seed):
    """Over a perfect division: the busiest rank's work, the time in step, and that with whole groups by tokens."""
    cost, (segments, groups) = cost_of(name), episodes(seed)
    perfect = sum(TIMES[kind] * work for kind, work in passes(segments, cost)) / RANKS
    costs = chain(*(cost.of_group([[segments[row]] for row in group]) for group in groups))
    shares = balanced(groups, dict(enumerate(costs)), RANKS)
    assert sorted(chain(*shares)) == list(range(len(segments)))
    queues = [list(passes([segments[row] for row in share], cost)) for share in shares]
    busiest = max(sum(TIMES[kind] * work for kind, work in queue) for queue in queues)
    plain = [[] for _ in range(RANKS)]
    for group in sorted(groups, key=lambda group: -sum(len(segments[row].ids) for row in group)):
        min(plain, key=lambda own: sum(len(each.ids) for each in own)).extend(segments[row] for row in group)
    plain_time = time_in_step([list(passes(own, cost)) for own in plain])
    return busiest / perfect, time_in_step(queues) / perfect, plain_time / perfect


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", pytest.param("Qwen3-8B", marks=pytest.mark.slow)])
def test_ranks_with_episodes_from_8k_to_64k_are_balanced_by_work(name):
    busiest, in_step, plain = np.mean([slowdowns(name, seed) for seed in range(3)], 0)
    assert busiest < 1.1 and in_step < 1.6 and in_step < 0.8 * plain


def test_a_token_costs_more_with_its_depth_up_to_a_layers_window():
    cost = TokenCost.of(stock_model("gemma2, soft caps"))
    first, early, late = (cost.up_to(depth + 1) - cost.up_to(depth) for depth in (0, 10, 20))
    assert (early - first, late - early) == ((10 + 4.5) * 2 * 32, 10 * 2 * 32)
    assert TokenCost.of(stock_model("qwen3.5, linear attention")).windows == [None]
    assert TokenCost.of(stock_model("gemma4, shared keys")).per_key == 2 * 32


def test_a_group_that_shares_much_is_cut_only_to_relieve_a_rank():
    costs = {row: RowCost(alone=10, added=5 if row % 4 else 10) for row in range(8)}
    groups = [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert balanced(groups, costs, 2) == groups
    assert sorted(balanced(groups, costs, 4)) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert balanced([[0, 1]], costs, 3) == [[0], [1], []]
    assert balanced([], {}, 2) == [[], []]
