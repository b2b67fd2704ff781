"""Images in tasks: reading the forms they come in, and putting a row's image column into its messages."""

import io
import os
import re
from pathlib import Path
from typing import Any

from PIL import Image

from agentrl.errors import TaskError
from agentrl.images import image_source
from agentrl.messages import Message, Task

Part = dict[str, Any]

_URLS = ("data:", "http://", "https://")
_PLACEHOLDER = {"type": "image"}
UNREADABLE = (OSError, SyntaxError, Image.DecompressionBombError)
"""What PIL raises for a bad file."""


class PictureError(TaskError):
    """The row is sound, but its picture is missing or corrupt. That fails the task when it is drawn, not the file."""


def picture_part(picture: Any, folder: Path) -> Part:
    """An `image` part that holds a PIL image or an absolute path, or an `image_url` part."""
    picture = image_source(picture)
    if isinstance(picture, str) and picture.startswith(_URLS):
        return {"type": "image_url", "image_url": {"url": picture}}
    if isinstance(picture, str | os.PathLike):
        path = folder / str(picture).removeprefix("file://")
        if not _is_file(path):
            raise PictureError(f"there is no image file {path!s:.300}")
        return {"type": "image", "image": str(path)}
    if isinstance(picture, bytes):
        try:
            picture = Image.open(io.BytesIO(picture))
        except UNREADABLE as error:
            raise PictureError(f"an image's bytes cannot be read: {error}") from error
    if not isinstance(picture, Image.Image):
        raise TaskError(f"an image must be a path, a URL, bytes or a PIL image, not {picture!r:.60}")
    return {"type": "image", "image": picture}


def decode_pictures(value: Any) -> None:
    """PIL reads only a header at first, so a file that is cut short would fail wherever the task is next copied."""
    if isinstance(value, Image.Image):
        if Image.MAX_IMAGE_PIXELS and value.width * value.height > Image.MAX_IMAGE_PIXELS:
            raise PictureError(f"an image may have at most {Image.MAX_IMAGE_PIXELS:,} pixels, not {value.size}")
        try:
            value.load()
        except UNREADABLE as error:
            raise PictureError(f"an image cannot be read: {error}") from error
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            decode_pictures(item)


def read_picture_column(task: Task, columns: tuple[str, ...], folder: Path) -> list[Part]:
    """The parts for a row's `images` or `image`. The column is left holding the same images, paths and URLs."""
    for column in columns:
        given = task[column]
        pictures = given if isinstance(given, list) else [given]
        if given and any(_is_picture(picture, folder) for picture in pictures):
            parts = [picture_part(picture, folder) for picture in pictures]
            read = [part["image"] if "image" in part else part["image_url"]["url"] for part in parts]
            task[column] = read if isinstance(given, list) else read[0]
            return parts
    return []


def _is_picture(value: Any, folder: Path) -> bool:
    """An `image` column may mean something else, such as the container that an env starts."""
    if not isinstance(value, str):
        return isinstance(value, dict | bytes | os.PathLike | Image.Image)
    suffix = "." + value.rpartition(".")[2].lower()
    return value.startswith(_URLS) or suffix in Image.registered_extensions() or _is_file(folder / value)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on a name that is too long)


def place_pictures(messages: list[Message], pictures: list[Part]) -> list[Message]:
    """Fill TRL's empty image parts or verl's `<image>` marks in order; with neither, open the first user message."""
    slots = _slots(messages)
    if pictures and not slots:
        for message in messages:
            if isinstance(message["content"], str) and "<image>" in message["content"]:
                pieces = filter(None, re.split("(<image>)", message["content"]))
                message["content"] = [_PLACEHOLDER if piece == "<image>" else _text(piece) for piece in pieces]
        slots = _slots(messages)
    if pictures and not slots and (user := next((m for m in messages if m["role"] == "user"), None)):
        content = user["content"]
        user["content"] = [*pictures, *([_text(content)] if isinstance(content, str) else content)]
        return messages
    if len(slots) != len(pictures):
        raise TaskError(f"the messages have places for {len(slots)} images, but the row has {len(pictures)}")
    for (content, index), picture in zip(slots, pictures, strict=True):
        content[index] = picture
    return messages


def _slots(messages: list[Message]) -> list[tuple[list[Part], int]]:
    return [
        (message["content"], index)
        for message in messages
        if isinstance(message["content"], list)
        for index, part in enumerate(message["content"])
        if part == _PLACEHOLDER
    ]


def _text(text: str) -> Part:
    return {"type": "text", "text": text}
