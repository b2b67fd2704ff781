"""The errors that agentrl raises on purpose. Each message names the cause and, where there is one, the fix."""

import importlib
import shlex
from types import ModuleType


class AgentRLError(Exception):
    """The command line prints one of these as a single message, without a traceback."""


class ConfigError(AgentRLError, ValueError):
    """A recipe, setting, tool or file cannot be used as given. It stops a run."""


class TaskError(AgentRLError, ValueError):
    """One task cannot be run. A run counts it, takes another and goes on."""


class OutageError(AgentRLError):
    """Something that the policy cannot affect is down, such as a judge, a database or a sandbox service.

    Raise it from an agent, a tool, an env or a reward. The work is tried again, and never counts against the policy.
    """


class EngineError(AgentRLError):
    """The engine could not finish a request."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error}. To add agentrl's extra [{extra}], {install_advice(extra)}") from error


def install_advice(extra: str) -> str:
    """A pip command for the extra's own requirements, since `agentrl` on PyPI is another project."""
    from importlib import metadata

    try:
        declared = [requirement.partition(";") for requirement in metadata.requires("agentrl") or ()]
    except metadata.PackageNotFoundError:
        declared = []
    needs = [need.strip() for need, _, marker in declared if shlex.split(marker)[-3:] == ["extra", "==", extra]]
    return f"run: pip install {shlex.join(needs)}" if needs else f"run in its checkout: pip install '.[{extra}]'"
