"""Finding the longest prefix that every KV group and every shard can serve."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from vllm_kvpool.scheduler.catalog import Catalog, Group, Names

# A miss usually shows in the first batch, and then the other keys are never built.
_FIRST_BATCH_KEYS = 512
_BATCH_KEYS = 4096

type Exists = Callable[[list[str]], list[bool]]


class Found(NamedTuple):
    hit: int
    """The token at which a request can resume."""
    common: int
    """The token up to which full attention is stored, so that other prompts have come this far."""
    near: int = 0
    """The hit that this host's memory alone gives, if that was asked."""


class Search:
    """Within the tokens [start, end), of which the engine has all that comes before."""

    def __init__(self, catalog: Catalog, names: Names, start: int, end: int) -> None:
        self._catalog = catalog
        self._names = names
        self.start = start
        self._end = end

    def keys(self, start: int, hit: int) -> list[str]:
        """The objects of a load, in the order of their tokens."""
        chunks = [
            (chunk, group)
            for group in self._catalog.groups
            for chunk in self._names.chunks(group, max(start, group.first_needed(hit)), hit)
        ]
        chunks.sort(key=lambda each: each[0].start)
        return [key for chunk, group in chunks for key in group.object_keys([chunk])]

    def keys_ruled_out(self, may_have: Callable[[str], bool]) -> int:
        """How many need not be asked for, as the very first is absent. 0 if there may be a hit."""
        for group in self._catalog.dense[:1]:
            size = group.database.chunk_size
            chunks = self._names.chunks(group, self.start, min(self._end, self.start + size))
            if chunks and not may_have(group.object_keys(chunks)[0]):
                return (-(-self._end // size) - self.start // size) * len(group.shards)
        return 0

    def run(self, exists: Exists) -> Found:
        self._exists, self._is_stored = exists, dict[str, bool]()
        common = self._end
        for group in self._catalog.dense:
            common = self._stored_until(group, common)
        hit = self._last_resumable(common) if self._catalog.sparse else common
        return Found(hit, common if self._catalog.dense else hit)

    def _stored_until(self, group: Group, end: int) -> int:
        start, batch_keys, shards = self.start, _FIRST_BATCH_KEYS, len(group.shards)
        while start < end:
            batch_tokens = -(-batch_keys // shards) * group.database.chunk_size
            chunks = self._names.chunks(group, start, min(end, start + batch_tokens))
            if not chunks:
                break
            found = self._exists(group.object_keys(chunks))
            if not all(found):
                return max(start, chunks[found.index(False) // shards].start)
            start, batch_keys = chunks[-1].end, _BATCH_KEYS
        return min(start, end)

    def _last_resumable(self, end: int) -> int:
        """One key for each boundary rules out most of them."""
        step, sparse = self._catalog.block_size, self._catalog.sparse
        boundaries = range(end - end % step, self.start, -step)
        for first in range(0, len(boundaries), _FIRST_BATCH_KEYS):
            probes = {
                at: self._needed(sparse[0], at, at - 1)[:1]
                for at in boundaries[first : first + _FIRST_BATCH_KEYS]
            }
            self._ask(key for keys in probes.values() for key in keys)
            for at, probe in probes.items():
                if self._has(probe) and self._has([k for g in sparse for k in self._needed(g, at)]):
                    return at
        return self.start

    def _needed(self, group: Group, resume_at: int, start: int = 0) -> list[str]:
        start = max(start, self.start, group.first_needed(resume_at))
        return group.object_keys(self._names.chunks(group, start, resume_at))

    def _has(self, keys: list[str]) -> bool:
        if all(self._is_stored.get(key, True) for key in keys):
            self._ask(keys)
        return all(self._is_stored.get(key, False) for key in keys)

    def _ask(self, keys: Iterable[str]) -> None:
        if unknown := [key for key in keys if key not in self._is_stored]:
            self._is_stored.update(zip(unknown, self._exists(unknown), strict=True))
