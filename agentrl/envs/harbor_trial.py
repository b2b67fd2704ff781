"""A program for Harbor's Python: one trial, whose agent runs the commands that come in as lines of JSON.

`harbor_trial.py BACKEND FOLDER` runs a task. Without the folder, it only checks that the back end is there.
It imports nothing of agentrl.
"""

import asyncio
import contextlib
import json
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from harbor.agents.nop import NopAgent
from harbor.environments.factory import EnvironmentFactory
from harbor.models.environment_type import EnvironmentType
from harbor.models.trial import config
from harbor.trial.trial import Trial

_NO_TIME_LIMIT = 1e9  # agentrl ends the episode, whose time depends on how busy the engine is

_requests: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
_answers = os.fdopen(os.dup(1), "w")


class RelayAgent(NopAgent):
    async def run(self, instruction: str, environment: Any, context: Any) -> None:
        _answer(ready=True)
        while "run" in (request := await _requests.get()):
            try:
                result = await environment.exec(request["run"], timeout_sec=math.ceil(request["timeout"]))
                _answer(exit_code=result.return_code, output=(result.stdout or "") + (result.stderr or ""))
            except Exception as error:
                _answer(error=f"{type(error).__name__}: {error}")


async def run_trial(environment: Any, folder: str, logs: str) -> None:
    agent = config.AgentConfig(import_path="__main__:RelayAgent", override_timeout_sec=_NO_TIME_LIMIT)
    try:
        task = config.TaskConfig(path=Path(folder))
        trial = await Trial.create(
            config.TrialConfig(task=task, trials_dir=Path(logs), agent=agent, environment=environment)
        )
    except Exception as error:
        _answer(invalid=f"{type(error).__name__}: {error}")
        return
    result = await trial.run()
    failure = result.exception_info
    _answer(
        rewards=result.verifier_result.rewards if result.verifier_result else None,
        error=f"{failure.exception_type}: {failure.exception_message}" if failure else None,
    )


async def serve(environment: Any, folder: str) -> None:
    """Run the trial. If the input ends first, cancel it, which stops its container."""
    lines = asyncio.StreamReader(limit=2**30)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    with tempfile.TemporaryDirectory(prefix="agentrl-harbor-", ignore_cleanup_errors=True) as logs:
        trial = asyncio.create_task(run_trial(environment, folder, logs))
        trial.add_done_callback(lambda _: _answers.close())  # so that a crash is not waited on
        async for line in lines:
            _requests.put_nowait(json.loads(line))
        trial.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await trial


def _answer(**message: Any) -> None:
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(message), file=_answers, flush=True)


def main(backend: str, folder: str | None = None) -> None:
    os.dup2(2, 1)  # what a library prints must not get among the answers
    if ":" in backend:
        environment = config.EnvironmentConfig(import_path=backend)
    else:
        environment = config.EnvironmentConfig(type=EnvironmentType(backend))
    if folder is None:
        EnvironmentFactory.run_preflight(environment.type, environment.import_path)
    else:
        asyncio.run(serve(environment, folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
