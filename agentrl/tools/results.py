"""Turn what a tool or an env returns into message content."""

from typing import Any

import pydantic_core
from PIL.Image import Image

Content = str | list[dict[str, Any]]

MAX_IMAGES = 16


def to_content(value: Any, max_output: int | None = None) -> Content:
    """Text stays as it is, images become parts, and anything else becomes JSON."""
    items = value if isinstance(value, list | tuple) else [value]
    images = sum(isinstance(item, Image) for item in items)
    if not images:
        return _text(value, max_output)
    if images > MAX_IMAGES:
        raise ValueError(f"a result can hold {MAX_IMAGES} images, not {images}")
    share = max_output and max(1, max_output // max(1, len(items) - images))
    # A copy, because a canvas or a frame buffer is drawn on again while the history still shows it.
    return [
        {"type": "image", "image": item.copy()}
        if isinstance(item, Image)
        else {"type": "text", "text": _text(item, share)}
        for item in items
    ]


def _text(value: Any, limit: int | None) -> str:
    text = value if isinstance(value, str) else pydantic_core.to_json(value, fallback=_plain).decode()
    if limit is not None and len(text) > limit:
        head, tail = text[: limit - limit // 2], text[len(text) - limit // 2 :]
        text = f"{head}\n[{len(text) - limit} characters cut]\n{tail}"
    return text.encode(errors="replace").decode()  # tokenizers reject lone surrogates


def _plain(value: Any) -> Any:
    if isinstance(value, Image):
        raise TypeError("return an image by itself or in a flat list, not inside another value")
    return value.tolist() if hasattr(value, "tolist") else str(value)
