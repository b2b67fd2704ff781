"""Advantages and losses beside TRL's and TorchRL's, on the same tensors."""

import random

import pytest
import torch
import trl
from datasets import Dataset
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential, TensorDictModule
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value.functional import generalized_advantage_estimate
from trl.rewards import get_soft_overlong_punishment

from agentrl.settings import Settings
from agentrl.trainers.algorithms.ppo import PpoObjective, generalized_advantages
from tests.trainers.kit import algorithm_of

REWARDS = [[0.0, 1.0, 1.0, 0.25], [0.1] * 4, [-2.0, 3.0, 0.5, 0.5]]
LONGEST = 6
TRL_OPTIONS = {
    "grpo": {"loss_type": "bnpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "rloo": {},
}


def trl_trainer(name, model, folder):
    """A real trainer, and the batch that it makes for REWARDS."""
    config, trainer = (trl.RLOOConfig, trl.RLOOTrainer) if name == "rloo" else (trl.GRPOConfig, trl.GRPOTrainer)
    sizes = {"per_device_train_batch_size": 12, "num_generations": 4, "max_completion_length": LONGEST}
    arguments = config(folder, use_cpu=True, bf16=False, report_to=[], beta=0.0, **sizes, **TRL_OPTIONS[name])
    rows = [{"prompt": f"task {number}"} for number in range(3) for _ in range(4)]

    def reward(**_):
        return [value for group in REWARDS for value in group]

    peer = trainer(model=model, args=arguments, reward_funcs=reward, train_dataset=Dataset.from_list(rows))
    peer.model.train()
    peer.current_gradient_accumulation_steps = 1
    return peer, peer._generate_and_score_completions(rows)


@pytest.mark.parametrize("name", TRL_OPTIONS)
def test_the_grpo_family_matches_trl(name, tiny_model, tmp_path):
    peer, inputs = trl_trainer(name, tiny_model, tmp_path)
    algorithm = algorithm_of(Settings(algorithm=name, max_new_tokens=LONGEST))
    ours = torch.tensor([value for group in REWARDS for value in algorithm.advantages(group)])
    torch.testing.assert_close(ours, inputs["advantages"], atol=1e-4, rtol=1e-5)

    # TRL's RLOO clips whole sequences and ours clips tokens, so they agree where the ratio is 1.
    for spread, kl_coef in [(0.0, 0.0)] if name == "rloo" else [(0.0, 0.0), (3e-4, 0.0), (1.0, 0.1)]:
        torch.manual_seed(0)
        mask = torch.arange(LONGEST) < torch.randint(1, LONGEST + 1, (12, 1))
        logprobs = (-3 * torch.rand(12, LONGEST)).requires_grad_()
        old, reference = (logprobs.detach() + spread * torch.randn(12, LONGEST) for _ in range(2))
        inputs |= {"completion_mask": mask.long(), "num_items_in_batch": mask.sum().float(), "advantages": ours}
        inputs |= {"old_per_token_logps": old, "ref_per_token_logps": reference, "old_logps": (old * mask).sum(1)}
        peer.beta = kl_coef
        peer._get_per_token_logps_and_entropies = lambda *_, own=logprobs, **__: (own, torch.zeros_like(own), None)
        expected = peer._compute_loss(peer.model, inputs)

        rows = mask.nonzero()[:, 0]
        columns = {"old_logprobs": old[mask], "sampler_logprobs": old[mask], "ref_logprobs": reference[mask]}
        columns |= {"advantages": ours[rows], "sequences": rows, "supplied": rows < 0, "entropy": old[mask]}
        objective, lengths = algorithm.objective(kl_coef), mask.sum(1).tolist()
        weights = torch.tensor([algorithm.token_weight(length, len(lengths), sum(lengths)) for length in lengths])[rows]
        found = (objective(logprobs[mask], columns)[0] * weights).sum()
        torch.testing.assert_close(*(torch.autograd.grad(loss, logprobs)[0] for loss in (found, expected)))
        if name != "rloo":
            torch.testing.assert_close(found, expected)


def test_the_overlong_penalty_matches_trl():
    dapo = algorithm_of(Settings(algorithm="dapo", max_new_tokens=100))
    expected = get_soft_overlong_punishment(100, 20)([[0] * length for length in range(110)])
    assert [dapo.overlong_penalty({"longest_turn": length}) for length in range(110)] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(10))
def test_gae_matches_torchrl(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    length, discount, decay = rng.randint(1, 40), rng.choice([1.0, rng.random()]), rng.choice([1.0, rng.random()])
    rewards, values = torch.randn(2, length, 1)
    done = (torch.arange(length) == length - 1)[:, None]
    expected, _ = generalized_advantage_estimate(discount, decay, values, values.roll(-1), rewards, done, done)
    found = generalized_advantages(rewards[:, 0], values[:, 0], discount, decay)
    torch.testing.assert_close(found, expected[:, 0], atol=1e-4, rtol=1e-4)


def test_clipped_ppo_matches_torchrl():
    torch.manual_seed(0)
    policy, critic, states, actions = (
        torch.nn.Linear(4, 5),
        torch.nn.Linear(4, 1),
        torch.randn(64, 4),
        torch.randint(5, [64]),
    )
    logprobs, values = policy(states).log_softmax(1)[torch.arange(64), actions], critic(states)[:, 0]
    old, old_values = (each.detach() + 0.4 * torch.randn(64) for each in (logprobs, values))
    advantage, returns = torch.randn(2, 64)
    columns = {"old_logprobs": old, "sampler_logprobs": old, "advantages": advantage, "entropy": old}
    columns |= {"values": values, "old_values": old_values, "returns": returns}
    columns |= {"sequences": torch.zeros(64).long(), "supplied": torch.zeros(64)}
    found = PpoObjective(value_clip=0.3, value_coef=0.5)(logprobs, columns)[0].mean()

    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(policy, ["state"], ["logits"]),
        ProbabilisticTensorDictModule(
            ["logits"], ["action"], distribution_class=torch.distributions.Categorical, return_log_prob=True
        ),
    )
    options = {"entropy_bonus": False, "loss_critic_type": "l2", "clip_value": 0.3, "critic_coeff": 0.25}
    peer = ClipPPOLoss(actor, TensorDictModule(critic, ["state"], ["state_value"]), functional=False, **options)
    columns = {"advantage": advantage, "value_target": returns, "state_value": old_values}
    batch = {"state": states, "action": actions, "action_log_prob": old} | {k: v[:, None] for k, v in columns.items()}
    losses = peer(TensorDict(batch, [64]))
    expected = losses["loss_objective"] + losses["loss_critic"]
    torch.testing.assert_close(found, expected)
    parameters = [*policy.parameters(), *critic.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(loss, parameters) for loss in (found, expected)))
