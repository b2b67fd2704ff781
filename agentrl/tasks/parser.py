"""From a row, as users and other frameworks lay them out, to a task with `prompt` or `messages`."""

import json
import mimetypes
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentrl.errors import TaskError
from agentrl.messages import ROLES, Message, Task
from agentrl.tasks import frameworks
from agentrl.tasks.image_parts import place_images, read_image_column
from agentrl.tasks.values import cell, columns_named

USUAL_COLUMNS = ("messages", "prompt", "question", "problem", "query")
PROMPT_COLUMNS = (frameworks.NEMO_GYM, *USUAL_COLUMNS, *frameworks.SHAREGPT, frameworks.ALPACA)
_MESSAGES = re.compile(r"""\[\s*\{?\s*["'](role|content)["']""")


@dataclass(frozen=True, kw_only=True)
class RowParser:
    """Makes tasks of the rows of one source."""

    column: str | None
    needs_prompt: bool
    answered: bool = False
    """Rows are demonstrations: a conversation with its replies, a prompt with its completion, or a text."""
    vet: Callable[[Task], None] | None = None
    """Raises TaskError for a task that asks for something that the recipe does not give."""

    def prompt_columns(self, keys: tuple[Any, ...]) -> tuple[str, ...]:
        """The keys that could hold the prompt, best first."""
        if self.column in keys:
            return (str(self.column),)
        return columns_named(keys, (self.column,) if self.column else PROMPT_COLUMNS)

    def is_header(self, cells: list[str]) -> bool:
        """Whether a table's row names a column that could hold the prompt, or the text to imitate."""
        keys = tuple(cells)
        return bool(self.prompt_columns(keys) or (self.answered and columns_named(keys, ("text",))))

    def filled_column(self, row: Task) -> str | None:
        """The best of the prompt's columns that is not empty in this row."""
        return next((column for column in self.prompt_columns(tuple(row)) if row[column]), None)

    def to_task(self, row: Any, folder: Path) -> Task:
        """Raises TaskError for a row that is no task. Relative image paths start at `folder`."""
        if not isinstance(row, dict):
            raise TaskError(f"a task must be a dict, not {type(row).__name__} {row!r:.60}")
        self._refuse_other_media(row)
        task = dict(row)
        images = read_image_column(task, folder)
        task = self._demonstration(task, images, folder) if self.answered else self._task(task, images, folder)
        if self.vet:
            self.vet(task)
        return task

    def _task(self, task: Task, images: list[Any], folder: Path) -> Task:
        try:
            column, opening, reply = self._opening(task)
        except TaskError:
            if self.needs_prompt or self.column:
                raise
            return task  # the env decides what these columns mean
        frameworks.add_reference(task, reply)
        if column != "messages" and "messages" in task:
            _set_aside(task, "messages")
        if column != "prompt" and "prompt" in task and (isinstance(opening, str) or column not in USUAL_COLUMNS):
            _set_aside(task, "prompt")
        if isinstance(opening, str):
            task["prompt"] = opening
            if not images and not _system_prompt(task):
                return task
            opening = [{"role": "user", "content": opening}]
        elif column == "prompt":
            del task["prompt"]
        task["messages"] = place_images(_with_system(task, opening), images, folder)
        return task

    def _demonstration(self, row: Task, images: list[Any], folder: Path) -> Task:
        column = self.filled_column(row)
        if column is None and isinstance(text := cell(row, "text"), str):
            return {"text": text}
        prompt, reply = self._read(row, column) if column else ([], None)
        conversation = _with_system(row, _as_messages(prompt, "user"))
        if conversation and (completion := cell(row, "completion") or reply):
            if conversation[-1]["role"] != "assistant":
                # The earlier replies of a ShareGPT or Alpaca conversation are there to be learned too.
                row["first_trained"] = 1 if reply else len(conversation)
                conversation += _as_messages(completion, "assistant")
            elif str(column).lower() != "messages":
                raise TaskError(f"`{column}` ends with an assistant message, so `completion` cannot follow it")
        is_exported = "stop_reason" in row  # such an episode may end anywhere
        if not is_exported and (len(conversation) < 2 or conversation[-1]["role"] != "assistant"):
            raise TaskError(
                "a row to imitate needs `messages` that end with the assistant's, `prompt` and `completion`, or `text`"
            )
        return row | {"messages": place_images(conversation, images, folder)}

    def _read(self, row: Task, column: str) -> tuple[Any, Any]:
        """The prompt in a column, and the reply to it, where the layout has a place for one."""
        name = column.strip().lower()
        if name == frameworks.NEMO_GYM:
            return frameworks.nemo_gym(row[column]), None
        if name == frameworks.ALPACA and not self.column:
            return frameworks.alpaca(row)
        if name in frameworks.SHAREGPT and not self.column:
            return frameworks.sharegpt(row[column], split_reply=not self.answered)
        return row[column], None

    def _opening(self, row: Task) -> tuple[str, str | list[Message], Any]:
        """The column that holds the prompt, the prompt, and any reply that was split from it."""
        replied = None
        columns = self.prompt_columns(tuple(row))
        for column in columns:
            if (not row[column] and row[column] != 0) or (isinstance(row[column], str) and row[column].isspace()):
                continue
            value, reply = self._read(row, column)
            if isinstance(value, str):
                if column.lower() != "messages" and not _MESSAGES.match(value):
                    return column, value, reply
                value = _parse_messages(column, value)
            if not isinstance(value, list):
                raise TaskError(f"`{column}` must be text or a list of messages, not {value!r:.60}")
            messages = [_message(message) for message in value]
            if messages and messages[-1]["role"] == "assistant":
                replied = column
            elif messages:
                return column, messages, reply
        if replied:
            raise TaskError(f"`{replied}` ends with an assistant message, so the model would be shown the answer")
        if columns:
            raise TaskError(f"`{columns[0]}` is empty")
        if self.column:
            raise TaskError(f"no column `{self.column}` among {list(row)}")
        raise TaskError(
            f"no prompt among the columns {list(row)}: call one {', '.join(USUAL_COLUMNS)}, "
            "or name it with Source(..., prompt_column=)"
        )

    def _refuse_other_media(self, row: Task) -> None:
        """Refuse video and audio that the model would be shown. An env or an agent may have its own use for them."""
        for column in columns_named(tuple(row), ("videos", "video", "audios", "audio")):
            value = row[column]
            kind = column.strip().lower().removesuffix("s")
            if not value or value == "[]":
                continue
            is_marked = any(f"<{kind}>" in str(row[name]) for name in self.prompt_columns(tuple(row)))
            is_text = isinstance(value, str) and not value.startswith("[")
            is_media = not is_text or (mimetypes.guess_type(value)[0] or "").startswith(("video", "audio"))
            if is_marked or (is_media and (self.needs_prompt or self.answered)):
                raise TaskError(
                    f"`{column}` holds {kind}, but a model can be shown only text and images. "
                    "If the column is only for your tools or reward, rename it"
                )


