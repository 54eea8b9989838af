"""What crosses between the scheduler and the worker."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from vllm_kvpool.keys import ChunkedTokenDatabase


@dataclass(frozen=True)
class Span:
    """Tokens [start, end) of a request, on block boundaries, and the chunks that overlap them."""

    request_id: str
    start: int
    end: int
    keys: list[str]
    block_ids: list[int]
    """The request's block table, from token 0."""


@dataclass(frozen=True)
class SaveJob:
    """One step's saves. Their blocks stay pinned until the worker reports the id."""

    id: int
    spans: list[Span]


@dataclass
class StepPlan(KVConnectorMetadata):
    loads: list[Span] = field(default_factory=list)
    save: SaveJob | None = None
    has_forward: bool = False
    bad_steps_seen: int = 0
    """How many of the worker's `bad_steps` the scheduler had repaired when it planned this one."""


@dataclass
class WorkerReport(KVConnectorWorkerMetadata):
    database: ChunkedTokenDatabase | None
    """How this engine names chunks, which only the worker can know. None: it shares nothing."""
    released_saves: list[int]
    failed_requests: list[str]
    bad_steps: int
    """Steps so far whose forward pass ran on a failed synchronous load."""

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "WorkerReport":
        """Merge in a later report; vLLM does so when it polls between steps."""
        assert isinstance(other, WorkerReport)
        return WorkerReport(
            other.database,
            self.released_saves + other.released_saves,
            self.failed_requests + other.failed_requests,
            other.bad_steps,
        )
