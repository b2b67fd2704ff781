"""Every algorithm and option through `train`, on a task small enough for every test run."""

import asyncio
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from itertools import compress

import pytest
import torch
import transformers

import agentrl
from agentrl import ChatFormat, ConfigError, Recipe
from agentrl.settings import Settings
from agentrl.store import export_episodes, read_episodes
from agentrl.trainers.demonstrations.encoding import Demonstrations
from agentrl.trainers.frozen.reward_model import RewardModel
from examples.custom_backend import SGDBackend
from tests.architectures import naive_logprobs
from tests.commands.toy import save_model, toy_recipe
from tests.trainers.kit import imitated_rows

DEMONSTRATIONS = [{"prompt": f"{first} {second}", "completion": "yes yes"} for first in "abc" for second in "fghi"]
LEARNERS = {
    **{name: {"algorithm": name} for name in ("grpo", "dr_grpo", "gspo", "cispo", "rloo")},
    "dapo": {"algorithm": "dapo", "overlong": 0.0},
    "ppo": {"algorithm": "ppo", "kl_coef": 0.01, "kl_target": 1.0, "epochs": 2, "critic_learning_rate": 1e-2},
    "ppo with a separate critic": {"algorithm": "ppo", "critic": "separate", "group_size": 1, "groups_per_step": 32},
    "lora": {"lora_rank": 4, "kl_coef": 0.01, "steps": 24},
    "replay under lag": {"replay_steps": 2, "max_lag": 1, "updates_per_step": 2},
    "frozen layers on a schedule": {"freeze_layers": 1, "warmup_steps": 2, "schedule": "cosine", "steps": 20},
    "bfloat16": {"dtype": "bfloat16"},
    "a loss of the user's": {"loss": lambda tokens: -tokens.logprobs * tokens.advantages},
    "a backend of the user's": {"backend": SGDBackend, "learning_rate": 0.5},
}


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    async def agent(session, task):
        await session.chat([{"role": "user", "content": task["prompt"]}])
        session.finish(agentrl.StopReason.DONE)  # though the best reply fills max_new_tokens

    return agentrl.train(toy_recipe(toy, agent=agent), tmp_path_factory.mktemp("trained"))


VARIANTS = {"dr_grpo", "gspo", "cispo", "rloo", "ppo with a separate critic", "frozen layers on a schedule"}


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow) if n in VARIANTS else n for n in LEARNERS])
def test_it_learns(name, toy, tmp_path):
    run = agentrl.train(toy_recipe(toy, **LEARNERS[name]), tmp_path)
    assert run.metrics[-1]["eval_reward"] > run.metrics[0]["eval_reward"] + 0.5
    assert run.metrics[1]["logprob_gap"] < (0.05 if name == "bfloat16" else 1e-4)


@pytest.mark.parametrize("name", ["ppo", "lora", "replay", "dapo"])
def test_a_resumed_run_ends_where_an_unbroken_one_does(name, toy, tmp_path):
    settings = {"replay_steps": 2} if name == "replay" else LEARNERS[name]
    recipe = toy_recipe(toy, **settings | {"eval_tasks": None, "learning_rate": 1e-3})
    whole = agentrl.train(recipe, tmp_path / "whole", steps=4)
    agentrl.train(recipe, tmp_path / "parts", steps=2)
    parts = agentrl.train(recipe, tmp_path / "parts", steps=4)
    models = [transformers.AutoModelForCausalLM.from_pretrained(run.model).state_dict() for run in (whole, parts)]
    torch.testing.assert_close(*models, atol=1e-4, rtol=0)
    assert [row.get("kl_coef") for row in whole.metrics] == pytest.approx([row.get("kl_coef") for row in parts.metrics])