def _system_prompt(row: Task) -> str | None:
    system = cell(row, "system", "system_prompt")
    return system if isinstance(system, str) and system.strip() else None


def _with_system(row: Task, messages: list[Message]) -> list[Message]:
    """Open the messages with the row's `system`. Many templates allow one system message, so two are joined."""
    system = _system_prompt(row)
    if not system or not messages:
        return messages
    first = messages[0]
    if first["role"] != "system" or not isinstance(first["content"], str):
        return [{"role": "system", "content": system}, *messages]
    if system not in first["content"]:
        first["content"] = f"{system}\n\n{first['content']}"
    return messages


def _as_messages(value: Any, role: str) -> list[Message]:
    if isinstance(value, str):
        value = _parse_messages(role, value) if _MESSAGES.match(value) else [{"role": role, "content": value}]
    if not isinstance(value, list):
        raise TaskError(f"a prompt or completion must be text or a list of messages, not {value!r:.60}")
    return [_message(message) for message in value]


def _set_aside(task: Task, key: str) -> None:
    """Rename a column that is not the prompt, so that it is not taken for it later."""
    if value := task.pop(key):
        task[f"original_{key}"] = value


def _parse_messages(column: str, text: str) -> Any:
    """Parse a conversation that is JSON text, as it must be in a CSV cell."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TaskError(f"`{column}` must hold a list of messages as JSON: {error}") from error


def _message(given: Any) -> Message:
    if not isinstance(given, dict) or given.get("role") not in ROLES:
        raise TaskError(f"a message must be a dict whose `role` is one of {', '.join(ROLES)}, not {given!r:.60}")
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("tool_calls"):
        message.setdefault("content", "")
    if not isinstance(message.get("content"), str | list):
        raise TaskError(f"a message's `content` must be text or a list of parts: {given!r:.60}")
    return message
