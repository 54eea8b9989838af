"""What crosses between the scheduler and the workers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from vllm_kvpool.compat import Place
from vllm_kvpool.keys.adapters import Adapter


@dataclass(frozen=True)
class Span:
    """Tokens [start, end) of a KV group, from a block boundary, and the chunks they overlap."""

    group: int
    start: int
    end: int
    keys: list[str]
    block_ids: list[int]
    """The blocks that hold them, from the one at `start`."""
    adapter: Adapter | None = None


@dataclass(frozen=True)
class Load:
    """All that a request needs to go from the token `start` to `end` without computing."""

    id: int
    request_id: str
    start: int
    end: int
    spans: list[Span]
    adapter: Adapter | None = None


def count_tokens(ranges: Iterable[Span | Load]) -> int:
    return sum(each.end - each.start for each in ranges)


class LoadEnd(NamedTuple):
    """How a load went on one worker."""

    id: int
    good_until: int
    """The token before which nothing is missing."""
    cause: str = ""
    """Of the rest's failure."""
    far_shares: Mapping[str, float] = {}
    """The part that came from each source other than this host's memory."""


class SlowRates(NamedTuple):
    """The pool's tokens per second, for each kind of load that is slower than prefill."""

    near: float | None = None
    """Of chunks in this host's memory."""
    far: float | None = None


@dataclass(frozen=True)
class SaveJob:
    """Saves of one step. Their blocks stay pinned until every worker has reported the id."""

    id: int
    spans: list[Span]
    is_urgent: bool
    """A decode engine waits for them."""


@dataclass
class StepPlan(KVConnectorMetadata):
    loads: list[Load] = field(default_factory=list)
    needs_its_loads: bool = False
    """Whether they are synchronous."""
    saves: list[SaveJob] = field(default_factory=list)
    used_prefixes: list[list[str]] = field(default_factory=list)
    """The keys of each prompt that this step completes, for the pool's order of eviction."""
    adapters: set[Adapter] = field(default_factory=set)
    """Those that this step's forward pass runs with."""
    tokens: int = 0
    has_prefill: bool = False
    only_loads_wait: bool = False
    """The engine has nothing to do until a load ends."""
    wants_report: bool = False
    cache_was_empty: bool = False
    """Nothing has been loaded or computed since the prefix cache was reset."""
    premises: dict[Place, tuple[str | None, int]] = field(default_factory=dict)
    """Each worker's `identity` and `bad_steps`, as far as the scheduler had heard."""


@dataclass(frozen=True)
class Storage:
    """What a worker stores. Both tuples go by KV group."""

    chunk_sizes: tuple[int, ...]
    shards: tuple[tuple[str, ...], ...]
    has_partial_blocks: bool
    """Whether a prompt's last chunk may end inside a block."""


@dataclass(frozen=True)
class WorkerState:
    identity: str | None
    """None while it shares nothing."""
    facts: Mapping[str, str]
    """What the identity is made of, for people to compare."""
    storage: Storage
    has_neighbours: bool = False
    """Whether other connectors load into the same cache."""
    bad_steps: int = 0
    """Steps so far whose forward pass ran on a failed synchronous load."""
    slow_rates: SlowRates = field(default_factory=SlowRates)
    stale_adapters: frozenset[Adapter] = frozenset()
    paused: frozenset[str] = frozenset()
    """The kinds of work whose breaker is open."""
    saves_keep_up: bool = False
    """Whether its last save was quicker than computing that much KV."""


@dataclass
class WorkerReport(KVConnectorWorkerMetadata):
    states: dict[Place, WorkerState]
    released_saves: list[int]
    """The jobs whose blocks have been copied out."""
    ended_saves: list[tuple[int, bool]]
    """Each job's id, and whether the pool has all of its chunks."""
    ended_loads: list[LoadEnd]

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "WorkerReport":
        """Merge in another worker's report, or a later one that vLLM has polled between steps."""
        assert isinstance(other, WorkerReport)
        return WorkerReport(
            self.states | other.states,
            self.released_saves + other.released_saves,
            self.ended_saves + other.ended_saves,
            self.ended_loads + other.ended_loads,
        )
