"""The errors that agentrl raises on purpose. Each message names the cause and, where there is one, the fix."""

import importlib
from types import ModuleType


class AgentRLError(Exception):
    """The command line prints one of these as a single message, without a traceback."""


class ConfigError(AgentRLError, ValueError):
    """A recipe, setting, tool or file cannot be used as given. It stops a run."""


class TaskError(AgentRLError, ValueError):
    """One task cannot be run. A run counts it, takes another and goes on."""


class EngineError(AgentRLError):
    """The engine could not finish a request."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error}. In your agentrl checkout, run: pip install '.[{extra}]'") from error
