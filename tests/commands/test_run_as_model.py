"""A run or a checkpoint as the model of another command."""

import json
import shutil

import pytest
import torch
import transformers

import agentrl
from agentrl import ConfigError
from agentrl.cli import main
from agentrl.commands.run_as_model import with_whole_models
from agentrl.commands.setup import Setup
from agentrl.commands.trainable import check_trainable
from tests.commands.toy import SIZES, TEMPLATE, WORDS, save_model, toy_recipe
from tests.released.recipes import last_tokens
from tests.released.test_released import runs  # noqa: F401

SMALL = {"steps": 2, "checkpoint_every": 1, "groups_per_step": 2, "eval_tasks": None, "reward": last_tokens}


def logits(folder):
    with torch.no_grad():
        return transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[1, 5, 6, 0, 2]])).logits


def logits_of(model):
    with with_whole_models(agentrl.Recipe(model=model), None) as recipe:
        return logits(recipe.model)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    template = {"chat_template": "{{ word }} " + TEMPLATE, "template_kwargs": {"word": "n"}}
    agentrl.train(toy_recipe(toy, **SMALL, **template), folder)
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.parametrize(
    "settings",
    [{}, {"freeze_layers": 1}, {"lora_rank": 2, "lora_alpha": 5.0}, {"algorithm": "ppo", "critic": "separate"}],
    ids=str,
)
def test_a_checkpoint_is_the_model_that_its_step_exported(toy, tmp_path, settings):
    recipe = toy_recipe(toy, **SMALL, **settings)
    first = logits(agentrl.train(recipe, tmp_path, steps=1).model)
    stale = shutil.copytree(tmp_path / "model", tmp_path / "stale")
    second = logits(agentrl.train(recipe, tmp_path).model)
    assert not torch.equal(first, second)
    assert torch.equal(logits_of(tmp_path / "checkpoints" / "step-1"), first)
    assert torch.equal(logits_of(tmp_path), second)
    shutil.rmtree(tmp_path / "model")
    stale.rename(tmp_path / "model")  # as when a finished run was continued, and then stopped
    assert torch.equal(logits_of(tmp_path), second)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"lora_rank": 2}, {"freeze_layers": 1}, {"ranks": 2}], ids=str)
def test_a_checkpoint_of_a_mixture_in_bfloat16_is_its_export(tmp_path, settings):
    base = save_model(tmp_path / "base")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=len(WORDS), tie_word_embeddings=True, **SIZES, **experts)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(base)
    run = agentrl.train(toy_recipe(base, **SMALL, **settings), tmp_path / "run")
    assert torch.equal(logits_of(run.folder / "checkpoints" / "step-2"), logits(run.model))


def test_a_checkpoint_has_the_template_of_its_run_wherever_it_lies(run, tmp_path):
    moved = (run / "checkpoints" / "step-1").rename(tmp_path / "kept")
    for model in (run, run / "checkpoints" / "step-2", moved):
        [episode] = agentrl.rollout(toy_recipe(model, tasks=[{"prompt": "a"}], group_size=1))
        assert episode.segments[0].ids[:3] == [18, 1, 5]  # n <user> a


def test_a_run_resumes_after_its_source_checkpoint_is_gone_and_never_changes_the_source(run, tmp_path):
    before = contents(run)
    recipe = toy_recipe(run / "checkpoints" / "step-1", **SMALL, lora_rank=2)
    whole = agentrl.train(recipe, tmp_path / "whole")
    agentrl.train(recipe, tmp_path / "parts", steps=1)
    with pytest.raises(ConfigError, match="holds a different run"):
        agentrl.train(recipe, tmp_path / "parts", model=run / "checkpoints" / "step-2")
    agentrl.train(recipe, tmp_path / "finished", model=run, steps=1)
    with pytest.raises(ConfigError, match="holds a different run"):
        agentrl.train(recipe, tmp_path / "finished")
    assert not (tmp_path / "finished" / "starting-model").exists()
    for out in (run, run / "inner"):
        with pytest.raises(ConfigError, match="must stay as it is"):
            agentrl.train(recipe, out)
    assert contents(run) == before
    shutil.rmtree(run)
    assert torch.equal(logits(agentrl.train(recipe, tmp_path / "parts").model), logits(whole.model))
    moved = (tmp_path / "parts").rename(tmp_path / "moved")
    assert torch.equal(logits_of(moved / "checkpoints" / "step-2"), logits(whole.model))


