"""`agentrl view` on a run of 100,000 episodes and 10,000 steps, with one group of 200-turn episodes.

python -m benchmarks.viewer [--folder DIR] [--rounds N]

The run is written through the real store, as training writes it: each episode is put, rewarded, given advantages and
a step, and archived at a checkpoint. The last 25 steps are still in the live log. A folder that is given is kept.
The long episodes come from a real session under Qwen3's template, which forks at every turn.

Before each start the run's files are dropped from the page cache. The clock starts before the process does. The
viewer keeps no index on disk. Each page is timed on its first visit: as HTML from one viewer, and until Chromium has
drawn it from another. The browser is already open. A long search first gives what it has found so far, and goes on.
"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import tempfile
import time
import urllib.request
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from agentrl.store import Episodes, LocalStore
from agentrl.store.episode_row import EPISODES
from agentrl.trajectory import Segment, Turn
from tests.chat.kit import WEATHER, chat_format, hermes, results, scripted, user
from tests.viewer.browsers import has_browser, open_browser
from tests.viewer.kit import new_run, put, said, viewing

STEPS, GROUPS, GROUP_SIZE, TASKS, CHECKPOINT_EVERY = 10_000, 2, 5, 5000, 25
TOKENS, SAMPLED, LONG_TURNS = 300, 60, 200
LONG_GROUP = f"train-{STEPS * GROUPS}"
METRICS = [
    *("reward", "kl", "entropy", "turns", "tool_errors", "tokens", "sampled_tokens", "informative_groups", "lag"),
    *("failed_episodes", "left_out_episodes", "skipped_tasks", "trained_groups", "stop/done", "reward/right", "loss"),
    *("logprob_gap", "clip_fraction", "computed_tokens", "grad_norm", "skipped_updates", "learning_rate"),
    *("step_seconds", "seconds/rollout", "seconds/reward", "seconds/advantage", "seconds/update", "seconds/weights"),
]
PAGES = [
    ("the curves", "curves", "Entropy"),
    ("the curves of every metric", "curves?all=1", "grad_norm"),
    ("every point of one curve", "points?metric=reward", "10,000"),
    ("the table", "episodes", "100,008 episodes"),
    ("a sort by reward", "episodes?sort=reward", "100,008 episodes"),
    ("a filter on reward and tool errors", "episodes?reward=0.5..&errors=yes", "data-row"),
    ("one step", "episodes?step=5000", ">10 episodes"),
    ("a search for text in one episode", "episodes?text=ticket+000777", ">1 episode<"),
    ("a search for text in every episode", "episodes?text=ticket", "100,000 episodes"),
    ("the next page of that search", "episodes?text=ticket&page=2", "2 of 2,000"),
    ("the tasks", "tasks", "5,000 tasks"),
    ("one episode", "episode?id=train-777/0", "Turn 2"),
    ("its group", "group?id=train-777", "5 episodes"),
    ("an episode of 200 turns", f"episode?id={LONG_GROUP}/0", "Turn 200"),
    ("the same with its last turns' tokens", f"episode?id={LONG_GROUP}/0&turn=195", "as in turn 199"),
    ("a group of 8 such episodes", f"group?id={LONG_GROUP}", "Turn 200"),
]
IS_UNFINISHED = """
requestAnimationFrame(() => setTimeout(() => arguments[0](document.querySelector("[data-unfinished]") !== null)))
"""
WORDS = "the farm shop train tank school book sold buys holds leaks reads more left total each many".split()  # noqa: SIM905


def episode(rng, number):
    def words(count):
        return " ".join(rng.choices(WORDS, k=count))

    call = {"id": "a", "type": "function", "function": {"name": "lookup", "arguments": json.dumps({"q": words(5)})}}
    messages = [
        {"role": "system", "content": words(80)},
        {"role": "user", "content": f"{words(50)} ticket {number:06}"},
        {"role": "assistant", "content": words(20), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "name": "lookup", "content": words(50)},
        {"role": "assistant", "content": words(20)},
    ]
    trajectory = said(messages=messages, reward=rng.random(), counters={"tool_errors": int(rng.random() < 0.1)})
    mask = [0] * (TOKENS - SAMPLED) + [1] * SAMPLED
    columns = {"logprobs": [-0.5 * on for on in mask], "versions": mask, "temperatures": [1.0] * TOKENS}
    trajectory.segments = [Segment(ids=list(range(TOKENS)), mask=mask, **columns)]
    middle = TOKENS - SAMPLED // 2
    trajectory.turns = [Turn(segment=0, start=TOKENS - SAMPLED, end=middle), Turn(segment=0, start=middle, end=TOKENS)]
    return trajectory


async def long_episode(rng, folder):
    def words(count):
        return " ".join(rng.choices(WORDS, k=count))

    chat = chat_format("qwen3")
    chat.tokenizer.save_pretrained(folder / "model")
    replies = (f"<think>\n{words(20)}\n</think>\n\n{hermes(city=words(3))}<|im_end|>" for _ in range(LONG_TURNS))
    session = scripted(chat, *replies)
    messages = []
    for _ in range(LONG_TURNS):
        messages.append(user(words(5)))
        messages.append(await session.chat(messages, [WEATHER]))
        messages += results(messages[-1], words(40))
    return session.trajectory()


async def train_on(episodes, step, trajectories, rng):
    """Store some episodes as a step of training does."""
    keys = list(trajectories)
    for key, trajectory in trajectories.items():
        task = int(key.partition("/")[0].removeprefix("train-")) % TASKS
        await put(episodes, key, trajectory, outcome="finished", task_id=f"{task:016x}")
    stored = await episodes.store.tags(EPISODES, keys)
    rewards = {key: min(1, 2 * rng.random()) for key in keys}
    await episodes.tag(
        keys, [stored[key] | {"reward": rewards[key], "rewards": {"right": rewards[key]}} for key in keys]
    )
    columns = [np.full(stored[key]["sampled_tokens"], rng.gauss(), "float32") for key in keys]
    cells = [{"advantages": (("float32", each.shape, True), each.tobytes(), 0, each.nbytes)} for each in columns]
    await episodes.store.put_cells(keys, cells, partition=EPISODES, tags=None)
    marks = {"step": step, "taken": step, "outcome": "finished"}
    await episodes.tag(
        keys, [marks | {"taken_with": f"{stored[key]['group']}/0", "reward": rewards[key]} for key in keys]
    )


async def write_run(folder):
    new_run(folder)
    rng = random.Random(0)
    waiting = []
    async with await LocalStore.open(folder / "store") as store:
        episodes = Episodes(store)
        for step in range(1, STEPS + 1):
            groups = range((step - 1) * GROUPS, step * GROUPS)
            numbers = {f"train-{g}/{member}": g * GROUP_SIZE + member for g in groups for member in range(GROUP_SIZE)}
            await train_on(episodes, step, {key: episode(rng, number) for key, number in numbers.items()}, rng)
            waiting += numbers
            if step % CHECKPOINT_EVERY == 0 and step < STEPS:
                await episodes.archive(waiting)
                waiting = []
        long = await long_episode(rng, folder)
        await train_on(episodes, STEPS, {f"{LONG_GROUP}/{member}": long for member in range(8)}, rng)
    rows = ({"step": step} | {name: rng.random() for name in METRICS} for step in range(1, STEPS + 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row | {"episodes": 10}) + "\n" for row in rows))


def drop_from_cache(folder):
    for path in folder.rglob("*"):
        if path.is_file() and hasattr(os, "posix_fadvise"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
        return answer.read().decode()


def listed(html):
    return re.findall(r"data-row>([^<]+)<", html)


def one_round(folder, browser):
    def drawn(url):
        """Yields when the page is painted, and goes on yielding until any search in it has finished."""
        browser.get(url)
        while browser.execute_async_script(IS_UNFINISHED):
            yield
        yield

    def fetched(url):
        while "data-unfinished" in (html := get(url)):
            yield html
        yield html

    for how, load in {"HTML": fetched, "Chromium": drawn}.items() if browser else [("HTML", fetched)]:
        drop_from_cache(folder)
        start = time.perf_counter()
        with viewing(folder) as url:
            list(load(f"{url}/curves"))
            yield "process start to the curves", how, time.perf_counter() - start
        drop_from_cache(folder)
        start = time.perf_counter()
        with viewing(folder) as url:
            first = listed(get(f"{url}/episodes"))
            if how == "HTML":
                yield "process start to the table's first page", how, time.perf_counter() - start
            get(f"{url}/episodes?page=2")
            if how == "HTML":
                yield "process start to the whole index, which other pages wait for", how, time.perf_counter() - start
            assert len(first) == 50 and first == listed(get(f"{url}/episodes")), "the first page was not the final one"
            for name, path, expected in PAGES:
                start = time.perf_counter()
                times, pages = zip(
                    *((time.perf_counter() - start, page) for page in load(f"{url}/{path}")), strict=True
                )
                yield f"then {name}", how, times[0]
                if name.startswith("a search"):
                    yield f"then {name}, to its end", how, times[-1]
                assert expected in (pages[-1] or browser.page_source), name
            if browser:
                browser.get("about:blank")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    times = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as temporary:
        if not (folder := options.folder or Path(temporary, "run")).exists():
            asyncio.run(write_run(folder))
        print(f"{sum(path.stat().st_size for path in folder.glob('store/*.log')) / 1e6:,.0f} MB of logs")
        with open_browser() if has_browser() and options.rounds else nullcontext() as browser:
            for _ in range(options.rounds):
                for name, how, seconds in one_round(folder, browser):
                    times[name][how].append(seconds)
    for name, ways in times.items():
        figures = (f"{how} {statistics.median(each):.2f} s (worst {max(each):.2f})" for how, each in ways.items())
        print(f"{name:<62}", *figures, sep="  ")


if __name__ == "__main__":
    main()