def test_dapo_refills_groups_of_equal_reward_within_a_bound(toy, tmp_path):
    def only_some_differ(trajectory, task):
        return trajectory.segments[0].ids[-1] * task["prompt"].endswith("f")

    recipe = toy_recipe(toy, algorithm="dapo", steps=1, reward=only_some_differ, eval_tasks=None, refill_rounds=20)
    [row] = agentrl.train(recipe, tmp_path / "some").metrics
    trained = [each for each in read_episodes(tmp_path / "some/store") if each.tags["step"]]
    assert row["trained_groups"] == 4 and row["episodes"] > 32 == len(trained)
    assert all(each.task["prompt"].endswith("f") for each in trained)
    [row] = agentrl.train(recipe, tmp_path / "none", reward=lambda *_: 1.0, refill_rounds=2).metrics
    assert (row["trained_groups"], row["episodes"], row["grad_norm"]) == (0, 3 * 32, 0)


def test_replay_keeps_its_window_across_checkpoints_and_logs_the_samplers_metrics(toy, tmp_path):
    def oldest(candidates, count, rng):
        return candidates[:count], {"candidates": len(candidates)}

    settings = {"replay_steps": 2, "replay_start": 3, "replay_groups": 1, "checkpoint_every": 1, "eval_tasks": None}
    rows = agentrl.train(toy_recipe(toy, steps=5, replay_sampler=oldest, **settings), tmp_path).metrics
    assert [(row.get("replay/candidates"), row.get("replay/age")) for row in rows] == [(None, None)] * 2 + [(8, 2)] * 3
    assert sorted(each.tags["step"] for each in read_episodes(tmp_path / "store")) == sorted([1, 2, 3, 4, 5] * 32)


@pytest.mark.parametrize("source", ["rows", "texts", "a run folder", "an export"])
def test_sft_lowers_the_held_out_loss(source, toy, trained, tmp_path):
    export_episodes(trained.folder / "store", tmp_path / "export.jsonl")
    texts = [{"text": "a b c d e f"}] * 4
    data = {"rows": DEMONSTRATIONS[4:], "texts": texts, "a run folder": trained.folder}.get(
        source, tmp_path / "export.jsonl"
    )
    held_out = texts if source == "texts" else DEMONSTRATIONS[:4]
    rows = agentrl.train(toy_recipe(toy, algorithm="sft", tasks=data, eval_tasks=held_out), tmp_path / "run").metrics
    assert rows[-1]["eval_loss"] < rows[0]["eval_loss"] / 2


def test_supplied_data_is_mixed_into_reinforcement_learning(toy, tmp_path):
    texts = [{"text": "a b c d e f"}]
    rows = agentrl.train(toy_recipe(toy, algorithm="ppo", data=texts, eval_data=texts, steps=20), tmp_path).metrics
    assert rows[-1]["eval_loss"] < rows[0]["eval_loss"] / 2 and rows[-1]["eval_reward"] > 0.5


@pytest.mark.parametrize("template", [None, "qwen2_5", "qwen3", "llama3_1", "glm4moe", "gptoss"])
async def test_a_supplied_conversation_trains_on_the_replies_alone(template, tiny_model):
    source = template and (files("trl") / f"chat_templates/{template}.jinja").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.add_tokens(re.findall(r"<\|\w+\|>", source or ""), special_tokens=True)
    chat, recipe = ChatFormat(tokenizer, chat_template=source), Recipe.load("calculator")
    rows = imitated_rows([{"messages": recipe.eval_tasks[0]["messages"][:-1]}])
    data = Demonstrations(rows=rows, chat_format=chat, tools=await recipe.agent.schemas(), max_tokens=None)
    segments, _ = await data.segments(range(1))
    learned = [token for each in segments for token, on in zip(each.ids, each.mask, strict=True) if on]
    text = tokenizer.decode(learned)
    assert text.count("37 * 52") == text.count("1924") == 1 and "seats" not in text
    assert sum(token in chat.stop_ids for token in learned) == 2 and learned[-1] in chat.stop_ids


async def learned(spec, toy, max_tokens=None):
    """The trained text of each row."""
    chat = ChatFormat(transformers.AutoTokenizer.from_pretrained(toy))
    data = Demonstrations(rows=imitated_rows(spec), chat_format=chat, tools=[], max_tokens=max_tokens)
    segments = [each for at in range(data.rows.size) for each in (await data.segments(range(at, at + 1)))[0]]
    return sorted(chat.tokenizer.decode(list(compress(each.ids, each.mask))) for each in segments)


