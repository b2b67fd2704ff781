"""Conversations and tasks, as plain dicts in OpenAI's form."""

import json
from typing import Any, TypedDict

from agentrl.errors import TaskError

Message = dict[str, Any]
"""`role` and `content` (text, or a list of text and image parts). An assistant's may add `reasoning_content` and
`tool_calls: [{"id", "type": "function", "function": {"name", "arguments": JSON text}}]`; a tool's adds
`tool_call_id` and `name`."""

Task = dict[str, Any]
"""`prompt` (text) or `messages`. Other keys reach the reward and the env."""

ToolSchema = dict[str, Any]
"""`{"type": "function", "function": {"name", "description", "parameters"}}`."""

ROLES = ("system", "developer", "user", "assistant", "tool")
INSTRUCTING_ROLES = ("system", "developer")
ANSWER_COLUMNS = ("answer", "ground_truth", "solution", "answers")
"""Where the built-in rewards look for a task's reference answer."""
ABRIDGED_CHARACTERS = 2000


class Exchange(TypedDict):
    """One turn as messages."""

    after: int | None
    """The latest turn whose reply is in this one's prompt, counted from 0."""
    rewritten: bool
    """Whether the agent changed the history before this turn, or began another conversation."""
    repeated: int
    """How many messages of its prompt are left out here, since an earlier exchange has them."""
    messages: list[Message]
    """What was new in its prompt, then the reply, then the results of its calls."""


def text_of(message: Message) -> str:
    """What a message says, without its images, reasoning or tool calls."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part.get("type") == "text")


def is_result(message: Message) -> bool:
    """Whether it answers a call. A call that could not be read is answered in a user's message."""
    return message["role"] == "tool" or (message["role"] == "user" and text_of(message).startswith("Error: "))


def abridged(value: Any) -> str:
    """A field of a task as text for a person to read. A task may hold megabytes of files or tests."""
    try:
        text = str(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError):
        text = str(value)
    ending = f"… ({len(text):,} characters)"
    return text if len(text) <= ABRIDGED_CHARACTERS else text[: ABRIDGED_CHARACTERS - len(ending)] + ending


def opening_messages(task: Task) -> list[Message]:
    """The conversation that a task starts with."""
    opening = task.get("messages") or task.get("prompt")
    if isinstance(opening, str) and opening:
        return [{"role": "user", "content": opening}]
    if isinstance(opening, list) and opening:
        return list(opening)
    raise TaskError(
        f"a task needs `prompt` (text) or `messages` (a list); this one has the keys {list(task)}. "
        "If one of those is the prompt, name it in Source(..., prompt_column=)"
    )
