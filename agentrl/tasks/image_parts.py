"""Images in tasks: reading the forms they come in, and putting a row's image column into its messages."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from agentrl.errors import TaskError
from agentrl.images import image_source
from agentrl.messages import Message, Task
from agentrl.tasks.values import UNREADABLE, columns_named

Part = dict[str, Any]

_URLS = ("data:", "http://", "https://")
_PLACEHOLDER = {"type": "image"}


class ImageError(TaskError):
    """The row is sound, but its image is missing or corrupt. That fails the task when it is drawn, not the file."""


@contextmanager
def decoding(problem: str = "an image cannot be read") -> Iterator[None]:
    try:
        yield
    except UNREADABLE as error:
        raise ImageError(f"{problem}: {error}") from error


def _read_part(part: Any, folder: Path) -> Part:
    """A part of a message's content, from the form that OpenAI's APIs or transformers give it."""
    if isinstance(part, Image.Image):
        return _image_part(part, folder)
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
        return _text(part["text"])
    if kind in ("image", "image_url", "input_image"):
        image = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key)), None)
        return dict(_PLACEHOLDER) if image is None else _image_part(image, folder)
    raise TaskError(f"a message's parts must be text or images, not {part!r:.60}")


def _image_part(image: Any, folder: Path) -> Part:
    """An `image` part that holds a PIL image or an absolute path, or an `image_url` part."""
    image = image_source(image)
    if isinstance(image, str) and image.startswith(_URLS):
        return {"type": "image_url", "image_url": {"url": image}}
    if isinstance(image, str | os.PathLike):
        path = folder / str(image).removeprefix("file://")
        if not _is_file(path):
            raise ImageError(f"there is no image file {path!s:.300}")
        return {"type": "image", "image": str(path)}
    if isinstance(image, bytes):
        with decoding("an image's bytes cannot be read"):
            image = Image.open(io.BytesIO(image))
    if not isinstance(image, Image.Image):
        raise TaskError(f"an image must be a path, a URL, bytes or a PIL image, not {image!r:.60}")
    return {"type": "image", "image": image}


def decode_images(value: Any) -> None:
    """Decode a task's images. PIL is lazy, so a file that is cut short would fail wherever the task is next copied."""
    if isinstance(value, Image.Image):
        if Image.MAX_IMAGE_PIXELS and value.width * value.height > Image.MAX_IMAGE_PIXELS:
            raise ImageError(f"an image may have at most {Image.MAX_IMAGE_PIXELS:,} pixels, not {value.size}")
        with decoding():
            value.load()
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            decode_images(item)


def read_image_column(task: Task, folder: Path) -> list[Part]:
    """The parts for a row's `images` or `image`. The column is left holding the same images, paths and URLs."""
    for column in columns_named(tuple(task), ("images", "image")):
        given = task[column]
        images = given if isinstance(given, list) else [given]
        if given and any(_is_image(image, folder) for image in images):
            parts = [_image_part(image, folder) for image in images]
            read = [part["image"] if "image" in part else part["image_url"]["url"] for part in parts]
            task[column] = read if isinstance(given, list) else read[0]
            return parts
    return []


def _is_image(value: Any, folder: Path) -> bool:
    """Whether a cell holds an image. An `image` column may also name the container that an env starts."""
    if not isinstance(value, str):
        return isinstance(value, dict | bytes | os.PathLike | Image.Image)
    suffix = "." + value.rpartition(".")[2].lower()
    return value.startswith(_URLS) or suffix in Image.registered_extensions() or _is_file(folder / value)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on a name that is too long)


def place_images(messages: list[Message], images: list[Part], folder: Path) -> list[Message]:
    """Fill TRL's empty image parts or verl's `<image>` marks in order; with neither, open the first user message."""
    for message in messages:
        if isinstance(message["content"], list):
            message["content"] = [_read_part(part, folder) for part in message["content"]]
    slots = _slots(messages)
    if images and not slots:
        for message in messages:
            if isinstance(message["content"], str) and "<image>" in message["content"]:
                pieces = filter(None, re.split("(<image>)", message["content"]))
                message["content"] = [_PLACEHOLDER if piece == "<image>" else _text(piece) for piece in pieces]
        slots = _slots(messages)
    if images and not slots and (user := next((m for m in messages if m["role"] == "user"), None)):
        content = user["content"]
        user["content"] = [*images, *([_text(content)] if isinstance(content, str) else content)]
        return messages
    if len(slots) != len(images):
        raise TaskError(f"the messages have places for {len(slots)} images, but the row has {len(images)}")
    for (content, index), image in zip(slots, images, strict=True):
        content[index] = image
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
