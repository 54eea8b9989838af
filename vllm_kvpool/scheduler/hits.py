"""How much of a request the pool is to supply."""

from functools import partial

from vllm_kvpool import compat
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.keys import ChunkedTokenDatabase
from vllm_kvpool.log import logger
from vllm_kvpool.scheduler import hand_off
from vllm_kvpool.scheduler.lookup import Lookups
from vllm_kvpool.scheduler.policy import LoadPolicy
from vllm_kvpool.scheduler.progress import Progress


class Hits:
    def __init__(self, settings: ConnectorSettings) -> None:
        self.lookups = Lookups(settings)
        self.policy = LoadPolicy(settings.load_policy == "always")
        self._offers: list[Progress] = []
        self._idle_steps = 0
        self._has_met_a_stranger = False

    def offer(
        self, progress: Progress, database: ChunkedTokenDatabase, local_tokens: int
    ) -> int | None:
        """Tokens that the pool can add to a local hit, or None while it is being asked."""
        request = progress.request
        if not progress.may_load or not compat.may_read_pool(request):
            return 0
        end = _loadable(progress, database)
        if end <= local_tokens:
            return 0
        if progress.lookup is None or progress.lookup.start > local_tokens:
            self._look_up(progress, database, local_tokens, end)
        stored_until = self._result(progress)
        if stored_until is not None and stored_until < end and progress.is_incoming:
            stored_until = self._await_hand_off(progress, database, stored_until, end)
        if stored_until is None:
            return None
        stored = offered = max(0, min(stored_until, end) - local_tokens)
        if not progress.is_incoming:
            offered = self.policy.worth_loading(stored, database.chunk_size)
        progress.declined_tokens = stored - offered
        if offered:
            self._offers.append(progress)
        return offered

    def _look_up(
        self, progress: Progress, database: ChunkedTokenDatabase, start: int, end: int
    ) -> None:
        hashes = list(progress.request.block_hashes)
        chunks_of = partial(
            database.process_tokens, block_hashes=hashes, tail=progress.tail(database)
        )
        progress.lookup = self.lookups.begin(chunks_of, database.chunk_size, start, end)

    def _result(self, progress: Progress) -> int | None:
        return self.lookups.result(progress.lookup) if progress.lookup else 0

    def _await_hand_off(
        self, progress: Progress, database: ChunkedTokenDatabase, stored_until: int, end: int
    ) -> int | None:
        """Prefill replies before its save has landed, so ask again for a while."""
        if hand_off.comes_from_a_stranger(progress.request, database):
            if not self._has_met_a_stranger:
                logger.warning(
                    "KV pool: a hand-off came from an engine with other chunk names or another "
                    "PYTHONHASHSEED, and is recomputed. Compare the lines 'chunks are named'."
                )
            self._has_met_a_stranger = True
            return stored_until
        progress.wait = progress.wait or hand_off.Wait()
        if not (self.lookups.is_up and progress.wait.goes_on(stored_until)):
            return stored_until
        if progress.wait.take_turn():
            self._look_up(progress, database, progress.local_tokens, end)
        result = self._result(progress)
        return result if result is not None and result >= end else None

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


def _loadable(progress: Progress, database: ChunkedTokenDatabase) -> int:
    """The end of the longest possible hit. The last token is always computed, for its logits."""
    tokens = progress.request.num_tokens
    if progress.uses_tail and tokens == progress.request.num_prompt_tokens:
        return database.hand_off_end(tokens)
    last_block = (tokens - 1) // database.block_size * database.block_size
    return min(last_block, tokens - tokens % database.chunk_size)
