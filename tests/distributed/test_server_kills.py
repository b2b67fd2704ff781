"""Seeded kills of `agentrl serve --train` while outside agents have sessions open. They only retry.

It takes a quarter as many kills as `test_turn_kills.py`, which has four kinds of victim.
"""

import asyncio
import itertools
import json
import os
import random
import socket
import subprocess
import sys
from contextlib import closing

import httpx
import pytest

from agentrl.store import read_episodes
from tests.commands.toy import save_model

KILLS = max(1, int(os.environ.get("AGENTRL_KILLS", "100")) // 4)
GROUPS, GROUP_SIZE, TURNS = 2, 2, 6


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.out = folder / "run"
        self.log = folder / "log"
        flags = f"--port {port} --groups-per-step {GROUPS} --group-size {GROUP_SIZE} --max-new-tokens 2"
        flags += " --train --steps 1000000 --checkpoint-every 2 --learning-rate 0.01 --dtype float32"
        places = ["--model", save_model(folder / "model"), "--out", str(self.out)]
        self._command = [sys.executable, "-m", "agentrl", "serve", *places, *flags.split()]
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def close(self):
        self.process.kill()
        self.process.wait()


class Agents:
    """They play a step's groups at a time, and keep what they were told."""

    def __init__(self, server, http):
        self.server = server
        self.http = http
        self.finished = {}
        """The messages and the reward of each session, by its id."""
        self.replies = 0
        self.rounds = 0
        self.should_stop = False

    async def play(self):
        while not self.should_stop:
            places = itertools.product(range(GROUPS), range(GROUP_SIZE))
            await asyncio.gather(*(self._episode(f"{self.rounds}-{group}", float(at)) for group, at in places))
            self.rounds += 1

    async def _episode(self, group, reward):
        session = await self.ask("POST", "/sessions", {"group": group})
        messages = []
        for word in "abcdefgh"[:TURNS]:
            await asyncio.sleep(0.02)  # a tool
            messages.append({"role": "user", "content": word})
            answer = await self.ask("POST", f"/sessions/{session['id']}/v1/chat/completions", {"messages": messages})
            messages.append(answer["choices"][0]["message"])
            self.replies += 1
        await self.ask("POST", f"/sessions/{session['id']}/finish", {"reward": reward})
        self.finished[session["id"]] = (messages, reward)

    async def ask(self, method, path, body=None):
        while True:
            try:
                answer = await self.http.request(method, path, json=body)
            except (httpx.NetworkError, httpx.RemoteProtocolError):
                assert self.server.process.poll() is None, self.server.log.read_text()
                await asyncio.sleep(0.1)
            else:
                assert answer.is_success, answer.text
                return answer.json()


@pytest.mark.slow
@pytest.mark.timeout(3600)
async def test_kills_of_the_server_lose_no_turn_and_every_session_is_trained_on_once(tmp_path):
    draws = random.Random(0)
    with closing(Server(tmp_path)) as server:
        async with httpx.AsyncClient(base_url=server.url, timeout=240, trust_env=False) as http:
            agents = Agents(server, http)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(agents.play())
                for _ in range(KILLS):
                    wanted = agents.replies + draws.randint(5, 60)  # within an episode, a finish or a step
                    while agents.replies < wanted:
                        await asyncio.sleep(0.002)
                    await asyncio.sleep(draws.uniform(0, 0.05))
                    server.close()
                    server.start()
                agents.should_stop = True
            async with asyncio.timeout(240):
                while (await agents.ask("GET", "/health"))["step"] < agents.rounds:
                    await asyncio.sleep(0.1)
        server.process.terminate()
        server.process.wait(120)

    stored = {each.key: each for each in read_episodes(server.out / "store")}
    assert {key: (each.trajectory.messages, each.trajectory.reward) for key, each in stored.items()} == agents.finished
    assert all(each.trajectory.num_turns == TURNS and len(each.trajectory.segments) == 1 for each in stored.values())
    assert all(each.trajectory.counters.get("discarded_replies", 0) <= KILLS for each in stored.values())
    assert all(each.tags["step"] == int(each.tags["group"].partition("-")[0]) + 1 for each in stored.values())
    rows = [json.loads(line) for line in (server.out / "metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["lag"]) for row in rows] == [(step + 1, 0) for step in range(agents.rounds)]
    # The trainer finds the sampler's logprobs, so each rebuilt history is the one that was sampled from.
    assert all(row["logprob_gap"] < 1e-4 for row in rows)
