"""`rollout` and `eval` on an OpenAI-compatible endpoint: agentrl's own server, and a stub for what it never does."""

import base64
import io
import json
import socket
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import compress
from threading import Thread

import PIL.Image
import pytest

import agentrl
from agentrl import AgentLoop, AgentRLError, ConfigError, Recipe, StopReason
from agentrl.cli import main
from agentrl.openai_client import is_openai
from agentrl.rewards import exact_match
from agentrl.rollouts import endpoint
from agentrl.store import export_episodes
from agentrl.trainers.demonstrations.encoding import Demonstrations
from tests.commands.toy import toy_recipe
from tests.envs.kit import chat_format, tokenizer
from tests.server.clients import PLAIN
from tests.server.kit import QUESTION, add, adding, anthropic_client, serve
from tests.trainers.kit import imitated_rows

SUMS = Recipe(
    model="no-such/model",
    agent=AgentLoop(tools=[add]),
    reward=exact_match,
    tasks=[{"messages": QUESTION, "answer": "9"}],
    group_size=1,
)


@pytest.fixture(scope="module")
def url(toy, tmp_path_factory):
    with agentrl.serve_in_background(toy, tmp_path_factory.mktemp("served"), dtype="float32", max_tokens=16) as server:
        yield f"{server.url}/v1"


@contextmanager
def stub(*answers):
    """Gives each (status, body) in turn, and then the last for ever. The first goes to the probe."""
    answers, requests = list(answers), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((self.headers, json.loads(self.rfile.read(int(self.headers["content-length"])))))
            answer = answers.pop(0) if len(answers) > 1 else answers[0]
            status, body = answer(requests[-1][1]) if callable(answer) else answer
            self.send_response(status)
            self.send_header("content-type", "application/json" if isinstance(body, dict) else "text/html")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def says(content="9", **message):
    return 200, {"choices": [{"message": {"role": "assistant", "content": content, **message}}]}


def test_greedy_episodes_are_those_of_the_model_itself(toy, url):
    recipe = toy_recipe(toy, group_size=1, temperature=0)
    local, served = agentrl.rollout(recipe), agentrl.rollout(recipe, model="no-such/model", endpoint=url)
    assert len({each.final_answer for each in local}) > 1
    for own, other in zip(local, served, strict=True):
        assert (own.messages, own.reward, own.stop_reason) == (other.messages, other.reward, other.stop_reason)
        assert other.counters["completion_tokens"] == sum(own.segments[0].mask) and not other.segments


def test_the_commands_store_resume_and_evaluate(url, tmp_path, capsys):
    (tmp_path / "recipe.py").write_text(
        "from tests.commands.toy import toy_recipe\nrecipe = toy_recipe('no-such/model')"
    )
    given = [str(tmp_path / "recipe.py"), "--endpoint", url]
    for _ in range(2):
        assert main(["rollout", *given, "--out", str(tmp_path / "run"), "--group-size", "2"]) == 0
        assert json.loads(capsys.readouterr().out)["episodes"] == 32
    answers = agentrl.dataframe(tmp_path / "run").groupby("group")["answer"].nunique()
    assert len(answers) == 16 and answers.max() == 2  # each episode has a seed of its own
    assert main(["eval", *given, "--eval-samples", "2"]) == 0
    assert json.loads(capsys.readouterr().out).keys() >= {"reward", "pass@2"}
    for command in (["train", *given, "--out", str(tmp_path / "rl")], ["check", *given]):
        assert main(command) == 1 and "--algorithm sft --data DIR" in capsys.readouterr().err
    assert main(["serve", *given, "--out", str(tmp_path / "rl"), "--port", "0"]) == 1
    assert "takes no endpoint" in capsys.readouterr().err and not (tmp_path / "rl").exists()


