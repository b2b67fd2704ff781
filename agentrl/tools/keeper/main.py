"""The keeper's loop: answer agentrl's requests, one at a time, until it hangs up or dies."""

import _socket
import os
import select
import sys

from . import disk, kernel, planted, wire
from .shell import TICK, Jail, Shell

_CONTROL = 0
"""A socket to agentrl is the keeper's standard input."""
_IDLE_TICK = 0.5
_System = tuple[dict[str, bytes], dict[str, str], dict[str, str]]


class Keeper:
    """Its public methods are the requests."""

    def __init__(self, control: _socket.socket, alarms: list[int]) -> None:
        self._alarms = alarms
        self._control = control
        self._shell: Shell | None = None

    def isolate(self, own_network: bool, size: int) -> None:
        self._disk = disk.Disk(size, kernel.enter_namespaces(own_network=own_network))
        kernel.adopt_orphans()

    def fill(
        self, image: str | None, folder: str | None, workdir: str, system: _System | None, shown: list[str], files: dict
    ) -> None:
        self._workdir = os.fsencode(workdir)
        if image:
            self._disk.seed(image, "/")
        if folder:
            self._disk.seed(folder, workdir)
        if system:
            self._disk.add_system(*system, workdir)
        self._disk.add_folders()
        with disk.InRoot():
            os.makedirs(os.path.realpath(workdir), exist_ok=True)  # noqa: PTH103
        for path in shown:
            self._disk.show(path, path)
        for path, content in files.items():
            self.write(path, content)
        self._disk.limit()

    def start(self, jail: tuple, keep: int) -> None:
        self._jail = Jail(*jail)
        self._keep = keep
        self._shell = self._new_shell(self._workdir)

    def bash(self, command: bytes, timeout: float) -> tuple[int, str, str, str]:
        """Run a command in the lasting shell. The last item is why that has ended since the last time, if it has."""
        self._shell = self._shell or self._new_shell(self._workdir)
        self._shell.check()
        earlier_ending = self._shell.ending
        if earlier_ending:
            self._shell = self._new_shell(self._shell.folder)
        exit_code, output, ending = self._shell.run(command, timeout, self._alarms)
        self._shell.check()
        return exit_code, output, ending, earlier_ending

    def run(
        self, command: bytes, timeout: float, keep: int, arguments: list[str], tests: str | None, names: list[str]
    ) -> tuple[int, str, str, dict[str, bytes]]:
        """Run a command in a shell of its own, which alone sees `tests`. The last item is their reports, by `names`."""
        reports_folder = None
        has_jobs = self.check()
        if tests:
            planted.remove(self._disk.layers, self._workdir)
            tests, reports_folder = self._disk.private_tests(tests)
            arguments = [*arguments, "--bind", tests, disk.TESTS, "--bind", reports_folder, disk.REPORTS]
        shell = Shell(self._jail, keep, self._workdir, arguments, beside=self._shell)
        try:
            exit_code, output, ending = shell.run(command, timeout, self._alarms)
            reports = {}
            if reports_folder:
                reports = disk.read_reports(reports_folder, names)
                if shell.check() and disk.are_being_forged(reports_folder, names):
                    reports = {}
                if has_jobs and (planted_since := planted.remove(self._disk.layers, self._workdir)):
                    output += f"\n[{planted_since[0]} appeared during the tests, and could have fooled them]"
                    reports = {}
        finally:
            shell.end("stop")
        return exit_code, output, ending, reports

    def read(self, path: str, max_bytes: int) -> bytes:
        with disk.InRoot():
            return disk.read(path, max_bytes)

    def write(self, path: str, content: bytes) -> None:
        with disk.InRoot():
            disk.write(path, content)

    def listen(self, port: int) -> None:
        """Hand over a socket that listens on the workspace's loopback. It comes before the answer."""
        listener = _socket.socket()
        rights = []
        try:
            listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            listener.bind(("127.0.0.1", port))
            listener.listen(64)
            rights.append((_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.fileno().to_bytes(4, sys.byteorder)))
        finally:
            self._control.sendmsg([b"."], rights)
            listener.close()

    def stop(self) -> None:
        """End all processes, and keep the files. A later `bash`, such as a reward's, starts afresh."""
        if self._shell:
            self._shell.end("stop")
        self._shell = None

    def check(self) -> bool:
        """Enforce the limits. True if anything runs in the background."""
        return bool(self._shell and self._shell.check())

    def _new_shell(self, folder: bytes) -> Shell:
        return Shell(self._jail, self._keep, folder, [], beside=None)


def main(parent: int) -> None:
    os.umask(0o022)
    control = _socket.socket(fileno=_CONTROL)
    parent_exit = os.pidfd_open(parent)  # its forked children could keep the socket open
    alarms = [_CONTROL, parent_exit]
    keeper = Keeper(control, alarms)
    try:
        while True:
            pause = TICK
            while not (ready := select.select(alarms, [], [], pause)[0]):
                pause = TICK if keeper.check() else _IDLE_TICK
            if parent_exit in ready:
                raise EOFError
            name, *arguments = wire.receive(_CONTROL)
            if name != "interrupt":  # which has done its work by arriving while a command ran
                control.sendall(wire.encode(_answer(keeper, name, arguments)))
    except (EOFError, ConnectionError):
        keeper.stop()


def _answer(keeper: Keeper, name: str, arguments: list) -> tuple:
    """The request's result, and the arguments of the OSError that it raised."""
    try:
        return vars(Keeper)[name](keeper, *arguments), None
    except OSError as error:
        return None, (error.errno or 0, error.strerror or str(error), error.filename)
