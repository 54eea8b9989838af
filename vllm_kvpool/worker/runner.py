"""Carries out each step's plan and reports on it. Runs on the model's thread alone."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace

import torch
from vllm.config import VllmConfig

from vllm_kvpool import compat, metrics
from vllm_kvpool.compat.cache_groups import CacheGroup, is_plain
from vllm_kvpool.compat.weight_calls import Effect, watch_adapters, watch_worker
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.device import open_device
from vllm_kvpool.jobs import Load, StepPlan, WorkerReport, WorkerState, count_tokens
from vllm_kvpool.keys.identity import EngineIdentity
from vllm_kvpool.log import logger
from vllm_kvpool.metrics import Counters
from vllm_kvpool.pool.directory import digests_directory
from vllm_kvpool.pool.launch import meet_pool
from vllm_kvpool.support import has_neighbours
from vllm_kvpool.worker import stages
from vllm_kvpool.worker.adapters import Adapters
from vllm_kvpool.worker.holdings import find_holdings
from vllm_kvpool.worker.layerwise import Gates, Hooks
from vllm_kvpool.worker.loader import Loaded, Loader
from vllm_kvpool.worker.mover import Mover, skipped
from vllm_kvpool.worker.open_loads import OpenLoads, refused
from vllm_kvpool.worker.open_saves import OpenSaves
from vllm_kvpool.worker.pace import Pace
from vllm_kvpool.worker.saver import Saver, Saving

# Empty steps would take the GIL from the loader, and then sleep through its end. A request that
# arrives at such an idle engine waits this long at most.
_IDLE_WAIT_SECONDS = 0.005


class Runner:
    def __init__(
        self,
        config: VllmConfig,
        groups: list[CacheGroup],
        num_blocks: int,
        settings: ConnectorSettings,
        counters: Counters,
    ) -> None:
        assert config.kv_transfer_config is not None
        self._config = config
        self._role = config.kv_transfer_config.kv_role
        self._groups = groups
        self._num_blocks = num_blocks
        self._settings = settings
        self._counters = counters
        self._adapters = Adapters(config.lora_config)
        self._shared_as: str | None = None
        self._facts: dict[str, str] = {}
        self._movers: list[Mover] = []
        self._saver: Saver | None = None
        self._plan = StepPlan()
        self._keys_are_current = False
        self._before_forward: object = None
        self._saves = OpenSaves()
        self._bad_steps = self._bad_steps_seen = 0
        self._steps_until_heard = 0
        """Until then the scheduler may not know of the last load that ended."""
        self._reported: WorkerState | None = None

    def register(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, settings = self._config, self._settings
        self._has_neighbours = has_neighbours(config)
        self._kv_caches = dict(kv_caches)  # Keeps their memory alive.
        self._place = compat.own_place()
        self._holdings = find_holdings(
            config, self._groups, self._num_blocks, kv_caches, self._place, settings
        )
        self._identity = EngineIdentity(config, self._holdings.facts, digests_directory())
        device = next(iter(kv_caches.values())).device
        self._device = open_device(device)
        self._pace = Pace(self._device, tells_far_from_near=compat.is_on_one_host(config))
        self._loads = OpenLoads(self._groups, self._pace)
        self._step_loads = OpenLoads(self._groups, self._pace)
        self.hooks = Hooks(self._device)
        watch_worker(self._around_worker_call)
        if config.lora_config is not None:
            watch_adapters(self._adapters.reading)
        meet_pool(settings)
        self._share()
        if device.type == "cpu":
            self.start()

    def _share(self) -> None:
        """Only while the cache holds no KV of other weights."""
        if self._identity.is_private:
            if not (self._settings.loads(self._role) and self._settings.saves(self._role)):
                return  # Nobody would read what it saved, or save what it looked for.
            logger.info("KV pool: the weights are unknown, so chunks are for this engine alone.")
        self._shared_as, self._facts = self._identity.digest(), self._identity.describe()

    @contextmanager
    def _around_worker_call(self, name: str, effect: Effect) -> Iterator[None]:
        if self._shared_as is not None:
            self.drain()
        if effect is Effect.KEEPS_WEIGHTS:
            yield
            return
        if self._shared_as is not None:
            logger.warning(
                "KV pool: %s can change the weights, so the pool is left alone until the prefix "
                "cache has been reset.",
                name,
            )
        self._shared_as = None
        self._loads.void(metrics.NEW_WEIGHTS)
        with self._identity.changing(effect):
            yield

    def start(self) -> None:
        """Start the threads. Not before vLLM has captured its graphs, which pinning would break."""
        if self._movers:
            return
        shared = (self._holdings.shards, self._device, self._counters, self._settings)
        if self._settings.loads(self._role):
            longest = self._config.model_config.max_model_len
            self._loader = Loader(*shared, longest if self._settings.use_layerwise else 0)
            self._movers.append(self._loader)
        if self._settings.saves(self._role):
            self._saver = Saver(*shared)
            self._movers.append(self._saver)

    def begin_step(self, plan: StepPlan) -> None:
        self.start()
        # A neighbour may go on loading the old weights' KV, which we would then save.
        if self._shared_as is None and plan.cache_was_empty and not self._has_neighbours:
            self._share()
        if plan.cache_was_empty:
            self._adapters.forget_cache()
        self._plan = plan
        identity, self._bad_steps_seen = plan.premises.get(self._place, (None, 0))
        self._keys_are_current = identity is not None and identity == self._shared_as
        self._steps_until_heard -= 1
        if plan.loads or self._loads:
            self._loader.model_is_idle = plan.needs_its_loads or not plan.tokens
        if self._saver:
            self._saver.model_is_decoding = plan.tokens > 0 and not plan.has_prefill
        if plan.wants_report:
            self._reported = None
        self.hooks.begin_step(plan.has_prefill and bool(self._settings.use_layerwise))
        if plan.loads or plan.has_prefill:
            # Earlier work may still write to the blocks; this step's forward pass cannot.
            self._before_forward = self._device.mark()

    def start_loads(self, hooks_will_run: bool) -> None:
        loads, self._plan.loads = self._plan.loads, []
        if not self._plan.needs_its_loads:
            for batch in self._loader.in_batches(loads) if loads else ():
                self._loads.add(batch, self._load(batch))
            if self._plan.only_loads_wait and self._steps_until_heard <= 0:
                self._loads.await_one(_IDLE_WAIT_SECONDS)
        elif loads:
            has_stages = stages.are_worthwhile(self._loader.bytes_of(*loads))
            gates = self.hooks.make_gates(has_stages) if hooks_will_run else None
            self._step_loads.add(loads, outcome := self._load(loads, gates))
            if gates is None:
                self._step_loads.await_one()
                self._before_forward = self._device.mark()  # Or the load would count as prefill.
            else:
                outcome.add_done_callback(lambda _: gates.open(gates.markers))
                self._plan.has_prefill = False  # Its time will be the load's.
                self.hooks.reach()

    def _load(self, loads: list[Load], gates: Gates | None = None) -> Future[Loaded | None]:
        admitted = [load for load in loads if self._adapters.admit_load(load.adapter)]
        if not self._keys_are_current or not admitted:
            return refused(loads, metrics.NEW_WEIGHTS)
        compute_seconds = self._pace.compute_seconds(count_tokens(admitted))
        return self._loader.submit(admitted, self._before_forward, compute_seconds, gates)

    def _end_forward(self) -> None:
        """Nothing of a step may be reported or saved before its own loads have been checked."""
        all_have_waited = self.hooks.end_forward()
        if self._step_loads:
            self._step_loads.await_one()
            if not all_have_waited:
                self._step_loads.void(metrics.UNAVAILABLE)
            self._bad_steps += bool(self._step_loads.settle()[1])

    def start_saves(self) -> None:
        self._end_forward()
        plan, self._plan = self._plan, replace(self._plan, saves=[], used_prefixes=[])
        after_forward = self._device.mark() if plan.saves or plan.has_prefill else None
        if plan.has_prefill:
            self._pace.add_step(plan.tokens, self._before_forward, after_forward)
        self._adapters.note_forward(plan.adapters)
        # Until the scheduler has repaired a bad step, any request may have read its garbage.
        is_sound = self._keys_are_current and self._bad_steps_seen == self._bad_steps
        for job in plan.saves:
            spans = [s for s in job.spans if is_sound and self._adapters.may_save(s.adapter)]
            saving = Saving(skipped(), skipped())
            if spans and self._saver:
                saving = self._saver.submit(spans, after_forward, job.is_urgent)
            self._saves.add(job.id, saving, len(spans) == len(job.spans))
        if plan.used_prefixes and is_sound and self._movers and not any(self._place):
            self._movers[-1].refresh(plan.used_prefixes)

    def take_finished_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose asynchronous load has ended, and those that must start over."""
        self._end_forward()
        finished, failed = self._loads.settle()
        if finished:
            self._steps_until_heard = self._config.max_concurrent_batches
        return finished, set() if is_plain(self._groups) else failed

    def take_invalid_blocks(self) -> set[int]:
        return self._loads.take_invalid_blocks() | self._step_loads.take_invalid_blocks()

    def take_report(self) -> WorkerReport | None:
        state = WorkerState(
            self._shared_as,
            self._facts,
            self._holdings.storage,
            self._has_neighbours,
            self._bad_steps,
            self._pace.slow_rates,
            self._adapters.stale,
            frozenset(mover.purpose for mover in self._movers if not mover.is_up),
            self._saver is not None and self._pace.outruns_prefill(self._saver.tokens_per_second),
        )
        news = {self._place: state} if state != self._reported else {}
        self._reported = state
        released, saves = self._saves.take_released(), self._saves.take_ends()
        loads = self._loads.take_ends() + self._step_loads.take_ends()
        has_news = news or released or saves or loads
        return WorkerReport(news, released, saves, loads) if has_news else None

    def drain(self) -> None:
        """Return once no copy touches the KV cache."""
        for mover in self._movers:
            mover.lane.drain()

    def close(self) -> None:
        # Saves first: an engine that exits has only seconds to flush them.
        for mover in reversed(self._movers):
            mover.lane.close()
