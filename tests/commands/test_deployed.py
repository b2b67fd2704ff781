"""A model that learned the built-in tool format calls its tools in plain transformers."""

import json
import subprocess
import sys

import pytest
import torch
import transformers as tf

import agentrl
from agentrl import ChatFormat, Recipe, tool
from agentrl.chat.normalise import plain_messages
from agentrl.models.pretrained import load_model
from agentrl.recipes.calculator import calculator
from tests.architectures import SIZES
from tests.chat.kit import call, tokenizer_for, user
from tests.chat.test_exported import CHATML
from tests.commands import plain_transformers
from tests.commands.toy import toy_recipe

TOOLS = [tool(calculator).schema]


def held_out_score(model):
    tasks = Recipe.load("calculator").eval_tasks
    job = {"model": str(model), "tools": TOOLS, "conversations": [task["messages"] for task in tasks]}
    output = subprocess.check_output([sys.executable, plain_transformers.__file__], input=json.dumps(job), text=True)
    answers = [episode["messages"][-1].get("content") for episode in json.loads(output)]
    return sum(answer == task["answer"] for answer, task in zip(answers, tasks, strict=True)) / len(tasks)


def test_a_tiny_model_that_was_taught_one_call_makes_it(tmp_path):
    tokenizer = tokenizer_for(CHATML)
    tokenizer.save_pretrained(tmp_path / "start")
    torch.manual_seed(0)
    config = tf.LlamaConfig(**SIZES | {"vocab_size": len(tokenizer), "initializer_range": 0.05})
    tf.LlamaForCausalLM(config).save_pretrained(tmp_path / "start")
    taught = [
        user("Sum?"),
        {"role": "assistant", "content": "", "tool_calls": [call({"expression": "1 + 2"}, name="calculator")]},
        {"role": "tool", "tool_call_id": "call00001", "content": "3"},
        {"role": "assistant", "content": "3"},
    ]
    settings = {"algorithm": "sft", "steps": 60, "data_per_step": 1, "learning_rate": 1e-2, "dtype": "float32"}
    recipe = Recipe(model=str(tmp_path / "start"), data=[{"messages": taught, "tools": TOOLS}], **settings)
    agentrl.train(recipe, out=tmp_path / "run")

    folder = tmp_path / "run/model"
    loaded = tf.AutoModelForCausalLM.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)
    episode = plain_transformers.episode(*loaded, taught[:1], TOOLS)
    assert [message.get("content") or "" for message in episode["messages"]] == ["Sum?", "", "3", "3"]
    assert episode["prompts"] == [ChatFormat(tokenizer).encode(plain_messages(taught[:n]), TOOLS).ids for n in (1, 3)]


@pytest.mark.slow
def test_the_trained_calculator_answers_its_held_out_problems_without_agentrl(tmp_path):
    agentrl.train(Recipe.load("calculator"), out=tmp_path)
    assert held_out_score(tmp_path / "model") >= 0.9


@pytest.mark.slow
def test_the_calculator_learns_at_top_p_09(tmp_path):
    agentrl.train(Recipe.load("calculator"), out=tmp_path, top_p=0.9)
    assert held_out_score(tmp_path / "model") >= 0.9


@pytest.mark.parametrize(
    ("settings", "loaded_as"),
    [({"dtype": "bfloat16"}, torch.bfloat16), ({"dtype": "bfloat16", "lora_rank": 2}, torch.float32)],
    ids=str,
)
def test_a_model_loads_as_the_policy_that_was_evaluated_and_keeps_its_exact_weights(settings, loaded_as, toy, tmp_path):
    agentrl.train(toy_recipe(toy, steps=1, eval_tasks=None, **settings), out=tmp_path)
    assert tf.AutoModelForCausalLM.from_pretrained(tmp_path / "model").dtype == loaded_as
    weight = load_model(str(tmp_path / "model")).model.layers[0].mlp.up_proj.weight
    assert weight.dtype == torch.float32 and not weight.equal(weight.bfloat16().float())
