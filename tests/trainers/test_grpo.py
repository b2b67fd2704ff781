import math
import random

import pytest
import torch

from agentrl.trainers.grpo import clipped_loss, group_advantages


@pytest.mark.parametrize("rewards", [[1.0, 1.0], [0.3], [0.1] * 7, []])
def test_equal_rewards_give_exactly_zero(rewards):
    assert group_advantages(rewards) == [0.0] * len(rewards)


def test_advantages_are_standard_scores():
    rewards = torch.tensor([0.0, 1.0, 1.0, 0.25])
    expected = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    assert group_advantages(rewards.tolist()) == pytest.approx(expected.tolist())


@pytest.mark.parametrize("seed", range(50))
def test_the_loss_and_its_gradient_match_the_formula(seed):
    rng = random.Random(seed)
    new, old, sampler, reference = (rng.uniform(-2, -1) for _ in range(4))
    advantage = rng.uniform(-1, 1)

    def formula(new):
        ratio = math.exp(new - old)
        surrogate = min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage)
        kl = math.exp(reference - new) - (reference - new) - 1
        return -min(math.exp(old - sampler), 1.5) * surrogate + 0.1 * kl

    values = {"advantages": advantage, "old_logprobs": old, "sampler_logprobs": sampler, "ref_logprobs": reference}
    logprobs = torch.tensor([new], dtype=torch.float64, requires_grad=True)
    columns = {name: logprobs.new_tensor([value]) for name, value in values.items()}
    loss, _ = clipped_loss(logprobs, columns, clip=0.2, kl_coef=0.1, importance_cap=1.5)
    loss.backward()
    assert loss.item() == pytest.approx(formula(new))
    assert logprobs.grad.item() == pytest.approx((formula(new + 1e-6) - formula(new - 1e-6)) / 2e-6, abs=1e-6)
