"""What a step saves, and which prefixes it marks as used."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from vllm_kvpool.jobs import SaveJob, Span, StepPlan
from vllm_kvpool.keys import ChunkedTokenDatabase
from vllm_kvpool.scheduler.pins import BlockPins
from vllm_kvpool.scheduler.progress import Progress, block_table

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class Saves:
    def __init__(self, is_producer: bool, pins: BlockPins) -> None:
        self._is_producer = is_producer
        self._pins = pins

    def add_to(
        self,
        plan: StepPlan,
        step: "SchedulerOutput",
        requests: Mapping[str, Progress],
        database: ChunkedTokenDatabase,
        is_in_doubt: bool,
    ) -> None:
        """Save each prompt's chunks in the step that completes them.

        That includes a local hit, without which the rest would be of no use to other engines.
        """
        chunk_size, block_size = database.chunk_size, database.block_size
        spans: list[Span] = []
        block_ids: list[int] = []
        for request_id, tokens in step.num_scheduled_tokens.items():
            progress = requests.get(request_id)
            if progress is None:
                continue
            request = progress.request
            whole = request.num_prompt_tokens - request.num_prompt_tokens % chunk_size
            end = min(request.num_computed_tokens + tokens, whole) // chunk_size * chunk_size
            if self._is_producer and end > progress.saved_until:
                start = progress.saved_until - progress.saved_until % chunk_size
                if is_in_doubt or not self._pins.has_room:
                    progress.deferred_tokens = end - start
                    continue
                progress.saved_until, progress.deferred_tokens = end, 0
                progress.has_refreshed = False
                table = block_table(step, request_id)
                spans.append(progress.span(database, start, end, table))
                block_ids += table[start // block_size : end // block_size]
            if 0 < end == whole and not progress.has_refreshed:
                progress.has_refreshed = True
                plan.used_prefixes.append(progress.keys(database, 0, end))
        if spans:
            plan.save = SaveJob(self._pins.pin(block_ids), spans)
