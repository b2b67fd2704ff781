"""Turn credit against its definition, and what a branch sends to the backend."""

import random
import statistics
from dataclasses import replace

import pytest

from agentrl.settings import Settings
from agentrl.trainers.turn_credit import Move, moves_of, turn_advantages
from tests.trainers.kit import algorithm_of
from tests.trainers.test_experience import episode, step

standard_scores = algorithm_of(Settings()).advantages


def random_group(rng, branches, kinds=2):
    """With few kinds of observation and reply, episodes also meet by chance."""

    def moves():
        return [
            Move(observation=rng.randrange(kinds), reply=rng.randrange(kinds), reward=rng.choice([0, 0, 1, -0.5]))
            for _ in range(rng.randint(1, 5))
        ]

    episodes = {str(number): moves() for number in range(rng.randint(1, 5))}
    for number, parent in enumerate(rng.choices(list(episodes.values()), k=branches)):
        at = rng.randrange(len(parent))
        first, *rest = moves()
        shared = [replace(move, shared=True) for move in parent[:at]]
        if rng.random() < 0.7:  # or else the env, or another seat, answered otherwise
            first = replace(first, observation=parent[at].observation)
        episodes[f"branch {number}"] = [*shared, first, *rest]
    return episodes


def scores_of(episodes):
    totals = [sum(move.reward for move in moves) for moves in episodes.values()]
    return dict(zip(episodes, standard_scores(totals), strict=True))


def naive(episodes, scores, discount):
    sampled = [(key, at) for key, moves in episodes.items() for at, move in enumerate(moves) if not move.shared]

    def history(key, at):
        return [(move.observation, move.reply) for move in episodes[key][: at + 1]]

    def draws(key, at):
        """The episodes that have this turn, and then end or sample for themselves."""
        alike = [other for other in episodes if history(other, at) == history(key, at)]
        return [other for other in alike if is_last(other, at) or (other, at + 1) in sampled]

    def is_last(key, at):
        return at == len(episodes[key]) - 1

    def outcome(key, at):
        return statistics.fmean(scores[k] if is_last(k, at) else outcome(k, at + 1) for k in draws(key, at))

    def gain(key, at):
        later = {k: 0.0 if is_last(k, at) else gain(k, at + 1) for k in draws(key, at)}
        return statistics.fmean(episodes[k][at].reward + discount * later[k] for k in later)

    baseline = statistics.fmean(outcome(key, at) for key, at in sampled if at == 0)
    advantages = {key: [0.0] * len(moves) for key, moves in episodes.items()}
    for key, at in sampled:
        peers = [gain(k, t) for k, t in sampled if episodes[k][t].observation == episodes[key][at].observation]
        spread = statistics.stdev(peers) if len(peers) > 1 else 0.0
        advantages[key][at] = outcome(key, at) - baseline + (gain(key, at) - statistics.fmean(peers)) / (spread + 1e-4)
    return advantages


@pytest.mark.parametrize("discount", [1.0, 0.8])
def test_random_trees_match_the_definition(discount):
    rng = random.Random(0)
    for _ in range(30):
        episodes = random_group(rng, branches=rng.randint(0, 5), kinds=rng.choice([2, 3]))
        scores = scores_of(episodes)
        expected = naive(episodes, scores, discount)
        found = turn_advantages(episodes, scores, standard_scores, discount)
        assert found == {key: pytest.approx(values, abs=1e-9) for key, values in expected.items()}


def test_where_nothing_repeats_each_turn_has_its_episodes_advantage():
    episodes = random_group(random.Random(5), branches=0, kinds=10**9)
    scores = scores_of(episodes)
    found = turn_advantages(episodes, scores, standard_scores, 0.9)
    assert any(scores.values()) and found == {key: [scores[key]] * len(episodes[key]) for key in episodes}


