"""The program inside the sandbox. It is passed as text, and imports little so that it starts quickly.

It reads marshalled source strings and answers each with a status byte, a length and the output. Nothing here is
trusted: the code that it runs can take it over, and the limits hold all the same.
"""

import _ast
import io
import marshal
import os
import resource
import sys
from typing import Any


class Output(io.RawIOBase):
    """Keeps the start and the end of what is written."""

    def __init__(self, keep: int) -> None:
        self.kept, self.half, self.dropped = bytearray(), keep // 2, 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.kept += data
        if (extra := len(self.kept) - 2 * self.half) > 0:
            del self.kept[self.half : self.half + extra]
            self.dropped += extra
        return len(data)

    def value(self) -> bytes:
        gap = b"\n[%d bytes cut]\n" % self.dropped if self.dropped else b""
        return bytes(self.kept[: self.half] + gap + self.kept[self.half :])


def run(source: str, scope: dict[str, Any]) -> bool:
    """As a notebook cell: the value of a final expression is printed. False if it raised."""
    try:
        tree: Any = compile(source, "<code>", "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], _ast.Expr) else None
        exec(compile(tree, "<code>", "exec"), scope)
        if last and (value := eval(compile(_ast.Expression(last.value), "<code>", "eval"), scope)) is not None:
            print(repr(value))
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            return True
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
        sys.__excepthook__(type(error), error, error.__traceback__)
        return False
    return True


def main(memory: int, keep: int, *packages: str) -> None:
    for limit, value in {resource.RLIMIT_AS: memory, resource.RLIMIT_NOFILE: 64, resource.RLIMIT_CORE: 0}.items():
        resource.setrlimit(limit, (value, value))
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    sys.path += [*packages, ""]
    sys.modules["__main__"] = module = type(sys)("__main__")
    vars(module).update(exit=sys.exit, quit=sys.exit)
    while True:
        source, output = marshal.load(requests), Output(keep)
        sys.stdout = sys.stderr = io.TextIOWrapper(output, "utf-8", "replace", write_through=True)
        succeeded = run(source, vars(module))
        text = output.value()
        replies.write(bytes([succeeded]) + len(text).to_bytes(4) + text)
        replies.flush()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
