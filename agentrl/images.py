"""Reading an image from any source, and normalising it to what a model sees."""

import base64
import hashlib
import io
import os
import threading
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import PIL.Image
import PIL.ImageOps
from cachetools import LRUCache, cached

from agentrl.errors import ConfigError, TaskError

MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGE_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Some of Pillow's other decoders start outside programs.


class ImageProcessing(Protocol):
    def inputs(self, url: str) -> "FileInputs": ...


class FileInputs(Mapping[str, Any]):
    """A model's inputs for an image, which `cache` can make again from its file. See `chat/images.py`."""

    cache: ImageProcessing


def image_source(part: Any) -> Any:
    """What an image part holds, in any of the layouts of OpenAI, transformers and datasets. Else the value itself."""
    while isinstance(part, Mapping):
        part = next((part[key] for key in ("bytes", "image_url", "image", "url", "path") if part.get(key)), None)
    return part


def data_url(source: Any, *, allow_paths: bool, allow_urls: bool) -> str:
    """A PIL image, a file's bytes, a path, an http(s) URL or a data URL, as a data URL."""
    if isinstance(source, str) and source.startswith("data:"):
        return source
    with naming_errors(source):
        if isinstance(source, PIL.Image.Image):
            data = png_file(as_rgb(source))
            kind = "image/png"
        else:
            data = source if isinstance(source, bytes) else _read(source, allow_paths, allow_urls)
            image = open_image(data)
            as_rgb(image)  # Fails now, while the error can still name the file.
            kind = PIL.Image.MIME[str(image.format)]
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _appearance(image: PIL.Image.Image) -> tuple[Any, ...]:
    return image.mode, image.size, repr(image.info), hashlib.sha256(image.tobytes()).digest()


@cached(LRUCache(32 * 2**20, len), key=_appearance, lock=threading.Lock())  # a group's episodes show the same image
def png_file(image: PIL.Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


@lru_cache(16)
def plain_data_url(url: str) -> str:
    """Re-encode a data URL as upright RGB, since other decoders treat transparency and rotation differently."""
    data = base64.b64decode(url.partition(",")[2])
    image = open_image(data)
    if image.format in ("PNG", "JPEG") and image.mode == "RGB" and not {"exif", "transparency"} & set(image.info):
        return f"data:{PIL.Image.MIME[image.format]};base64,{base64.b64encode(data).decode()}"
    image = as_rgb(image)
    image.info.clear()
    return data_url(image, allow_paths=False, allow_urls=False)


@contextmanager
def naming_errors(source: Any) -> Iterator[None]:
    """Turn any error into a TaskError that names this image."""
    try:
        yield
    except ConfigError:  # Every image would meet it.
        raise
    except Exception as error:  # Decoders raise many types on a damaged file.
        name = f"{source[:60]}..." if isinstance(source, str) and source.startswith("data:") else f"{source!s:.300}"
        raise TaskError(f"cannot use the image {name}: {error}") from error


def _read(source: Any, allow_paths: bool, allow_urls: bool) -> bytes:
    if not isinstance(source, str | os.PathLike):
        raise ValueError("an image must be a PIL image, a path or a URL")
    is_url = str(source).startswith(("http://", "https://"))
    if not (allow_urls if is_url else allow_paths):
        raise ValueError(f"{'URLs' if is_url else 'paths'} are not allowed here; send a data URL")
    if not is_url and not Path(source).is_file():
        raise ValueError("there is no such file")
    with urllib.request.urlopen(str(source), timeout=30) if is_url else Path(source).open("rb") as stream:
        return stream.read(MAX_IMAGE_BYTES + 1)


def open_image(data: bytes) -> PIL.Image.Image:
    """Read the header of an image file. Raises ValueError for one that is too large, or in no accepted format."""
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"it is larger than {MAX_IMAGE_BYTES // 2**20} MB")
    try:
        return PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except PIL.UnidentifiedImageError:
        raise ValueError(f"it is damaged, or not one of {', '.join(_FORMATS)}") from None


def as_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """An image as the model sees it: upright, opaque, and with 8 bits a channel."""
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise ValueError(f"{image.width} x {image.height} is more than {MAX_IMAGE_PIXELS:,} pixels")
    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = stretched(image)
    if image.mode == "La":  # Pillow converts this to nothing else
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    ground = PIL.Image.new("RGB", image.size, _ground_colour(image))
    ground.paste(image, mask=image)
    return ground


def stretched(image: PIL.Image.Image) -> PIL.Image.Image:
    """Grey of 16 or 32 bits, from black at its lowest value to white at its highest. Pillow would cut it off at 255."""
    values = np.asarray(image, dtype=np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    if low == high:  # one shade: place it in the smallest usual range that holds it
        low, high = 0, next((top for top in (1, 255) if high <= top), 65535)
    shades = np.nan_to_num((values - low) / (high - low)).clip(0, 1)
    grey = PIL.Image.fromarray((shades * 255).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(PIL.Image.fromarray(values != image.info["transparency"]))
    return grey


def _ground_colour(image: PIL.Image.Image) -> str:
    """White, unless that would hide something that is drawn; then black, and grey if both would."""
    drawn = image.convert("L").histogram(mask=image.getchannel("A"))
    stray = sum(drawn) / 1000
    if sum(drawn[-32:]) <= stray:
        return "white"
    return "black" if sum(drawn[:32]) <= stray else "grey"