@pytest.mark.parametrize("source", ["run", "export.jsonl", "export.parquet"])
async def test_worked_examples_in_stored_episodes_are_not_imitated(source, toy, tmp_path):
    def example(reply):
        return [{"role": "user", "content": "a"}, {"role": "assistant", "content": reply}]

    async def agent(session, task):
        await session.chat([*example("no no"), *task["messages"]])
        session.finish(agentrl.StopReason.DONE)

    tasks = [{"messages": [*example("k k k"), {"role": "user", "content": "b"}]}]
    recipe = toy_recipe(toy, agent=agent, tasks=tasks, reward=lambda *_: 1.0, group_size=1, max_new_tokens=1)
    [trajectory] = await agentrl.arollout(recipe, tmp_path / "run")
    if source != "run":
        export_episodes(tmp_path / "run/store", tmp_path / source)
    assert await learned(tmp_path / source, toy) == [f"{trajectory.final_answer} <end>"]


async def test_supplied_rows_as_people_write_them(toy):
    ask, yes, no = ({"role": r, "content": c} for r, c in [("user", "a"), ("assistant", "yes"), ("assistant", "no")])
    rows = [{"messages": [ask, no | {"weight": 0}, ask, yes]}, {"messages": [ask, no], "tools": [3]}]
    rows += [{"messages": [ask, yes], "tools": tools} for tools in ([{"name": "f"}], '[{"name": "f"}]')]
    assert await learned(rows, toy) == ["yes <end>"] * 3


async def test_a_step_of_rows_that_are_too_long_stops_the_run_only_if_all_are(toy):
    rows = [{"prompt": "a " * 30, "completion": "no"}, {"prompt": "a", "completion": "yes"}]
    assert await learned(rows, toy, max_tokens=20) == ["yes <end>"]
    with pytest.raises(agentrl.AgentRLError, match="no room for a reply"):
        await learned(rows[:1], toy, max_tokens=20)


@pytest.fixture
def teacher_url(trained):
    """The part of a Completions server that distillation uses."""
    model = transformers.AutoModelForCausalLM.from_pretrained(trained.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained.model)

    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            ids = [*body["prompt"], 3]
            text = tokenizer.decode(ids if body["model"] == "teacher" else [4] * len(ids))
            choice = {"text": text, "logprobs": {"token_logprobs": [None, *naive_logprobs(model, ids).tolist()]}}
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.socket.listen(256)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_distillation_nears_the_teacher_whether_local_or_served(toy, trained, teacher_url, tmp_path):
    recipe = toy_recipe(toy, algorithm="distill", reward=None)
    local = agentrl.train(recipe, tmp_path / "local", teacher=str(trained.model), data=DEMONSTRATIONS).metrics
    served = agentrl.train(recipe, tmp_path / "served", teacher="teacher", teacher_url=teacher_url, steps=1).metrics
    assert local[-1]["eval_loss"] < local[0]["eval_loss"] / 2 and local[1]["data_loss"] > 0
    assert served[1]["teacher_kl"] == pytest.approx(local[1]["teacher_kl"], abs=1e-3)
    with pytest.raises(ConfigError, match="another tokenizer"):
        agentrl.train(recipe, tmp_path / "other", teacher="other", teacher_url=teacher_url)


def test_a_teacher_with_another_vocabulary_is_refused(toy, tiny_model, tmp_path):
    with pytest.raises(ConfigError, match="another vocabulary"):
        agentrl.train(toy_recipe(toy, algorithm="distill", teacher=tiny_model), tmp_path)


