"""How much of a request the pool is to supply."""

from vllm_kvpool import compat
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.keys import ChunkedTokenDatabase
from vllm_kvpool.scheduler.lookup import Lookups
from vllm_kvpool.scheduler.policy import LoadPolicy
from vllm_kvpool.scheduler.progress import Progress


class Hits:
    def __init__(self, settings: ConnectorSettings) -> None:
        self.lookups = Lookups(settings)
        self.policy = LoadPolicy(settings.load_policy == "always")
        self._offers: list[Progress] = []
        self._idle_steps = 0

    def offer(
        self, progress: Progress, database: ChunkedTokenDatabase, local_tokens: int
    ) -> int | None:
        """Tokens that the pool can add to a local hit, or None while it is being asked."""
        request = progress.request
        if not progress.may_load or not compat.may_read_pool(request):
            return 0
        # The last token is always computed, for its logits.
        end = (request.num_tokens - 1) // database.block_size * database.block_size
        if min(end, request.num_tokens - request.num_tokens % database.chunk_size) <= local_tokens:
            return 0
        progress.local_tokens = local_tokens
        if progress.lookup is None or progress.lookup.start > local_tokens:
            hashes = list(request.block_hashes)
            progress.lookup = self.lookups.begin(database, local_tokens, end, hashes)
        stored_until = self.lookups.result(progress.lookup) if progress.lookup else 0
        if stored_until is None:
            return None
        stored = max(0, min(stored_until, end) - local_tokens)
        offered = self.policy.worth_loading(stored, database.chunk_size)
        progress.declined_tokens = stored - offered
        if offered:
            self._offers.append(progress)
        return offered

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
