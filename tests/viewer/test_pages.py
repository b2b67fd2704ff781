import asyncio
import json
import re
import subprocess
import sys
from dataclasses import replace

import httpx
import pytest

import agentrl
from agentrl.cli import main
from agentrl.concurrency import cancel_all
from agentrl.store import Episodes, LocalStore
from agentrl.trajectory import Segment
from agentrl.viewer import app, listing
from agentrl.viewer.runs import RunFinder
from tests.commands.toy import toy_recipe
from tests.viewer.kit import new_run, put, said


def client(*folders, api_key=None, tokenizer=None):
    transport = httpx.ASGITransport(app.build_app(RunFinder(folders, tokenizer), api_key))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost")


def listed(answer):
    return re.findall(r"data-row>([^<]+)<", answer.text)


@pytest.fixture
async def run(tmp_path):
    async with await LocalStore.open(new_run(tmp_path / "run") / "store") as store:
        episodes = Episodes(store)
        await put(episodes, "g-9/0", said(reply='Él said "no"\nthen', reward=1 / 3), step=1, taken=1)
        await put(episodes, "g-9/1", said(stop="timeout", reward=-1, counters={"tool_errors": 2}), step=1, taken=1)
        await put(episodes, "g-10/0", said(reply="data: starts like a URL", reward=1), step=2, taken=2)
        await put(episodes, "g-11/0", said(stop="error", error="the env broke"))
        await episodes.archive(["g-9/0", "g-9/1"])
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("query", "keys"),
    [
        ({}, "g-11/0 g-10/0 g-9/0 g-9/1"),
        ({"sort": "reward"}, "g-9/1 g-9/0 g-10/0 g-11/0"),
        ({"sort": "-reward"}, "g-10/0 g-9/0 g-9/1 g-11/0"),
        ({"sort": "stop_reason"}, "g-10/0 g-9/0 g-11/0 g-9/1"),
        ({"step": "1", "errors": "no"}, "g-9/0"),
        ({"step": "none"}, "g-11/0"),
        ({"reward": "-1..0.5"}, "g-9/0 g-9/1"),
        ({"reward": "0.3333"}, "g-9/0"),
        ({"stop": "timeout", "errors": "yes"}, "g-9/1"),
        ({"text": 'él SAID "no"\nthen'}, "g-9/0"),
        ({"text": '"NO"  then'}, "g-9/0"),
        ({"text": " said "}, "g-9/0"),
        ({"text": " sai "}, ""),
        ({"text": "  "}, "g-11/0 g-10/0 g-9/0 g-9/1"),
        ({"reward": "-1,500 .. \N{MINUS SIGN}1"}, "g-9/1"),
        ({"reward": "0.3333..0"}, "g-9/0"),
        ({"outcome": "left_out"}, "g-11/0"),
        ({"task": "g-10"}, "g-10/0"),
        ({"text": "env broke"}, "g-11/0"),
        ({"text": "assistant"}, ""),
        ({"page": "99"}, "g-11/0 g-10/0 g-9/0 g-9/1"),
    ],
)
async def test_filters_and_orders(run, query, keys):
    assert listed(await client(run).get("/episodes", params=query)) == keys.split()


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/episodes?step=soon", 400, "step must be a number"),
        ("/episodes?reward=0,5", 400, "reward must be a number"),
        ("/curves?step=soon", 400, "step must be a number"),
        ("/tasks?order=colour", 400, "order must be one of"),
        ("/episode?id=g-9/0&turn=x", 400, "turn must be a number"),
        ("/episodes?sort=colour", 400, "sort must be one of"),
        ("/episodes?page=-1", 400, "page must be a number"),
        ("/episodes?text=" + "a" * 1001, 400, "at most 1,000"),
        ("/episodes?run=other", 404, "no run named"),
        ("/episode?id=g-1/0", 404, "no episode"),
        ("/group?id=g-1", 404, "no group"),
        ("/run.json", 404, "no page"),
        ("/curves", 200, "No curves yet"),
        ("/episodes?set=held-out", 200, "No episodes yet"),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_a_page_says_what_is_wrong(run, path, status, words):
    answer = await client(run).get(path)
    assert answer.status_code == status and words in answer.text
    assert "default-src 'none'" in answer.headers["content-security-policy"]


