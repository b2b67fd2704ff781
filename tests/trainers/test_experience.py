"""What reaches the backend, for episodes written straight into a store."""

import math
from dataclasses import replace

import pytest
import torch

from agentrl import ConfigError, StopReason, Trajectory
from agentrl.models.hardware import ComputeThread
from agentrl.rollouts.group import Group
from agentrl.rollouts.outcomes import outcome_of
from agentrl.rollouts.summary import summary_of
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore
from agentrl.trainers.experience import Experience
from agentrl.trainers.learner import LocalLearner
from agentrl.trainers.losses import Objective
from agentrl.trainers.replay import Replay
from agentrl.trainers.update import schedule, update
from agentrl.trajectory import Turn
from tests.architectures import segment
from tests.trainers.kit import algorithm_of


class Recorder:
    """Its logprobs are -1, or -1.5 under the reference, and its values 0."""

    def __init__(self):
        self.batches, self.scored = [], []

    def logprobs(self, segments, reference=False):
        self.scored.append("reference" if reference else "policy")
        return torch.full([sum(sum(each.mask) for each in segments)], -1.5 if reference else -1.0)

    def logprobs_and_values(self, segments):
        logprobs = self.logprobs(segments)
        return logprobs, torch.zeros_like(logprobs)

    def update(self, batch, loss):
        self.batches.append(batch)
        return {"logprob_gap": 0.0} if batch.segments else {}


def episode(*masks, token=1, rewards=None):
    """One segment for each mask, and one turn for each sampled token."""
    places = [(number, at) for number, mask in enumerate(masks) for at, on in enumerate(mask) if on]
    turns = [Turn(segment=n, start=at, end=at + 1, reward=(rewards or {}).get(i)) for i, (n, at) in enumerate(places)]
    segments = [segment([token] * len(mask), mask) for mask in masks]
    return Trajectory(messages=[], segments=segments, turns=turns, stop_reason=StopReason.DONE)


async def step(groups, functions=None, **settings):
    """`groups` holds lists of (trajectory, reward)."""
    backend, episodes, settings = Recorder(), Episodes(await LocalStore.open()), Settings(**settings)
    stored = []
    for number, group in enumerate(groups):
        tags = {}
        for index, (trajectory, reward) in enumerate(group):
            key = f"{number}/{index}"
            tags[key] = summary_of(trajectory, str(number), "tasks") | {"reward": reward}
            tags[key]["outcome"] = outcome_of(trajectory, outage=reward is None).value
            await episodes.put(key, trajectory, {}, tags[key])
        stored.append(Group(episodes=tags))
    algorithm, learner = algorithm_of(settings, **(functions or {})), LocalLearner(backend, ComputeThread(), "")
    updates = settings.epochs * settings.updates_per_step
    experience = Experience(stored, episodes, learner, kl_coef=settings.kl_coef, updates=updates)
    await algorithm.prepare(experience)
    await update(1, experience, algorithm, None, settings)
    return backend, experience.metrics


def scored(*rewards, token=1):
    return [(episode([0, 1], token=token), reward) for reward in rewards]


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
@pytest.mark.parametrize("rewards", [[1.0, 1.0], [0.3], [0.1] * 7])
def test_equal_rewards_give_exactly_zero(name, rewards):
    assert algorithm_of(Settings(algorithm=name)).advantages(rewards) == [0.0] * len(rewards)


async def test_missing_rewards_leave_the_loss_and_equal_ones_only_count_in_its_denominator():
    backend, _ = await step([scored(1.0, 1.0, None), scored(*[0.1] * 7), scored(0.0, None, 1.0)])
    [batch] = backend.batches
    assert batch.columns["advantages"].tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5], abs=1e-3)
    assert batch.weights.tolist() == pytest.approx([1 / 11] * 2)


async def test_the_baseline_counts_episodes_and_not_segments():
    backend, _ = await step([[(episode([0, 1], [0, 1], [0, 1]), 1.0), (episode([0, 1]), 0.0)]], algorithm="dr_grpo")
    assert backend.batches[0].columns["advantages"].tolist() == [0.5, 0.5, 0.5, -0.5]