def test_equal_rewards_give_exactly_zero_in_any_tree():
    rng = random.Random(1)
    for _ in range(20):
        episodes = {
            key: [replace(move, reward=0.1 if move is moves[-1] else 0.0) for move in moves]
            for key, moves in random_group(rng, branches=5).items()
        }
        found = turn_advantages(episodes, scores_of(episodes), standard_scores, 1.0)
        assert not any(any(values) for values in found.values())


def test_a_branch_whose_parent_was_left_out_still_gets_credit():
    episodes = {
        "other": [Move(observation=0, reply=0, reward=0.0)],
        "branch": [Move(observation=0, reply=1, reward=0.0, shared=True), Move(observation=1, reply=0, reward=1.0)],
    }
    found = turn_advantages(episodes, {"other": -1.0, "branch": 1.0}, standard_scores, 1.0)
    assert found["branch"][0] == 0 and found["branch"][1] > 0


@pytest.mark.parametrize("goes_on", [True, False], ids=["an opponent answers otherwise", "the seat has no more turns"])
def test_a_shared_turn_gets_credit_for_its_branch_whatever_follows_it(goes_on):
    def after(opening, observation):
        return [opening, Move(observation=observation, reply=0, reward=0.0)] if goes_on else [opening]

    opening = Move(observation="start", reply=0, reward=0.0)
    episodes = {
        "parent": after(opening, "a"),
        "other": after(replace(opening, reply=1), "b"),
        "branch": after(replace(opening, shared=True), "c"),
    }
    found = turn_advantages(episodes, {"parent": -1.0, "other": -1.0, "branch": 2.0}, standard_scores, 1.0)
    assert (found["parent"][0], found["other"][0]) == (0.75, -0.75)


def test_a_turn_keeps_its_clipped_reward_and_the_last_gets_the_rest():
    moves = moves_of(episode([0, 1, 1, 1], rewards={0: 5.0, 2: 0.5}), total=1.0, limit=2.0)
    assert [move.reward for move in moves] == [2.0, 0.0, -1.0]


def played(*observations, shared=0, token=1):
    trajectory = episode([0] + [1] * len(observations), token=token)
    trajectory.turns = [
        replace(turn, observation=observation, shared=at < shared)
        for at, (turn, observation) in enumerate(zip(trajectory.turns, observations, strict=True))
    ]
    return trajectory


async def test_a_shared_turn_is_trained_once_with_what_followed_it_in_both_episodes():
    branch = played("a", "b", "d", shared=1)
    branch.segments[0].ids[2] = 3
    group = [(played("a", "b"), 1.0), (played("a", "c", token=2), 0.0), (branch, 0.0)]
    backend, _ = await step([group], algorithm="dr_grpo", turn_credit=True, max_new_tokens=1)
    [batch] = backend.batches
    # The first turn is worth 1/2 where the other opening is worth 0, so the baseline is 1/4.
    expected = [1 / 4 + 1 / 4, 3 / 4 + 1 / 2, -1 / 4 - 1 / 4, -1 / 4, 0, -1 / 4 - 1 / 2, -1 / 4]
    assert batch.columns["advantages"].tolist() == pytest.approx(expected)
    assert batch.weights.tolist() == pytest.approx([1 / 3] * 4 + [0] + [1 / 3] * 2)
    backend, _ = await step([group], turn_credit=True)
    assert backend.batches[0].weights.tolist() == pytest.approx([1 / 6] * 4 + [0] + [1 / 6] * 2)


async def test_advantages_follow_their_turns_where_segments_interleave():
    def interleaved(*observations):
        trajectory = episode([0, 1, 1], [0, 1])
        first, third, second = trajectory.turns
        in_order = zip([first, second, third], observations, strict=True)
        trajectory.turns = [replace(turn, observation=observation) for turn, observation in in_order]
        return trajectory

    group = [(interleaved("a", "same", "b"), 1.0), (interleaved("c", "same", "d"), 0.0)]
    backend, _ = await step([group], algorithm="dr_grpo", turn_credit=True)
    assert backend.batches[0].columns["advantages"].tolist() == [0.5, 0.5, 1.0, -0.5, -0.5, -1.0]
