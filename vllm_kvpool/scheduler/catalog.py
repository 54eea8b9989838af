"""How this engine's KV is cut into chunks and named, as its workers and vLLM's managers have it."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

from vllm.config import VllmConfig

from vllm_kvpool import compat
from vllm_kvpool.compat.cache_groups import CacheGroup, Reach
from vllm_kvpool.jobs import WorkerState
from vllm_kvpool.keys import Chunk, ChunkedTokenDatabase, Tail
from vllm_kvpool.keys.identity import combine
from vllm_kvpool.keys.token_database import object_key

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager


def floor(tokens: int, unit: int) -> int:
    return tokens - tokens % unit


@dataclass(frozen=True)
class Group:
    index: int
    reach: Reach | None
    block_size: int
    database: ChunkedTokenDatabase
    shards: list[str]
    skipped_tokens: Callable[[int], int]
    """vLLM's own rule for how much a request that resumes at a token can do without."""

    def first_needed(self, resume_at: int) -> int:
        return floor(self.skipped_tokens(resume_at), self.block_size)

    def object_keys(self, chunks: Sequence[Chunk]) -> list[str]:
        return [object_key(chunk.key, shard) for chunk in chunks for shard in self.shards]


@dataclass(frozen=True)
class Catalog:
    groups: list[Group]
    hash_size: int
    lookahead: compat.Lookahead
    fewest_computed: int
    has_partial_blocks: bool

    @classmethod
    def of(
        cls,
        config: VllmConfig,
        cache: Sequence[CacheGroup],
        manager: "KVCacheManager",
        cache_prefix: str,
        workers: Collection[WorkerState],
    ) -> Self:
        identity = combine({str(worker.identity) for worker in workers})
        (chunk_sizes,) = {worker.storage.chunk_sizes for worker in workers}
        hash_size = manager.block_pool.hash_block_size
        groups = [
            Group(
                index,
                group.reach,
                group.block_size,
                ChunkedTokenDatabase(identity, hash_size, chunk_sizes[index], cache_prefix),
                sorted({shard for worker in workers for shard in worker.storage.shards[index]}),
                manager.coordinator.single_type_managers[index].get_num_skipped_tokens,
            )
            for index, group in enumerate(cache)
        ]
        lookahead = compat.lookahead(config, hash_size)
        is_divisible = all(worker.storage.has_partial_blocks for worker in workers)
        fewest_computed = max(lookahead.tokens, compat.fewest_computed_tokens(manager))
        return cls(
            groups, hash_size, lookahead, fewest_computed, is_divisible and not lookahead.tokens
        )

    @cached_property
    def block_size(self) -> int:
        return math.lcm(*(group.block_size for group in self.groups))

    @cached_property
    def chunk_size(self) -> int:
        return math.lcm(*(group.database.chunk_size for group in self.groups))

    @cached_property
    def dense(self) -> list[Group]:
        return [group for group in self.groups if group.reach is Reach.PREFIX]

    @cached_property
    def sparse(self) -> list[Group]:
        """These are stored only at some tokens, and a hit can end nowhere else."""
        return [group for group in self.groups if group.reach is not Reach.PREFIX]

    @property
    def namespace(self) -> str:
        return self.groups[0].database.namespace

    def whole_chunks(self, tokens: int) -> int:
        """Where the last chunk ends that so many tokens are enough to name."""
        return floor(max(0, tokens - self.lookahead.tokens), self.chunk_size)

    def last_block(self, tokens: int) -> int:
        """The last block boundary from which a request of so many tokens can resume."""
        return floor(max(0, tokens - self.fewest_computed), self.block_size)

    def hand_off_end(self, prompt_tokens: int) -> int:
        return prompt_tokens - 1 if self.has_partial_blocks else self.last_block(prompt_tokens)


@dataclass(frozen=True)
class Names:
    """The chunks of one request."""

    hashes: Sequence[bytes]
    tail: Tail | None
    adapter_digest: str | None

    def chunks(self, group: Group, start: int, end: int) -> list[Chunk]:
        chunks = group.database.process_tokens(start, end, self.hashes, self.tail)
        if self.adapter_digest is None:
            return chunks
        return [chunk._replace(key=f"{chunk.key}/{self.adapter_digest}") for chunk in chunks]
