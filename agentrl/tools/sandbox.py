"""A Python tool that is safe to give to a policy that will write anything.

`sandbox_jail` isolates it, `sandbox_limits` watches it from outside, and `sandbox_main` runs inside it.
"""

import asyncio
import contextlib
import dataclasses
import json
import marshal
import os
import signal
import socket
from asyncio.subprocess import PIPE, Process
from pathlib import Path
from typing import Self

from agentrl.calling import call
from agentrl.errors import ConfigError, OutageError
from agentrl.tools import sandbox_jail as jail
from agentrl.tools.context import ToolContext
from agentrl.tools.definition import Tool, ToolError, tool
from agentrl.tools.sandbox_limits import LimitEnforcer

START_TIMEOUT = 60.0
_ROOM_FOR_NOTE = 64  # the one that marks cut output


class PythonSandbox:
    """Gives the tool `python(code)`. Each episode gets its own interpreter, started by its first call.

    Args:
        timeout: Seconds for one call. An overdue interpreter is killed, and the next call gets a new one.
        memory_mb: Address space of one process, and the memory of all of an episode's processes together.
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
        self.memory_mb = memory_mb
        self.disk_mb = disk_mb
        self.max_output = max_output
        self._limits = (int(memory_mb * 2**20), int(disk_mb * 2**20), max(2, max_output - _ROOM_FOR_NOTE))
        slots = max(4, os.cpu_count() or 1) if concurrency is None else concurrency
        python = tool(self._run, name="python", timeout=timeout, max_output=max_output, concurrency=slots)
        self._tool = dataclasses.replace(python, own_timeout=True)
        self._tried = False

    async def list_tools(self) -> list[Tool]:
        """Refuses, before any episode, on a machine where the sandbox cannot start."""
        if not self._tried:
            try:
                await (await Interpreter.start(*self._limits)).stop()
            except OutageError as error:
                raise ConfigError(str(error)) from error
            self._tried = True
        return [self._tool]

    async def aclose(self) -> None:
        """Interpreters end with their episodes, so none is left."""

    async def _run(self, code: str, context: ToolContext) -> str:
        """Run Python code and return what it prints. Variables are kept between calls."""
        interpreter = context.state.get(self)
        note = ""
        if interpreter is None or interpreter.killed:
            note = "[Python was restarted: earlier variables and files are gone]\n" if interpreter else ""
            interpreter = context.state[self] = await Interpreter.start(*self._limits)
            context.on_close(interpreter.stop)
        succeeded, output = await call(interpreter.run, code, timeout=self._tool.timeout)
        if not succeeded:
            raise ToolError(note + output)
        return note + (output or "[no output]")


class Interpreter:
    """One sandbox. Its processes run only during a call: in between they are stopped, so none outlives its deadline."""

    def __init__(self, process: Process, max_reply: int) -> None:
        self._process = process
        self._max_reply = max_reply
        self._enforcer: LimitEnforcer | None = None
        self.killed = False

    @classmethod
    async def start(cls, memory: int, disk: int, keep: int) -> Self:
        """Raises OutageError if the machine cannot start one: no code of the policy's has run yet."""
        try:
            async with asyncio.timeout(START_TIMEOUT):
                return await cls._start(memory, disk, keep)
        except OSError as error:  # a timeout too
            raise OutageError(f"the sandbox did not start: {error!r}") from error

    @classmethod
    async def _start(cls, memory: int, disk: int, keep: int) -> Self:
        with contextlib.ExitStack() as stack:
            devices = stack.enter_context(jail.device_folder())
            rules = stack.enter_context(os.fdopen(os.memfd_create("filter"), "wb")).fileno()
            info = stack.enter_context(os.fdopen(os.memfd_create("info"), "rb")).fileno()
            ours, theirs = map(stack.enter_context, socket.socketpair())
            os.pwrite(rules, jail.system_call_filter(devices), 0)
            arguments = (memory, keep, theirs.fileno(), jail.system_call_number("seccomp"), jail.task_filter().hex())
            process = await asyncio.create_subprocess_exec(
                *jail.command(disk=disk, devices=devices, filter_fd=rules, info_fd=info, arguments=arguments),
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                env={},
                pass_fds=(rules, info, theirs.fileno()),
                start_new_session=True,  # no terminal to type into, and one process group to signal
            )
            self = cls(process, keep + _ROOM_FOR_NOTE)
            try:
                await self.run("")
                pid = json.loads(os.pread(info, 4096, 0))["child-pid"]
                # If many sandboxes together fill the machine, they die before the trainer.
                Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
                listeners = socket.recv_fds(ours, 1, 1)[1]
            except ToolError as error:
                reason = (await process.communicate())[1].decode(errors="replace").strip()
                raise OutageError(
                    f"the sandbox did not start ({reason}): {jail.INSTALL}, and permission to make user namespaces"
                ) from error
            except OSError:
                await self.stop()
                raise
        self._enforcer = LimitEnforcer(pid, listeners[0] if listeners else None, memory)
        return self

    async def run(self, code: str) -> tuple[bool, str]:
        """Whether the code ran to its end, and its output. Cancelling this kills the interpreter."""
        assert self._process.stdin and self._process.stdout
        watcher = asyncio.ensure_future(self._watch_limits())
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
        self._check_limits()
        return bool(header[0]), output.decode(errors="replace").rstrip("\n")

    async def stop(self) -> None:
        self._kill()
        await self._process.communicate()  # drains the pipes, without which asyncio never sees the exit

    async def _watch_limits(self) -> None:
        while True:
            await asyncio.sleep(0.05)
            self._check_limits()

    def _check_limits(self) -> None:
        if self._enforcer and self._enforcer.is_over_a_limit():
            self._kill()

    def _kill(self) -> None:
        self._signal(signal.SIGKILL)
        self.killed = True
        if self._enforcer:
            self._enforcer.close()

    def _signal(self, number: int) -> None:
        if not self.killed and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