@pytest.mark.parametrize(
    ("settings", "scorings", "stages"),
    [
        ({}, [], set()),
        ({"kl_coef": 0.1}, ["reference"], {"ref_logprob"}),
        ({"epochs": 2}, ["policy"], {"old_logprob"}),
        ({"algorithm": "ppo", "kl_coef": 0.1}, ["reference", "policy"], {"ref_logprob", "old_logprob"}),
    ],
)
async def test_only_needed_stages_run_and_each_is_timed(settings, scorings, stages):
    backend, metrics = await step([scored(0.0, 1.0)], **settings)
    assert backend.scored == scorings
    assert {name[8:] for name in metrics if name.startswith("seconds/")} == {"advantage"} | stages


async def test_each_epoch_sees_each_group_once_in_a_new_order():
    backend, _ = await step([scored(0.0, 1.0, token=n) for n in range(6)], epochs=3, updates_per_step=3)
    seen = [[each.ids[0] for each in batch.segments] for batch in backend.batches]
    epochs = [(*seen[at], *seen[at + 1], *seen[at + 2]) for at in (0, 3, 6)]
    assert all(sorted(epoch) == sorted([*range(6)] * 2) for epoch in epochs) and len(set(epochs)) == 3
    assert all(batch.weights.sum() == pytest.approx(1) for batch in backend.batches)


PLAIN_PPO = {"algorithm": "ppo", "gae_lambda": 1.0, "whiten": False}


async def test_observations_add_no_decay_kl_or_value():
    three_actions = [[(episode([0, 1, 0, 0, 0, 1, 0, 1, 0, 0]), 1.0)]]
    backend, _ = await step(three_actions, discount=0.5, **PLAIN_PPO)
    assert backend.batches[0].columns["returns"].tolist() == [0.25, 0.5, 1.0]
    backend, _ = await step(three_actions, kl_coef=0.2, **PLAIN_PPO)
    assert backend.batches[0].columns["returns"].tolist() == pytest.approx([0.7, 0.8, 0.9])


async def test_turn_rewards_fall_where_they_were_given_even_across_segments_and_are_clipped():
    trajectory = episode([0, 1, 0, 1], [0, 1], rewards={0: 5.0, 2: 0.5})
    trajectory = replace(trajectory, turns=[trajectory.turns[at] for at in (0, 2, 1)])
    backend, _ = await step([[(trajectory, 6.5)]], reward_clip=2.0, **PLAIN_PPO)
    assert backend.batches[0].columns["returns"].tolist() == [3.5, 1.0, 1.5]


async def test_whitening_spans_the_step():
    backend, _ = await step([scored(0.0), scored(1.0), scored(5.0)], algorithm="ppo")
    whitened = backend.batches[0].columns["advantages"]
    assert (whitened.mean().item(), whitened.std().item()) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize(("kl", "coef"), [(1.0, 0.51), (0.11, 0.505), (0.001, 0.49)])
def test_the_kl_coefficient_follows_its_target(kl, coef):
    assert algorithm_of(Settings(kl_coef=0.1, kl_target=0.1)).next_kl_coef(0.5, kl) == pytest.approx(coef)


def test_fifty_steps_under_the_kl_target_leave_a_third_of_the_coefficient():
    coef, algorithm = 0.04, algorithm_of(Settings(kl_coef=0.04, kl_target=0.1))
    for _ in range(50):
        coef = algorithm.next_kl_coef(coef, kl=0.001)
    assert coef == pytest.approx(0.015, abs=5e-4)


def kl_gradient(logprobs, reference, leaf, weights=1.0):
    zeros = torch.zeros(len(reference))
    columns = {"sampler_logprobs": logprobs.detach(), "ref_logprobs": reference, "advantages": zeros}
    columns |= {"sequences": zeros.long(), "supplied": zeros, "entropy": zeros}
    return torch.autograd.grad((Objective(kl_coef=1.0)(logprobs, columns)[0] * weights).sum(), leaf)[0]


