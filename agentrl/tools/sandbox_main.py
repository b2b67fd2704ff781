"""The program inside the sandbox. It is passed as text, and imports little so that it starts quickly.

It reads marshalled source strings and answers each with a status byte, a length and the output. It sets up the last
limits before it reads any. After that it is not trusted: the code can take it over, and the limits hold all the same.
"""

import _ast
import _socket
import _thread
import builtins
import contextlib
import ctypes
import importlib
import io
import linecache
import marshal
import os
import resource
import sys
from typing import Any

SCRIPT = "/dev/shm/main.py"
"""The latest code is also a file, for the libraries that read `__file__`. It is kept out of the code's own folder."""


class Output(io.RawIOBase):
    """Keeps the start and the end of what is written. Other processes write to descriptor 1, a file that it reads."""

    name = "<stdout>"

    def __init__(self, keep: int) -> None:
        self.half = keep // 2
        self.kept = bytearray()
        self.dropped = 0
        self.pid = os.getpid()
        self.lock = _thread.RLock()
        self.file = os.open("/tmp", os.O_TMPFILE | os.O_RDWR | os.O_APPEND)
        self.position = 0

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1

    def close(self) -> None:
        """Later calls need it, whatever the code does to `sys.stdout`."""

    def write(self, data: Any) -> int:
        if os.getpid() != self.pid:
            return os.write(1, data)
        with self.lock:
            self.collect()
            self.keep(data)
        return len(data)

    def collect(self) -> None:
        while data := os.pread(self.file, 2**16, self.position):
            self.position += len(data)
            self.keep(data)

    def keep(self, data: Any) -> None:
        self.kept += data
        if (extra := len(self.kept) - 2 * self.half) > 0:
            del self.kept[self.half : self.half + extra]
            self.dropped += extra

    def take(self) -> bytes:
        """What was written since the last time."""
        with self.lock:
            self.collect()
            os.ftruncate(self.file, 0)
            gap = b"\n[%d bytes cut]\n" % self.dropped if self.dropped else b""
            text = bytes(self.kept[: self.half] + gap + self.kept[self.half :])
            self.kept.clear()
            self.position = self.dropped = 0
        return text


def run(source: str, scope: dict[str, Any]) -> bool:
    """As a notebook cell: the value of a final expression is printed. False if it raised."""
    with contextlib.suppress(OSError, ValueError), open(SCRIPT, "w") as script:  # noqa: PTH123
        script.write(source)
    linecache.clearcache()
    importlib.invalidate_caches()
    try:
        tree: Any = compile(source, SCRIPT, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], _ast.Expr) else None
        exec(compile(tree, SCRIPT, "exec"), scope)
        if last and (value := eval(compile(_ast.Expression(last.value), SCRIPT, "eval"), scope)) is not None:
            print(repr(value))
    except BaseException as error:
        if isinstance(error, SystemExit) and os.getpid() != 1 and isinstance(error.code, int):  # in a forked child
            os._exit(error.code)
        if isinstance(error, SystemExit) and not error.code:
            return True
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
        sys.__excepthook__(type(error), error, error.__traceback__)
        return False
    return True


def hand_over_new_tasks(channel: int, seccomp_call: int, rules: bytes) -> None:
    """Load the filter that holds back each new thread and process, and send its listener to the limit enforcer."""

    class FilterProgram(ctypes.Structure):
        _fields_ = (("length", ctypes.c_ushort), ("rules", ctypes.c_char_p))

    program = ctypes.byref(FilterProgram(len(rules) // 8, rules))
    set_filter = 1
    with_listener = 8
    system_call = ctypes.CDLL(None).syscall
    listener = system_call(seccomp_call, set_filter, with_listener, program)
    # Where the kernel gives no listener, the same filter makes those calls fail.
    if listener < 0 and system_call(seccomp_call, set_filter, 0, program) < 0:
        sys.exit("the kernel refused a seccomp filter")
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder))] if listener >= 0 else []
    connection = _socket.socket(fileno=channel)
    connection.sendmsg([b"."], rights)
    connection.close()
    if listener >= 0:
        os.close(listener)


def look_like_a_script(packages: list[str]) -> dict[str, Any]:
    """Set up what `python main.py` would have, and return the code's globals."""
    sys.argv = ["main.py"]
    sys.path += [*packages, ""]
    os.environ["PYTHONPATH"] = os.pathsep.join(packages)
    os.cpu_count = lambda: 2  # pools take their default size from it
    _thread.stack_size(2**21)  # the default of 8 MB a thread would soon use up the address space
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    sys.modules["__main__"] = module = type(sys)("__main__")
    module.__file__ = SCRIPT
    return vars(module)


def main(memory: str, keep: str, channel: str, seccomp_call: str, rules: str, *packages: str) -> None:
    hand_over_new_tasks(int(channel), int(seccomp_call), bytes.fromhex(rules))
    for limit, value in {resource.RLIMIT_AS: int(memory), resource.RLIMIT_NOFILE: 64, resource.RLIMIT_CORE: 0}.items():
        resource.setrlimit(limit, (value, value))
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    output = Output(int(keep))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output.file, 1)
    os.dup2(output.file, 2)
    scope = look_like_a_script(list(packages))
    while True:
        source = marshal.load(requests)
        stream = io.TextIOWrapper(output, "utf-8", "replace", write_through=True)
        vars(sys).update(stdout=stream, stderr=stream, __stdout__=stream, __stderr__=stream)
        succeeded = run(source, scope)
        if os.getpid() != output.pid:  # a forked child has reached the end of the code
            os._exit(0 if succeeded else 1)
        text = output.take()
        replies.write(bytes([succeeded]) + len(text).to_bytes(4) + text)
        replies.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
