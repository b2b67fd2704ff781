"""One reward function with its settings, and the checks that a recipe's `reward` passes before any work starts."""

import functools
import importlib.util
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any, Protocol, runtime_checkable

import cloudpickle

from agentrl.calling import is_async
from agentrl.errors import ConfigError, import_extra
from agentrl.naming import unused_name

ENV_PART = "env"


@dataclass(frozen=True)
class Reward:
    fn: Callable[..., Any]
    """`(trajectory, task) -> float`, sync or async."""
    _: KW_ONLY
    weight: float = 1.0
    name: str | None = None
    """What it is logged as. By default, the function's name."""
    timeout: float | None = 300.0
    """Seconds for one call."""
    group: bool = False
    """The function sees a task's episodes together: `(trajectories, task) -> list[float]`."""
    process: bool = False
    """Run on the main thread of a worker process, where signals work and the deadline stops anything."""


@runtime_checkable
class NeedsExtra(Protocol):
    """A built-in reward that imports an optional dependency when it is first called."""

    needs_extra: tuple[str, str]
    """The module, and the extra that installs it."""


def named_rewards(spec: Any) -> dict[str, Reward]:
    """Check a recipe's `reward`, and give each of its functions the name that it is logged as."""
    if isinstance(spec, Mapping):
        rewards = [replace(_as_reward(item), name=name) for name, item in spec.items()]
    elif isinstance(spec, list | tuple):
        rewards = [_as_reward(item) for item in spec]
    else:
        rewards = [] if spec is None else [_as_reward(spec)]
    taken = [ENV_PART, *(reward.name for reward in rewards if reward.name is not None)]
    if not all(isinstance(name, str) and name for name in taken) or len(set(taken)) < len(taken):
        raise ConfigError(f"reward names must be text, all different, and not {ENV_PART!r}; they are {taken[1:]}")
    named = {}
    for reward in rewards:
        name = reward.name or unused_name(_default_name(reward.fn), taken)
        taken.append(name)
        if problem := _settings_problem(reward) or _signature_problem(reward):
            raise ConfigError(f"reward {name!r} {problem}")
        # Only looked up, because importing a module that is there would take seconds.
        if isinstance(reward.fn, NeedsExtra) and not importlib.util.find_spec(reward.fn.needs_extra[0]):
            import_extra(*reward.fn.needs_extra)
        named[name] = reward
    return named


def _as_reward(item: Any) -> Reward:
    reward = item if isinstance(item, Reward) else Reward(item)
    if not callable(reward.fn) or inspect.isclass(reward.fn):
        raise ConfigError(f"a reward must be a function (trajectory, task) -> float, not {reward.fn!r:.80}")
    return reward


def _default_name(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", type(fn).__name__)
    return "reward" if name == "<lambda>" else name


def _settings_problem(reward: Reward) -> str | None:
    if not isinstance(reward.weight, Real) or not math.isfinite(reward.weight):
        return f"needs a finite weight, not {reward.weight!r}"
    if reward.timeout is not None and not (isinstance(reward.timeout, Real) and 0 < reward.timeout < math.inf):
        return f"needs a timeout above 0 seconds, or None, not {reward.timeout!r}"
    if reward.process:
        if is_async(reward.fn):
            return "is async, but process=True takes a sync function"
        try:
            cloudpickle.dumps(reward.fn)
        except Exception as error:
            return f"cannot be sent to another process: {error}"
    return None


def _signature_problem(reward: Reward) -> str | None:
    try:
        signature = inspect.signature(reward.fn)
    except ValueError:  # some functions written in C have none
        return None
    try:
        signature.bind(None, None)
        first = next(iter(signature.parameters))
    except TypeError:
        first = None
    if first in (None, "prompts", "completions", "task"):
        wanted = "(trajectories, task)" if reward.group else "(trajectory, task)"
        return f"must take {wanted}, but takes {signature}"
    if first == "trajectories" and not reward.group:
        return "takes `trajectories`: to give it the whole group, write Reward(fn, group=True)"
    return None
