"""Pictures through a whole run, on a small random model with SmolVLM's processor."""

import json

import PIL.Image
import pytest
import torch
import transformers

import agentrl
from agentrl import Recipe
from agentrl.store import export_episodes, read_episodes


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    bundled, folder = Recipe.load("vision"), tmp_path_factory.mktemp("tiny-vlm")
    config = transformers.AutoConfig.from_pretrained(bundled.model)
    for part in (config.text_config, config.vision_config):
        part.update({"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1})
    config.text_config.update({"num_key_value_heads": 1, "head_dim": 16})
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(bundled.model).save_pretrained(folder)

    def any_difference(trajectory, task):
        return trajectory.segments[0].ids[-1] % 7

    sizes = {"steps": 1, "group_size": 3, "max_new_tokens": 3, "dtype": "float32"}
    return bundled.override(model=folder, reward=any_difference, eval_tasks=bundled.eval_tasks[:2], **sizes)


@pytest.mark.parametrize("train_vision", [False, True])
def test_the_vision_recipe_trains_and_its_tower_is_frozen_by_default(recipe, train_vision, tmp_path):
    run = agentrl.train(recipe, tmp_path, train_vision=train_vision)
    assert run.metrics[1]["logprob_gap"] < 1e-4 and run.metrics[1]["computed_tokens"] < run.metrics[1]["tokens"] / 5
    before, after = (transformers.AutoModelForImageTextToText.from_pretrained(at) for at in (recipe.model, run.model))
    moved = {name for name, weight in after.named_parameters() if not torch.equal(weight, before.get_parameter(name))}
    assert "lm_head.weight" in moved and any("vision_model" in name for name in moved) == train_vision
    assert transformers.AutoProcessor.from_pretrained(run.model).image_processor.do_image_splitting is False


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "ppo", "critic": "separate", "kl_coef": 0.1, "train_vision": True, "max_lag": 1},
        {"algorithm": "dapo", "lora_rank": 2, "kl_coef": 0.1, "train_vision": True, "replay_steps": 1},
        {"algorithm": "gspo", "epochs": 2, "dtype": "bfloat16", "activation_checkpointing": True},
        {"algorithm": "distill"},
    ],
)
def test_other_algorithms_resume_with_pictures_and_sft_learns_from_them(recipe, settings, tmp_path):
    teacher = {"teacher": recipe.model} if settings["algorithm"] == "distill" else {}
    recipe = recipe.override(groups_per_step=1, eval_tasks=None)
    for steps in (1, 2):
        run = agentrl.train(recipe, tmp_path / "run", steps=steps, **settings | teacher)
    assert max(row["logprob_gap"] for row in run.metrics) < 0.02
    export_episodes(run.folder / "store", tmp_path / "export.jsonl")
    every_episode = {"data": tmp_path / "export.jsonl", "keep_episode": lambda _: True}  # the replies are all cut
    run = agentrl.train(recipe, tmp_path / "sft", algorithm="sft", data_per_step=2, **every_episode)
    assert run.metrics[0]["grad_norm"] > 0 == run.metrics[0]["skipped_data"]


def test_a_missing_corrupt_or_oversized_picture_fails_only_its_task(recipe, tmp_path, capsys):
    PIL.Image.new("RGB", (20, 20), "red").save(tmp_path / "good.png")
    PIL.Image.new("1", (12000, 12000)).save(tmp_path / "huge.png")
    (tmp_path / "corrupt.png").write_bytes((tmp_path / "good.png").read_bytes()[:50])
    names = ["missing.png", "corrupt.png", "huge.png", "good.png"]
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_text("".join(json.dumps({"prompt": "What?", "image": name}) + "\n" for name in names))
    run = agentrl.train(recipe, tmp_path / "run", tasks=tasks, eval_tasks=tasks, groups_per_step=2)
    assert run.metrics[0]["eval_skipped_tasks"] == 3 and run.metrics[1]["skipped_tasks"] >= 3
    assert [each.tags["step"] for each in read_episodes(run.folder / "store")] == [1] * 6
    printed = capsys.readouterr().out
    assert all(name in printed for name in names[:3])
