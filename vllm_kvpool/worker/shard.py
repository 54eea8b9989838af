"""One series of objects: a KV group's layers in one pipeline stage, for some heads or tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vllm_kvpool.jobs import Span
from vllm_kvpool.keys.token_database import object_key
from vllm_kvpool.worker.chunk_format import ChunkFormat


class Stored(NamedTuple):
    key: str
    start: int
    end: int


@dataclass(frozen=True)
class Shard:
    group: int
    name: str
    format: ChunkFormat
    counts_tokens: bool = True
    copies: int = 1
    """How many ranks hold these same bytes. All of them load, and they take turns to save."""
    copy: int = 0

    def own(self, spans: Iterable[Span]) -> list[Span]:
        return [span for span in spans if span.group == self.group]

    def objects(self, span: Span) -> Iterator[Stored]:
        size = self.format.chunk_size
        starts = range(span.start - span.start % size, span.end, size)
        for key, start in zip(span.keys, starts, strict=True):
            yield Stored(object_key(key, self.name), start, min(start + size, span.end))

    def is_own_turn(self, stored: Stored) -> bool:
        return stored.start // self.format.chunk_size % self.copies == self.copy
