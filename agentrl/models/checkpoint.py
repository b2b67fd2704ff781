"""A model's files as they were published, and writing trained tensors under the same names."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from agentrl.models.pretrained import model_skeleton
from agentrl.models.weights import NamedTensors
from agentrl.private_apis.transformers import as_in_checkpoint, loaded_names, published_tensors

logger = logging.getLogger(__name__)

SHARD_BYTES = 4 * 10**9
"""Writing holds this much in host memory."""
_FP8_SCALE = "scale_inv"
_QUANTIZATION_PART = re.compile(rf"[._]({_FP8_SCALE}|scales?|blocks)$")


class PublishedCheckpoint:
    """The files that a model was loaded from. They are mapped, and read only where a tensor is used."""

    def __init__(self, model: Any) -> None:
        self._tensors: dict[str, Tensor] = {}
        try:
            self._tensors = published_tensors(model.name_or_path) if model.name_or_path else {}
        except (OSError, ValueError) as error:  # losing what was trained would be worse
            logger.warning(
                "The export lacks any tensor of %s that training did not load: %s", model.name_or_path, error
            )
        self._is_quantized = any(_is_packed(tensor) for tensor in self._tensors.values())
        # transformers 5.17 would try to pack the weights of a model that it unpacked.
        self._model = model_skeleton(model.name_or_path) if self._is_quantized else model
        self._names: dict[str, list[str]] = defaultdict(list)
        """The published names of each of the model's tensors that was only renamed on loading."""
        self._not_loaded = dict(self._tensors)
        for published, (own, converted) in loaded_names(model, self._tensors).items():
            del self._not_loaded[published]
            if not converted:
                self._names[own].append(published)

    def renamed(self, tensors: Mapping[str, Tensor], changed: Container[str]) -> NamedTensors:
        """Some of the model's tensors, in the checkpoint's layout. A tied weight is stored as often as it was."""
        converted = {}
        stored = {tensor for name, tensor in tensors.items() if name in self._names}
        for name, tensor in tensors.items():
            for published in self._names.get(name, ()):
                original = self._tensors[published]
                yield published, tensor if name in changed or _is_packed(original) else original
            if tensor not in stored:
                converted[name] = tensor
                stored.add(tensor)
        yield from as_in_checkpoint(self._model, converted).items()

    def not_loaded(self) -> NamedTensors:
        """What the model's class has no place for, such as the layers for speculative decoding."""
        for name, tensor in self._not_loaded.items():
            scale = self._tensors.get(f"{name}_{_FP8_SCALE}")
            if self._is_quantized and _QUANTIZATION_PART.search(name):
                continue
            if not _is_packed(tensor):
                yield name, tensor
            elif scale is not None:
                yield name, _dequantized(tensor, scale)
            else:
                logger.warning("The export lacks %s, which is quantized and which training did not load", name)


def published_buffers(model: Any) -> dict[str, Tensor]:
    """What the model's files hold beside its parameters, such as a router's bias. Training never changes these."""
    buffers = dict(model.named_buffers()).keys() & model.state_dict().keys()
    if not buffers:
        return {}
    try:
        tensors = published_tensors(model.name_or_path)
    except OSError as error:  # as when only the ranks' nodes have downloaded them
        logger.warning("Weight updates lack %s and its like, since the files are not here: %s", min(buffers), error)
        return {}
    return {name: tensors[name].clone() for name, (own, _) in loaded_names(model, tensors).items() if own in buffers}


def _is_packed(tensor: Tensor) -> bool:
    return tensor.element_size() == 1 and tensor.dtype != torch.bool and tensor.ndim > 1


def _dequantized(weight: Tensor, scale: Tensor) -> Tensor:
    """An FP8 weight has one scale, or one for each block. A block's side is a power of two; the last may be cut."""
    for axis, blocks in enumerate(scale.shape):
        side = 1 << (-(-weight.shape[axis] // blocks) - 1).bit_length()
        scale = scale.repeat_interleave(side, axis).narrow(axis, 0, weight.shape[axis])
    return (weight.float() * scale.float()).bfloat16()


def write_checkpoint(folder: Path, tensors: NamedTensors, shard_bytes: int = SHARD_BYTES) -> None:
    """Write safetensors files as transformers lays them out, holding one of them in memory at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    drafts: dict[Path, list[str]] = {}
    size = 0
    for shard in _shards(tensors, shard_bytes):
        draft = folder / f"model-{len(drafts)}.part"
        save_file(shard, draft, {"format": "pt"})
        drafts[draft] = list(shard)
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    files: dict[str, str] = {}
    for number, (draft, names) in enumerate(drafts.items(), 1):
        file = f"model-{number:05}-of-{len(drafts):05}.safetensors" if len(drafts) > 1 else "model.safetensors"
        draft.rename(folder / file)
        files |= dict.fromkeys(names, file)
    if len(drafts) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(tensors: NamedTensors, shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            yield shard
            shard = {}
            size = 0
        # A copy, since safetensors refuses tensors that share memory.
        shard[name] = tensor.detach().to("cpu", copy=True).contiguous()
        size += tensor.nbytes
    yield shard
