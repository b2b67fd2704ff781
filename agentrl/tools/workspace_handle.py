"""One episode's workspace, as agents, tools and rewards use it."""

import asyncio
import math
import os
import posixpath
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Self

from agentrl.calling import DeadlineExceeded
from agentrl.errors import ConfigError, OutageError, TaskError
from agentrl.tools import sandbox_jail, workspace_jail
from agentrl.tools.workspace_link import KeeperLink
from agentrl.tools.workspace_proxy import BaseUrlProxy

Location = str | os.PathLike[str]

REWARD_FILES = ["reward.txt", "reward.json"]
MAX_READ_BYTES = 64 * 2**20
RUN_OUTPUT_BYTES = 2**20
_ROOM_FOR_NOTES = 256  # in a tool's reply, for what is said beside the output
_BASE_URL_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL")
_ENDINGS = {
    "exit": "the shell exited",
    "memory": "the shell was killed for using too much memory",
    "processes": "the shell was killed for starting too many processes",
    "timeout": "the shell was killed at the timeout",
    "stop": "the shell was stopped",
}


@dataclass(frozen=True, kw_only=True)
class WorkspacePlan:
    """The settings of a `Workspace`, worked out for one task."""

    image: str | None
    folder: str | None
    files: dict[str, bytes]
    setup: str | None
    read_only: list[str]
    workdir: str
    env: dict[str, str]
    network: bool
    timeout: float
    memory_bytes: int
    disk_bytes: int
    processes: int
    cpus: int
    max_output: int


@dataclass(frozen=True, kw_only=True)
class CommandResult:
    exit_code: int
    output: str
    """Standard output and errors together. Past 1 MB, the middle is cut out."""
    timed_out: bool = False
    reports: dict[str, bytes] = field(default_factory=dict)
    """The reward.txt and reward.json that `tests` wrote to /logs/verifier."""


