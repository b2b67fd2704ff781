"""The built-in agent: the model replies, tools or an env respond, until one of them is done."""

import asyncio
import copy
import logging
import math
import statistics
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from agentrl.calling import DeadlineExceeded, call
from agentrl.envs.driver import EnvDriver, check_factory, declared_tools
from agentrl.envs.protocol import InvalidAction, Step
from agentrl.errors import ConfigError, TaskError
from agentrl.messages import Message, Task, ToolSchema, opening_messages
from agentrl.rollouts.base_session import BaseSession, Reply
from agentrl.rollouts.context_limit import ContextFull
from agentrl.rollouts.outcomes import COSTLY_STEPS, UNPLAYED_TURNS
from agentrl.tools import Tool, Toolbox, ToolContext, ToolSource
from agentrl.tools.context import CLOSE_TIMEOUT
from agentrl.tools.definition import MAX_OUTPUT, as_tools
from agentrl.tools.holdings import Holdings
from agentrl.tools.results import to_content
from agentrl.trajectory import StopReason

logger = logging.getLogger(__name__)
_playing = weakref.WeakSet[Any]()
"""The asyncio tasks that are inside an episode."""


class AgentLoop:
    """An agent, that is, an `async (session, task) -> reward or None`. It keeps nothing of an episode.

    Args:
        tools: Typed functions, `Tool`s, and sources of tools such as `MCPServer`.
        env: A class or function that makes an `Env`; each episode gets its own.
        max_turns: Model replies per episode.
        system: A system prompt, put before any that the task or env has.
        env_timeout: Seconds for any one call to the env, or to `task_tools`.
        task_tools: A function, sync or async, from a task to more tools. Each episode calls it.
    """

    def __init__(
        self,
        tools: Iterable[Callable[..., Any] | ToolSource] = (),
        env: Callable[[], Any] | None = None,
        max_turns: int = 10,
        system: str | None = None,
        env_timeout: float = 120.0,
        task_tools: Callable[[Task], Any] | None = None,
    ) -> None:
        if not isinstance(tools, Iterable):
            raise ConfigError("tools must be a list, as in AgentLoop(tools=[lookup]); see also task_tools")
        if not (task_tools is None or callable(task_tools)):
            raise ConfigError(f"task_tools must be a function from a task to a list of tools, not {task_tools!r:.80}")
        if not (isinstance(max_turns, int) and max_turns >= 1):
            raise ConfigError(f"max_turns must be a whole number, at least 1, not {max_turns!r}")
        if not 0 < env_timeout < math.inf:
            raise ConfigError(f"env_timeout must be seconds above 0, not {env_timeout}")
        if env is not None:
            check_factory(env)
        self.tools = list(tools)
        if kind := next((each for each in self.tools if isinstance(each, type)), None):
            raise ConfigError(f"tools must be functions or objects, and {kind.__name__} is a class: call it first")
        self._sources = [each for each in self.tools if isinstance(each, ToolSource)]
        self._functions = as_tools(each for each in self.tools if not isinstance(each, ToolSource))
        as_tools([*self._functions, *declared_tools(env)])  # refuses a name that both use
        self._is_episodes_own = Holdings.current() is not None
        self.env = env
        self.max_turns = max_turns
        self.system = system
        self.env_timeout = env_timeout
        self.task_tools = task_tools

    async def schemas(self) -> list[ToolSchema]:
        """The tools that are known before an episode. This connects to MCP servers."""
        return [each.schema for each in as_tools([*await self._all_tools(), *declared_tools(self.env)])]

    async def aclose(self) -> None:
        """Let cancelled episodes close their envs, then stop what episodes share. A new episode restarts it."""
        if cancelled := [task for task in asyncio.all_tasks() if task in _playing and task.cancelling()]:
            await asyncio.wait(cancelled, timeout=CLOSE_TIMEOUT)
        await asyncio.gather(*(source.aclose() for source in self._sources))

    async def __call__(self, session: BaseSession, task: Task) -> float | None:
        # A group shares one task, which an env or a tool must not be able to change for the others.
        context = ToolContext(task=copy.deepcopy(task), seed=session.group_seed)
        if holdings := Holdings.current():  # an outer agent may have given us another task than the episode's
            holdings.task = context.task
        messages: list[Message] = []
        steps: list[Step] = []
        stop_reason = StopReason.ERROR
        _playing.add(asyncio.current_task())
        try:
            stop_reason = await self._play(session, context, messages, steps)
        except ContextFull:
            stop_reason = StopReason.MAX_TOKENS
        except DeadlineExceeded:
            session.counters["env_timeouts"] += 1
            stop_reason = StopReason.TIMEOUT
            return None
        except asyncio.CancelledError:
            stop_reason = StopReason.TIMEOUT
            raise
        finally:
            try:
                charge = self._charge_unplayed_turns(session, steps)
                session.finish(stop_reason, messages)
            finally:
                await asyncio.shield(_clean_up(context, session.counters))
                _playing.discard(asyncio.current_task())
        if not self._env_rewards(steps):
            return None
        return math.fsum(step.reward or 0.0 for step in steps) + charge

    def _env_rewards(self, steps: list[Step]) -> bool:
        """Whether the env gives this episode a reward. One that never reached a step has earned 0."""
        return self.env is not None and (not steps or any(step.reward is not None for step in steps))

    def _charge_unplayed_turns(self, session: BaseSession, steps: list[Step]) -> float:
        """If the env did not end the episode, each turn without a step costs what its steps did on average."""
        if not self._env_rewards(steps) or (steps and steps[-1].done):
            return 0.0
        moves = sum(not isinstance(step, InvalidAction) for step in steps)
        if moves < self.max_turns:
            session.counters[UNPLAYED_TURNS] = self.max_turns - moves
        cost = min(0.0, statistics.fmean(step.reward or 0.0 for step in steps)) if steps else 0.0
        if charge := cost * (self.max_turns - len(steps)):
            session.reward_turn(charge)
        return charge

    async def _play(
        self, session: BaseSession, context: ToolContext, messages: list[Message], steps: list[Step]
    ) -> StopReason:
        """Appends to `messages` and `steps`, so that the caller has them however this ends."""
        log = session.log
        env = EnvDriver(self.env, context, self.env_timeout) if self.env else None
        opening = await log.repeated("the env", env.reset) if env else opening_messages(context.task)
        messages += _with_system(self.system, opening)
        shared_tools = await self._all_tools()
        task_tools = await self._tools_of_task(context, shared_tools)
        # The functions and servers of a loop that is made within an episode may hold that episode's state.
        repeated = [each.name for each in shared_tools] if self._is_episodes_own else []

        for _ in range(self.max_turns):
            env_tools = env.tools() if env else []  # a step or a call may have changed them
            toolbox = Toolbox(shared_tools, context, session.counters, task_tools + env_tools, log, repeated)
            reply = await session.complete(messages, tools=toolbox.schemas or None)
            messages.append(reply.message)
            cut = reply.finish == "length"
            if not cut and (reply.message.get("tool_calls") or reply.malformed):
                messages += await _answer_calls(reply, toolbox, session.counters)
                continue
            done = True
            if env:
                steps.append(await log.repeated("the env", partial(env.step, copy.deepcopy(reply.message))))
                observation, reward, done = steps[-1]
                messages += observation
                if not (done or isinstance(steps[-1], InvalidAction)) and (reward or 0.0) < 0:
                    session.counters[COSTLY_STEPS] += 1
                if reward is not None:
                    session.reward_turn(reward, reply.turn)
            if cut or done:
                return StopReason.MAX_NEW_TOKENS if cut else StopReason.DONE
        if env and (last := await env.out_of_turns()):
            steps.append(last)
            session.reward_turn(last.reward or 0.0)
        return StopReason.MAX_TURNS

    async def _tools_of_task(self, context: ToolContext, shared_tools: list[Tool]) -> list[Tool]:
        if self.task_tools is None:
            return []
        try:
            given = await call(self.task_tools, context.task, timeout=self.env_timeout, thread=context.thread)
            if not isinstance(given, list | tuple):
                raise ConfigError(f"task_tools must return a list, not {given!r:.80}")
            return as_tools([*shared_tools, *given])[len(shared_tools) :]
        except ConfigError as error:  # one row's bad schema must not stop a run
            raise TaskError(f"its tools cannot be made: {error}") from error

    async def _all_tools(self) -> list[Tool]:
        return self._functions + [each for source in self._sources for each in await source.list_tools()]


