"""Answer the tool calls of one episode."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import pydantic

from agentrl.calling import DeadlineExceeded, call
from agentrl.concurrency import gather_or_cancel
from agentrl.errors import AgentRLError, TaskError
from agentrl.images import data_url
from agentrl.messages import Message
from agentrl.tools.context import ToolContext
from agentrl.tools.definition import MAX_OUTPUT, Tool, ToolError, as_tools
from agentrl.tools.given_schema import InvalidArguments
from agentrl.tools.results import Content, to_content

MAX_CALLS = 64
"""In one turn. Each may hold a thread, and a policy can fall into repeating a call."""


class CallLog(Protocol):
    """Keeps results for an episode that is resumed. See `rollouts/episode_log.py`."""

    async def once(self, what: Any, work: Callable[[], Awaitable[Any]]) -> Any: ...

    async def repeated(self, what: Any, work: Callable[[], Awaitable[Any]]) -> Any: ...


class Toolbox:
    """Runs an episode's tool calls. Whatever the model sends and whatever a tool does, each call gets one reply.

    Only agentrl's own errors get out, as they mean that the task or the set-up is at fault and not the policy.
    """

    def __init__(
        self,
        tools: Sequence[Any],
        context: ToolContext,
        counters: Counter[str],
        own_tools: Sequence[Any] = (),
        log: CallLog | None = None,
        repeated: Sequence[str] = (),
    ) -> None:
        """`own_tools` are the episode's own, from its task or env, so they may share its state.

        A resumed episode runs such tools again, and those named in `repeated`. Other results come from `log`.
        """
        everything = as_tools([*tools, *own_tools])
        self.schemas = [each.schema for each in everything]
        self._tools = {each.name: each for each in everything}
        self._stateful = {each.name for at, each in enumerate(everything) if at >= len(tools) or each.takes_context}
        self._context = context
        self._counters = counters
        self._log = log
        self._repeated = {*self._stateful, *repeated}
        self._in_order = asyncio.Lock()

    async def answer(self, calls: Sequence[dict[str, Any]]) -> list[Message]:
        """One tool message per call, in call order. Calls overlap, except those that share the episode's state."""
        contents = await gather_or_cancel(self._reply(each["function"], at) for at, each in enumerate(calls))
        return [
            {"role": "tool", "tool_call_id": each.get("id"), "name": each["function"]["name"], "content": content}
            for each, content in zip(calls, contents, strict=True)
        ]

    async def _reply(self, request: dict[str, Any], position: int) -> Content:
        self._counters["tool_calls"] += 1
        name = request["name"]

        async def lasting_outcome() -> tuple[Content, list[str]]:
            content, events = await self._outcome(request, position)
            return content if isinstance(content, str) else await asyncio.to_thread(_with_files, content), events

        if self._log is None or position >= MAX_CALLS:
            content, events = await self._outcome(request, position)
        elif name in self._repeated:
            content, events = await self._log.repeated(f"the tool {name}", lasting_outcome)
        else:
            content, events = await self._log.once([name, request.get("arguments")], lasting_outcome)
        self._counters.update(events)
        return content

    async def _outcome(self, request: dict[str, Any], position: int) -> tuple[Content, list[str]]:
        """The answer to a call, and the counters that it adds to."""
        chosen = self._tools.get(request["name"])
        events = ["tool_errors"]
        try:
            if position >= MAX_CALLS:
                raise ToolError(f"at most {MAX_CALLS} calls are run in one turn")
            if chosen is None:
                raise ToolError(f"unknown tool {request['name']!r}. The tools are: {', '.join(self._tools)}")
            return to_content(await self._run(chosen, request.get("arguments")), chosen.max_output), []
        except AgentRLError:
            raise
        except DeadlineExceeded as error:
            events.append("tool_timeouts")
            problem = f"{request['name']} timed out: {error}"
        except ToolError as error:
            problem = str(error)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        return to_content(f"Error: {problem}", chosen.max_output if chosen else MAX_OUTPUT), events

    async def _run(self, chosen: Tool, text: Any) -> Any:
        try:
            arguments = json.loads(text) if isinstance(text, str) else text
        except ValueError as error:
            raise ToolError(f"the arguments are not valid JSON: {error}") from error
        if not isinstance(arguments, dict):
            raise ToolError("the arguments must be a JSON object")
        try:
            bound = chosen.bind(arguments, self._context)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise ToolError(f"invalid arguments. {'; '.join(faults)}") from error
        except InvalidArguments as error:
            raise ToolError(f"invalid arguments. {error}") from error
        stateful = chosen.name in self._stateful
        timeout = None if chosen.own_timeout else chosen.timeout
        async with self._in_order if stateful else nullcontext(), chosen.slots.take():
            return await call(bound, timeout=timeout, thread=self._context.thread if stateful else None)


def _with_files(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Content with its images as data URLs. By the time of a resume, a path may hold another image."""
    return [_with_file(part) if "image" in part else part for part in parts]


def _with_file(part: dict[str, Any]) -> dict[str, Any]:
    try:
        url = data_url(part["image"], allow_paths=True, allow_urls=False)
    except TaskError:  # The session reports it, if the model is ever to see it.
        return part
    return {"type": "image_url", "image_url": {"url": url}}
