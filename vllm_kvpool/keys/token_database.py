"""From a request's tokens to the keys of its chunks."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_kvpool.errors import SetupError

# Each key costs a few microseconds to look up and locate, against 90 to copy 4 MiB over PCIe 5.
_TARGET_CHUNK_BYTES = 4 << 20
_MAX_DEFAULT_CHUNK_TOKENS = 256


class Chunk(NamedTuple):
    start: int
    end: int
    key: str


def default_chunk_size(block_size: int, block_bytes: int) -> int:
    """Large enough to move quickly, and small enough that little of a hit is lost to rounding."""
    blocks = min(-(-_TARGET_CHUNK_BYTES // block_bytes), _MAX_DEFAULT_CHUNK_TOKENS // block_size)
    return max(1, blocks) * block_size


@dataclass(frozen=True)
class ChunkedTokenDatabase:
    """Names the chunks of every engine that has this identity, chunk size and prefix."""

    identity: str
    block_size: int
    chunk_size: int
    cache_prefix: str = ""

    def __post_init__(self) -> None:
        if self.chunk_size <= 0 or self.chunk_size % self.block_size:
            nearest = max(1, round(self.chunk_size / self.block_size)) * self.block_size
            raise SetupError(
                f"option chunk_size={self.chunk_size} must be a whole number of "
                f"{self.block_size}-token blocks, such as {nearest}"
            )

    @property
    def namespace(self) -> str:
        # Digested, so that no prefix can imitate another field or lengthen the keys.
        prefix = hashlib.sha256(self.cache_prefix.encode(errors="surrogatepass")).hexdigest()
        return f"kvpool/{prefix[:24]}/{self.identity}/{self.chunk_size}/"

    def process_tokens(self, start: int, end: int, block_hashes: Sequence[bytes]) -> list[Chunk]:
        """The whole chunks that overlap tokens [start, end), as far as `block_hashes` reach.

        A chunk is named by the hash of its last block, which vLLM chains over all tokens before.
        """
        if start < 0:
            raise ValueError(f"start is negative: {start}")
        if start >= end:
            return []
        size, blocks, namespace = (
            self.chunk_size,
            self.chunk_size // self.block_size,
            self.namespace,
        )
        hashes = block_hashes[(start // size + 1) * blocks - 1 : -(-end // size) * blocks : blocks]
        return [
            Chunk(index * size, (index + 1) * size, namespace + block_hash.hex())
            for index, block_hash in enumerate(hashes, start // size)
        ]
