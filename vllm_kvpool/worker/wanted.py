"""The objects that some loads need, and what became of each."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vllm_kvpool import metrics
from vllm_kvpool.jobs import Load, LoadEnd
from vllm_kvpool.worker.shard import Shard

UNTRIED, GOOD, MISSING, CORRUPT = range(4)
_CAUSES = {UNTRIED: metrics.UNAVAILABLE, MISSING: metrics.MISSING, CORRUPT: metrics.CORRUPT}


class Wanted:
    """Those of one shard. A chunk goes by its index in these lists and arrays."""

    def __init__(self, shard: Shard, loads: Sequence[Load]) -> None:
        self.shard, self.format = shard, shard.format
        spans = [(load, span) for load in loads for span in shard.own(load.spans)]
        self.objects = [(load, stored) for load, span in spans for stored in shard.objects(span)]
        self.keys = [stored.key for _, stored in self.objects]
        self.blocks = shard.format.blocks([span for _, span in spans])
        self.fates = np.full(len(self.keys), UNTRIED, np.int8)
        self.sources = np.zeros(len(self.keys), np.int8)
        """Indices into `metrics.SOURCES`."""
        self.has_far_chunks = False
        """Some that are stored cannot be read in place."""
        self.to_fetch = deque[int]()
        """Those of them that no get has been started for."""

    def end_within_a_block(self, chunks: NDArray[np.intp]) -> NDArray[np.bool_]:
        size = self.format.block_size
        return np.array([self.objects[chunk][1].end % size > 0 for chunk in chunks.tolist()])

    def good_bytes(self) -> list[int]:
        """From each of `metrics.SOURCES`."""
        chunks = np.bincount(self.sources[self.fates == GOOD], minlength=len(metrics.SOURCES))
        return [int(count) * self.format.payload_bytes for count in chunks]


def sum_up(loads: Sequence[Load], shards: Sequence[Wanted]) -> dict[int, LoadEnd]:
    ends = {load.id: LoadEnd(load.id, load.end) for load in loads}
    for wanted in shards:
        for chunk in np.flatnonzero(wanted.fates != GOOD):
            load, stored = wanted.objects[chunk]
            if (start := max(load.start, stored.start)) < ends[load.id].good_until:
                ends[load.id] = LoadEnd(load.id, start, _CAUSES[wanted.fates[chunk]])

    def good_tokens(load: Load, start: int, end: int) -> int:
        return max(0, min(end, ends[load.id].good_until) - max(start, load.start))

    far_tokens = defaultdict[int, Counter[str]](Counter)
    for wanted in shards:
        for chunk in np.flatnonzero(wanted.sources):
            load, stored = wanted.objects[chunk]
            if tokens := good_tokens(load, stored.start, stored.end):
                far_tokens[load.id][metrics.SOURCES[wanted.sources[chunk]]] += tokens
    for load in loads:
        if far := far_tokens.get(load.id):
            spans = [span for wanted in shards for span in wanted.shard.own(load.spans)]
            total = sum(good_tokens(load, span.start, span.end) for span in spans)
            shares = {source: tokens / total for source, tokens in far.items()}
            ends[load.id] = ends[load.id]._replace(far_shares=shares)
    return ends
