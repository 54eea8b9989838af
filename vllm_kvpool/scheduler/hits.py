"""How much of a request the pool is to supply."""

from vllm_kvpool import compat
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.log import logger
from vllm_kvpool.scheduler import hand_off
from vllm_kvpool.scheduler.catalog import Catalog
from vllm_kvpool.scheduler.lookup import Lookups
from vllm_kvpool.scheduler.policy import LoadPolicy
from vllm_kvpool.scheduler.progress import Progress
from vllm_kvpool.scheduler.search import Found, Search


class Hits:
    def __init__(self, settings: ConnectorSettings) -> None:
        self.lookups = Lookups(settings)
        self.policy = LoadPolicy(settings.load_policy == "always")
        self._offers: list[Progress] = []
        self._idle_steps = 0
        self._has_met_a_stranger = False

    def offer(self, progress: Progress, catalog: Catalog, local_tokens: int) -> int | None:
        """Tokens that the pool can add to a local hit, or None while it is being asked."""
        request = progress.request
        if not (progress.may_load and progress.has_names and compat.may_read_pool(request)):
            return 0
        end = _loadable(progress, catalog)
        if end <= local_tokens:
            return 0
        if progress.lookup is None or progress.lookup.start > local_tokens:
            self._look_up(progress, catalog, end)
        found = self.lookups.result(progress.lookup)
        if found is not None and found.hit < end and progress.is_incoming:
            found = self._await_hand_off(progress, catalog, found, end)
        if found is None:
            return None
        if found.common > max(found.hit, local_tokens):
            # vLLM then stops there and keeps a state, as it does for a junction in its own cache.
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, found.common)
        stored = offered = max(0, min(found.hit, end) - local_tokens)
        if stored and not progress.is_incoming:
            unit = stored if catalog.sparse else catalog.chunk_size
            offered = self.policy.worth_loading(stored, unit)
        progress.declined_tokens = stored - offered
        if offered:
            self._offers.append(progress)
        return offered

    def _look_up(self, progress: Progress, catalog: Catalog, end: int) -> None:
        names = progress.names(catalog, is_copy=True)
        progress.lookup = self.lookups.begin(Search(catalog, names, progress.local_tokens, end))

    def _await_hand_off(
        self, progress: Progress, catalog: Catalog, found: Found, end: int
    ) -> Found | None:
        """Prefill replies before its save has landed, so ask again for a while."""
        if hand_off.comes_from_a_stranger(progress.request, catalog):
            if not self._has_met_a_stranger:
                logger.warning(
                    "KV pool: a hand-off came from an engine with other chunk names or another "
                    "PYTHONHASHSEED, and is recomputed. Compare the lines 'chunks are named'."
                )
            self._has_met_a_stranger = True
            return found
        progress.wait = progress.wait or hand_off.Wait()
        if not (self.lookups.is_up and progress.wait.goes_on(found.common)):
            return found
        if progress.wait.take_turn():
            self._look_up(progress, catalog, end)
        result = self.lookups.result(progress.lookup)
        return result if result is not None and result.hit >= end else None

    def end_step(self, is_busy: bool, patience_steps: int) -> None:
        """Withdraw hits that an idle engine does not take, or they would block its queue for ever.

        vLLM admits no load into blocks that it has reserved, even for a request further back.
        """
        self._idle_steps = 0 if is_busy or not self._offers else self._idle_steps + 1
        if self._idle_steps > patience_steps:
            for progress in self._offers:
                progress.may_load = False
        self._offers = []
        self.lookups.end_step()


def _loadable(progress: Progress, catalog: Catalog) -> int:
    """The end of the longest possible hit."""
    tokens = progress.request.num_tokens
    if progress.uses_tail and tokens == progress.request.num_prompt_tokens:
        return catalog.hand_off_end(tokens)
    return min(catalog.last_block(tokens), catalog.whole_chunks(tokens))
