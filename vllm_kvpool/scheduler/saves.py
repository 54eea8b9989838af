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
    def __init__(self, saves_prompts: bool, saves_answers: bool, pins: BlockPins) -> None:
        self._saves_prompts = saves_prompts
        self._saves_answers = saves_answers
        self._pins = pins
        self._used_prefixes: list[list[str]] = []

    def add_to(
        self,
        plan: StepPlan,
        step: "SchedulerOutput",
        requests: Mapping[str, Progress],
        database: ChunkedTokenDatabase,
        is_in_doubt: bool,
    ) -> None:
        """Save each chunk in the step that completes it.

        That includes a local hit, without which the rest would be of no use to other engines.
        """
        by_urgency: dict[bool, list[Span]] = {}
        for request_id, tokens in step.num_scheduled_tokens.items():
            progress = requests.get(request_id)
            if progress is None:
                continue
            prompt_end = progress.storable_prompt(database)
            end = self._storable(progress, database, prompt_end, tokens)
            if self._saves_prompts and end > progress.saved_until:
                start = progress.saved_until - progress.saved_until % database.chunk_size
                if is_in_doubt or not self._pins.has_room(progress.is_outgoing):
                    progress.deferred_tokens = end - start
                    continue
                progress.has_refreshed &= progress.saved_until >= prompt_end
                progress.saved_until, progress.deferred_tokens = end, 0
                span = progress.span(database, start, end, block_table(step, request_id))
                by_urgency.setdefault(progress.is_outgoing, []).append(span)
            if 0 < prompt_end <= end and not progress.has_refreshed:
                progress.has_refreshed = True
                self._used_prefixes.append(progress.keys(database, 0, prompt_end))
        for is_urgent, spans in by_urgency.items():
            blocks = [each for span in spans for each in span.blocks(database.block_size)]
            plan.saves.append(SaveJob(self._pins.pin(blocks), spans, is_urgent))
        plan.used_prefixes, self._used_prefixes = self._used_prefixes, []

    def _storable(
        self, progress: Progress, database: ChunkedTokenDatabase, prompt_end: int, tokens: int
    ) -> int:
        """The token up to which chunks are complete and named after this step."""
        request = progress.request
        computed = request.num_computed_tokens + tokens
        # A token that is still being sampled has no hash yet.
        named = min(computed, len(request.block_hashes) * database.block_size)
        whole = named - named % database.chunk_size
        if computed < prompt_end:
            return whole
        return max(whole, prompt_end) if self._saves_answers else prompt_end

    def finish(self, progress: Progress, database: ChunkedTokenDatabase) -> None:
        """An answer's chunks are newer than its prompt's, and would outlive them."""
        if progress.saved_until > progress.request.num_prompt_tokens:
            self._used_prefixes.append(progress.keys(database, 0, progress.saved_until))