@pytest.mark.parametrize("reference_column", [None, "usual"])
def test_a_reward_model_scores_with_its_own_template(reference_column, toy, tmp_path):
    folder = save_model(tmp_path / "judge", transformers.AutoModelForSequenceClassification, num_labels=1)
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def score(reply):
        return judge(torch.tensor([tokenizer.encode(f"<user> a <end> <bot> {reply} <end>")])).logits.item()

    recipe = toy_recipe(toy, tasks=[{"prompt": "a", "usual": "no"}], reward=lambda *_: 1.0, reward_model=folder)
    trajectories = agentrl.rollout(recipe, reference_column=reference_column)
    plain = [each for each in trajectories if "<" not in each.final_answer]
    expected = [1 + score(each.final_answer) - (score("no") if reference_column else 0) for each in plain]
    assert len(plain) > 3 and [each.reward for each in plain] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ConfigError, match="not a reward model"):
        agentrl.rollout(recipe, reward_model=toy)
    with pytest.raises(agentrl.AgentRLError, match="timed out before the first reply"):
        agentrl.rollout(recipe, agent=lambda *_: asyncio.sleep(9), episode_timeout=0.01, group_size=1)


def test_a_reward_model_keeps_both_ends_of_a_long_conversation(tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    folder = save_model(tmp_path, classifier, num_labels=1, max_position_embeddings=16)
    judge = RewardModel(folder, Settings(dtype="float32"))

    def conversation(question, middle, answer):
        return [
            {"role": "user", "content": f"{question} {'c ' * 20}{middle} {'c ' * 20}"},
            {"role": "assistant", "content": answer},
        ]

    base, *others = judge([conversation(*words) for words in ("aaa", "baa", "aba", "aab")])
    assert [score == base for score in others] == [False, True, False]


def test_evaluations_keep_the_best_model_and_their_completions(toy, tmp_path):
    recipe = toy_recipe(toy, eval_every=2, steps=5)
    agentrl.train(recipe, tmp_path, steps=4)
    rows = [row for row in agentrl.train(recipe, tmp_path).metrics if "eval_reward" in row]
    completions = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_text().splitlines()]
    assert [row["step"] for row in completions] == sorted([0, 2, 4, 5] * 32)
    assert [row["eval_answer"] for row in rows] == [row["answer"] for row in completions[::32]]
    for row in rows:
        assert row["eval_reward_low"] <= row["eval_reward"] <= row["eval_reward_high"]
        assert row["eval_pass@1"] <= row["eval_pass@4"] <= row["eval_pass@8"]
    best = max(rows, key=lambda row: row["eval_reward"])
    assert json.loads((tmp_path / "best/best.json").read_text())["step"] == best["step"]
    assert agentrl.evaluate(recipe, model=tmp_path / "best")["reward"] == best["eval_reward"]
    assert len(list(read_episodes(tmp_path / "store"))) == 5 * 32
    hopeless = agentrl.Source([{"prompt": "a"}], reward=lambda *_: -1.0)
    agentrl.train(recipe, tmp_path, steps=6, eval_tasks=hopeless)
    assert json.loads((tmp_path / "best/best.json").read_text())["step"] == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_k": 1}, "more than one token"),
        ({"temperature": 0.0}, "temperature above 0"),
        ({"group_size": 1}, "at least 2"),
        ({"discount": 0.9}, "discount has no effect in grpo"),
        ({"kl_target": 0.1}, "without kl_coef"),
        ({"export": "adapter"}, "without lora_rank"),
        ({"algorithm": "distill"}, "needs a teacher"),
        ({"algorithm": "sft", "replay_steps": 1}, "no effect in sft"),
        ({"algorithm": "ppo", "advantage": sorted}, "advantage has no effect in ppo"),
        ({"algorithm": "ppo", "backend": SGDBackend}, "no logprobs_and_values"),
        ({"updates_per_step": 5}, "cannot exceed groups_per_step"),
        ({"data_coef": 0.5}, "without data"),
        ({"freeze_layers": 2}, "only 2 layers"),
        ({"eval_temperature": 0.0}, "greedy samples"),
        ({"algorithm": "sft"}, "row 1: a row to imitate"),
    ],
)
def test_contradictions_are_refused_before_anything_is_written(settings, message, toy, tmp_path):
    with pytest.raises(ConfigError, match=message):
        agentrl.train(toy_recipe(toy, **settings), tmp_path)
    assert not (tmp_path / "run.json").exists()
