"""Which blocks of windowed and recurrent layers to save: those at which a later prompt may resume.

These are the places that vLLM keeps in its own cache: where the prompt ends, and where it parts
from an earlier one.
"""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vllm_kvpool.compat.cache_groups import Reach
from vllm_kvpool.jobs import Span
from vllm_kvpool.scheduler.catalog import Catalog, Group, floor
from vllm_kvpool.scheduler.progress import Progress, Tables

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput

_NULL_BLOCK = 0


class ResumePoints:
    def __init__(self, manager: "KVCacheManager") -> None:
        self._pool = manager.block_pool
        self._interval: int | None = manager.coordinator.retention_interval

    def spans(
        self,
        step: "SchedulerOutput",
        progress: Progress,
        catalog: Catalog,
        tables: Tables,
        tokens: range,
    ) -> Iterator[Span]:
        """For the points after the start of `tokens`, up to its stop."""
        for group in catalog.sparse:
            if group.reach is Reach.STATE:
                blocks = self._states(step, progress, group, tables[group.index], tokens)
            else:
                blocks = self._windows(progress, catalog, group, tables[group.index], tokens)
            size = group.block_size
            in_order = enumerate(sorted(blocks))
            for _, neighbours in itertools.groupby(in_order, lambda each: each[1] - each[0]):
                run = [index for _, index in neighbours]
                start, end = run[0] * size, (run[-1] + 1) * size
                yield progress.span(catalog, group, start, end, [blocks[index] for index in run])

    def _windows(
        self, progress: Progress, catalog: Catalog, group: Group, table: list[int], tokens: range
    ) -> dict[int, int]:
        request, step = progress.request, catalog.block_size
        prompt_end = progress.storable_prompt(catalog)
        points = {prompt_end, catalog.last_block(request.num_prompt_tokens)}
        points |= {floor(request.shared_prefix_boundary, step), progress.local_tokens}
        points.add(floor(progress.most_saved_tokens or 0, catalog.chunk_size))
        # Nobody knows yet where an answer will end.
        points.update(range(max(prompt_end, tokens.start) + step, tokens.stop + 1, step))
        if interval := step if self._interval is None else self._interval:
            points.update(range(floor(tokens.start, interval), tokens.stop + 1, interval))
        needed: set[int] = set()
        for point in points:
            window = range(group.first_needed(point) // group.block_size, point // group.block_size)
            is_due = tokens.start < point <= tokens.stop
            if is_due and _NULL_BLOCK not in table[window.start : window.stop]:
                needed.update(window)
        return {index: table[index] for index in needed}

    def _states(
        self,
        step: "SchedulerOutput",
        progress: Progress,
        group: Group,
        table: list[int],
        tokens: range,
    ) -> dict[int, int]:
        """Only a block that vLLM has hashed holds a state that no later step overwrites."""
        size, request = group.block_size, progress.request
        assert step.kv_connector_block_state is not None
        offers = step.kv_connector_block_state.boundary_state_offloads.get(request.request_id, ())
        states = {point: block for index, block, point in offers if index == group.index}
        # A local hit's state was offered long ago, and the pool may have lost it since.
        for block in filter(None, table[tokens.start // size : tokens.stop // size]):
            if point := self._pool.blocks[block].block_hash_num_tokens:
                states.setdefault(point, block)
        # In an answer, drafts decide only after the step where a state lies.
        end = min(tokens.stop, request.num_prompt_tokens)
        return {
            point // size - 1: block
            for point, block in states.items()
            if tokens.start < point <= end and point % size == 0
        }
