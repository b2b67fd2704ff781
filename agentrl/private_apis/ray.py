"""Starting Ray in ways that it has no public options for."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]


def init_without_signals(**options: Any) -> None:
    """Call `ray.init`, so that Ray does not act on a signal that is meant for the run, which saves before it exits."""
    with ExitStack() as stack:
        # Ray's native SIGTERM handler prints a stack dump, and aborts the process three seconds later.
        stack.enter_context(patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        # `timeout` signals our whole process group. Off Linux, Ray needs that group to end its processes when we die.
        if sys.platform == "linux":
            stack.enter_context(patch.object(services, "ConsolePopen", partial(services.ConsolePopen, process_group=0)))
        _reload_authentication()
        ray.init(**options)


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
