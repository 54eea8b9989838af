"""What crosses between the scheduler and the worker."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from vllm_kvpool.keys import ChunkedTokenDatabase


@dataclass(frozen=True)
class Span:
    """Tokens [start, end) of a request, from a block boundary, and the chunks that overlap them."""

    request_id: str
    start: int
    end: int
    keys: list[str]
    block_ids: list[int]
    """The request's block table, from token 0."""

    def blocks(self, block_size: int, start: int | None = None) -> list[int]:
        """The ids of its blocks, or of those from the token `start` on."""
        first = (self.start if start is None else start) // block_size
        return self.block_ids[first : -(-self.end // block_size)]


def count_tokens(spans: Iterable[Span]) -> int:
    return sum(span.end - span.start for span in spans)


@dataclass(frozen=True)
class SaveJob:
    """Saves of one step. Their blocks stay pinned until the worker reports the id."""

    id: int
    spans: list[Span]
    is_urgent: bool
    """A decode engine waits for them."""


@dataclass
class StepPlan(KVConnectorMetadata):
    loads: list[Span] = field(default_factory=list)
    saves: list[SaveJob] = field(default_factory=list)
    used_prefixes: list[list[str]] = field(default_factory=list)
    """The keys of each prompt that this step completes, for the pool's order of eviction."""
    identity: str | None = None
    """The identity in those keys, which new weights may have outdated."""
    tokens: int = 0
    has_prefill: bool = False
    wants_report: bool = False
    cache_was_empty: bool = False
    """Nothing has been loaded or computed since the prefix cache was reset."""
    bad_steps_seen: int = 0
    """How many of the worker's `bad_steps` the scheduler had repaired when it planned this one."""


@dataclass(frozen=True)
class WorkerState:
    database: ChunkedTokenDatabase | None
    """How this engine names chunks, which only the worker can know. None: it shares nothing."""
    has_neighbours: bool = False
    """Whether other connectors load into the same cache."""
    bad_steps: int = 0
    """Steps so far whose forward pass ran on a failed synchronous load."""
    slow_load_rate: float | None = None


@dataclass
class WorkerReport(KVConnectorWorkerMetadata):
    state: WorkerState
    released_saves: list[int]
    failed_requests: list[str]

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "WorkerReport":
        """Merge in a later report; vLLM does so when it polls between steps."""
        assert isinstance(other, WorkerReport)
        return WorkerReport(
            other.state,
            self.released_saves + other.released_saves,
            self.failed_requests + other.failed_requests,
        )