async def test_it_follows_the_servers_rules(run):
    http = client(run)
    assert (await http.get("/episodes", headers={"origin": "https://page.example"})).status_code == 403
    assert (await http.get("/episodes", headers={"host": "page.example:8700"})).status_code == 403
    for use, status in {"image": 403, "iframe": 403, "document": 200}.items():
        answer = await http.get("/episodes", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": use})
        assert answer.status_code == status
    assert (await http.post("/episodes")).status_code == 405
    assert (await http.post("/episodes", content=b" " * 2**20)).status_code == 413
    http = client(run, api_key="sé:cret")
    for options in ({}, {"auth": ("sé:cret", "wrong")}, {"headers": {"authorization": "Basic ?a"}}):
        answer = await http.get("/episodes", **options)
        assert answer.status_code == 401 and answer.headers["www-authenticate"].startswith("Basic")
    assert len(listed(await http.get("/episodes", auth=("anyone", "sé:cret")))) == 4
    assert (await http.get("/health")).json() == {"status": "ok"}


def test_the_command_refuses_what_it_cannot_show(run, capsys, monkeypatch):
    monkeypatch.delenv("AGENTRL_API_KEY", raising=False)
    monkeypatch.setattr(app, "STARTING_SECONDS", 0)
    for arguments, words in [
        ([run / "store"], "is not a run folder"),
        ([run, run / "missing"], "is not a run folder"),
        ([run, "--host", "0.0.0.0"], "needs an API key"),
        ([run, "--tokenizer", run], "cannot read a tokenizer"),
    ]:
        assert main(["view", *map(str, arguments)]) == 1
        assert words in capsys.readouterr().err


async def test_damage_is_named_and_the_rest_is_shown(run):
    [archive] = run.glob("store/archive-*.log")
    archive.write_bytes(archive.read_bytes().replace(b'["g-9/1"]', b'["g-9/7"]').replace(b"then", b"than"))
    (run / "metrics.jsonl").write_text("{\n")
    http = client(run)
    answer = await http.get("/episodes")
    assert listed(answer) == ["g-11/0", "g-10/0", "g-9/0"] and "is damaged" in answer.text
    for path in ("/episode?id=g-9/0", "/curves"):
        assert "is damaged" in (await http.get(path)).text
    archive.write_bytes(archive.read_bytes().replace(b'{"trajectory"', b'?"trajectory"'))
    assert listed(await http.get("/episodes", params={"text": "hello"})) == ["g-11/0", "g-10/0"]
    assert listed(await http.get("/episodes")) == ["g-11/0", "g-10/0", "g-9/0"]


async def test_odd_metrics_an_odd_error_and_a_model_out_of_reach(tmp_path):
    run = new_run(tmp_path / "a <b> & é?", model="/" + "m" * 300)
    (run / "metrics.jsonl").write_text('{"step": 0, "reward": NaN, "kl": Infinity, "entropy": 2}\n[]\n{"step": 1, "re')
    async with await LocalStore.open(run / "store") as store:
        await put(Episodes(store), "g/0", said(stop="error", error="data: none came"))
    for path, words in {"/curves": "Entropy", "/episodes": "g/0", "/episode?id=g/0": "none came"}.items():
        answer = await client(run).get(path)
        assert answer.status_code == 200 and words in answer.text and "a <b>" not in answer.text


async def test_a_large_run_shows_its_newest_episodes_before_it_is_indexed(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(listing, "SLICE_SECONDS", 0)
    async with await LocalStore.open(new_run(tmp_path / "run") / "store") as store:
        for step in range(300):
            await put(Episodes(store), f"g-{step}/0", said(prompt="word " * 1000), step=step, taken=step)
        await Episodes(store).archive([f"g-{step}/0" for step in range(290)])
    http = client(tmp_path / "run")
    early, _, late = [await http.get(path) for path in ("/episodes", "/episodes?page=2", "/episodes")]
    assert "being indexed" in early.text and "<b>300 episodes</b>" in late.text
    assert listed(early) == listed(late) == [f"g-{step}/0" for step in range(299, 249, -1)]


async def test_a_long_search_says_that_it_is_unfinished_and_goes_on(run, monkeypatch):
    monkeypatch.setattr(listing, "SEARCH_SECONDS", -2)
    monkeypatch.setattr(listing, "SLICE_SECONDS", -1)
    http = client(run)
    answers = [await http.get("/episodes?text=hello") for _ in range(4)]
    assert [len(listed(answer)) for answer in answers] == [1, 2, 3, 4]
    assert "3 still to search" in answers[0].text and "data-unfinished" not in answers[3].text


async def test_a_search_reads_a_calls_arguments_as_they_are_shown(tmp_path):
    call = {"function": {"name": "bash", "arguments": json.dumps({"command": 'echo "é"\nls'})}}
    async with await LocalStore.open(new_run(tmp_path / "run") / "store") as store:
        await put(Episodes(store), "g/0", said(messages=[{"role": "assistant", "content": "", "tool_calls": [call]}]))
    assert listed(await client(tmp_path).get("/episodes", params={"text": 'echo "É" ls'})) == ["g/0"]


async def test_tasks_that_open_with_the_same_words_are_told_apart(tmp_path):
    tasks = [{"prompt": "Fix it."}, {"repo": "a", "issue": 7}, {"messages": said().messages[:1]}, {}]
    async with await LocalStore.open(new_run(tmp_path / "run") / "store") as store:
        for number, task in enumerate(tasks):
            await put(Episodes(store), f"g-{number}/0", said(reward=number / 4), task)
    assert sorted(listed(await client(tmp_path).get("/tasks"))) == ["Fix it.", "hello", "hello", "repo: a; issue: 7"]


async def test_the_viewer_waits_for_a_folder_that_is_about_to_be_made(tmp_path, capsys):
    viewer = asyncio.create_task(app.view([tmp_path / "new"], port=0))
    await asyncio.sleep(0)
    assert "does not exist. Waiting" in capsys.readouterr().err
    (tmp_path / "new").mkdir()
    while "viewing new at" not in capsys.readouterr().out:
        assert not viewer.done()
        await asyncio.sleep(0.01)
    await cancel_all([viewer])


async def test_the_turns_that_the_last_release_kept_only_as_tokens_are_shown_and_found(runs, tmp_path):
    trajectory = said(reply="the end", counters={"forks": 1})
    trajectory.segments.insert(0, Segment(ids=[1, 2, 4, 7], mask=[0, 0, 1, 1]).fill())
    trajectory.turns.append(replace(trajectory.turns[0], segment=1))
    del vars(trajectory)["transcript"]
    async with await LocalStore.open(new_run(tmp_path / "run") / "store") as store:
        await put(Episodes(store), "g/0", trajectory)
    http = client(tmp_path, tokenizer=runs / "toy")
    assert listed(await http.get("/episodes?text=no c")) == ["g/0"]
    assert re.findall(r'<div class="text">([^<]*)', (await http.get("/episode?id=g/0")).text) == [
        "no c",
        "hello",
        "the end",
    ]


async def test_a_given_tokenizer_and_runs_of_one_name(run, runs, tmp_path):
    http = client(run, new_run(tmp_path / "other/run"), tokenizer=runs / "toy")
    assert "other/run" in (await http.get("/curves")).text
    assert " yes</mark>" in (await http.get("/episode?run=run&id=g-9/0")).text


async def test_the_folders_of_rollout_eval_and_serve(runs, tmp_path):
    recipe = toy_recipe(str(runs / "toy"), group_size=2, eval_samples=1)
    await agentrl.arollout(recipe, tmp_path / "rollout")
    await agentrl.aevaluate(recipe, tmp_path / "eval")
    async with agentrl.serving(recipe, tmp_path / "serve", port=0) as server, httpx.AsyncClient() as agent:
        session = (await agent.post(f"{server.url}/sessions")).json()
        question = {"model": "any", "messages": [{"role": "user", "content": "a f"}]}
        (await agent.post(f"{session['base_url']}/chat/completions", json=question)).raise_for_status()
        await agent.post(f"{server.url}/sessions/{session['id']}/finish", json={"reward": 1.0})
        http = client(tmp_path)
        assert (await http.get("/")).headers["location"] == "episodes"
        for run, count in {"rollout": 32, "eval": 4, "serve": 1}.items():
            keys = listed(await http.get("/episodes", params={"run": run}))
            assert len(keys) == count
            assert "&lt;bot&gt;</span>" in (await http.get("/episode", params={"run": run, "id": keys[0]})).text


def test_viewing_changes_no_file_and_loads_no_model_library(runs):
    def files():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in runs.rglob("*")}

    script = """
import asyncio, pathlib, sys
from starlette.datastructures import QueryParams
from agentrl.viewer.app import Page, RunFinder
page = Page(RunFinder([pathlib.Path(sys.argv[1])]).find(), QueryParams("id=train-0/0"))
async def main():
    assert all([await page.curves(), await page.episodes(), "&lt;bot&gt;" in await page.episode()])
asyncio.run(main())
print(*{"torch", "transformers", "fastapi", "prometheus_client", "ray"} & set(sys.modules))
"""
    before = files()
    assert subprocess.check_output([sys.executable, "-c", script, runs], text=True).strip() == ""
    assert files() == before
