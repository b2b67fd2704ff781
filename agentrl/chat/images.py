"""Running the model's processor on images, once for each."""

import base64
import hashlib
import pickle
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle
import PIL.Image
from cachetools import LRUCache

from agentrl.images import FileInputs, as_rgb, naming_errors, open_image
from agentrl.trajectory import Image

CACHE_BYTES = 128 * 2**20
SMALL_BYTES = 2**10
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True, kw_only=True)
class Expansion:
    """A processed image, and the ids that the processor puts in its placeholder's place."""

    image: Image
    ids: list[int]

    @property
    def nbytes(self) -> int:
        return len(self.image.url) + sum(tensor.nbytes for tensor in self.image.inputs.values())


class ProcessedInputs(FileInputs):
    """What the processor gives for an image. It holds only the file, and gets large tensors from the cache."""

    cache: "ImageCache"

    def __init__(self, cache: "ImageCache", url: str) -> None:
        self.cache = cache
        self._url = url
        self._sent: dict[str, Any] = {}

    @cached_property
    def outline(self) -> Expansion:
        """The expansion, with None for each large tensor."""
        whole = self.cache.expand(self._url)
        small: dict[str, Any] = {
            name: tensor if tensor.nbytes <= SMALL_BYTES else None for name, tensor in whole.image.inputs.items()
        }
        return replace(whole, image=replace(whole.image, inputs=small))

    def __getitem__(self, name: str) -> Any:
        small = self.outline.image.inputs[name]
        return self.cache.expand(self._url).image.inputs[name] if small is None else small

    def __iter__(self) -> Iterator[str]:
        return iter(self.outline.image.inputs)

    def __len__(self) -> int:
        return len(self.outline.image.inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the tensors. They are kept from then on, since each later turn sends them again."""
        self._sent = self._sent or dict(self)
        return dict, (self._sent,)


class ImageCache:
    """Runs the processor once per distinct image, and keeps the latest `CACHE_BYTES` of results. Thread-safe."""

    def __init__(self, processor: Any) -> None:
        self.placeholder = str(processor.image_token)
        self._processor = processor
        # An image that is larger than the whole cache is kept too, alone.
        self._expansions = LRUCache[str, Expansion](CACHE_BYTES, lambda each: min(each.nbytes, CACHE_BYTES))
        self._in_use = WeakValueDictionary[str, ProcessedInputs]()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._pickled_processor,)

    @cached_property
    def _pickled_processor(self) -> bytes:
        return cloudpickle.dumps(self._processor)

    def inputs(self, url: str) -> ProcessedInputs:
        """An image's inputs, which are computed when they are first read. All who show the image share them."""
        return self._in_use.setdefault(url, ProcessedInputs(self, url))

    def light(self, url: str) -> Expansion:
        """Like `expand`, for keeping: the result holds no large tensor."""
        inputs = self.inputs(url)
        return replace(inputs.outline, image=replace(inputs.outline.image, inputs=inputs))

    def expand(self, url: str) -> Expansion:
        with naming_errors(url), self._lock:
            image = as_rgb(open_image(base64.b64decode(url.partition(",")[2])))
            digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:32]
            if digest not in self._expansions:
                self._expansions[digest] = self._process(image, digest, url)
            return self._expansions[digest]

    def _process(self, image: PIL.Image.Image, digest: str, url: str) -> Expansion:
        output = self._processor(
            text=[self.placeholder], images=[[image]], add_special_tokens=False, return_tensors="pt"
        )
        inputs = {key: value for key, value in output.items() if key not in _TEXT_INPUTS}
        return Expansion(image=Image(digest=digest, inputs=inputs, url=url), ids=output["input_ids"][0].tolist())


@lru_cache(1)
def _unpickled(processor: bytes) -> ImageCache:
    """A rank is sent the cache with each batch, and builds it once."""
    return ImageCache(pickle.loads(processor))
