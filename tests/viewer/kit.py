"""A viewer as a user starts it, and stores with chosen contents."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager

from agentrl.rollouts.summary import summary_of
from agentrl.runs.checksums import write_record
from agentrl.trajectory import Segment, StopReason, Trajectory, Turn

HOSTILE = "\"'><img class=injected src=x onerror=document.title=1><script class=injected>&amp;"


@contextmanager
def viewing(*arguments):
    """The URL of `agentrl view`, which must then stop on a signal."""
    command = [sys.executable, "-m", "agentrl", "view", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(10) == 143


def new_run(folder, **identity):
    folder.mkdir(parents=True)
    recipe = {"command": "train", "model": "/nowhere/model"} | identity
    write_record(folder / "run.json", {"recipe": recipe})
    return folder


def said(prompt="hello", reply="world", *, messages=None, stop="done", **fields):
    messages = messages or [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    segment = Segment(
        ids=[1, 5, 3, 0], mask=[0, 0, 1, 1], logprobs=[0, 0, -3, -0.01], versions=[-1, -1, 0, 0], temperatures=[1] * 4
    )
    turns = [Turn(segment=0, start=2, end=4)]
    return Trajectory(messages=messages, segments=[segment], turns=turns, stop_reason=StopReason(stop), **fields)


async def put(episodes, key, trajectory, task=None, **tags):
    known = summary_of(trajectory, key.partition("/")[0], "tasks") | {"reward": trajectory.reward}
    await episodes.put(key, trajectory, task or {}, known | tags)
