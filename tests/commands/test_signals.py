"""`agentrl train` under the signals that `timeout`, a scheduler or a person sends."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from agentrl.concurrency import ECHO_SECONDS

RECIPE = """
import signal
import time
from pathlib import Path

from agentrl.runs.folder import RunFolder
from tests.commands.toy import toy_recipe

def save_when_let(*arguments, save=RunFolder.save_checkpoint):
    print("saving", flush=True)
    while not Path({gate!r}).exists():
        time.sleep(0.01)
    return save(*arguments)

RunFolder.save_checkpoint = save_when_let
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
recipe = toy_recipe({model!r}, steps=10**6, checkpoint_every=10**6, eval_tasks=None)
"""


def wait_for(process, words):
    assert any(line.startswith(words) for line in process.stdout), process.stderr.read()


@contextmanager
def training(toy, folder, *flags):
    """A run whose saving lasts until `folder / "gate"` exists."""
    (folder / "recipe.py").write_text(RECIPE.format(model=toy, gate=str(folder / "gate")))
    command = [sys.executable, "-m", "agentrl", "train", folder / "recipe.py", "--out", folder / "run", *flags]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **options) as process:
        try:
            wait_for(process, "step 1/")
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("number", "flags"),
    [
        (signal.SIGTERM, []),
        pytest.param(signal.SIGINT, [], marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, ["--workers", "1"], marks=pytest.mark.slow),
    ],
)
def test_a_signal_to_the_process_and_then_its_group_saves(toy, tmp_path, number, flags):
    with training(toy, tmp_path, *flags) as process:
        process.send_signal(number)
        time.sleep(0.02)  # or the kernel may merge the two
        os.killpg(process.pid, number)
        (tmp_path / "gate").touch()
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 128 + number, errors
    assert "Traceback" not in errors
    assert len(list(tmp_path.glob("run/checkpoints/step-*/progress.json"))) == 1


@pytest.mark.slow
def test_a_later_ctrl_c_stops_the_waiting(toy, tmp_path):
    with training(toy, tmp_path) as process:
        process.send_signal(signal.SIGINT)
        wait_for(process, "saving")
        time.sleep(ECHO_SECONDS + 0.2)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=30)
    assert process.returncode == 130
    assert "Traceback" not in errors
