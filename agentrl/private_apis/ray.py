"""Starting Ray in ways that it has no public options for."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import Popen
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

# Does what Ray's `preexec_fn` does, and then becomes the command: it blocks SIGINT, and asks Linux to kill it when its
# parent ends (1 is PR_SET_PDEATHSIG). The parent may have ended already.
_LAUNCHER = """
import ctypes, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
ctypes.CDLL(None).prctl(1, signal.SIGKILL, 0, 0, 0)
if os.getppid() == int(sys.argv[1]):
    os.execvp(sys.argv[2], sys.argv[2:])
"""


def init_without_signals(**options: Any) -> None:
    """Call `ray.init`, so that Ray does not act on a signal that is meant for the run, which saves before it exits."""
    with ExitStack() as stack:
        # Ray's native SIGTERM handler prints a stack dump, and aborts the process three seconds later.
        stack.enter_context(patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        if sys.platform == "linux":  # Elsewhere, Ray needs our process group to end its processes when we die.
            stack.enter_context(patch.object(services, "ConsolePopen", _start_process))
        _reload_authentication()
        ray.init(**options)


def _start_process(command: list[str], preexec_fn: object, **options: Any) -> Popen[bytes]:
    """Start one of Ray's processes in a process group of its own, since `timeout` signals the whole of ours.

    Ray's `preexec_fn` is left out. To run it, Python would first free what our other threads hold, in a child that has
    none of those threads. That never ends if one of them holds a gloo process group, as torch's DTensor cache does.
    """
    return Popen([sys.executable, "-I", "-S", "-c", _LAUNCHER, str(os.getpid()), *command], process_group=0, **options)


@contextmanager
def loopback_options(folder: Path) -> Iterator[dict[str, Any]]:
    """Keep Ray on loopback within the block, and give `ray.init` options that put its files in `folder`."""
    with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):  # Ray reads its variable only on import
        try:
            # Under `uv run`, the hook would copy the working directory and rebuild its environment.
            yield {"_temp_dir": str(folder), "_skip_env_hook": True}
        finally:
            _reload_authentication()


def _reload_authentication() -> None:
    """Ray caches its settings and token for the life of the process, but each cluster has its own."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
