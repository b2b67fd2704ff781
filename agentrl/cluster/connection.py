"""The Ray cluster that a run uses: a private local one, the user's by address, or one that is already connected."""

import logging
import os
import secrets
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any
from urllib.parse import urlsplit

from agentrl.errors import ConfigError, import_extra

_MAX_TEMP_PATH = 24  # Ray's socket paths add about 83 bytes, and Unix allows 107
_CONNECT_SECONDS = 10

# The janitor reads process ids from a pipe, which closes when this process dies. It then kills those processes: most
# of Ray dies with us, but its agents keep calling the dead cluster for a minute. An id may have been reused, so only a
# process with a file open in our folder is killed. The pause lets workers exit before the folder is removed.
_JANITOR = """
pids=
while read -r line; do pids="$pids $line"; done
for pid in $pids; do readlink /proc/$pid/fd/* | grep -qF -- "$0/" && kill -9 $pid; done
sleep 3
rm -rf -- "$0"
"""


@dataclass
class _Connection:
    """A process has one connection to Ray, which the open `ray_cluster` blocks share."""

    mutex: threading.Lock = field(default_factory=threading.Lock)
    blocks: int = 0
    private: bool = False
    resources: ExitStack = field(default_factory=ExitStack)


_connection = _Connection()


@contextmanager
def ray_cluster(address: str | None = None, *, cpus: int | None = None) -> Iterator[None]:
    """Be connected to Ray inside the block. The last block to end undoes what the first one set up.

    Without an address, this starts a Ray that listens on loopback only, demands a token and calls nobody. A Ray that
    the user initialised is used as it is, and left running. `cpus` is what a private Ray may hand out (all cores)."""
    address = None if address == "local" else address
    with _connection.mutex:
        with _environment({}):  # importing Ray sets variables
            ray = import_extra("ray", "ray")
        if _connection.blocks == 0 and not ray.is_initialized():
            _connection.resources.enter_context(_joined(address) if address else _private(cpus))
            _connection.private = not address
        elif address and _connection.private:
            raise ConfigError(f"cannot join the Ray cluster at {address} while this process runs a private one")
        _connection.blocks += 1
    try:
        yield
    finally:
        with _connection.mutex:
            _connection.blocks -= 1
            if _connection.blocks == 0:
                _connection.private = False
                _connection.resources.close()


def _joined(address: str) -> ExitStack:
    """Connect to the user's cluster. Closing the result disconnects."""
    try:
        if address != "auto":  # Ray would retry a wrong address for minutes
            url = urlsplit(address if "://" in address else f"//{address}")
            if not url.port:
                raise ValueError("an address is HOST:PORT, or 'auto'")
            socket.create_connection((url.hostname, url.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot reach a Ray cluster at {address}: {error}") from error
    try:
        return _initialised({}, address=address)
    except ConnectionError as error:
        raise ConfigError(f"cannot join the Ray cluster at {address}: {error}") from error


@contextmanager
def _private(cpus: int | None) -> Iterator[None]:
    """Run a cluster of our own within the block."""
    import psutil  # Ray brings its own copy

    from agentrl.private_apis.ray import loopback_options

    # Ray opens its folder to everyone, so that lies inside a private one.
    with _scratch_folder() as (home, janitor), loopback_options(home / "r") as options:
        # Ray probes cloud metadata addresses, even with usage statistics off, unless it finds this file in HOME.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        (home / "token").write_text(secrets.token_hex(32))
        variables = {
            "HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),  # `pip install --user` packages are otherwise found through HOME
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": None,
            "RAY_AUTH_TOKEN_PATH": str(home / "token"),
            "RAY_enable_worker_prestart": "0",  # an idle process per core, and none has the workers' environment
            "RAY_prestart_worker_first_driver": "0",
        }
        options["runtime_env"] = {"env_vars": {"HOME": str(Path.home())}}
        with _initialised(variables, address="local", num_cpus=cpus, include_dashboard=False, **options):
            print(*(child.pid for child in psutil.Process().children(recursive=True)), file=janitor, flush=True)
            yield


def _initialised(variables: dict[str, str | None], **options: Any) -> ExitStack:
    """Initialise Ray under these environment variables. Closing the result shuts it down.

    Ray's processes die with the thread that started them, so they get a thread that lasts as long as they should. Off
    the main thread, Ray also sets no SIGTERM handler in Python.
    """
    import ray

    from agentrl.private_apis.ray import init_without_signals

    def start() -> None:
        with _environment(variables):
            init_without_signals(logging_level=logging.ERROR, **options)

    with ExitStack() as stack:
        thread = stack.enter_context(ThreadPoolExecutor(1, "ray-parent"))
        stack.callback(lambda: thread.submit(ray.shutdown, wait_for_processes=True).result())
        thread.submit(start).result()
        return stack.pop_all()


@contextmanager
def _environment(variables: dict[str, str | None]) -> Iterator[None]:
    """Set variables (None removes one). Afterwards all are as before, also those that Ray set."""

    def update(changes: dict[str, str | None]) -> None:
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            elif value != os.environ.get(name):
                os.environ[name] = value

    before = dict(os.environ)
    update(variables)
    try:
        yield
    finally:
        update(dict.fromkeys(os.environ) | before)


@contextmanager
def _scratch_folder() -> Iterator[tuple[Path, IO[str] | None]]:
    """A private folder, and a pipe for process ids. Even after a SIGKILL, the folder and those processes go away."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="agentrl-", dir=parent, ignore_cleanup_errors=True) as folder:
        command = ["sh", "-c", _JANITOR, folder]
        with Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, text=True, start_new_session=True) as janitor:
            try:
                yield Path(folder), janitor.stdin
            finally:
                janitor.kill()