def test_a_run_resumes_after_the_whole_run_that_it_named_is_gone(run, tmp_path):
    shutil.rmtree(run / "model")
    recipe = toy_recipe(run, **SMALL)
    agentrl.train(recipe, tmp_path / "next", steps=1)
    shutil.rmtree(run)
    assert agentrl.train(recipe, tmp_path / "next").metrics[-1]["step"] == 2


async def test_a_checkpoint_can_be_split_among_ranks(run):
    recipe = toy_recipe(run / "checkpoints" / "step-1", ranks=2, train_tensor_parallel=2)
    check_trainable(recipe)
    async with Setup.load(recipe, [], needs_reward=True, trains=True) as setup:
        assert setup.settings.train_tensor_parallel == 2
    with pytest.raises(ConfigError, match="no plan for expert_parallel"):
        await Setup.load(recipe.override(expert_parallel=2), [], needs_reward=True, trains=True).__aenter__()


def test_a_damaged_or_absent_checkpoint_is_refused(run):
    file = run / "checkpoints" / "step-1" / "backend.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(ConfigError, match=r"backend\.safetensors is damaged"):
        logits_of(file.parent)
    with pytest.raises(ConfigError, match="no checkpoint step-7, only step-1, step-2"):
        logits_of(run / "checkpoints" / "step-7")


def test_a_base_model_that_changed_or_went_is_refused(tmp_path):
    base = save_model(tmp_path / "base")
    agentrl.train(toy_recipe(base, **SMALL, lora_rank=2, export="adapter"), tmp_path / "run", steps=1)
    assert not torch.equal(logits_of(tmp_path / "run"), logits(base))
    save_model(base, rms_norm_eps=0.1)
    with pytest.raises(ConfigError, match="has changed since"):
        logits_of(tmp_path / "run")
    shutil.rmtree(base)
    with pytest.raises(ConfigError, match="which is missing"):
        logits_of(tmp_path / "run")


@pytest.mark.slow
def test_plan_check_and_a_teacher_take_a_checkpoint(run, toy, tmp_path, capsys):
    checkpoint = str(run / "checkpoints" / "step-2")
    file = tmp_path / "recipe.py"
    file.write_text("from tests.commands.toy import toy_recipe\nrecipe = toy_recipe('unused')")
    for command in ("plan", "check"):
        assert main([command, str(file), "--model", checkpoint]) == 0, capsys.readouterr().err
    recipe = toy_recipe(toy, **SMALL, algorithm="distill", teacher=checkpoint)
    assert agentrl.train(recipe, tmp_path / "student", steps=1).metrics[-1]["teacher_kl"] != 0


async def test_a_server_takes_a_checkpoint(run, tmp_path):
    async with agentrl.serving(str(run / "checkpoints" / "step-2"), tmp_path / "served", port=0):
        assert torch.equal(logits(tmp_path / "served" / "starting-model"), logits(run / "model"))


def test_the_runs_of_the_first_release_are_models(runs):  # noqa: F811
    for name, step in {"grpo": 3, "ppo": 2, "ranks": 2}.items():
        expected = logits(runs / name / "model")
        assert torch.equal(logits_of(runs / name / "checkpoints" / f"step-{step}"), expected)
        assert torch.equal(logits_of(runs / name), expected)
    assert torch.equal(logits_of(runs / "killed"), logits_of(runs / "grpo" / "checkpoints" / "step-2"))
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(runs / "models" / "text")
    peft.PeftModel.from_pretrained(base, runs / "lora" / "model").merge_and_unload().save_pretrained(runs / "merged")
    torch.testing.assert_close(logits_of(runs / "lora"), logits(runs / "merged"))
    with with_whole_models(agentrl.Recipe(model=runs / "images" / "checkpoints" / "step-2"), None) as recipe:
        load = transformers.AutoModelForImageTextToText.from_pretrained
        torch.testing.assert_close(load(recipe.model).state_dict(), load(runs / "images" / "model").state_dict())
    with pytest.raises(ConfigError, match="no checkpoint, so it has no weights"):
        logits_of(runs / "rollout")


def test_a_first_release_checkpoint_with_a_template_of_its_own_takes_it_from_an_export(runs):  # noqa: F811
    run = runs / "killed"
    record = json.loads((run / "run.json").read_text())
    record["recipe"]["chat format"]["hash"] += 1
    (run / "run.json").write_text(json.dumps(record))
    (run / "best" / "chat_template.jinja").write_text("n " + TEMPLATE)
    with with_whole_models(agentrl.Recipe(model=run), None) as recipe:
        assert transformers.AutoTokenizer.from_pretrained(recipe.model).chat_template.endswith("n " + TEMPLATE)
    shutil.rmtree(run / "best")
    with pytest.raises(ConfigError, match="chat options that it does not record"):
        logits_of(run)