async def test_tools_run_and_sft_learns_the_replies_but_not_the_worked_example(tiny_model, tmp_path):
    example = [{"role": "user", "content": "What is 1?"}, {"role": "assistant", "content": "worked"}]
    tasks = [{"messages": example + QUESTION, "answer": "9"}]
    async with serve(adding()) as served:
        [episode] = await agentrl.arollout(SUMS, tmp_path / "run", endpoint=f"{served.url}/v1", tasks=tasks)
    assert [message["content"] for message in episode.messages[3:]] == ["Let me add.", "5", "", "9", "9"]
    assert (episode.reward, episode.num_turns, episode.messages[-1]["reasoning_content"]) == (1, 3, "Done.")
    assert "forks" not in episode.counters and "Let me add." in episode._repr_html_()
    with pytest.raises(ConfigError, match="no exact tokens"):
        episode.to_tensordict()

    for name in ("rows.jsonl", "rows.parquet"):
        export_episodes(tmp_path / "run" / "store", tmp_path / name)
    for name in ("run", "rows.jsonl", "rows.parquet"):
        rows = imitated_rows(tmp_path / name)
        data = Demonstrations(rows=rows, chat_format=chat_format(), tools=await SUMS.agent.schemas(), max_tokens=None)
        segments, _ = await data.segments(range(1))
        learned = tokenizer().decode([token for each in segments for token in compress(each.ids, each.mask)])
        assert learned.startswith("Let me add.") and learned.count("CALL add") == 2 and learned.endswith("9<|im_end|>")
    run = await agentrl.atrain(
        SUMS, tmp_path / "sft", model=tiny_model, algorithm="sft", data=tmp_path / "run", steps=2, learning_rate=0.01
    )
    assert run.metrics[-1]["data_loss"] < run.metrics[-2]["data_loss"]


async def test_an_env_gives_rewards_turn_by_turn():
    class Twice:
        def reset(self, task):
            return "First?"

        def step(self, message):
            return agentrl.Step("Next?", reward=float(message["content"]), done=message["content"] == "2")

    with stub(says(), says("1"), says("2")) as (url, _):
        [episode] = await agentrl.arollout(SUMS, endpoint=url, agent=AgentLoop(env=Twice), reward=None)
    assert (episode.reward, [turn.reward for turn in episode.turns]) == (3, [1, 2])


@pytest.mark.parametrize(("api", "stream"), [("chat", True), ("responses", False)])
async def test_an_agent_with_its_own_client_is_recorded(api, stream):
    async def agent(session, task):
        await PLAIN[api](session.base_url, stream)

    async with serve(adding()) as served:
        [episode] = await agentrl.arollout(SUMS, endpoint=f"{served.url}/v1", agent=agent)
    assert (episode.error, episode.reward, episode.num_turns) == (None, 1, 3)


def test_so_is_one_with_anthropics_client():
    async def agent(session, task):
        await anthropic_client(session.base_url).messages.create(model="any", messages=QUESTION, max_tokens=7)

    with stub(says()) as (url, requests):
        [episode] = agentrl.rollout(SUMS, endpoint=url, agent=agent)
    assert episode.reward == 1 and requests[-1][1]["max_completion_tokens"] == 7


@pytest.mark.parametrize("own_limit", [None, 10])
def test_a_full_context_ends_the_episode_or_skips_the_task(toy, url, own_limit):
    async def agent(session, task):
        messages = [{"role": "user", "content": task["prompt"]}]
        while True:
            messages += [await session.chat(messages), messages[0]]

    tasks = [{"prompt": "a " * (own_limit or 16)}, {"prompt": "a"}]
    recipe = toy_recipe(toy, agent=agent, tasks=tasks, group_size=1, temperature=0, max_tokens=own_limit)
    [served], [local] = agentrl.rollout(recipe, endpoint=url), agentrl.rollout(recipe, max_tokens=own_limit or 16)
    assert (served.stop_reason, served.num_turns) == (StopReason.MAX_TOKENS, local.num_turns)


