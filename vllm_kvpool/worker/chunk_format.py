"""A chunk as it is stored: the layers in order, then a trailer that vouches for them."""

import ctypes
import hashlib
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vllm_kvpool import device
from vllm_kvpool.device import Words
from vllm_kvpool.errors import SetupError
from vllm_kvpool.jobs import Span
from vllm_kvpool.worker.layout import PageLayout, prepare_value
from vllm_kvpool.worker.token_slots import Slots

VERSION = 1
RAW = 0
"""The one encoding of the payload so far."""
STAGING_BYTES = 256 << 20
# The payload's bytes, the layers, the encoding, a magic word and the version.
_FOOTER = struct.Struct("<QII6sH")
_OBJECT_ALIGNMENT = 4096


class ChunkFormat:
    """Plans copies between pages and objects. Arrays of pages are [chunk, block, page]."""

    def __init__(self, layout: PageLayout, chunk_size: int, slots: Sequence[Slots] = ()) -> None:
        self._token_slots = slots
        self.chunk_size = chunk_size
        self.block_size = layout.block_size
        self._layout = layout
        self._blocks = chunk_size // layout.block_size
        self.payload_bytes = self._blocks * layout.block_bytes
        layers = len(layout.pages_per_layer)
        self._footer = _FOOTER.pack(self.payload_bytes, layers, RAW, b"KVPOOL", VERSION)
        self._trailer_bytes = 8 * layers + _FOOTER.size
        unpadded = self.payload_bytes + self._trailer_bytes
        self.object_bytes = unpadded + -unpadded % _OBJECT_ALIGNMENT
        self.batch_chunks = STAGING_BYTES // self.object_bytes
        if self.batch_chunks == 0:
            raise SetupError(
                f"chunks of {chunk_size} tokens take {self.object_bytes >> 20} MiB, and must be "
                f"smaller than {STAGING_BYTES >> 20} MiB; lower chunk_size or the block size"
            )
        self.largest_page = int(layout.sizes.max())
        self.batch_pages = self.batch_chunks * self._blocks * len(layout.sizes)

        self._first_pages = np.cumsum([0, *layout.pages_per_layer[:-1]])
        self._layer_bytes: list[int] = np.add.reduceat(layout.sizes, self._first_pages).tolist()
        offsets, layer_start = [], 0
        for sizes in np.split(layout.sizes, self._first_pages[1:]):
            in_order = np.tile(sizes, self._blocks)
            offsets.append((layer_start + in_order.cumsum() - in_order).reshape(self._blocks, -1))
            layer_start += int(in_order.sum())
        self._offsets: Words = np.hstack(offsets)
        self._salts = self._offsets // 8 * np.uint64(device.STEP)

    def pages(self, spans: Sequence[Span]) -> Words:
        """The page addresses of all the spans' chunks; 0 for a block outside its span."""
        chunks = sum(len(span.keys) for span in spans)
        pages = np.zeros((chunks, *self._offsets.shape), np.uint64)
        blocks, first = pages.reshape(-1, pages.shape[-1]), 0
        for span in spans:
            addresses, _ = prepare_value(self._layout, 0, span.end - span.start, span.block_ids)
            skipped = span.start % self.chunk_size // self.block_size
            blocks[first + skipped : first + skipped + len(addresses)] = addresses
            first += len(span.keys) * self._blocks
        return pages

    def slots(self, staging_address: int, count: int) -> Words:
        return staging_address + np.arange(count, dtype=np.uint64) * self.object_bytes

    def plan_load(self, keys: Sequence[str], objects: Words, pages: Words) -> Words:
        return self._plan(keys, objects[:, None, None] + self._offsets, pages)

    def plan_save(self, keys: Sequence[str], objects: Words, pages: Words) -> Words:
        table = self._plan(keys, pages, objects[:, None, None] + self._offsets)
        table[table[:, device.SOURCE] == 0, device.SIZE] = 0  # Past the end of a partial chunk.
        return table

    def plan_sum(self, keys: Sequence[str], objects: Words) -> Words:
        return self.plan_load(keys, objects, np.zeros(1, np.uint64))

    def plan_zeroing(self, zeros_address: int, pages: Words) -> Words:
        return self._plan([""] * len(pages), np.full_like(pages, zeros_address), pages)

    def blank(self, address: int, tokens: int) -> None:
        """Zero all of an object but its first tokens. The rest may be another request's KV."""
        payload = np.asarray((ctypes.c_uint8 * self.payload_bytes).from_address(address))
        whole_blocks, rest = divmod(tokens, self.block_size)
        start = 0
        for index, size in enumerate(self._layer_bytes):
            blocks = payload[start : start + self._blocks * size].reshape(self._blocks, size)
            blocks[whole_blocks + bool(rest) :] = 0
            if rest:
                blocks[whole_blocks] *= self._token_slots[index] < rest
            start += blocks.size

    def _plan(self, keys: Sequence[str], sources: Words, targets: Words) -> Words:
        digests = b"".join(hashlib.sha256(key.encode()).digest()[:8] for key in keys)
        table = np.empty((*sources.shape, device.COLUMNS), np.uint64)
        table[..., device.SOURCE] = sources
        table[..., device.TARGET] = targets
        table[..., device.SIZE] = self._layout.sizes
        table[..., device.SALT] = np.frombuffer(digests, np.uint64)[:, None, None] + self._salts
        return table.reshape(-1, device.COLUMNS)

    def _trailers(self, page_sums: Words) -> list[bytes]:
        by_page = page_sums.reshape(-1, *self._offsets.shape).sum(axis=1)
        by_layer = np.add.reduceat(by_page, self._first_pages, axis=1)
        return [row.tobytes() + self._footer for row in by_layer]

    def seal(self, objects: Words, page_sums: Words) -> None:
        padded_bytes = self.object_bytes - self.payload_bytes
        for address, trailer in zip(objects.tolist(), self._trailers(page_sums), strict=True):
            padded = trailer.rjust(padded_bytes, b"\0")
            ctypes.memmove(address + self.payload_bytes, padded, padded_bytes)

    def verify(self, objects: Words, page_sums: Words) -> NDArray[np.bool_]:
        """Whether the words that were copied are the ones that were saved under each key."""
        trailers_at = (objects + np.uint64(self.object_bytes - self._trailer_bytes)).tolist()
        stored = [ctypes.string_at(address, self._trailer_bytes) for address in trailers_at]
        return np.array(list(map(bytes.__eq__, stored, self._trailers(page_sums))), bool)
