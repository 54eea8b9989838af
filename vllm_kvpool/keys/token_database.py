"""From a request's tokens to the keys of its chunks."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_kvpool.errors import SetupError

KEY_ROOT = "kvpool/"
# Each key costs a few microseconds to look up and locate, against 90 to copy 4 MiB over PCIe 5.
_TARGET_CHUNK_BYTES = 4 << 20
_MAX_DEFAULT_CHUNK_TOKENS = 256


class Chunk(NamedTuple):
    start: int
    end: int
    key: str


class Tail(NamedTuple):
    """The end of a prompt's last, partial chunk, and a hash of all tokens up to there."""

    end: int
    hash: bytes


def key_prefix(cache_prefix: str) -> str:
    """Digested, so that no `cache_prefix` can imitate another field or lengthen the keys."""
    digest = hashlib.sha256(cache_prefix.encode(errors="surrogatepass")).hexdigest()
    return f"{KEY_ROOT}{digest[:24]}/"


def object_key(chunk_key: str, shard: str) -> str:
    return f"{chunk_key}/{shard}"


def default_chunk_size(block_size: int, block_bytes: int) -> int:
    """Large enough to move quickly, and small enough that little of a hit is lost to rounding."""
    blocks = min(-(-_TARGET_CHUNK_BYTES // block_bytes), _MAX_DEFAULT_CHUNK_TOKENS // block_size)
    return max(1, blocks) * block_size


def check_chunk_size(chunk_size: int, block_size: int) -> None:
    if chunk_size <= 0 or chunk_size % block_size:
        nearest = max(1, round(chunk_size / block_size)) * block_size
        raise SetupError(
            f"option chunk_size={chunk_size} must be a whole number of "
            f"{block_size}-token blocks, such as {nearest}"
        )


@dataclass(frozen=True)
class ChunkedTokenDatabase:
    """Names the chunks of every engine that has this identity, chunk size and prefix."""

    identity: str
    block_size: int
    """The tokens between one of vLLM's hashes and the next."""
    chunk_size: int
    cache_prefix: str = ""

    def __post_init__(self) -> None:
        check_chunk_size(self.chunk_size, self.block_size)

    @property
    def namespace(self) -> str:
        return f"{key_prefix(self.cache_prefix)}{self.identity}/{self.chunk_size}/"

    def process_tokens(
        self, start: int, end: int, block_hashes: Sequence[bytes], tail: Tail | None = None
    ) -> list[Chunk]:
        """The whole chunks that overlap tokens [start, end), as far as `block_hashes` reach.

        A chunk is named by the hash of its last block, which vLLM chains over all tokens before.
        Given a `tail`, a range that ends within it ends with that partial chunk.
        """
        if start < 0:
            raise ValueError(f"start is negative: {start}")
        if start >= end:
            return []
        size, namespace = self.chunk_size, self.namespace
        if tail and (tail_start := tail.end - tail.end % size) < end <= tail.end:
            last = Chunk(tail_start, tail.end, f"{namespace}{tail.hash.hex()}/{tail.end}")
            return [*self.process_tokens(start, tail_start, block_hashes), last]
        blocks = size // self.block_size
        hashes = block_hashes[(start // size + 1) * blocks - 1 : -(-end // size) * blocks : blocks]
        return [
            Chunk(index * size, (index + 1) * size, namespace + block_hash.hex())
            for index, block_hash in enumerate(hashes, start // size)
        ]
