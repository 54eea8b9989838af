"""What the scheduler side has heard from the workers."""

from collections.abc import Callable, Collection, Mapping

from vllm_kvpool.compat import Place
from vllm_kvpool.jobs import SlowRates, WorkerState
from vllm_kvpool.keys.adapters import Adapter
from vllm_kvpool.log import logger
from vllm_kvpool.scheduler.catalog import Catalog


class Workers:
    def __init__(self, count: int, catalog_of: Callable[[Collection[WorkerState]], Catalog]):
        self.count = count
        self._catalog_of = catalog_of
        self._states: dict[Place, WorkerState] = {}
        self._heard: set[Place] = set()
        self.catalog: Catalog | None = None
        """None unless all of them share."""
        self.premises: dict[Place, tuple[str | None, int]] = {}
        self.has_neighbours = False
        self.slow_rates = SlowRates()
        self.paused: frozenset[str] = frozenset()
        self.saves_keep_up = False
        self.stale_adapters: frozenset[Adapter] = frozenset()

    @property
    def have_reported(self) -> bool:
        return len(self._heard) == self.count

    @property
    def facts(self) -> dict[str, str]:
        return {
            f"stage{place.stage}.{name}" if place.stage else name: value
            for place, state in self._states.items()
            for name, value in state.facts.items()
        }

    def expect_news(self) -> None:
        self._heard.clear()

    def take(self, news: Mapping[Place, WorkerState]) -> bool:
        """True if chunks that were planned to be saved may not have been, or have new names."""
        self._heard.update(news)
        if all(self._states.get(place) == state for place, state in news.items()):
            return False
        self._states.update(news)
        states = self._states.values()
        self.has_neighbours = any(state.has_neighbours for state in states)
        by_kind = zip(*(state.slow_rates for state in states), strict=True)
        self.slow_rates = SlowRates(*(min(filter(None, each), default=None) for each in by_kind))
        self.paused = frozenset().union(*(state.paused for state in states))
        self.saves_keep_up = all(state.saves_keep_up for state in states)
        self.stale_adapters = frozenset().union(*(state.stale_adapters for state in states))
        before = self.premises
        self.premises = {place: (s.identity, s.bad_steps) for place, s in self._states.items()}
        is_known = len(states) == self.count and all(state.identity for state in states)
        catalog = self._catalog_of(states) if is_known else None
        if catalog != self.catalog:
            self.catalog = catalog
            if catalog is not None:
                logger.info("KV pool: chunks are named %s*", catalog.namespace)
        return self.premises != before
