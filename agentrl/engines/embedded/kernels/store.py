"""The cache's pages, written and read by the kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from agentrl.engines.embedded.bag_attention import BagStore, Paged
from agentrl.engines.embedded.kernels.attention import PagedAttention, write
from agentrl.engines.embedded.kernels.lanes import LANES
from agentrl.engines.embedded.pages import PageStore, PathPiece
from agentrl.models.attention import Kernel


class KernelStore(BagStore):
    """One kernel serves prompts and replies alike."""

    @staticmethod
    def suits(sample: PageStore, page_size: int) -> bool:
        """Whether pages and heads are whole numbers of vectors. `sample` is from `measured`."""
        dims = [size for keys, values in sample.layers for size in (keys.shape[2], values.shape[3])]
        return not any(size % LANES for size in (page_size, *dims))

    def attention(self, decoding: Sequence[PathPiece], prompts: Sequence[PathPiece], window: int | None) -> Kernel:
        kernel = PagedAttention([*decoding, *prompts], window)

        def attend(query: Tensor, keys: Paged, values: Paged, scale: float, **extras: Any) -> Tensor:
            return kernel(query, keys.stored, values.stored, scale, **extras)

        return attend

    def _put(self, keys: Paged, values: Paged, slots: Tensor, key: Tensor, value: Tensor) -> None:
        write(keys.stored, values.stored, slots, key, value)
