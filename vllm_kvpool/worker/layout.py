"""Where a block's bytes lie in the KV cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from vllm_kvpool.device import ALIGNMENT, Words
from vllm_kvpool.errors import SetupError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class PageLayout:
    """A block is a list of pages, each a gap-free run of bytes, in layer order.

    A layer has one page, or several when its kernel splits blocks and pads the pieces.
    """

    block_size: int
    num_blocks: int
    layers: tuple[str, ...]
    first_addresses: Words
    block_strides: Words
    sizes: Words
    pages_per_layer: tuple[int, ...]
    byte_orders: tuple[str, ...]
    """For each layer, what says how its values are arranged within a page."""

    @classmethod
    def from_tensors(
        cls, layers: Mapping[str, "torch.Tensor"], num_blocks: int, block_size: int
    ) -> Self:
        """Read the layout from the strides of vLLM's views, whose first dimension is blocks."""
        pages: list[tuple[int, int, int]] = []
        pages_per_layer, byte_orders = [], []
        for name, view in layers.items():
            splits, uneven = divmod(view.shape[0], num_blocks)
            piece = view[0]
            by_stride = sorted(range(piece.dim()), key=piece.stride, reverse=True)
            order = [dimension for dimension in by_stride if piece.shape[dimension] > 1]
            if uneven or not piece.permute(by_stride).is_contiguous():
                raise SetupError(
                    f"KVPoolConnector does not support the KV cache layout of {name}, whose "
                    "pages are not contiguous; set VLLM_KV_CACHE_LAYOUT=LBHNC"
                )
            address, size = view.data_ptr(), piece.nbytes
            step = view.stride(0) * view.element_size()
            if address % ALIGNMENT or size % ALIGNMENT or step % ALIGNMENT:
                raise SetupError(f"the pages of {name} are not aligned to {ALIGNMENT} bytes")
            count = 1 if step == size else splits
            pages += [
                (address + index * step, splits * step, size * splits // count)
                for index in range(count)
            ]
            pages_per_layer.append(count)
            byte_orders.append(f"{splits} x {tuple(piece.shape)} {piece.dtype} {order}")
        addresses, strides, sizes = np.array(pages, np.uint64).T.copy()
        return cls(
            block_size,
            num_blocks,
            tuple(layers),
            addresses,
            strides,
            sizes,
            tuple(pages_per_layer),
            tuple(byte_orders),
        )

    @property
    def block_bytes(self) -> int:
        return int(self.sizes.sum())


class Pages(NamedTuple):
    """Both arrays have a row for each block and a column for each of its pages."""

    addresses: Words
    sizes: Words


def prepare_value(
    layout: PageLayout, start: int, end: int, block_ids: Sequence[int] | NDArray[np.int64]
) -> Pages:
    """The pages that hold tokens [start, end) of a request with the block table `block_ids`."""
    first, last = start // layout.block_size, -(-end // layout.block_size)
    if not 0 <= start <= end or last > len(block_ids):
        raise ValueError(f"tokens [{start}, {end}) are outside a table of {len(block_ids)} blocks")
    blocks = np.array(block_ids[first:last] if start < end else (), np.int64)
    # A stray address would end the CUDA context.
    if np.any((blocks < 0) | (blocks >= layout.num_blocks)):
        raise ValueError(f"a block id is outside the cache of {layout.num_blocks} blocks")
    addresses = layout.first_addresses + blocks.astype(np.uint64)[:, None] * layout.block_strides
    return Pages(addresses, np.broadcast_to(layout.sizes, addresses.shape))
