"""Many tensors as a few buffers of bytes, since each transfer has a cost of its own."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from agentrl.engines.vllm.weight_updates import PACK_BYTES

Pack = list[tuple[str, Tensor]]


def packs(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Pack]:
    """A pack ends with the tensor that takes it past `PACK_BYTES`. vLLM's NCCL receiver cuts by the same rule."""
    pack: Pack = []
    size = 0
    for name, tensor in tensors:
        pack.append((name, tensor))
        size += tensor.nbytes
        if size > PACK_BYTES:
            yield pack
            pack = []
            size = 0
    if pack:
        yield pack


def as_bytes(pack: Pack, device: torch.device) -> Tensor:
    return torch.cat([tensor.detach().to(device).contiguous().view(-1).view(torch.uint8) for _, tensor in pack])


def contents(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, list[Any]]:
    """What vLLM must be told, to find these tensors in their bytes."""
    rows = [(name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)) for name, tensor in tensors]
    columns = map(list, zip(*rows, strict=True))
    return dict(zip(("names", "dtype_names", "shapes"), columns, strict=True))
