"""The sandbox's limits that are kept from outside it: threads, processes, their total memory, and files.

The kernel's own limits count for each process alone, and do not stop root from making more processes.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import select
import signal
import struct

from agentrl.tools import sandbox_jail as jail
from agentrl.tools.keeper.processes import process_tree, thread_count, uses_more_memory

MAX_FILES = 10_000
MAX_PROCESSES = 16
MAX_THREADS = 128

# From linux/seccomp.h and linux/sched.h.
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_REQUEST = struct.Struct("QIIiIQ6Q")
_RESPONSE = struct.Struct("QqiI")
_CONTINUE = 1
_CLONE_THREAD = 0x10000
_NEW_NAMESPACES = 0x7E020000


class LimitEnforcer:
    """Watches one sandbox, given its first process and the descriptor on which its requests for new tasks arrive."""

    def __init__(self, pid: int, listener: int | None, memory: int) -> None:
        self._pid = pid
        self._listener = listener
        self._memory = memory
        self._core: int | None = None
        self._loop = asyncio.get_running_loop()
        if listener is not None:
            self._loop.add_reader(listener, self._answer, listener)

    def close(self) -> None:
        if self._listener is not None:
            self._loop.remove_reader(self._listener)
            os.close(self._listener)
            self._listener = None

    def is_over_a_limit(self) -> bool:
        return self._files() > MAX_FILES or self._uses_too_much_memory()

    def _answer(self, listener: int) -> None:
        """Let one new thread or process start, or make the call that asked for it fail."""
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        events = dict(poller.poll(0)).get(listener, 0)
        if events & select.POLLHUP:
            self.close()
        if events != select.POLLIN:  # receiving would block
            return
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the caller was interrupted, or has died
            request = bytearray(_REQUEST.size)
            fcntl.ioctl(listener, _RECEIVE, request)
            ticket, caller, _, number, _, _, argument, *_ = _REQUEST.unpack(request)
            flags = argument if number == jail.system_call_number("clone") else 0
            refusal = self._refusal(flags)
            if not refusal:
                self._pin(caller)
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(ticket, 0, -refusal, 0 if refusal else _CONTINUE))

    def _refusal(self, flags: int) -> int:
        """The error number for a new task with these flags, or 0 if it may start."""
        # The low byte is the signal that the task sends when it ends. SIGCONT would wake a paused sandbox.
        if flags & _NEW_NAMESPACES or flags & 0xFF not in (0, signal.SIGCHLD):
            return errno.EPERM
        processes = process_tree(self._pid)
        if thread_count(processes) >= MAX_THREADS:
            return errno.EAGAIN
        if len(processes) >= MAX_PROCESSES and not flags & _CLONE_THREAD:
            return errno.EAGAIN
        return 0

    def _pin(self, caller: int) -> None:
        """Keep all of a sandbox's tasks on one core, so that together they take no more of the machine than one."""
        if self._core is None:
            [self._core] = jail.next_cores(1)
            os.sched_setaffinity(caller, {self._core})  # the tasks that follow inherit it

    def _uses_too_much_memory(self) -> bool:
        """A process alone is already held by its address space."""
        processes = process_tree(self._pid) if self._core is not None else {}
        return len(processes) > 1 and uses_more_memory(processes, self._memory)

    def _files(self) -> int:
        """The number of files. Empty ones cost kernel memory, which the size of a tmpfs does not limit."""
        try:
            usages = [os.statvfs(f"/proc/{self._pid}/root{folder}") for folder in jail.WRITABLE]
        except (FileNotFoundError, ProcessLookupError, PermissionError):  # it has just died
            return 0
        return sum(usage.f_files - usage.f_ffree for usage in usages)
