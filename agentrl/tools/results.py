"""Turn what a tool or an env returns into message content."""

from pathlib import Path
from typing import Any

import pydantic_core
from PIL.Image import Image

Content = str | list[dict[str, Any]]

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")
MAX_IMAGES = 16


def to_content(value: Any, max_output: int | None = None) -> Content:
    """Text stays as it is, images become parts, and anything else becomes JSON."""
    items = value if isinstance(value, list | tuple) else [value]
    images = [_image_part(item) for item in items]
    count = sum(map(bool, images))
    if not count:
        return _text(value, max_output)
    if count > MAX_IMAGES:
        raise ValueError(f"a result can hold {MAX_IMAGES} images, not {count}")
    share = max_output and max(1, max_output // max(1, len(items) - count))
    texts = (item.get("text") if isinstance(item, dict) and item.get("type") == "text" else item for item in items)
    return [image or {"type": "text", "text": _text(text, share)} for image, text in zip(images, texts, strict=True)]


def _image_part(item: Any) -> dict[str, Any] | None:
    """The message part for an image, or None for any other item."""
    if isinstance(item, dict) and item.get("type") in ("image", "image_url") and item["type"] in item:
        item = item[item["type"]]
        item = item.get("url") if isinstance(item, dict) else item
        if isinstance(item, str) and item.startswith("data:"):
            return {"type": "image_url", "image_url": {"url": item}}
        # Other text could have come from the model, and must not make us read a file or fetch a URL.
        if not isinstance(item, Image | Path):
            raise TypeError("an image part in a result needs a data URL, a PIL image or a pathlib.Path")
    elif not (isinstance(item, Image) or (isinstance(item, Path) and item.suffix.lower() in IMAGE_SUFFIXES)):
        return None
    # A copy, because a canvas or a frame buffer is drawn on again while the history still shows it.
    return {"type": "image", "image": item.copy() if isinstance(item, Image) else str(item)}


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