@pytest.mark.parametrize("key", [None, "its-own"])
def test_what_the_environment_holds_for_openai_stays_at_home(key, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer secret\nX-Gateway: secret")
    monkeypatch.setenv(endpoint.KEY, key or "")
    with stub(says()) as (url, requests):
        agentrl.evaluate(SUMS, endpoint=url)
    assert [headers["authorization"] for headers, _ in requests] == [f"Bearer {key or 'none'}"] * 2
    assert not any("secret" in str(headers) for headers, _ in requests)
    sent = {"model": "no-such/model", "temperature": 0, "top_p": 1, "max_completion_tokens": 256}
    assert requests[1][1].items() >= sent.items()


def test_only_openais_own_address_counts_as_openai():
    lookalikes = ["http://api.openai.com/v1", "https://api.openai.com.test/v1", "https://api.openai.com@a.test/v1"]
    assert is_openai("https://api.openai.com/v1") and not any(map(is_openai, lookalikes))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {}), endpoint.KEY),
        ((403, {}), "403"),
        ((400, {"error": {"message": "no-such/model is not a valid model ID"}}), "not a valid model"),
        ((404, {}), "ends in /v1"),
        ((200, "<html>"), "did not answer with a chat completion"),
        ((200, {"choices": []}), "did not answer with a chat completion"),
        (says([{"type": "image", "path": __file__}]), "did not answer with a chat completion"),
    ],
)
def test_a_wrong_endpoint_is_found_before_a_folder_is_tied_to_it(answer, message, tmp_path):
    with stub(answer) as (url, _), pytest.raises(ConfigError, match=message):
        agentrl.rollout(SUMS, tmp_path, endpoint=url)
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize("refused", [{"seed"}, {"temperature", "top_p"}])
def test_fields_that_an_endpoint_refuses_are_left_out_if_they_change_nothing(refused):
    with stub(lambda request: (400, {}) if request.keys() >= refused else says()) as (url, requests):
        assert agentrl.evaluate(SUMS, endpoint=url)["reward"] == 1
    assert requests[-1][1]["temperature"] == 0


def test_an_endpoint_gets_images_that_any_decoder_shows():
    PIL.Image.new("RGBA", (2, 2)).save(file := io.BytesIO(), "PNG")
    clear = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    with stub(says()) as (url, requests):
        agentrl.rollout(SUMS, endpoint=url, tasks=[{"messages": [{"role": "user", "content": [clear]}], "answer": "9"}])
    sent = requests[-1][1]["messages"][0]["content"][0]["image_url"]["url"]
    assert PIL.Image.open(io.BytesIO(base64.b64decode(sent.partition(",")[2]))).getpixel((0, 0)) == (255, 255, 255)


def test_a_setting_that_an_endpoint_refuses_is_found_at_the_start():
    refusal = 400, {"error": {"message": "temperature must be 1"}}
    with stub(lambda request: says() if request["temperature"] == 1 else refusal) as (url, _):
        assert agentrl.rollout(SUMS, endpoint=url)[0].reward == 1
        with pytest.raises(ConfigError, match="temperature must be 1"):
            agentrl.evaluate(SUMS, endpoint=url)


def test_a_reply_that_the_endpoint_broke_off_is_an_outage():
    broken = 200, {"choices": [{"finish_reason": "error", "message": {"role": "assistant", "content": "The ans"}}]}
    with stub(says(), broken, says()) as (url, _):
        metrics = agentrl.evaluate(SUMS, endpoint=url)
    assert (metrics["reward"], metrics["retries"]) == (1, 1)


def test_an_unusable_url_gets_one_error():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{deaf.getsockname()[1]}"
        problems = {place: "base URL", f"http://me:secret@{place}": "no password", f"http://{place}": "no answer"}
        for url, message in problems.items():
            with pytest.raises(ConfigError, match=message):
                agentrl.rollout(SUMS, endpoint=url)


def test_failures_are_retried_then_recorded_and_the_same_command_runs_them_again(tmp_path):
    broken_call = says(None, tool_calls=[{"type": "function", "function": {"name": "add", "arguments": "{"}}])
    outage = [(500, {})] * (endpoint.RETRIES + 1)
    with stub(says(), *outage, says(), (429, {}), broken_call, says()) as (url, _):
        with pytest.raises(AgentRLError, match=r"no episode finished.*500"):
            agentrl.rollout(SUMS, tmp_path, endpoint=url, retries=0)
        [episode] = agentrl.rollout(SUMS, tmp_path, endpoint=url)
    assert (episode.reward, episode.counters["tool_errors"]) == (1, 1)