def test_the_kl_term_has_the_gradient_of_the_policys_kl_from_the_reference():
    torch.manual_seed(0)
    logits, reference = torch.randn(6, requires_grad=True), torch.randn(6).log_softmax(0)
    exact = torch.autograd.grad((logits.softmax(0) * (logits.log_softmax(0) - reference)).sum(), logits)[0]
    torch.testing.assert_close(kl_gradient(logits.log_softmax(0), reference, logits, logits.softmax(0).detach()), exact)


def test_one_token_far_below_the_reference_has_a_bounded_gradient():
    logprobs = torch.tensor([-15.0, -60.0], requires_grad=True)
    assert kl_gradient(logprobs, torch.tensor([-1.0, -1.0]), logprobs).tolist() == [-14, -59]


async def test_by_default_the_first_token_of_a_long_reply_gets_the_whole_reward():
    backend, _ = await step([[(episode([0] + [1] * 256), 1.0)]], algorithm="ppo")
    assert backend.batches[0].columns["returns"][0] == 1


def failed(reward):
    return replace(episode([0, 1]), stop_reason=StopReason.TIMEOUT), reward


async def test_clipping_and_the_overlong_penalty_never_let_a_failure_win():
    long = replace(episode([0, 1, 1, 1, 1]), turns=[Turn(segment=0, start=1, end=5)])
    backend, _ = await step([[(long, 0.0), failed(0.0), *scored(1.0)]], overlong=0.5, max_new_tokens=4)
    of_long, *_, of_failed, _ = backend.batches[0].columns["advantages"].tolist()
    assert of_failed == of_long < 0

    costly = episode([0, 1, 1, 1], rewards={0: -1.0, 1: -1.0, 2: -1.0})
    backend, _ = await step([[(costly, -3.0)], [failed(0.0)]], reward_clip=1.0, **PLAIN_PPO)
    assert backend.batches[0].columns["returns"].tolist() == [-3, -2, -1, -3]


async def test_a_users_advantage_is_used_and_checked():
    backend, _ = await step([scored(2.0, 3.0)], functions={"advantage": lambda rewards: rewards})
    assert backend.batches[0].columns["advantages"].tolist() == [2.0, 3.0]
    with pytest.raises(ConfigError, match="finite number"):
        await step([scored(2.0, 3.0)], functions={"advantage": lambda rewards: [math.nan, 1]})


def test_stale_tokens_get_a_capped_weight_and_supplied_ones_their_likelihood():
    logprobs = torch.tensor([-1.0, -1.0, -1.0, -2.0], requires_grad=True)
    columns = {"sampler_logprobs": -1 - torch.tensor([1.0, 0.5, 9.0, 1.0]).log(), "advantages": torch.ones(4)}
    columns |= {"sequences": torch.arange(4), "supplied": torch.arange(4) == 3, "entropy": torch.zeros(4)}
    losses, metrics = Objective(importance_cap=2.0)(logprobs, columns)
    losses.sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-1, -0.5, -2, -1])
    assert metrics["data_loss"].tolist() == [2.0] and len(metrics["logprob_gap"]) == 3


def test_replay_keeps_apart_groups_of_one_name_from_different_steps():
    stored = {f"{at}/{index}": {"group": "g", "step": at, "reward": index} for at in (1, 2) for index in (0, 1)}
    groups, _ = Replay(Settings(replay_steps=2), Settings()).choose(stored, 3)
    assert sorted(list(group.episodes) for group in groups) == [["1/0", "1/1"], ["2/0", "2/1"]]


def test_the_learning_rate_warms_up_and_decays():
    settings = Settings(steps=6, warmup_steps=2, schedule="cosine")
    assert [schedule(step, settings) for step in range(1, 7)] == pytest.approx([0.5, 1, 1, 0.854, 0.5, 0.146], abs=1e-3)
