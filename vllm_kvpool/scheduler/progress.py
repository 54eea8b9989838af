"""What the scheduler side knows of one request."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from vllm_kvpool import compat
from vllm_kvpool.jobs import Span
from vllm_kvpool.keys import Tail
from vllm_kvpool.keys.adapters import Adapter
from vllm_kvpool.scheduler.catalog import Catalog, Group, Names
from vllm_kvpool.scheduler.hand_off import Wait
from vllm_kvpool.scheduler.lookup import Lookup

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request

type Tables = tuple[list[int], ...]


class Offer(NamedTuple):
    """Counts of tokens after the local hit, from the last time that the scheduler asked."""

    looked_up: int = 0
    declined: int = 0
    near: int = 0
    """Known to be in this host's memory."""


_NO_OFFER = Offer()


@dataclass
class Progress:
    request: "Request"
    may_load: bool
    is_outgoing: bool
    is_incoming: bool
    """Whether it is a hand-off that has yet to be admitted."""
    uses_tail: bool
    """Whether the prompt's last, partial chunk is saved and loaded."""
    most_saved_tokens: int | None = None
    adapter: Adapter | None = None
    wait: Wait | None = None
    lookup: Lookup | None = None
    local_tokens: int = 0
    offer: Offer = _NO_OFFER
    loads_in_step: bool = False
    saved_until: int = 0
    deferred_tokens: int = 0
    """Computed, but left for a later step to save."""
    has_refreshed: bool = False
    settled_prompt_tokens: int | None = None
    """The prompt's length when no more of it was left to save. Streamed input lengthens it."""

    @property
    def has_names(self) -> bool:
        return self.adapter is None or self.adapter.digest is not None

    def give_up_loading(self) -> None:
        """Offered the same hit again, it would fail for ever; its save mends the pool."""
        self.may_load = False
        self.save_afresh()

    def save_afresh(self) -> None:
        self.saved_until, self.settled_prompt_tokens = 0, None

    def storable_prompt(self, catalog: Catalog) -> int:
        tokens = self.request.num_prompt_tokens
        whole = catalog.whole_chunks(tokens)
        return max(whole, catalog.hand_off_end(tokens)) if self.uses_tail else whole

    def names(self, catalog: Catalog, is_copy: bool = False) -> Names:
        """Another thread needs a copy, since vLLM changes a request's hashes as it runs."""
        hashes, skipped = self.request.block_hashes, catalog.lookahead.hashes
        hashes = hashes[skipped:] if skipped or is_copy else hashes
        end, tail = self.storable_prompt(catalog), None
        if end % catalog.chunk_size:
            tail = Tail(end, compat.hash_of_prefix(self.request, hashes, end, catalog.hash_size))
        return Names(hashes, tail, self.adapter.digest if self.adapter else None)

    def span(self, catalog: Catalog, group: Group, start: int, end: int, blocks: list[int]) -> Span:
        keys = [chunk.key for chunk in self.names(catalog).chunks(group, start, end)]
        return Span(group.index, start, end, keys, blocks, self.adapter)


def blocks_of(tables: Tables, group: Group, start: int, end: int) -> list[int]:
    return tables[group.index][start // group.block_size : -(-end // group.block_size)]


def block_tables(step: "SchedulerOutput", request_id: str) -> Tables:
    assert step.kv_connector_block_state is not None
    tables: Tables | None = step.kv_connector_block_state.get_block_ids(request_id)
    assert tables is not None
    return tables
