"""Demonstrations (conversations or texts to imitate) as segments, to be learned by their likelihood."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from agentrl.chat import ChatFormat, plain_messages
from agentrl.chat.normalise import tool_schemas
from agentrl.engines.scripted import ScriptedEngine
from agentrl.errors import AgentRLError, TaskError
from agentrl.messages import Task, ToolSchema
from agentrl.rollouts.context_limit import ContextFull
from agentrl.rollouts.session import Session
from agentrl.sampling import Sampling
from agentrl.tasks import TaskSet
from agentrl.tasks.demands import template_kwargs_of
from agentrl.tasks.frameworks import named_tools
from agentrl.tasks.values import unpacked
from agentrl.trajectory import ENDPOINT_REPLIES, Segment

logger = logging.getLogger(__name__)

MAX_SKIPPED = 100
"""This many unusable rows on end mean that the data does not fit the recipe."""


@dataclass(frozen=True, kw_only=True)
class Demonstrations:
    rows: TaskSet
    chat_format: ChatFormat
    tools: list[ToolSchema]
    """The agent's, for rows that name none."""
    max_tokens: int | None
    chat_format_with: Callable[[dict[str, Any]], ChatFormat] | None = None
    """Gives the format for a row that has its own variables for the template."""

    async def segments(self, positions: range) -> tuple[list[Segment], int]:
        """The rows at these positions of the seeded order, and how many of them could not be encoded."""
        segments, problems = [], []
        for position in positions:
            try:
                segments += await self._encode(self.rows.draw(position).task)
            except (TaskError, ContextFull) as error:
                problems.append(error)
        if problems and not segments:
            if len(problems) >= MAX_SKIPPED:
                raise AgentRLError(f"none of {len(positions)} supplied rows could be used. The last: {problems[-1]}")
            await self.segments(range(positions.stop, positions.stop + MAX_SKIPPED))  # raises unless it was bad luck
        if problems:
            logger.warning("skipped %d of %d supplied rows. The last: %s", len(problems), len(positions), problems[-1])
        return segments, len(problems)

    async def _encode(self, row: Task) -> list[Segment]:
        """A conversation is played through a session, so that it gets the very tokens and masks of a rollout."""
        if "messages" not in row:
            return [self._text_segment(row["text"])]
        messages, turns = plain_messages(row["messages"]), _trained_turns(row)
        try:
            named = named_tools(row)
            tools = self.tools if named is None else tool_schemas(unpacked(named, "tools"))
        except (ValueError, TypeError) as error:
            raise TaskError(f"`tools` must be a list of function schemas, or that as JSON: {error}") from error
        chat_format = self._chat_format(row)
        replies = [chat_format.encode_reply(messages[:at], messages[at], tools) for at in turns]
        sampling = Sampling(max_new_tokens=max(map(len, replies), default=1))
        session = Session(ScriptedEngine(replies), chat_format, sampling=sampling, max_tokens=self.max_tokens)
        for at in turns:
            await session.complete(messages[:at], tools)
        return session.trajectory().segments

    def _chat_format(self, row: Task) -> ChatFormat:
        variables = template_kwargs_of(row)
        if not variables:
            return self.chat_format
        if self.chat_format_with is None:
            raise TaskError("the row has `chat_template_kwargs`, which this chat format cannot follow")
        return self.chat_format_with(variables)

    def _text_segment(self, text: str) -> Segment:
        tokenizer = self.chat_format.tokenizer
        ids = [*tokenizer.encode(text, split_special_tokens=True), tokenizer.eos_token_id][: self.max_tokens]
        return Segment(ids=ids, mask=[0] + [1] * (len(ids) - 1)).fill()


def _trained_turns(row: Task) -> list[int]:
    """Where the replies to learn stand among the messages. A `weight` of 0 is how OpenAI's files leave one out."""
    messages, first = row["messages"], row.get("first_trained") or 1
    turns = [at for at, m in enumerate(messages) if at >= first and m["role"] == "assistant" and m.get("weight") != 0]
    if not row.keys() >= {"task", "segments", "stop_reason"}:
        return turns
    # In an exported episode, worked examples that came from the task or the agent are not the model's replies.
    sampled = sum(pair == (0, 1) for segment in row["segments"] for pair in pairwise(segment["mask"]))
    sampled += (unpacked(row.get("counters"), "counters") or {}).get(ENDPOINT_REPLIES) or 0
    given = len(unpacked(row["task"], "task").get("messages") or ())
    return [at for at in turns[max(0, len(turns) - sampled) :] if at >= given]
