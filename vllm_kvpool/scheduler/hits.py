"""How much of a request the pool is to supply."""

import time

from vllm_kvpool import compat
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.log import logger
from vllm_kvpool.metrics import Counters
from vllm_kvpool.scheduler import hand_off
from vllm_kvpool.scheduler.catalog import Catalog
from vllm_kvpool.scheduler.lookup import Lookup, Lookups
from vllm_kvpool.scheduler.policy import LoadPolicy
from vllm_kvpool.scheduler.prefetch import Prefetches
from vllm_kvpool.scheduler.progress import Offer, Progress
from vllm_kvpool.scheduler.search import Found, Search
from vllm_kvpool.scheduler.stall import Stall

# After a longer wait in the queue the pool is asked again, since chunks come and go.
_FRESH_SECONDS = 0.1
# At the head of the queue too, where that also keeps a hit from being evicted.
_RENEW_SECONDS = 0.9


class Hits:
    def __init__(self, settings: ConnectorSettings, counters: Counters, prefetches: bool) -> None:
        self.lookups = Lookups(settings, counters)
        self.policy = LoadPolicy(settings.load_policy == "always")
        self._counters = counters
        self._always_finds_near = settings.load_async and bool(settings.use_layerwise)
        self._prefetches = Prefetches(self.lookups, prefetches)
        self._offers: list[Progress] = []
        self._stall = Stall()
        self._has_met_a_stranger = False

    def greet(self, progress: Progress, catalog: Catalog) -> None:
        if end := _loadable(progress, catalog):
            self._look_up(progress, catalog, end, is_urgent=False)

    def leave(self, progress: Progress) -> None:
        """The request was admitted or has ended. After a preemption the pool is asked afresh."""
        self._prefetches.forget(progress)
        if progress.lookup is not None:
            progress.lookup.found.cancel()
        progress.lookup = None

    def admit(self, progress: Progress, tokens_to_load: int) -> None:
        self.leave(progress)
        offer, progress.offer = progress.offer, Offer()
        self._counters.add(looked_up_tokens=offer.looked_up, declined_load_tokens=offer.declined)
        self.policy.note_load(tokens_to_load, offer.near)

    def offer(self, progress: Progress, catalog: Catalog, local_tokens: int) -> int | None:
        """Tokens that the pool can add to a local hit, or None while it is being asked."""
        request, end = progress.request, _loadable(progress, catalog)
        progress.offer = Offer()
        if end <= local_tokens:
            return 0
        if not self._serves(progress.lookup, local_tokens):
            self._look_up(progress, catalog, end)
        elif not progress.is_incoming:
            self._renew(progress, catalog, end)
        found = self.lookups.result(progress.lookup)
        if found is not None and found.hit < end and progress.is_incoming:
            found = self._await_hand_off(progress, catalog, found, end)
        if found is None:
            return None
        if found.common > max(found.hit, local_tokens):
            # vLLM then stops there and keeps a state, as it does for a junction in its own cache.
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, found.common)
        stored = offered = max(0, min(found.hit, end) - local_tokens)
        near = max(0, min(found.near, end) - local_tokens)
        if stored and not progress.is_incoming:
            unit = stored if catalog.sparse else catalog.chunk_size
            offered = self.policy.worth_loading(stored, near, unit)
        progress.offer = Offer(end - local_tokens, stored - offered, near)
        if offered:
            self._offers.append(progress)
        return offered

    def _serves(self, lookup: Lookup | None, local_tokens: int) -> bool:
        if lookup is None or lookup.search.start > local_tokens:
            return False
        if lookup.asked_at is not None:
            return True
        # It began on arrival, from the first token. The pool may lack only what the engine has.
        if time.monotonic() > lookup.began + _FRESH_SECONDS or self.policy.wants_only_near_chunks:
            return False
        if not lookup.found.done():
            return lookup.found.running() and not local_tokens
        return not local_tokens or lookup.answer.hit > local_tokens

    def _look_up(
        self, progress: Progress, catalog: Catalog, end: int, is_urgent: bool = True
    ) -> None:
        self.leave(progress)
        search = Search(catalog, progress.names(catalog, is_copy=True), progress.local_tokens, end)
        finds_near = self._always_finds_near or self.policy.wants_only_near_chunks
        progress.lookup = self.lookups.begin(search, is_urgent, finds_near)
        self._prefetches.watch(progress)

    def _renew(self, progress: Progress, catalog: Catalog, end: int) -> None:
        old = progress.lookup
        if old and old.found.done() and time.monotonic() > old.began + _RENEW_SECONDS:
            self._look_up(progress, catalog, end)
            if progress.lookup is not None:
                progress.lookup.meanwhile = old.answer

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
        if self._stall.has_lasted(patience_steps, bool(self._offers) and not is_busy):
            for progress in self._offers:
                progress.may_load = False
        self._offers = []
        self._prefetches.end_step()
        self.lookups.end_step()


def _loadable(progress: Progress, catalog: Catalog) -> int:
    """The end of the longest possible hit."""
    if not (progress.may_load and progress.has_names and compat.may_read_pool(progress.request)):
        return 0
    tokens = progress.request.num_tokens
    if progress.uses_tail and tokens == progress.request.num_prompt_tokens:
        return catalog.hand_off_end(tokens)
    return min(catalog.last_block(tokens), catalog.whole_chunks(tokens))