def _with_system(system: str | None, messages: list[Message]) -> list[Message]:
    """Many templates allow only one system message, so two are joined."""
    if not system:
        return messages
    first = messages[0]
    if first.get("role") == "system" and isinstance(first.get("content"), str):
        return [{**first, "content": f"{system}\n\n{first['content']}"}, *messages[1:]]
    return [{"role": "system", "content": system}, *messages]


async def _answer_calls(reply: Reply, toolbox: Toolbox, counters: Counter[str]) -> list[Message]:
    answers = await toolbox.answer(reply.message.get("tool_calls") or [])
    if not reply.malformed:
        return answers
    counters.update(malformed_calls=len(reply.malformed), tool_errors=len(reply.malformed))
    problem = to_content(f"Error: {'; '.join(dict.fromkeys(reply.malformed))}", MAX_OUTPUT)
    # Some templates reject a tool message that answers no call, and others a user message after a tool's.
    if not answers:
        return [{"role": "user", "content": problem}]
    last = answers[-1]
    last["content"] += f"\n\n{problem}" if isinstance(last["content"], str) else [{"type": "text", "text": problem}]
    return answers


async def _clean_up(context: ToolContext, counters: Counter[str]) -> None:
    """A failure here must not cost a finished episode."""
    try:
        await context.aclose()
    except Exception as error:
        counters["close_errors"] += 1
        logger.warning("closing an episode's env or tools failed: %r", error)
