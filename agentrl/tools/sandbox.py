"""A Python tool that is safe to give to a policy that will write anything."""

import asyncio
import contextlib
import json
import marshal
import os
import signal
from asyncio.subprocess import PIPE, Process
from pathlib import Path
from typing import Self

from agentrl.errors import AgentRLError, ConfigError
from agentrl.tools import jail
from agentrl.tools.context import ToolContext
from agentrl.tools.definition import Tool, ToolError, tool

MAX_FILES = 10_000
_GAP = 64  # room for the note that marks cut output


class PythonSandbox:
    """Gives the tool `python(code)`. Each episode gets its own interpreter, started by its first call.

    Args:
        timeout: Seconds for one call. An overdue interpreter is killed, and the next call gets a new one.
        memory_mb: Address space of one interpreter.
        disk_mb: Size of its /tmp, which is held in memory.
        concurrency: Calls at once; by default the number of cores, and at least 4.
    """

    def __init__(
        self,
        *,
        timeout: float = 10.0,
        memory_mb: int = 512,
        disk_mb: int = 32,
        max_output: int = 4_000,
        concurrency: int | None = None,
    ) -> None:
        if memory_mb < 64 or disk_mb < 1:
            raise ConfigError(f"memory_mb must be at least 64 and disk_mb at least 1, not {memory_mb} and {disk_mb}")
        self.memory_mb, self.disk_mb, self.max_output = memory_mb, disk_mb, max_output
        self._limits = (int(memory_mb * 2**20), int(disk_mb * 2**20), max(2, max_output - _GAP))
        slots = max(4, os.cpu_count() or 1) if concurrency is None else concurrency
        self._tool = tool(self._run, name="python", timeout=timeout, max_output=max_output, concurrency=slots)
        self._tried = False

    async def list_tools(self) -> list[Tool]:
        """Refuses, before any episode, on a machine where the sandbox cannot start."""
        if not self._tried:
            try:
                await (await Interpreter.start(*self._limits)).stop()
            except AgentRLError as error:
                raise ConfigError(str(error)) from error
            self._tried = True
        return [self._tool]

    async def aclose(self) -> None:
        """Interpreters end with their episodes, so none is left."""

    async def _run(self, code: str, context: ToolContext) -> str:
        """Run Python code and return what it prints. Variables are kept between calls."""
        interpreter, note = context.state.get(self), ""
        if interpreter is None or interpreter.killed:
            note = "[Python was restarted: earlier variables and files are gone]\n" if interpreter else ""
            try:
                interpreter = context.state[self] = await Interpreter.start(*self._limits)
            except OSError as error:  # the machine's fault, which the policy must not be scored on
                raise AgentRLError(f"the sandbox did not start: {error}") from error
            context.on_close(interpreter.stop)
        succeeded, output = await interpreter.run(code)
        if not succeeded:
            raise ToolError(note + output)
        return note + (output or "[no output]")


class Interpreter:
    """One sandboxed process. It runs only during a call: in between it is stopped, so no code outlives its deadline."""

    def __init__(self, process: Process, max_reply: int) -> None:
        self._process, self._max_reply = process, max_reply
        self._folder: Path | None = None
        self.killed = False

    @classmethod
    async def start(cls, memory: int, disk: int, keep: int) -> Self:
        program = jail.system_call_filter()
        with os.fdopen(os.memfd_create("filter"), "wb") as rules, os.fdopen(os.memfd_create("info"), "rb") as info:
            os.pwrite(rules.fileno(), program, 0)
            process = await asyncio.create_subprocess_exec(
                *jail.command(memory=memory, disk=disk, keep=keep, filter_fd=rules.fileno(), info_fd=info.fileno()),
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                env={},
                pass_fds=(rules.fileno(), info.fileno()),
                start_new_session=True,  # no terminal to type into, and one process group to signal
            )
            self = cls(process, keep + _GAP)
            try:
                await self.run("")
            except ToolError as error:
                reason = (await process.communicate())[1].decode(errors="replace").strip()
                raise AgentRLError(
                    f"the sandbox did not start ({reason}): {jail.INSTALL}, and permission to make user namespaces"
                ) from error
            inside = Path("/proc", str(json.loads(os.pread(info.fileno(), 4096, 0))["child-pid"]))
        (inside / "oom_score_adj").write_text("1000")  # if many together fill the machine, they die before the trainer
        self._folder = inside / "root/tmp"
        return self

    async def run(self, code: str) -> tuple[bool, str]:
        """Whether the code ran to its end, and its output. Cancelling this kills the interpreter."""
        assert self._process.stdin and self._process.stdout
        watcher = asyncio.ensure_future(self._limit_files())
        try:
            self._signal(signal.SIGCONT)
            self._process.stdin.write(marshal.dumps(code))
            header = await self._process.stdout.readexactly(5)
            if (size := int.from_bytes(header[1:])) > self._max_reply:
                raise EOFError
            output = await self._process.stdout.readexactly(size)
        except BaseException as error:
            self._kill()
            if isinstance(error, EOFError):
                raise ToolError("Python crashed or went over a limit") from error
            raise
        finally:
            watcher.cancel()
        self._signal(signal.SIGSTOP)
        self._check_files()
        return bool(header[0]), output.decode(errors="replace").rstrip("\n")

    async def stop(self) -> None:
        self._kill()
        await self._process.communicate()  # drains the pipes, without which asyncio never sees the exit

    async def _limit_files(self) -> None:
        while True:
            await asyncio.sleep(0.05)
            self._check_files()

    def _check_files(self) -> None:
        """Empty files cost kernel memory, and a tmpfs's size does not count them."""
        if self._folder:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # it has just died
                usage = os.statvfs(self._folder)
                if usage.f_files - usage.f_ffree > MAX_FILES:
                    self._kill()

    def _kill(self) -> None:
        self._signal(signal.SIGKILL)
        self.killed = True

    def _signal(self, number: int) -> None:
        if not self.killed and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
