"""From a row, as users, verl and TRL lay them out, to a task with `prompt` or `messages`."""

import contextlib
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL.Image import Image

from agentrl.errors import TaskError
from agentrl.messages import ROLES, Message, Task
from agentrl.tasks.pictures import PictureError, picture_part, place_pictures, read_picture_column

PROMPT_COLUMNS = ("messages", "prompt", "question", "problem", "query")


@dataclass(frozen=True, kw_only=True)
class Layout:
    column: str | None
    needs_prompt: bool
    folder: Path
    """Relative image paths start here."""
    answered: bool = False
    """Rows are things to imitate: a conversation with its replies, a prompt with its completion, or a text."""

    def prompt_columns(self, keys: tuple[Any, ...]) -> tuple[str, ...]:
        """The keys that could hold the prompt, best first."""
        return _find_columns(keys, self.column)[0]

    def check(self, row: Any) -> None:
        with contextlib.suppress(PictureError):
            self.to_task(row)

    def to_task(self, row: Any) -> Task:
        if not isinstance(row, dict):
            raise TaskError(f"a task must be a dict, not {type(row).__name__} {row!r:.60}")
        task = dict(row)
        prompt_columns, picture_columns = _find_columns(tuple(row), self.column)
        pictures = read_picture_column(task, picture_columns, self.folder) if picture_columns else []
        if self.answered:
            return self._demonstration(task, prompt_columns, pictures)
        try:
            column, opening = self._opening(row, prompt_columns)
        except TaskError:
            if self.needs_prompt or self.column:
                raise
            return task  # the env decides what these columns mean
        if column != "messages" and "messages" in task:
            _set_aside(task, "messages")
        if isinstance(opening, str):
            if column != "prompt" and "prompt" in task:
                _set_aside(task, "prompt")
            task["prompt"] = opening
            if pictures:
                task["messages"] = place_pictures([{"role": "user", "content": opening}], pictures)
        else:
            if column == "prompt":
                del task["prompt"]
            task["messages"] = place_pictures([self._with_parts(message) for message in opening], pictures)
        return task

    def _demonstration(self, row: Task, prompt_columns: tuple[str, ...], pictures: list[Any]) -> Task:
        def messages(value: Any, role: str) -> list[Message]:
            if isinstance(value, str):
                is_json = value[:1] == "[" and _looks_like_messages(value)
                value = _parse_messages(role, value) if is_json else [{"role": role, "content": value}]
            if not isinstance(value, list):
                raise TaskError(f"a prompt or completion must be text or a list of messages, not {value!r:.60}")
            return [self._with_parts(_message(message)) for message in value]

        lowered = {str(key).strip().lower(): value for key, value in row.items()}
        column = next((column for column in prompt_columns if row[column]), None)
        if column is None and isinstance(lowered.get("text"), str) and lowered["text"]:
            return {"text": lowered["text"]}
        conversation = messages(row[column], "user") if column else []
        if conversation and lowered.get("completion"):
            if conversation[-1]["role"] != "assistant":
                row["first_trained"] = len(conversation)
                conversation += messages(lowered["completion"], "assistant")
            elif str(column).lower() != "messages":
                raise TaskError(f"`{column}` ends with an assistant message, so `completion` cannot follow it")
        is_exported = "stop_reason" in row  # such an episode may end anywhere
        if not is_exported and (len(conversation) < 2 or conversation[-1]["role"] != "assistant"):
            raise TaskError(
                "a row to imitate needs `messages` that end with the assistant's, `prompt` and `completion`, or `text`"
            )
        return row | {"messages": place_pictures(conversation, pictures)}

    def _opening(self, row: dict[str, Any], columns: tuple[str, ...]) -> tuple[str, str | list[Message]]:
        answered = None
        for column in columns:
            value = row[column]
            if not value and value != 0:
                continue
            if isinstance(value, str):
                if value.isspace():
                    continue
                if column.lower() != "messages" and not (value[0] == "[" and _looks_like_messages(value)):
                    return column, value
                value = _parse_messages(column, value)
            if not isinstance(value, list):
                raise TaskError(f"`{column}` must be text or a list of messages, not {value!r:.60}")
            messages = [_message(message) for message in value]
            if messages and messages[-1]["role"] == "assistant":
                answered = column
            elif messages:
                return column, messages
        if answered:
            raise TaskError(f"`{answered}` ends with an assistant message, so the model would be shown the answer")
        if columns:
            raise TaskError(f"`{columns[0]}` is empty")
        if self.column:
            raise TaskError(f"no column `{self.column}` among {list(row)}")
        raise TaskError(
            f"no prompt among the columns {list(row)}: call one {', '.join(PROMPT_COLUMNS)}, "
            "or name it with Source(..., prompt_column=)"
        )

    def _with_parts(self, message: Message) -> Message:
        if isinstance(message["content"], list):
            message["content"] = [self._part(part) for part in message["content"]]
        return message

    def _part(self, part: Any) -> dict[str, Any]:
        if isinstance(part, Image):
            return picture_part(part, self.folder)
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text" and isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
        if kind in ("image", "image_url"):
            picture = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key)), None)
            return {"type": "image"} if picture is None else picture_part(picture, self.folder)
        raise TaskError(f"a message's parts must be text or images, not {part!r:.60}")


@functools.lru_cache(maxsize=256)
def _find_columns(keys: tuple[Any, ...], named: str | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    def matching(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(key for name in names for key in keys if str(key).strip().lower() == name.lower())

    prompts = (named,) if named and named in keys else matching((named,) if named else PROMPT_COLUMNS)
    return prompts, matching(("images", "image"))


def _set_aside(task: Task, key: str) -> None:
    """A column that is not the prompt must not be taken for it later."""
    if value := task.pop(key):
        task[f"original_{key}"] = value


def _looks_like_messages(text: str) -> bool:
    return text[1:40].lstrip().removeprefix("{").lstrip().startswith(('"role"', '"content"', "'role'", "'content'"))


def _parse_messages(column: str, text: str) -> Any:
    """A CSV cell can hold a conversation only as JSON text."""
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
