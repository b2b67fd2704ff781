"""`agentrl view` on a run of 100,000 episodes, from a cold start.

python -m benchmarks.viewer [--folder DIR]

The run is written through the real store, as training writes it: each episode is put, rewarded, given advantages and
a step, and archived at a checkpoint. The last 25 steps are still in the live log. A folder that is given is kept.

Before each start the run's files are dropped from the page cache. The clock starts before the process does. The
viewer keeps no index on disk. The browser, if there is one, is already open.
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
from agentrl.trajectory import Segment
from tests.viewer.kit import has_browser, new_run, open_browser, put, said, viewing

GROUPS, GROUP_SIZE, CHECKPOINT_EVERY, TOKENS, SAMPLED = 10, 8, 25, 300, 60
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
    return trajectory


async def write_run(folder, count):
    new_run(folder)
    rng, steps, waiting = random.Random(0), count // (GROUPS * GROUP_SIZE), []
    advantages = {"advantages": (("float32", (SAMPLED,), True), np.ones(SAMPLED, "float32").tobytes(), 0, 4 * SAMPLED)}
    async with await LocalStore.open(folder / "store") as store:
        episodes = Episodes(store)
        for step in range(1, steps + 1):
            groups = range((step - 1) * GROUPS, step * GROUPS)
            numbers = {f"train-{g}/{member}": g * GROUP_SIZE + member for g in groups for member in range(GROUP_SIZE)}
            for key, number in numbers.items():
                await put(episodes, key, episode(rng, number))
            keys = list(numbers)
            await store.put_cells(keys, [advantages] * len(keys), partition=EPISODES, tags=None)
            await episodes.tag(keys, [{"step": step, "taken": step}] * len(keys))
            waiting += keys
            if step % CHECKPOINT_EVERY == 0 and step < steps:
                await episodes.archive(waiting)
                waiting = []
    names = ("reward", "kl", "entropy", "turns", "step_seconds", "seconds/rollout", "seconds/update")
    rows = ({"step": step} | {name: rng.random() for name in names} for step in range(1, steps + 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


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
    def cold():
        drop_from_cache(folder)
        return time.perf_counter()

    start = cold()
    with viewing(folder) as url:
        first = listed(get(f"{url}/episodes"))
        yield "process start to the first table page's HTML", time.perf_counter() - start
        best = listed(get(f"{url}/episodes?sort=-reward"))[0]
        yield "process start to the first sorted page, which waits for the whole index", time.perf_counter() - start
        assert len(first) == 50 and first == listed(get(f"{url}/episodes")), "the first page was not the final one"
        for name, path, expected in [
            ("a sort by reward", "episodes?sort=reward", 50),
            ("a filter on reward and tool errors", "episodes?reward=0.5..&errors=yes", 50),
            ("a search for text in one episode", "episodes?text=ticket+000777", 1),
            ("a search for text in every episode", "episodes?text=ticket", 50),
            ("the next page of that search", "episodes?text=ticket&page=2", 50),
            ("one episode", f"episode?id={best}", 0),
            ("its group", f"group?id={best.partition('/')[0]}", 0),
            ("the curves", "curves", 0),
        ]:
            start = time.perf_counter()
            assert len(listed(get(f"{url}/{path}"))) == expected
            yield f"then {name}", time.perf_counter() - start
    for page, shown in [("episodes", "[data-row]"), ("curves", "figure")] if browser else ():
        start = cold()
        with viewing(folder) as url:
            browser.get(f"{url}/{page}")
            assert browser.find_element("css selector", shown).is_displayed()
            yield f"process start to /{page} loaded in Chromium", time.perf_counter() - start
            browser.get("about:blank")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path)
    options, times = parser.parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary:
        if not (folder := options.folder or Path(temporary, "run")).exists():
            asyncio.run(write_run(folder, options.episodes))
        print(f"{sum(path.stat().st_size for path in folder.glob('store/*.log')) / 1e6:,.0f} MB of logs")
        with open_browser() if has_browser() else nullcontext() as browser:
            for _ in range(options.rounds):
                for name, seconds in one_round(folder, browser):
                    times[name].append(seconds)
    for name, values in times.items():
        print(f"{statistics.median(values):6.2f} s  (worst {max(values):.2f})  {name}")


if __name__ == "__main__":
    main()
