"""The image side of a vision-language model: encoding each image once, and placing it among the tokens."""

import inspect
import threading
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache, cached
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from agentrl.private_apis.torch import tree_leaves
from agentrl.trajectory import Image, PlacedImage

FEATURE_CACHE_BYTES = 512 * 2**20

Features = dict[str, Any]
Encoder = Callable[[Any, Image], Features]


def encode_image(model: Any, image: Image) -> Features:
    inputs = {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in image.inputs.items()
    }
    output = model.base_model.get_image_features(**inputs, return_dict=True)
    found = {name: getattr(output, name, None) for name in ("pooler_output", "deepstack_features")}
    return {name: features for name, features in found.items() if features is not None}


def caching_encoder() -> Encoder:
    """`encode_image` without gradients, with a new cache of the images that were used last."""
    cache: Any = LRUCache(FEATURE_CACHE_BYTES, lambda features: sum(each.nbytes for each in tree_leaves(features)))
    return cached(cache, key=lambda _, image: image.digest, lock=threading.Lock())(torch.no_grad()(encode_image))


def placeholder_ids(config: Any) -> list[int]:
    """Tokens that stand for pixels or sound. A policy must never sample one: nothing would be there to fill it."""
    names = ("image_token_id", "video_token_id", "audio_token_id")
    ids = {getattr(config, name, None) for name in names}
    return sorted(i for i in ids if isinstance(i, int) and 0 <= i < config.get_text_config().vocab_size)


def encoder_inputs(model: Any, images: Sequence[Image], encode: Encoder) -> dict[str, Any]:
    """The forward arguments that fill in these images' placeholders."""
    distinct = {image.digest: image for image in images}
    encoded = {digest: encode(model, image) for digest, image in distinct.items()}
    features = [encoded[image.digest] for image in images]
    output = BaseModelOutputWithPooling(pooler_output=_join([each["pooler_output"] for each in features]))
    if "deepstack_features" in features[0]:
        layers = zip(*(each["deepstack_features"] for each in features), strict=True)
        output["deepstack_features"] = [_join(layer) for layer in layers]
    if "mm_encoder_outputs" in inspect.signature(model.forward).parameters:
        return {"mm_encoder_outputs": {"image": output}}
    if not isinstance(model.base_model.get_image_features, _PassingEncoded):
        model.base_model.get_image_features = _PassingEncoded(model.base_model.get_image_features)
    return {"pixel_values": _EncodedPixels(output)}


class _EncodedPixels:
    """Carries features through a model that takes only pixels, as all do in transformers 5.17."""

    def __init__(self, output: BaseModelOutputWithPooling) -> None:
        self.output = output


class _PassingEncoded:
    """A model's `get_image_features`, made to return such features as they are."""

    def __init__(self, encode: Callable[..., Any]) -> None:
        self._encode = encode

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pixels = args[0] if args else kwargs.get("pixel_values")
        return pixels.output if isinstance(pixels, _EncodedPixels) else self._encode(*args, **kwargs)


def _join(parts: Sequence[Any]) -> Any:
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else list(chain.from_iterable(parts))


def token_positions(model: Any, ids: Sequence[int], images: Sequence[PlacedImage]) -> np.ndarray:
    """`[axis, token]`: a token's depth, or the time, row and column that a multi-axis model gives it."""
    depths = np.arange(len(ids))[None]
    if not hasattr(model.base_model, "get_rope_index"):
        return depths
    if not images:
        return depths.repeat(3, 0)
    row = torch.tensor([ids])
    positions, _ = model.base_model.get_rope_index(
        row,
        mm_token_type_ids=(row == model.config.image_token_id).int(),
        image_grid_thw=torch.cat([placed.image.inputs["image_grid_thw"] for placed in images]),
    )
    return positions[:, 0].numpy()
