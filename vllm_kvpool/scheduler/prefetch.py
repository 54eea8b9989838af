"""Having the chunks of requests that wait in the queue brought to this host."""

from vllm_kvpool.scheduler.lookup import Lookups
from vllm_kvpool.scheduler.progress import Progress


class Prefetches:
    def __init__(self, lookups: Lookups, is_enabled: bool) -> None:
        self._lookups = lookups
        self._is_enabled = is_enabled
        self._looking: dict[str, Progress] = {}

    def watch(self, progress: Progress) -> None:
        if self._is_enabled and progress.lookup is not None:
            self._looking[progress.request.request_id] = progress

    def forget(self, progress: Progress) -> None:
        self._looking.pop(progress.request.request_id, None)

    def end_step(self) -> None:
        """Only now has a step passed a request over. One that is admitted loads at once."""
        for progress in list(self._looking.values()):
            lookup = progress.lookup
            assert lookup is not None
            if lookup.found.done():
                self.forget(progress)
                if (hit := lookup.answer.hit) > progress.local_tokens:
                    self._lookups.prefetch(lookup.search, progress.local_tokens, hit)
