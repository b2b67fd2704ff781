"""One bash in a bubblewrap sandbox, with its own processes, on the workspace's files."""

import _signal as signal
import os
import resource
import select
import time

from . import disk
from .processes import process_tree, thread_count, uses_more_memory

TICK = 0.05
"""Seconds between two checks of the limits."""
_START_SECONDS = 120.0
_INTERRUPT_SECONDS = 1.0
_OWN_PROCESSES = 3  # bubblewrap outside the sandbox, its init inside, and bash

_SCRIPT = "/dev/command"
# Bash reads its own input as a script, and gets this line for each command. The command cannot read that input, and
# its redirections and `set -e` end with it. The trap lets us end a loop without losing the shell.
_RUN = (
    f"\\builtin trap '\\builtin return 124' USR1; \\builtin source {_SCRIPT} </dev/null >&61 2>&61 61>&- 62>&-; "
    """\\builtin printf '%d %s\\0' "$?" "${PWD-}" >&62; \\builtin set +e\n"""
).encode()


class Transcript:
    """Keeps the start and the end of some output."""

    def __init__(self, keep: int) -> None:
        self._half = keep // 2
        self._kept = bytearray()
        self._dropped = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (extra := len(self._kept) - 2 * self._half) > 0:
            del self._kept[self._half : self._half + extra]
            self._dropped += extra

    def take(self) -> str:
        gap = b"\n[%d bytes cut]\n" % self._dropped if self._dropped else b""
        text = self._kept[: self._half] + gap + self._kept[self._half :]
        self._kept.clear()
        self._dropped = 0
        return text.decode(errors="replace")


class Jail:
    """What all the shells of a workspace have in common."""

    def __init__(self, command: list[str], rules: bytes, memory: int, processes: int, cores: list[int]) -> None:
        self.command = command
        self.rules = rules
        self.memory = memory
        self.processes = processes
        self.cores = cores


