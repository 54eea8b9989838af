"""A chunk as it is stored: the layers in order, then a trailer that vouches for them."""

import ctypes
import hashlib
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_kvpool import device
from vllm_kvpool.device import Copy, Words
from vllm_kvpool.errors import SetupError
from vllm_kvpool.jobs import Span
from vllm_kvpool.pool.memory import slots_under
from vllm_kvpool.worker.layout import PageLayout, prepare_value
from vllm_kvpool.worker.token_slots import Slots

VERSION = 1
RAW = 0
"""The one encoding of the payload so far."""
STAGING_BYTES = 256 << 20
# The payload's bytes, the layers, the encoding, a magic word and the version.
_FOOTER = struct.Struct("<QII6sH")
_OBJECT_ALIGNMENT = 4096
_NO_BLOCK = np.iinfo(np.int64).min

type Blocks = NDArray[np.int64]
"""Block ids, as [chunk, block]."""


class Trailers(NamedTuple):
    """What some objects say of themselves."""

    sums: Words
    """[chunk, layer]"""
    fit: NDArray[np.bool_]
    """Whether the footer is this format's."""


class ChunkFormat:
    """Plans copies, with a run for each chunk and layer."""

    def __init__(self, layout: PageLayout, chunk_size: int, slots: Sequence[Slots] = ()) -> None:
        self._token_slots = slots
        self.chunk_size = chunk_size
        self.block_size = layout.block_size
        self._layout = layout
        self._blocks = chunk_size // layout.block_size
        self.payload_bytes = self._blocks * layout.block_bytes
        self.layers = layout.layers
        layers = len(self.layers)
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

        pages_per_layer = np.array(layout.pages_per_layer)
        first_pages = pages_per_layer.cumsum() - pages_per_layer
        numbers = np.arange(self._blocks * len(layout.sizes)).reshape(self._blocks, -1)
        self._payload_order = np.hstack([x.ravel() for x in np.hsplit(numbers, first_pages[1:])])
        runs = self._runs = np.zeros((layers, device.COLUMNS), np.uint64)
        runs[:, device.FIRST_PAGE] = self._blocks * first_pages
        runs[:, device.PAGE_COUNT] = self._blocks * pages_per_layer
        runs[:, device.PAGE_BYTES] = layout.sizes[first_pages]
        self._layer_bytes = runs[:, device.PAGE_COUNT] * runs[:, device.PAGE_BYTES]
        runs[:, device.HOST] = self._layer_bytes.cumsum() - self._layer_bytes
        runs[:, device.SALT] = runs[:, device.HOST] // 8 * np.uint64(device.STEP)
        self.copy_words = runs.size + numbers.size
        """What each chunk adds to a `Copy`."""

    def blocks(self, spans: Sequence[Span]) -> Blocks:
        """Of all the spans' chunks. A chunk's blocks outside its span are not copied."""
        blocks = np.full(sum(len(span.keys) for span in spans) * self._blocks, _NO_BLOCK)
        first = 0
        for span in spans:
            start = first + span.start % self.chunk_size // self.block_size
            count = -((span.start - span.end) // self.block_size)
            blocks[start : start + count] = np.fromiter(span.block_ids, np.int64, count)
            first += len(span.keys) * self._blocks
        return blocks.reshape(-1, self._blocks)

    def _pages(self, blocks: Blocks) -> Words:
        """[chunk, page], in the payload's order."""
        is_outside = blocks.ravel() == _NO_BLOCK
        table = np.where(is_outside, 0, blocks.ravel())
        addresses, _ = prepare_value(self._layout, 0, len(table) * self.block_size, table)
        addresses[is_outside] = 0
        return addresses.reshape(len(blocks), -1).take(self._payload_order, axis=1)

    def addresses(self, staging_address: int, slots: Sequence[int]) -> Words:
        return staging_address + np.array(slots, np.uint64) * self.object_bytes

    def free_slots(
        self, staging_bytes: int, parts: int, busy: Iterable[tuple[int, int]]
    ) -> list[int]:
        """At most one such part of staging. `busy` has each object's offset and size there."""
        taken = {slot for each in busy for slot in slots_under(*each, self.object_bytes)}
        count = staging_bytes // self.object_bytes
        return [slot for slot in range(count) if slot not in taken][: max(1, count // parts)]

    def plan_load(self, keys: Sequence[str], objects: Words, blocks: Blocks, sums: Words) -> Copy:
        copy = self._plan(device.LOAD, keys, objects, blocks)
        copy.runs[:, device.SUM] = sums.ravel()
        return copy

    def plan_save(self, keys: Sequence[str], objects: Words, blocks: Blocks) -> Copy:
        return self._plan(device.SAVE, keys, objects, blocks)

    def plan_sum(self, keys: Sequence[str], objects: Words) -> Copy:
        nowhere = np.full((len(keys), self._blocks), _NO_BLOCK)
        return self._plan(device.LOAD, keys, objects, nowhere)

    def _plan(self, mode: int, keys: Sequence[str], objects: Words, blocks: Blocks) -> Copy:
        digests = b"".join(hashlib.sha256(key.encode()).digest()[:8] for key in keys)
        in_order = self._pages(blocks)
        by_chunk = np.zeros((len(keys), 1, device.COLUMNS), np.uint64)
        by_chunk[:, 0, device.HOST] = objects
        by_chunk[:, 0, device.FIRST_PAGE] = np.arange(0, in_order.size, in_order.shape[1])
        by_chunk[:, 0, device.SALT] = np.frombuffer(digests, np.uint64)
        by_chunk[:, 0, device.MODE] = mode
        return Copy((by_chunk + self._runs).reshape(-1, device.COLUMNS), in_order.ravel())

    def blank(self, address: int, tokens: int) -> None:
        """Zero all of an object but its first tokens. The rest may be another request's KV."""
        payload = np.asarray((ctypes.c_uint8 * self.payload_bytes).from_address(address))
        whole_blocks, rest = divmod(tokens, self.block_size)
        start = 0
        for index, size in enumerate(self._layer_bytes.tolist()):
            blocks = payload[start : start + size].reshape(self._blocks, -1)
            blocks[whole_blocks + bool(rest) :] = 0
            if rest:
                blocks[whole_blocks] *= self._token_slots[index] < rest
            start += blocks.size

    def seal(self, objects: Words, sums: Words) -> None:
        padded_bytes = self.object_bytes - self.payload_bytes
        for address, by_layer in zip(objects.tolist(), sums.reshape(len(objects), -1), strict=True):
            padded = (by_layer.tobytes() + self._footer).rjust(padded_bytes, b"\0")
            ctypes.memmove(address + self.payload_bytes, padded, padded_bytes)

    def read_trailers(self, objects: Words) -> Trailers:
        addresses = (objects + np.uint64(self.object_bytes - self._trailer_bytes)).tolist()
        stored = [ctypes.string_at(address, self._trailer_bytes) for address in addresses]
        words = np.frombuffer(b"".join(stored), np.uint64).reshape(len(stored), -1)
        fit = np.array([each.endswith(self._footer) for each in stored])
        return Trailers(words[:, : len(self.layers)], fit)

    def verify(self, trailers: Trailers, sums: Words) -> NDArray[np.bool_]:
        """Whether the words that were copied are the ones that were saved under each key."""
        agree = sums.reshape(trailers.sums.shape) == trailers.sums
        return np.asarray(trailers.fit & agree.all(axis=1))
