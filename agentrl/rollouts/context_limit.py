"""Prompts that do not fit the context. A huge one is refused before it is encoded, which would take gigabytes."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from agentrl.errors import AgentRLError, TaskError
from agentrl.messages import Message, ToolSchema, text_of

MAX_CHARACTERS_PER_TOKEN = 32
"""A client's prompt that is longer than this, for each token of the context, is refused without being counted."""
SUSPECT_CHARACTERS_PER_TOKEN = 8
"""Text that is longer than this, for each token of the context, is counted in pieces before it is encoded."""
PIECE_CHARACTERS = 2**15


class PromptTooLong(TaskError):
    """The first prompt leaves no room for a reply."""


class ContextFull(AgentRLError):
    """A later prompt leaves no room for a reply. The turns so far stand, and nothing of this one is recorded."""


@dataclass(frozen=True)
class ContextLimit:
    max_tokens: int | None
    has_turns: bool = False

    def error(self, why: str) -> AgentRLError:
        return ContextFull(why) if self.has_turns else PromptTooLong(why)

    def reply_tokens(self, prompt_tokens: int, wanted: int) -> int:
        """How many of the wanted tokens fit after the prompt. Raises if none does."""
        if self.max_tokens is None:
            return wanted
        if prompt_tokens >= self.max_tokens:
            raise self.error(f"a prompt of {prompt_tokens} tokens leaves no room for a reply within {self.max_tokens}")
        return min(wanted, self.max_tokens - prompt_tokens)

    def check_characters(self, messages: list[Message], tools: list[ToolSchema]) -> None:
        """The server's limit on a whole request. It needs no tokenizer."""
        size = len(json.dumps(tools, ensure_ascii=False)) + MAX_CHARACTERS_PER_TOKEN * len(messages)
        for message in messages:
            size += len(text_of(message)) + sum(len(str(value)) for key, value in message.items() if key != "content")
        if self.max_tokens is not None and size > MAX_CHARACTERS_PER_TOKEN * self.max_tokens:
            raise self.error(f"about {size} characters do not fit in {self.max_tokens} tokens")

    def check_new_text(self, messages: list[Message], count_tokens: Callable[[str], int]) -> None:
        """Count long text piece by piece, and stop as soon as it is too much."""
        text = "".join(map(text_of, messages))
        if self.max_tokens is None or len(text) <= SUSPECT_CHARACTERS_PER_TOKEN * self.max_tokens:
            return
        tokens = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            tokens += count_tokens(text[start : start + PIECE_CHARACTERS])
            if tokens > self.max_tokens:
                raise self.error(f"{len(text)} new characters leave no room for a reply within {self.max_tokens}")
