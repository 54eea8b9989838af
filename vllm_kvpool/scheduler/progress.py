"""What the scheduler side knows of one request."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_kvpool.jobs import Span
from vllm_kvpool.keys import ChunkedTokenDatabase
from vllm_kvpool.scheduler.lookup import Lookup

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


@dataclass
class Progress:
    request: "Request"
    may_load: bool
    lookup: Lookup | None = None
    local_tokens: int = 0
    declined_tokens: int = 0
    saved_until: int = 0
    deferred_tokens: int = 0
    """Computed, but left for a later step to save."""
    has_refreshed: bool = False

    def keys(self, database: ChunkedTokenDatabase, start: int, end: int) -> list[str]:
        return [each.key for each in database.process_tokens(start, end, self.request.block_hashes)]

    def span(self, database: ChunkedTokenDatabase, start: int, end: int, table: list[int]) -> Span:
        return Span(self.request.request_id, start, end, self.keys(database, start, end), table)


def block_table(step: "SchedulerOutput", request_id: str) -> list[int]:
    assert step.kv_connector_block_state is not None
    tables = step.kv_connector_block_state.get_block_ids(request_id)
    assert tables is not None
    return tables[0]