class OpenWorkspace:
    """Made by `Workspace.open`. It starts in the background, and does one thing at a time, for any thread."""

    def __init__(self, plan: WorkspacePlan, *, is_held: bool) -> None:
        """If it `is_held`, a worker closes it after the rewards, and leaving a `with` block only ends its processes."""
        self._plan = plan
        self._is_held = is_held
        self._link = KeeperLink()
        self._started = self._link.submit(self._start)

    def bash(self, command: str) -> str:
        """Run a command in the lasting shell, and return what the model would read. Raises TimeoutError."""
        return self._link.wait(self._link.submit(self._bash, command))

    async def abash(self, command: str) -> str:
        return await self._link.await_result(self._link.submit(self._bash, command))

    def run(
        self,
        command: str,
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        base_url: str | None = None,
        tests: Location | None = None,
    ) -> CommandResult:
        """Run a command in a new shell, which the lasting one cannot see. What it starts ends with it.

        Args:
            timeout: Seconds; by default the workspace's.
            env: More environment variables.
            base_url: The one URL that it can reach. It is also in OPENAI_BASE_URL and ANTHROPIC_BASE_URL.
            tests: A folder of this machine, which only this command sees, at /tests.
        """
        return self._link.wait(self._link.submit(self._run, command, timeout, env or {}, base_url, tests))

    async def arun(
        self,
        command: str,
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        base_url: str | None = None,
        tests: Location | None = None,
    ) -> CommandResult:
        future = self._link.submit(self._run, command, timeout, env or {}, base_url, tests)
        return await self._link.await_result(future)

    def read(self, path: Location) -> str:
        """A file's text. Paths start from the working folder, and links stay inside the workspace."""
        return self.read_bytes(path).decode(errors="replace")

    def read_bytes(self, path: Location, max_bytes: int = MAX_READ_BYTES) -> bytes:
        return self._link.wait(self._link.submit(self._on_file, "read", path, max_bytes))

    def write(self, path: Location, content: str | bytes) -> None:
        """Write a file, and any folders that it needs."""
        data = content.encode() if isinstance(content, str) else content
        self._link.wait(self._link.submit(self._on_file, "write", path, data))

    async def ready(self) -> None:
        """Wait until it has started. Raises TaskError if the task is at fault, and OutageError if the machine is."""
        await self._link.await_result(self._started)

    async def rest(self) -> None:
        """End all of its processes, and keep its files."""
        await asyncio.wrap_future(self._end_processes())

    async def aclose(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._link.close()))

    def close(self) -> None:
        self._link.close().result()

    def __enter__(self) -> Self:
        try:
            self._link.wait(self._started)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        (self._end_processes() if self._is_held else self._link.close()).result()

    async def __aenter__(self) -> Self:
        try:
            await self.ready()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await (self.rest() if self._is_held else self.aclose())

    def _end_processes(self) -> Future[None]:
        if self._link.is_closed or self._started.cancelled():
            return self._link.close()
        self._link.interrupt()
        return self._link.submit(self._stop)

    # What follows runs on the link's thread.

    def _start(self) -> None:
        plan = self._plan
        ask = self._link.ask
        jail = (
            workspace_jail.command(plan.env, has_image=bool(plan.image)),
            workspace_jail.system_call_filter(),
            plan.memory_bytes,
            plan.processes,
            sandbox_jail.next_cores(plan.cpus),
        )
        system = None if plan.image else tuple(workspace_jail.system_layout(network=plan.network))
        try:
            self._link.launch()
            ask("isolate", not plan.network, plan.disk_bytes)
            try:
                ask("fill", plan.image, plan.folder, plan.workdir, system, plan.read_only, plan.files)
            except OSError as error:
                raise TaskError(f"the task's files could not be put in its workspace: {error}") from error
            ask("start", jail, max(2, plan.max_output - min(_ROOM_FOR_NOTES, plan.max_output // 2)))
        except OSError as error:
            raise OutageError(
                f"the workspace did not start ({error.strerror}): {sandbox_jail.INSTALL}, "
                "and permission to make user namespaces"
            ) from error
        if plan.setup:
            exit_code, output, _, _ = ask("run", _script(plan.setup), plan.timeout, 1000, [], None, [])
            if exit_code:
                raise TaskError(f"the workspace's setup failed with exit code {exit_code}: {output.strip()}")

    def _stop(self) -> None:
        with suppress(OutageError):  # without its keeper, nothing runs
            self._link.ask("stop")

    def _bash(self, command: str) -> str:
        self._started.result()
        exit_code, output, ending, earlier_ending = self._link.ask("bash", _script(command), self._plan.timeout)
        if earlier_ending:
            output = f"[new shell: {_ENDINGS[earlier_ending]}. Files are kept; variables and jobs are gone]\n{output}"
        if ending == "timeout":
            raise DeadlineExceeded(f"stopped after {self._plan.timeout:g} s\n{output}".strip())
        return reply_of(output, exit_code, _ENDINGS.get(ending))

    def _run(
        self, command: str, timeout: float | None, env: Mapping[str, str], base_url: str | None, tests: Location | None
    ) -> CommandResult:
        self._started.result()
        timeout = self._plan.timeout if timeout is None else timeout
        if not 0 < timeout <= math.inf:
            raise ConfigError(f"a command's timeout must be seconds above 0, not {timeout}")
        if tests is not None and not os.path.isdir(tests):  # noqa: PTH112
            raise TaskError(f"its tests, {tests}, are not a folder")
        with ExitStack() as stack:
            if base_url and not self._plan.network:
                proxy = BaseUrlProxy(base_url)
                stack.enter_context(proxy.serving(self._link.ask_for_listener(proxy.port)))
                base_url = proxy.inner_url
            variables = dict.fromkeys(_BASE_URL_VARIABLES, base_url) if base_url else {}
            arguments = workspace_jail.variable_arguments({**variables, **env})
            folder = None if tests is None else os.path.realpath(tests)
            request = (_script(command), float(timeout), RUN_OUTPUT_BYTES, arguments, folder, REWARD_FILES)
            exit_code, output, ending, reports = self._link.ask("run", *request)
        return CommandResult(exit_code=exit_code, output=output, timed_out=ending == "timeout", reports=reports)

    def _on_file(self, request: str, path: Location, argument: bytes | int) -> bytes:
        self._started.result()
        return self._link.ask(request, path_in(self._plan.workdir, path), argument)


def reply_of(output: str, exit_code: int, note: str | None = None) -> str:
    """What the model reads after a command."""
    lines = [output.removesuffix("\n"), f"[{note}]" if note else "", f"[exit code {exit_code}]" if exit_code else ""]
    return "\n".join(filter(None, lines)) or "[no output]"


def path_in(workdir: str, path: Location) -> str:
    if "\0" in (text := os.fspath(path)):
        raise TaskError(f"a path cannot hold a null character: {text!r:.80}")
    return posixpath.join(workdir, text)


def _script(command: str) -> bytes:
    if not isinstance(command, str):
        raise ConfigError(f"a command is one string for bash, not {command!r:.80}; shlex.join makes one of a list")
    return command.encode(errors="replace")
