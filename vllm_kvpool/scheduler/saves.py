"""What a step saves, and which prefixes it marks as used."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from vllm_kvpool.jobs import SaveJob, Span, StepPlan
from vllm_kvpool.scheduler.catalog import Catalog, floor
from vllm_kvpool.scheduler.open_saves import OpenSaves
from vllm_kvpool.scheduler.pins import BlockPins
from vllm_kvpool.scheduler.progress import Progress, block_tables, blocks_of
from vllm_kvpool.scheduler.resume_points import ResumePoints

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


class Saves:
    def __init__(
        self,
        saves_prompts: bool,
        saves_answers: bool,
        pins: BlockPins,
        points: ResumePoints,
        open_saves: OpenSaves,
    ) -> None:
        self._saves_prompts = saves_prompts
        self._saves_answers = saves_answers
        self._pins = pins
        self._points = points
        self._open_saves = open_saves
        self._used_prefixes: list[list[str]] = []

    def add_to(
        self,
        plan: StepPlan,
        step: "SchedulerOutput",
        requests: Mapping[str, Progress],
        catalog: Catalog,
        is_in_doubt: bool,
    ) -> None:
        """Save each chunk in the step that completes it.

        That includes a local hit, without which the rest would be of no use to other engines.
        """
        by_urgency: dict[bool, list[tuple[Request, Span]]] = {}
        for request_id, tokens in step.num_scheduled_tokens.items():
            progress = requests.get(request_id)
            if progress is None or self._is_idle(progress, catalog, tokens):
                continue
            if not progress.has_names:
                continue
            prompt_end = progress.storable_prompt(catalog)
            end = storable = self._storable(progress, catalog, prompt_end, tokens)
            if progress.most_saved_tokens is not None and progress.most_saved_tokens < end:
                end = floor(progress.most_saved_tokens, catalog.chunk_size)
            if self._saves_prompts and end > progress.saved_until:
                start = floor(progress.saved_until, catalog.chunk_size)
                if is_in_doubt or not self._pins.has_room(progress.is_outgoing):
                    progress.deferred_tokens = end - start
                    continue
                progress.has_refreshed &= progress.saved_until >= prompt_end
                progress.saved_until, progress.deferred_tokens = end, 0
                for span in self._spans(step, progress, catalog, start, end):
                    by_urgency.setdefault(progress.is_outgoing, []).append((progress.request, span))
            if 0 < prompt_end <= storable and not progress.has_refreshed:
                progress.has_refreshed = True
                self._mark_used(progress, catalog, prompt_end)
            if prompt_end <= storable:
                progress.settled_prompt_tokens = progress.request.num_prompt_tokens
        for is_urgent, owned in by_urgency.items():
            spans = [span for _, span in owned]
            job_id = self._pins.pin([block for span in spans for block in span.block_ids])
            plan.saves.append(SaveJob(job_id, spans, is_urgent))
            self._open_saves.add(job_id, owned, catalog)
        plan.used_prefixes, self._used_prefixes = self._used_prefixes, []

    def _is_idle(self, progress: Progress, catalog: Catalog, tokens: int) -> bool:
        """A shortcut, since in most steps most requests have nothing to save."""
        request = progress.request
        return progress.settled_prompt_tokens == request.num_prompt_tokens and (
            not self._saves_answers
            or floor(request.num_computed_tokens + tokens, catalog.chunk_size)
            <= progress.saved_until
        )

    def _storable(self, progress: Progress, catalog: Catalog, prompt_end: int, tokens: int) -> int:
        """The token up to which chunks are complete and named after this step."""
        request = progress.request
        computed = request.num_computed_tokens + tokens
        # A token that is still being sampled or verified has no hash yet.
        named = max(0, len(request.block_hashes) - catalog.lookahead.hashes) * catalog.hash_size
        whole = floor(min(computed, named), catalog.chunk_size)
        if computed < prompt_end:
            return whole
        return max(whole, prompt_end) if self._saves_answers else prompt_end

    def _spans(
        self, step: "SchedulerOutput", progress: Progress, catalog: Catalog, start: int, end: int
    ) -> list[Span]:
        tables = block_tables(step, progress.request.request_id)
        spans = [
            progress.span(catalog, group, start, end, blocks_of(tables, group, start, end))
            for group in catalog.dense
        ]
        return [*spans, *self._points.spans(step, progress, catalog, tables, range(start, end))]

    def _mark_used(self, progress: Progress, catalog: Catalog, end: int) -> None:
        names = progress.names(catalog)
        for group in catalog.groups:
            chunks = names.chunks(group, group.first_needed(end), end)
            self._used_prefixes.append(group.object_keys(chunks))

    def finish(self, progress: Progress, catalog: Catalog) -> None:
        """An answer's chunks are newer than its prompt's, and would outlive them."""
        if progress.saved_until > progress.request.num_prompt_tokens:
            self._mark_used(progress, catalog, progress.saved_until)
