"""Whole runs on ranks, and teachers and reward models on replicas of their own."""

import os
import signal
from contextlib import closing

import psutil
import pytest
import torch
import transformers

import agentrl
from agentrl.errors import AgentRLError, ConfigError
from agentrl.models.hardware import ComputeThread
from agentrl.settings import Settings
from agentrl.trainers import losses
from agentrl.trainers.frozen.host import FrozenHost
from agentrl.trainers.frozen.reward_model import RewardModel
from agentrl.trainers.frozen.teacher import open_teacher
from tests.architectures import naive_sampled_logprobs, segment
from tests.commands.toy import WORDS, save_model, toy_recipe
from tests.models.test_router_replay import mixture

DEMONSTRATIONS = [{"prompt": f"{first} f", "completion": "yes yes"} for first in "abc"]


@pytest.fixture(scope="module")
def toy(ray_session, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("judge"), transformers.AutoModelForSequenceClassification, num_labels=1)


def varied_reward(trajectory, task):
    """Where a group's rewards are equal its gradient is rounding alone, which Adam would scale up to a full step."""
    return sum(trajectory.segments[0].ids[-2:])


def assert_same_run(found, expected, *names):
    """Sampling is seeded, so equal weights give equal episodes, and equal episodes the same next step."""
    for name in ("loss", "grad_norm", *names):
        ours, theirs = ([row.get(name) or 0 for row in run.metrics] for run in (found, expected))
        assert ours == pytest.approx(theirs, rel=2e-3, abs=1e-5) and any(ours), name
    models = [transformers.AutoModelForCausalLM.from_pretrained(run.model) for run in (found, expected)]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=5e-4)


def test_two_ranks_train_as_one_process_does_and_it_resumes_their_run(toy, tmp_path):
    recipe = toy_recipe(
        toy, steps=4, learning_rate=1e-3, kl_coef=0.01, replay_steps=1, data=DEMONSTRATIONS, eval_tasks=None
    )
    agentrl.train(recipe, tmp_path / "ranks", steps=2, ranks=2)
    assert len(list((tmp_path / "ranks/checkpoints/step-2").glob("backend*.safetensors"))) == 2
    resumed = agentrl.train(recipe, tmp_path / "ranks")
    assert_same_run(resumed, agentrl.train(recipe, tmp_path / "alone"), "reward", "kl", "data_loss")


@pytest.mark.slow
def test_a_mixture_trains_with_split_experts_and_matrices_and_one_process_resumes_its_run(ray_session, tmp_path):
    folder = save_model(tmp_path / "toy")
    mixture(vocab_size=len(WORDS), eos_token_id=0).save_pretrained(folder)
    recipe = toy_recipe(folder, steps=3, learning_rate=1e-3, kl_coef=0.01, eval_tasks=None, reward=varied_reward)
    agentrl.train(recipe, tmp_path / "ranks", steps=2, ranks=2, expert_parallel=2, train_tensor_parallel=2)
    resumed = agentrl.train(recipe, tmp_path / "ranks")
    assert all("router_mismatch" in row for row in resumed.metrics if "grad_norm" in row)
    assert_same_run(resumed, agentrl.train(recipe, tmp_path / "alone"), "reward", "kl")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "gspo with lora", "distill", "sft"])
def test_other_algorithms_train_on_ranks_as_in_one_process(toy, judge, name, tmp_path):
    varied = {"reward": varied_reward}
    settings = {
        "ppo": {"algorithm": "ppo", "critic": "separate", "epochs": 2, "data": DEMONSTRATIONS, "reward_model": judge},
        "gspo with lora": {"algorithm": "gspo", "lora_rank": 2, "updates_per_step": 4, "kl_coef": 0.01, **varied},
        "distill": {"algorithm": "distill", "teacher": toy, "temperature": 0.7},
        "sft": {"algorithm": "sft", "data": DEMONSTRATIONS, "eval_data": DEMONSTRATIONS, "data_per_step": 3},
    }[name]
    recipe = toy_recipe(toy, steps=3, learning_rate=1e-3, **settings)
    found, expected = (agentrl.train(recipe, tmp_path / str(ranks), ranks=ranks) for ranks in (2, 0))
    assert_same_run(found, expected, *(["eval_loss"] if name == "sft" else []))


@pytest.mark.slow
def test_ranks_learn_beside_workers_that_run_ahead(toy, tmp_path):
    run = agentrl.train(toy_recipe(toy, ranks=2, workers=1, max_lag=1), tmp_path)
    assert run.metrics[-1]["eval_reward"] > run.metrics[0]["eval_reward"] + 0.5


@pytest.mark.slow
def test_a_run_whose_rank_is_killed_says_so_and_resumes_on_one_rank(toy, tmp_path):
    second, died = tmp_path / "run/checkpoints/step-2", tmp_path / "died"

    def loss(tokens):
        if second.exists() and torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return losses.clipped(tokens)

    recipe = toy_recipe(toy, steps=4, learning_rate=1e-3, checkpoint_every=1, loss=loss)
    with pytest.raises(AgentRLError, match="rank 1 died"):
        agentrl.train(recipe, tmp_path / "run", ranks=2)
    assert died.exists() and not second.with_name("step-3").exists()
    assert_same_run(agentrl.train(recipe, tmp_path / "run", ranks=1), agentrl.train(recipe, tmp_path / "alone"))


@pytest.mark.slow
async def test_replicas_score_as_the_driver_would_and_come_back_after_a_death(toy, judge):
    settings, segments = Settings(teacher=toy, reward_model=judge, dtype="float32"), [segment([3, 4, 5], [0, 1, 1])]
    tokenizer, said = transformers.AutoTokenizer.from_pretrained(toy), [[{"role": "assistant", "content": "yes a"}]]
    expected = naive_sampled_logprobs(transformers.AutoModelForCausalLM.from_pretrained(toy), segments)
    with closing(ComputeThread()) as compute:
        here, in_actors = FrozenHost(settings, compute), FrozenHost(settings, compute, gpus=0)
        async with open_teacher(settings, in_actors, tokenizer) as teacher:
            torch.testing.assert_close(await teacher(segments), expected, rtol=0, atol=1e-4)
            pid = await teacher.actor.handle.__ray_call__.remote(lambda _: os.getpid())
            psutil.Process(pid).kill()
            torch.testing.assert_close(await teacher(segments), expected, rtol=0, atol=1e-4)
        async with in_actors.load(RewardModel, judge) as replica, here.load(RewardModel, judge) as local:
            assert await replica(said) == pytest.approx(await local(said), abs=1e-5)
        with pytest.raises(ConfigError, match="not a reward model"):
            async with in_actors.load(RewardModel, toy):
                pass
