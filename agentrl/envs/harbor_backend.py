"""Tasks that need an image run on Harbor's own back ends, each in a process of `harbor_trial.py`.

Harbor needs Python 3.12 and has many pins, so it may live in an environment of its own.
"""

import asyncio
import json
import os
import shlex
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Any, Self

from agentrl.calling import DeadlineExceeded
from agentrl.concurrency import uninterrupted
from agentrl.envs.harbor_task import one_reward
from agentrl.errors import ConfigError, OutageError, TaskError
from agentrl.tools import ToolError
from agentrl.tools.workspace_handle import reply_of

PYTHON_VARIABLE = "AGENTRL_HARBOR_PYTHON"
_PROGRAM = Path(__file__).with_name("harbor_trial.py")
_TIMED_OUT = 124
_MAX_COMMAND_BYTES = 100_000  # Linux takes 128 KB in one argument

# A back end runs each command in a new shell, so the folder and the exported variables are kept in a file.
_REMEMBER = (
    "source /tmp/.shell-state 2>/dev/null; "
    """trap '{ export -p; printf "cd %q\\n" "$PWD"; } >/tmp/.shell-state' EXIT; """
    'eval "shift; $1"'
)
# Output goes through a file, which is cut before it is sent, and which a background process cannot hold open.
_RUN = """
{mark}=1 timeout -k 1 {timeout} bash -c {remember} bash {command} >{output} 2>&1 </dev/null; code=$?
if [ "$(wc -c <{output})" -gt {keep} ]
then head -c {half} {output}; printf '\\n[output cut]\\n'; tail -c {half} {output}
else cat {output}; fi
rm -f {output}; exit $code
"""
_KILL_JOBS = """
for round in 1 2 3; do
  for file in $(grep -ls {mark}= /proc/[0-9]*/environ); do pid=${{file#/proc/}}; kill -9 "${{pid%/environ}}"; done
done; true
"""

_working: set[tuple[str, ...]] = set()


def check_backend(backend: str, tasks: str) -> None:
    """Refuse, before any episode, if Harbor or its back end is not there."""
    command = _command(backend)
    if command in _working:
        return
    try:
        result = subprocess.run(command, capture_output=True, text=True, env=_variables(), stdin=subprocess.DEVNULL)
        problem = (result.stderr.strip() or "it failed").splitlines()[-1] if result.returncode else None
    except OSError as error:
        problem = str(error)
    if problem:
        raise ConfigError(
            f"some tasks need a container image ({tasks}), and Harbor's back end {backend!r} is not available: "
            f"{problem}. They need that back end and `pip install harbor`, which takes Python 3.12; if that is another "
            f"Python, name it in {PYTHON_VARIABLE}. To leave such tasks out, use HarborEnv.tasks(folder, backend=None)"
        )
    _working.add(command)


class BackendTrial:
    """One trial of Harbor's, in which we are the agent. It stops its container when we hang up, or die."""

    def __init__(self, folder: Path, backend: str, *, timeout: float, max_output: int) -> None:
        self._command = (*_command(backend), str(folder))
        self._timeout = timeout
        self._keep = max(2, max_output - 64)
        self._mark = f"AGENTRL_{uuid.uuid4().hex}"

    async def __aenter__(self) -> Self:
        pipe = subprocess.PIPE
        self._process = await asyncio.create_subprocess_exec(
            *self._command, stdin=pipe, stdout=pipe, env=_variables(), start_new_session=True, limit=2**30
        )
        try:
            first = await self._receive()
            if "invalid" in first:
                raise TaskError(first["invalid"])
            if "ready" not in first:
                raise OutageError(f"Harbor could not start the task: {first['error']}")
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        await uninterrupted(self._process.communicate())

    async def abash(self, command: str) -> str:
        quoted = shlex.quote(command.replace("\0", "").encode(errors="replace").decode())
        if len(quoted.encode()) > _MAX_COMMAND_BYTES:
            raise ToolError(f"a command can have {_MAX_COMMAND_BYTES} bytes")
        script = _RUN.format(
            mark=self._mark,
            timeout=self._timeout,
            remember=shlex.quote(_REMEMBER),
            command=quoted,
            output="/tmp/.shell-output",
            keep=self._keep,
            half=self._keep // 2,
        )
        answer = await self._ask(run=script, timeout=self._timeout + 60)
        if "exit_code" not in answer:  # the policy may have broken its container, so this is no outage
            raise ToolError(answer["error"])
        if answer["exit_code"] == _TIMED_OUT:
            raise DeadlineExceeded(f"stopped after {self._timeout:g} s\n{answer['output']}".strip())
        return reply_of(answer["output"], answer["exit_code"])

    async def verify(self, *, keep_jobs: bool) -> tuple[float | None, str]:
        """The reward, or None and the reason."""
        if not keep_jobs:
            await self._ask(run=_KILL_JOBS.format(mark=self._mark), timeout=60)
        answer = await self._ask(verify=True)
        return one_reward(answer.get("rewards")), answer.get("error") or ""

    async def _ask(self, **request: Any) -> dict[str, Any]:
        assert self._process.stdin
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        return await self._receive()

    async def _receive(self) -> dict[str, Any]:
        assert self._process.stdout
        line = await self._process.stdout.readline()
        if not line:
            raise OutageError("the process that runs Harbor has ended")
        return json.loads(line)


def _command(backend: str) -> tuple[str, ...]:
    # -P, since the program's folder has a harbor.py too.
    return (os.environ.get(PYTHON_VARIABLE, sys.executable), "-P", str(_PROGRAM), backend)


def _variables() -> dict[str, str]:
    """Ours, with Harbor's telemetry and LiteLLM's download of prices turned off."""
    return {**os.environ, "HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
