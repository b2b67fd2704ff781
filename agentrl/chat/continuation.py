"""Find the text that a template puts after a sampled reply, without ever re-encoding that reply."""

import re
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from agentrl.chat import trials
from agentrl.chat.codec import common_start
from agentrl.chat.normalise import image_urls, without_reasoning
from agentrl.chat.probing import Closers
from agentrl.chat.recency import SHORT_HISTORY, RecencyTrials, recent
from agentrl.chat.template import Template
from agentrl.chat.trials import ARGUMENT, TOOLS
from agentrl.messages import Message, ToolSchema

_END = "Zq7replyend"
_THOUGHT = "Zq7replythought"


class Sampled(NamedTuple):
    """A reply as the model wrote it."""

    text: str = ""
    stop_token: str = ""
    """Empty if the reply was cut."""


class Tail(NamedTuple):
    text: str
    after: str
    """The closer that comes before it in the template's own text, if the sampled stop token took that place."""


@dataclass(frozen=True, kw_only=True)
class Continuation:
    template: Template
    closers: Closers
    kept_reasoning: re.Pattern[str] | None
    """To keep old reasoning where the template would drop it: the markup around reasoning, which is then ignored."""
    _recency: RecencyTrials = field(default_factory=RecencyTrials, init=False)

    def tail(self, messages: list[Message], at: int, sampled: Sampled, tools: list[ToolSchema]) -> Tail | None:
        """What follows the reply `messages[at]`, or None if the template now shows it, or its past, another way."""
        history = messages[:at]
        new = messages[at + 1 :]
        # Templates can number images.
        if at > SHORT_HISTORY and not image_urls(new) and self._recency.pass_for(at, self._try_recent):
            history = recent(history, new)
            if len(tools) > 1 and all(message["role"] == "tool" for message in new) and self._ignores_other_tools:
                tools = self._named_tools([*history, messages[at]], tools)
        return self._tail(history, messages[at], new, sampled, tools)

    def _named_tools(self, messages: list[Message], tools: list[ToolSchema]) -> list[ToolSchema]:
        """The tools that these messages call, or that the template knows. Rendering all would take most of a turn."""
        called = {call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
        source = "".join(self.template.sources.values())
        return [tool for tool in tools if (name := tool["function"]["name"]) in called or name in source] or tools

    @cached_property
    def _ignores_other_tools(self) -> bool:
        """Whether what follows a call is the same without the tools that it does not call."""
        [tool] = TOOLS
        first, last = ({**tool, "function": tool["function"] | {"name": name}} for name in ("zq7first", "zq7last"))
        reply, *results = trials.exchange(ARGUMENT)
        tail_with = partial(self._tail, [trials.user()], reply, results, Sampled())
        alone = tail_with(TOOLS)
        return alone is not None and alone == tail_with([first, tool, last])

    def _try_recent(self, padding: int) -> bool:
        """Whether recent messages alone decide the tail. They do not in a template that counts turns, for one."""
        for reasoning in (False,) if padding else (False, True):
            messages: list[Message] = [{"role": "system", "content": "Be brief."}]
            messages += [trials.user("Earlier"), trials.answer()] * (padding // 2)
            for turn, calls in enumerate((1, 0, 0, 3)):
                messages.append(trials.user(f"Question {turn}"))
                messages += trials.exchange(ARGUMENT, reasoning=reasoning) * calls
                messages.append(trials.answer(reasoning=reasoning))
            messages.append(trials.user())
            for at in range(len(messages) - 4 if padding else SHORT_HISTORY - 2, len(messages)):
                if messages[at]["role"] == "assistant":
                    history = messages[:at]
                    new = messages[at + 1 : at + 2]
                    rest = (messages[at], new, Sampled(), TOOLS)
                    if self._tail(history, *rest) != self._tail(recent(history, new), *rest):
                        return False
        return True

    def _tail(
        self, history: list[Message], reply: Message, new: list[Message], sampled: Sampled, tools: list[ToolSchema]
    ) -> Tail | None:
        if self.kept_reasoning:
            *history, reply = map(without_reasoning, [*history, reply])
        before = self.template.attempt(history, tools)
        # Most replies are spelled just as the template would spell them.
        whole = self.template.attempt([*history, reply, *new], tools)
        if sampled.text and whole.startswith(before + sampled.text):
            rest = whole[len(before + sampled.text) :]
            if not self.closers.stops or self.closers.any.match(rest):
                return self._after_closer(rest, sampled.stop_token)
        # Otherwise a stand-in whose last word can be found shows where the reply ends.
        stand_in = _stand_in(reply)
        marked = self.template.attempt([*history, stand_in, *new], tools)
        head, found, rest = marked.partition(_END)
        if not found or _END in rest or ("reasoning_content" in reply and _THOUGHT not in head):
            return None
        if self.kept_reasoning:
            head = self.kept_reasoning.sub("", head)
            before = self.kept_reasoning.sub("", before)
        if not head.startswith(before):
            return None
        alone = self.template.attempt([*history, stand_in], tools, for_reply=False).partition(_END)[2]
        own = len(common_start(alone, rest))  # Past this, text belongs to the new messages and must not be cut.
        closer = self.closers.any.search(rest)
        if closer and closer.start() <= own and (sampled.stop_token or "tool_calls" in reply):
            return self._after_closer(rest[closer.start() :], sampled.stop_token)
        if "tool_calls" not in reply:
            return Tail(rest, "\n")
        return None if self.closers.stops else Tail(rest[len(rest[:own].rstrip()) :], "\n")

    def _after_closer(self, rest: str, stop_token: str) -> Tail:
        closer = self.closers.any.match(rest)
        if stop_token and closer:
            # The model's own end token does not stand in for a closer that is mere text to it.
            alike = closer[0] in self.template.codec.control_ids or stop_token in self.closers.stops
            if closer[0] == stop_token or (alike and closer[0] in self.closers.replaceable):
                return Tail(rest[closer.end() :], closer[0])
        return Tail(rest, "\n")


def _stand_in(reply: Message) -> Message:
    stand_in: Message = {"role": "assistant", "content": "" if "tool_calls" in reply else _END}
    if "reasoning_content" in reply:
        stand_in["reasoning_content"] = _THOUGHT
    if calls := reply.get("tool_calls"):
        stand_in["tool_calls"] = [
            trials.call({"text": _END if call is calls[-1] else ""}, call["function"]["name"], call["id"])
            for call in calls
        ]
    return stand_in
