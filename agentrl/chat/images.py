"""Running the model's processor on images, once for each."""

import base64
import hashlib
import threading
from dataclasses import dataclass
from typing import Any

import PIL.Image
from cachetools import LRUCache

from agentrl.images import as_rgb, naming_errors, open_image
from agentrl.trajectory import Image

CACHE_BYTES = 512 * 2**20
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True, kw_only=True)
class Expansion:
    """A processed image, and the ids that the processor puts in its placeholder's place."""

    image: Image
    ids: list[int]

    @property
    def nbytes(self) -> int:
        return len(self.image.url) + sum(tensor.nbytes for tensor in self.image.inputs.values())


class ImageCache:
    """Runs the processor once per distinct image, and keeps the latest `CACHE_BYTES` of results. Thread-safe."""

    def __init__(self, processor: Any) -> None:
        self.placeholder = str(processor.image_token)
        self._processor = processor
        # An image that is larger than the whole cache is kept too, alone.
        self._expansions = LRUCache[str, Expansion](CACHE_BYTES, lambda each: min(each.nbytes, CACHE_BYTES))
        self._lock = threading.Lock()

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