class Shell:
    def __init__(self, jail: Jail, keep: int, folder: bytes, arguments: list[str], beside: "Shell | None") -> None:
        """Start one in `folder`, with more `arguments` for bubblewrap. While it runs, it watches the shell `beside`."""
        self._jail = jail
        self._beside = beside
        self._script = f"{disk.BASE}/{'second' if beside else 'first'}.sh"
        others = beside.threads() if beside else 0  # the kernel counts both shells' threads together
        self._transcript = Transcript(keep)
        self.folder = folder
        self.ending = ""
        """Why it has ended: exit, memory, processes, timeout or stop."""
        self._exit_code = 0
        disk.write(self._script, b"")
        script, self._input = os.pipe()
        self._output, output = os.pipe()
        self._status, status = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            self._become_bubblewrap(script, output, status, arguments, others)
        for descriptor in (script, output, status):
            os.close(descriptor)
        for descriptor in (self._input, self._output, self._status):
            os.set_blocking(descriptor, False)
        self._exit = os.pidfd_open(self._pid)
        self._send(b"exec 61>&1 62>&%d %d>&- >/dev/null 2>&1\n" % (status, status))
        self._begin(b"cd '%s' 2>/dev/null || cd /" % folder.replace(b"'", b"'\\''"))
        if self._wait(_START_SECONDS, []) is None:
            self.end("timeout")
            raise OSError(0, self._transcript.take().strip() or "bash did not answer")
        self._own = list(process_tree(self._pid))

    def _become_bubblewrap(self, script: int, output: int, status: int, arguments: list[str], others: int) -> None:
        jail = self._jail
        try:
            os.setsid()  # no terminal to type into, and one process group to kill
            os.dup2(script, 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.set_inheritable(status, True)
            # If many sandboxes together fill the machine, they die before the trainer.
            os.write(os.open("/proc/self/oom_score_adj", os.O_WRONLY), b"1000")
            os.sched_setaffinity(0, jail.cores)
            limits = {
                resource.RLIMIT_DATA: jail.memory,
                resource.RLIMIT_NPROC: jail.processes + _OWN_PROCESSES + others,
                resource.RLIMIT_NOFILE: 1024,
                resource.RLIMIT_CORE: 0,
            }
            for kind, value in limits.items():
                ceiling = resource.getrlimit(kind)[1]
                value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
                resource.setrlimit(kind, (value, value))
            for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and `yes | head` would complain
                signal.signal(ignored, signal.SIG_DFL)
            mounts = ["--ro-bind", self._script, _SCRIPT, "--remount-ro", "/dev", *arguments]
            words = [*jail.command[1:], *mounts, "--seccomp", _file_of(jail.rules)]
            # Through a file, since any user can read a command line, and variables may hold keys.
            hidden = _file_of(b"".join(os.fsencode(word) + b"\0" for word in words))
            os.execve(jail.command[0], ["bwrap", "--args", hidden, "bash"], {})
        except BaseException as error:
            os.write(2, repr(error).encode())
        finally:
            os._exit(127)

    def run(self, command: bytes, timeout: float, alarms: list[int]) -> tuple[int, str, str]:
        """A command's exit code, its output, and what cut it short, if anything. Any of the `alarms` stops it."""
        earlier = frozenset(process_tree(self._pid)) - frozenset(self._own)
        self._begin(command)
        exit_code = self._wait(timeout, alarms)
        if exit_code is None and not self.ending:
            self._interrupt(earlier)
            return 124, self._transcript.take(), "timeout"
        return self._exit_code if exit_code is None else exit_code, self._transcript.take(), self.ending

    def threads(self) -> int:
        return 0 if self.ending else thread_count(process_tree(self._pid))

    def check(self) -> bool:
        """End the shell if it is over a limit. True if anything but bash is running in it."""
        if self._beside:
            self._beside.check()
        if self.ending:
            return False
        self._collect()
        tree = process_tree(self._pid)
        if uses_more_memory(tree, self._jail.memory):
            self.end("memory")
        elif thread_count(tree) > self._jail.processes + _OWN_PROCESSES:  # where the kernel exempts this user
            self.end("processes")
        elif _readable([self._exit], 0):
            self.end("exit")
        return len(tree) > _OWN_PROCESSES

    def end(self, reason: str) -> None:
        """Kill all of its processes, and wait until they have gone."""
        if self.ending:
            return
        self.ending = reason
        os.killpg(self._pid, signal.SIGKILL)  # the sandbox's init is in this group, and takes the rest with it
        code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        self._exit_code = code if code >= 0 else 128 - code
        try:
            while True:
                os.waitpid(-self._pid, 0)
        except ChildProcessError:
            self._collect()
        for descriptor in (self._input, self._output, self._status, self._exit):
            os.close(descriptor)

    def _begin(self, command: bytes) -> None:
        disk.write(self._script, command)
        self._send(_RUN)

    def _send(self, line: bytes) -> None:
        try:
            os.write(self._input, line)
        except (BrokenPipeError, BlockingIOError):  # it has ended or is stuck, which waiting for it will show
            return

    def _wait(self, seconds: float, alarms: list[int]) -> int | None:
        """The command's exit code. None if the time is up, or the shell has ended."""
        deadline = time.monotonic() + seconds
        next_check = time.monotonic() + TICK
        watched = [self._output, self._status, self._exit, *alarms]
        while not self.ending and (now := time.monotonic()) < deadline:
            ready = _readable(watched, min(deadline, next_check) - now)
            if self._output in ready and not self._collect():
                watched.remove(self._output)
            if self._status in ready:
                code, _, folder = _read(self._status).partition(b"\0")[0].partition(b" ")
                if code.isdigit() and len(code) <= 3:
                    self.folder = folder
                    self._collect()
                    return int(code)
                watched.remove(self._status)
            if self._exit in ready:
                self.end("exit")
            elif any(alarm in ready for alarm in alarms):
                self.end("stop")
            elif time.monotonic() >= next_check:
                self.check()
                next_check = time.monotonic() + TICK
        return None

    def _interrupt(self, earlier: frozenset[int]) -> None:
        """Kill what the command has started, and nothing older. If bash does not come back then, end it too."""
        deadline = time.monotonic() + _INTERRUPT_SECONDS
        while not self.ending and time.monotonic() < deadline:
            _kill(self._own[-1], signal.SIGUSR1)
            self._kill_new(earlier)
            if self._wait(TICK, []) is not None:
                self._kill_new(earlier)
                return
        self.end("timeout")

    def _kill_new(self, earlier: frozenset[int]) -> None:
        for pid in process_tree(self._pid, earlier):
            if pid not in self._own:
                _kill(pid, signal.SIGKILL)

    def _collect(self) -> bool:
        """Take in the output that is waiting. False if there is none."""
        data = _read(self._output)
        self._transcript.add(data)
        return bool(data)


def _file_of(content: bytes) -> str:
    """The number of a descriptor from which the next program can read this."""
    descriptor = os.memfd_create("bwrap", 0)
    os.pwrite(descriptor, content, 0)
    return str(descriptor)


def _readable(descriptors: list[int], seconds: float) -> list[int]:
    return select.select(descriptors, [], [], max(0.0, seconds))[0]


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 2**20)
    except BlockingIOError:
        return b""


def _kill(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return
