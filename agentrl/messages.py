"""Conversations and tasks, as plain dicts in OpenAI's form."""

from typing import Any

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


def text_of(message: Message) -> str:
    """What a message says, without its images, reasoning or tool calls."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part.get("type") == "text")


def opening_messages(task: Task) -> list[Message]:
    """The conversation that a task starts with."""
    opening = task.get("messages") or task.get("prompt")
    if isinstance(opening, str) and opening:
        return [{"role": "user", "content": opening}]
    if isinstance(opening, list) and opening:
        return list(opening)
    raise TaskError(f"a task needs `prompt` (text) or `messages` (a list); this one has the keys {list(task)}")
