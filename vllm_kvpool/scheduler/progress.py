"""What the scheduler side knows of one request."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_kvpool import compat
from vllm_kvpool.jobs import Span
from vllm_kvpool.keys import ChunkedTokenDatabase, Tail
from vllm_kvpool.scheduler.hand_off import Wait
from vllm_kvpool.scheduler.lookup import Lookup

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


@dataclass
class Progress:
    request: "Request"
    may_load: bool
    is_outgoing: bool
    is_incoming: bool
    """Whether it is a hand-off that has yet to be admitted."""
    uses_tail: bool
    """Whether the prompt's last, partial chunk is saved and loaded."""
    wait: Wait | None = None
    lookup: Lookup | None = None
    local_tokens: int = 0
    declined_tokens: int = 0
    saved_until: int = 0
    deferred_tokens: int = 0
    """Computed, but left for a later step to save."""
    has_refreshed: bool = False

    def storable_prompt(self, database: ChunkedTokenDatabase) -> int:
        tokens = self.request.num_prompt_tokens
        whole = tokens - tokens % database.chunk_size
        return max(whole, database.hand_off_end(tokens)) if self.uses_tail else whole

    def tail(self, database: ChunkedTokenDatabase) -> Tail | None:
        end = self.storable_prompt(database)
        if end % database.chunk_size == 0:
            return None
        return Tail(end, compat.hash_of_prefix(self.request, end, database.block_size))

    def keys(self, database: ChunkedTokenDatabase, start: int, end: int) -> list[str]:
        chunks = database.process_tokens(start, end, self.request.block_hashes, self.tail(database))
        return [chunk.key for chunk in chunks]

    def span(self, database: ChunkedTokenDatabase, start: int, end: int, table: list[int]) -> Span:
        return Span(self.request.request_id, start, end, self.keys(database, start, end), table)


def block_table(step: "SchedulerOutput", request_id: str) -> list[int]:
    assert step.kv_connector_block_state is not None
    tables = step.kv_connector_block_state.get_block_ids(request_id)
    assert tables is not None
    return tables[0]
