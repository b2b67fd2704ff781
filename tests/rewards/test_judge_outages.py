"""A judge that is slow, rate-limited or down never becomes a low score."""

import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agentrl import ConfigError, Reward
from agentrl.rewards import Judge, Rewards


@contextmanager
def judge(statuses=(), seconds=0.0, **options):
    """It answers with each status in turn, and then gives every episode 1."""
    statuses = list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            label = re.search(rb"VERDICT-\w+", self.rfile.read(int(self.headers["content-length"])))[0].decode()
            time.sleep(seconds)
            self.send_response(statuses.pop(0) if statuses else 200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": f"{label}: 1"}}]}).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        grader = Judge(base_url=f"http://127.0.0.1:{server.server_port}/v1", model="grader", **options)
        grader._client.get().chat  # noqa: B018 (importing the client takes longer than these deadlines)
        yield grader
        server.shutdown()


@pytest.mark.parametrize("wrapped", [False, True])
async def test_time_in_the_judges_queue_does_not_count(wrapped, episode):
    with judge(seconds=0.25, max_concurrency=1) as grader:
        reward = Reward((lambda trajectory, task: grader(trajectory, task)) if wrapped else grader, timeout=1.5)
        scores = await Rewards.of(reward).score([episode()] * 8, {}, retries=0)
    assert [score.total for score in scores] == [1] * 8


@pytest.mark.parametrize(("statuses", "retries"), [([429] * 7, 0), ([500, 408, 502], 5)])
async def test_rate_limits_and_server_errors_are_waited_out(statuses, retries, episode):
    with judge(statuses) as grader:
        [score] = await Rewards.of(grader).score([episode()], {}, retries)
    assert score.total == 1


@pytest.mark.parametrize("trouble", [{"seconds": 1.5}, {"statuses": [429] * 99}, {"statuses": [503] * 99}])
async def test_a_judge_that_misses_the_deadline_is_an_outage(trouble, episode):
    with judge(**trouble) as grader:
        [score] = await Rewards.of(Reward(grader, timeout=1)).score([episode()], {})
    assert score.outage and score.total is None


async def test_a_reward_in_a_process_can_have_an_outage(episode):
    def refused(trajectory, task):
        raise ConnectionRefusedError

    rewards = Rewards.of(Reward(refused, process=True))
    [score] = await rewards.score([episode()], {}, retries=0)
    await rewards.aclose()
    assert score.outage


async def test_a_wrong_key_stops_the_run(episode):
    with judge([401]) as grader, pytest.raises(ConfigError, match="401"):
        await Rewards.of(grader).score([episode()], {})
