"""Drive a user's env from the event loop, and check what it returns."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Any

from agentrl.calling import call
from agentrl.envs.protocol import InvalidAction, Observation, Step
from agentrl.errors import ConfigError
from agentrl.messages import Message, opening_messages
from agentrl.tools.context import ToolContext
from agentrl.tools.definition import Tool, as_tools
from agentrl.tools.results import to_content


def check_factory(factory: Any) -> None:
    if not callable(factory):
        raise ConfigError(
            f"env must be a class or a function that makes one, as each episode gets its own; got {factory!r}"
        )
    if inspect.isclass(factory):
        _check_methods(factory)
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise ConfigError(f"env is called with no arguments ({error}); give them with functools.partial") from error


def declared_tools(factory: Any) -> list[Tool]:
    """The tools that an env's class lists, which are known without making an env."""
    tools = getattr(getattr(factory, "func", factory), "tools", ())
    return as_tools(tools) if isinstance(tools, list | tuple) else []


class EnvDriver:
    """One env, from its making to its closing."""

    def __init__(self, factory: Callable[[], Any], context: ToolContext, timeout: float) -> None:
        self._factory = factory
        self._context = context
        self._call = functools.partial(call, timeout=timeout, thread=context.thread)
        self._env: Any = None

    async def reset(self) -> list[Message]:
        task = self._context.task
        # Shielded, so that an env whose episode is cancelled at this moment is still there to be closed.
        making = asyncio.ensure_future(self._call(self._factory))
        self._context.on_close(functools.partial(self._close, making))
        self._env = await asyncio.shield(making)
        _check_methods(self._env)
        seeded = {"seed": self._context.seed} if "seed" in inspect.signature(self._env.reset).parameters else {}
        first = await self._call(functools.partial(self._env.reset, task, **seeded))
        if isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict) and not _is_message(first[1]):
            raise ConfigError("an env's reset must return only messages, not (observation, info); see GymnasiumEnv")
        return _messages(first) or opening_messages(task)

    def tools(self) -> list[Tool]:
        tools = getattr(self._env, "tools", None) or ()
        if callable(tools):
            raise ConfigError("an env's `tools` must be a list of functions, or a property that gives one")
        return [each.__get__(self._env) for each in as_tools(tools)]

    async def step(self, message: Message) -> Step:
        result = await self._call(self._env.step, message)
        if not (isinstance(result, tuple) and len(result) == 3):
            raise ConfigError(f"an env's step must return (messages, reward, done), not {result!r:.200}")
        observation, reward, done = result
        messages = _messages(observation)
        if not messages and not done:
            raise ConfigError("an env's step must return messages for the model unless it is done")
        kind = InvalidAction if isinstance(result, InvalidAction) else Step
        return kind(messages, None if reward is None else float(reward), bool(done))

    async def out_of_turns(self) -> Step | None:
        """Let an env judge what the turns have done. None if it does not."""
        judge = getattr(self._env, "out_of_turns", None)
        reward = await self._call(judge) if judge else None
        return None if reward is None else Step([], float(reward), done=True)

    async def _close(self, making: asyncio.Future[Any]) -> None:
        has_failed = making.done() and making.exception()
        if not has_failed and (close := getattr(await making, "close", None)):
            await self._context.close_with(close)


def _check_methods(env: Any) -> None:
    for method in ("reset", "step"):
        if not callable(getattr(env, method, None)):
            raise ConfigError(f"an env needs reset(task) and step(message); {env!r} has no {method}")


def _messages(observation: Observation) -> list[Message]:
    if observation is None:
        return []
    items = observation if isinstance(observation, list | tuple) else [observation]
    if all(map(_is_message, items)):
        return [dict(item) for item in items]
    if any(map(_is_message, items)):
        raise ConfigError(f"each of an env's messages needs a `role` and `content`: {observation!r:.200}")
    return [{"role": "user", "content": to_content(observation)}]


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item and "content" in item
