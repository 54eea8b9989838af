"""Seeded schedules for the rig: traffic, aborts, resets and faults, in a repeatable order.

python -m tests.support.schedules --count 10000
"""

import argparse
import itertools
import logging
import os
import random
import sys
import tempfile
import uuid
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
from vllm.config import CUDAGraphMode

from tests.support import pools
from tests.support.caches import BLOCK, IS_OLD_VLLM, Shape
from tests.support.checkpoints import prompt, save_llama
from tests.support.forward import SAMPLED_TOKEN
from tests.support.rig import Rig
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.key_filter import KeyFilter
from vllm_kvpool.worker import stages

MAX_STEPS_TO_FINISH = 10_000
PARAMETERS = [None, "text", {"cache_salt": "a"}, *[{"do_remote_decode": True}] * 2]
PARAMETERS += [{"do_remote_prefill": True}] * 2
PARAMETERS += [{"skip_load": True}, {"max_offload_tokens": 100}]
LOAD_MODES = [{}, {"load_async": False}, {"use_layerwise": True}, *[{"use_layerwise": None}] * 2]

# Engines of one family share the pool, with whichever options they are listed with.
PLAIN = [(Shape(("full",) * 2, heads=1), {})]
FAMILIES = [
    *[PLAIN] * 6,
    [(Shape(("full", "window"), heads=1), {})],
    [(Shape(("window",), heads=1), {})],
    [(Shape(("thin window", "full"), heads=1), {})],
    [(Shape(("chunked", "full"), heads=1), {})],
    [(Shape(("state", "full"), heads=1), {})],
    [(Shape(("full",), tensor_ranks=ranks), {"store_tp_size": 2}) for ranks in (1, 2)],
    [(Shape(("full",), heads=1, tensor_ranks=2), {})],
    [(Shape(("full",), heads=1, tensor_ranks=2, context_ranks=2), {"chunk_size": 2 * BLOCK})],
    [(Shape(("full",) * 2, heads=1, stages=2), {})],
    [(Shape(("state", "full") * 2, tensor_ranks=2, stages=2), {})],
]


class InjectedBug(Exception):
    pass


class SteppedLane:
    """A lane with no thread. The schedule says when its tasks run, so a seed repeats exactly."""

    def __init__(self, upkeep, cleanup):
        self.upkeep, self._cleanup, self.tasks = upkeep, cleanup, deque()

    def submit(self, task, is_urgent=False):
        future = Future()

        def result():
            while not future.done():
                self.run_next()
            return Future.result(future)

        future.result = result
        (self.tasks.appendleft if is_urgent else self.tasks.append)((task, future))
        return future

    def run_next(self):
        self.carry_out(*self.tasks.popleft())

    def carry_out(self, task, future):
        if not future.done() and future.set_running_or_notify_cancel():
            result = None
            with suppress(InjectedBug):
                result = task()
            future.set_result(result)

    def drain(self):
        while self.tasks:
            self.run_next()

    def check_open(self):
        pass

    def close(self):
        self.drain()
        self._cleanup()


class Schedule:
    def __init__(self, seed, models):
        self.random = random.Random(seed)
        self.seen = Counter()
        """What happened, so that a run can show that its schedules are not vacuous."""
        self._models = models
        self._lanes, self._rigs = [], []
        self._armed = {}
        self._prompts = []
        self._eagerness = self.random.choice([0.15, 0.5, 0.9])

    def run(self):
        descriptors = psutil.Process().num_fds()
        with ExitStack() as stack:
            self._patch(stack)
            self._session = stack.enter_context(pools.connect())
            self._start_engines(stack)
            for _ in range(self.random.randrange(6)):
                self._add(self._rigs[0], is_new=True)
            self._finish(self._rigs[0])
            self._rigs[0].forget_local_cache()
            events = {self._step: 30, self._add: 8, self._abort: 1.5, self._reset: 0.5}
            if self.random.random() < 0.7:
                events |= {self._damage: 2, self._arm_fault: 1.5}
            for event in self.random.choices(list(events), list(events.values()), k=80):
                event(self.random.choice(self._rigs))
            for rig in self._rigs:
                self._finish(rig)
            self._armed.clear()
            for rig in self._rigs:
                self._audit(rig)
        assert psutil.Process().num_fds() <= descriptors, "staging or a socket was not given back"
        return self.seen

    def _patch(self, stack):
        def make_lane(name, upkeep, cleanup):
            self._lanes.append(SteppedLane(upkeep, cleanup))
            return self._lanes[-1]

        def fault_in(operation):
            fault = self._armed.pop(operation, None) if self._may_fail else None
            self.seen[f"{fault} in {operation}"] += fault is not None
            if fault == "bug":
                raise InjectedBug
            if fault == "error":
                raise PoolError("injected")
            return fault

        def start(session, operation, keys, size, slots):
            fault = fault_in(operation)
            self.seen["overlapping transfers"] += bool(session.transfers)
            transfers.setdefault(session, []).append((fault, len(keys)))
            keys, slots = ([], []) if fault == "full" else (keys, slots)
            real_start(session, operation, keys, size, slots)

        def call(session, operation, *arguments):
            is_finish = operation == "finish"
            fault, keys = transfers[session].pop(0) if is_finish else (fault_in(operation), 0)
            result = real_call(session, operation, *arguments)
            if fault == "late":
                raise PoolError("injected")  # The server did the work all the same.
            return [False] * keys if fault == "full" else result

        def may_have(key_filter, key):
            """Exact, since the keys of other seeds would pass some by chance."""
            if not filters:
                return True
            passes = real_may_have(key_filter, key)
            (exists,) = real_call(self._session, "exists", [key])
            assert passes or not exists, "the key filter hides a chunk"
            self.seen["lookups spared"] += not exists
            return exists

        def copy_in_turn(*arguments):
            self.seen["loads by layer"] += 1
            return real_copy_in_turn(*arguments)

        def wait(futures, seconds, _):
            for future in futures if seconds is None else ():
                future.result()

        class SteppedFuture(Future):
            def result(gate):
                loaders = [r._loader.lane for x in self._rigs for r in x.runners if r.hooks._gates]
                while not gate.done():
                    next(lane for lane in loaders if lane.tasks).run_next()
                return super().result()

        ticks, real_copy_in_turn = itertools.count(), stages.copy_in_turn
        real_call, real_start, transfers, self._may_fail = Session._call, Session.start, {}, False
        real_may_have, filters = KeyFilter.may_have, self.random.random() < 0.5
        keeps_up = self.random.random() < 0.5
        for name, value in {
            "worker.mover.Lane": make_lane,
            "scheduler.lookup.Lane": make_lane,
            "scheduler.lookup._WAIT_SECONDS_PER_STEP": 0,
            "scheduler.lookup._DEADLINE_SECONDS": 1e9,
            "scheduler.hits._FRESH_SECONDS": self.random.choice([-1, 1e9]),
            "scheduler.hits._RENEW_SECONDS": self.random.choice([-1, 1e9, 1e9]),
            "worker.stages._MIN_STAGE_BYTES": self.random.choice([0, 0, 1 << 30]),
            "worker.intake.copy_in_turn": copy_in_turn,
            "worker.layerwise.Future": SteppedFuture,
            "worker.open_loads.wait": wait,
            "worker.runner._IDLE_WAIT_SECONDS": 0,
            "worker.loader._SHORT_BYTES": 20 << 10,
            "scheduler.planner._UNUSED_LOAD_STEPS": 50,
            "worker.loader._SLACK_SECONDS": 1e9,
            "scheduler.hand_off.time": SimpleNamespace(monotonic=lambda: next(ticks) / 20),
            "pool.key_filter.KeyFilter.may_have": may_have,
            "pool.link.FIRST_REST_SECONDS": 0,
            "pool.client.SILENCE_SECONDS": 30,
            "pool.client.Session._call": call,
            "pool.client.Session.start": start,
            "worker.pace.Pace.outruns_prefill": lambda _, rate: keeps_up and rate > 0,
            "worker.chunk_format.STAGING_BYTES": self.random.choice([64 << 10, 256 << 10]),
        }.items():
            stack.enter_context(mock.patch(f"vllm_kvpool.{name}", value))

    def _start_engines(self, stack):
        choose, namespace = self.random.choice, uuid.uuid4().hex
        shared = {"cache_prefix": namespace, "chunk_size": choose([BLOCK, 2 * BLOCK])}
        models = choose([[0], [0], [0, 0], [0, 0], [0, 1]])
        family = choose(FAMILIES)
        for index, model in enumerate(models):
            shape, options = choose(family)
            groups = len(set(shape.layers))
            engine = {
                "max_model_len": 320,
                "max_num_batched_tokens": choose([48, 150, 512]),
                "max_num_seqs": choose([2, 16, 16]),
                "scheduling_policy": choose(["fcfs", "priority"]),
                "enable_prefix_caching": choose([True, True, True, False])
                or "state" in shape.layers,
            }
            # Drawn on both versions, so that a seed means the same on each.
            engine["async_scheduling"] = choose([True, True, False]) and not IS_OLD_VLLM
            neighbour = (
                shared | options | {"cache_prefix": f"{namespace}/2", "load_async": choose([0, 1])}
            )
            rig = Rig(
                self._models[model],
                role=choose(["kv_both", "kv_consumer", "kv_producer"]) if index else "kv_both",
                blocks=choose([13, 15, 20, 64]) * groups,
                shape=shape,
                engine=engine,
                neighbour=choose([None] * 6 + [neighbour]),
                is_first=choose([True, False]),
                **choose(LOAD_MODES),
                read_in_place=choose([True, False]),
                save_decode_cache=choose([True, False, False]),
                discard_partial_chunks=choose([True, True, False]),
                **shared | options,
            )
            stack.callback(rig.close)
            self._delay_the_device(rig)
            self._rigs.append(rig)

    def _delay_the_device(self, rig):
        def has_reached(marker):
            if marker > step_began[0]:
                rig.forward.catch_up()
            return True

        def before_forward():
            step_began[0] = rig.runner._device.mark()

        step_began = [0]
        for runner in rig.runners:
            runner._device.has_reached = has_reached
        rig.before_forward, rig.after_forward = before_forward, rig.forward.withhold
        rig.before_delivery = self._run_lanes

    def _run_lanes(self):
        for lane in self._lanes:
            while lane.tasks and self.random.random() < self._eagerness:
                lane.run_next()
            if not lane.tasks and self.random.random() < 0.2:
                with suppress(InjectedBug):
                    lane.upkeep()

    def _step(self, rig):
        self._may_fail = True
        mode = self.random.choice([CUDAGraphMode.FULL, *[CUDAGraphMode.PIECEWISE] * 4])
        rig.forward_context["cudagraph_runtime_mode"] = mode
        rig.step()
        self._may_fail = False
        # A load is over too soon for the other events to meet it often.
        if rig.plans[-1][0] and self.random.random() < 0.15:
            self.random.choice([self._abort, self._abort, self._reset, self._damage])(rig)

    def _add(self, rig, is_new=False):
        draw = self.random.randrange
        if self._prompts and draw(5) and not is_new:
            tokens, salt = self.random.choice(self._prompts)
            tokens = tokens[: min(len(tokens), draw(2 * len(tokens)))]
        else:
            tokens, salt = (
                prompt(30 + draw(200), seed=draw(6)),
                self.random.choice([None, None, "a"]),
            )
        tokens = (tokens + prompt(self.random.choice([0, 1, draw(70)]), seed=draw(1000)))[:270]
        if draw(6) == 0:  # The next turn of a conversation.
            tokens = (tokens + [SAMPLED_TOKEN] * 40)[:270]
        self._prompts.append((tokens or [5], salt))
        rig.add(
            tokens or [5],
            max_tokens=self.random.choice([1, 1, 3, 12, 40]),
            cache_salt=salt,
            priority=draw(3),
            params=self.random.choice(PARAMETERS),
        )

    def _abort(self, rig):
        live = [each for each in rig.scheduler.requests.values() if not each.is_finished()]
        if live:
            # By state first, or the rare states would hardly ever be hit.
            state = self.random.choice(sorted({rig.state_of(each) for each in live}))
            request = self.random.choice([each for each in live if rig.state_of(each) == state])
            rig.abort(request)
            self.seen[f"aborts while {state}"] += 1

    def _reset(self, rig):
        """As vLLM's pause does it, with new weights before, after or not at all."""
        rig.deliver_all()
        new_weights = self.random.choice([None] * 4 + ["before", "after"])
        if new_weights == "before":
            rig.change_weights(self.random.random())
        assert rig.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
        if new_weights == "after":
            rig.change_weights(self.random.random())
        if new_weights and self.random.random() < 0.5:
            rig.planner.expect_news()  # Otherwise, as if they came by a way that it cannot see.
        self.seen["new weights" if new_weights else "resets"] += 1

    def _damage(self, rig):
        if not self._prompts or rig.catalog is None:
            return
        shard = self.random.choice(rig.runner._holdings.shards)
        keys = rig.keys(*self.random.choice(self._prompts), group=shard.group)
        for key in self.random.sample(keys, min(2, len(keys))):
            at, removes = self.random.randrange(1024), self.random.random() < 0.5
            if removes:
                self._session.remove([key])
            else:
                pools.flip(self._session, key, shard.format.object_bytes, at)

    def _arm_fault(self, rig):
        operation = self.random.choice(["exists", "locate", "get", "put", "remove", "refresh"])
        faults = ["error", "late", "bug"] + ["full"] * 3 * (operation == "put")
        self._armed[operation] = self.random.choice(faults)

    def _finish(self, rig):
        for _ in range(MAX_STEPS_TO_FINISH):
            if not rig.scheduler.has_requests():
                rig.deliver_all()
                break
            self._step(rig)
        assert not rig.scheduler.has_requests(), "the engine has stalled"
        rig.check_idle()

    def _audit(self, rig):
        """Read back all that the schedule left in the pool."""
        self.seen["preemptions"] += sum(o.request.num_preemptions for o in rig.outcomes.values())
        self.seen += rig.totals
        self._eagerness = 1
        for lane in self._lanes:
            lane.drain()
            lane.upkeep()
        assert not any(getattr(mover, "_refused", None) for r in rig.runners for mover in r._movers)
        rig.forget_local_cache()
        for tokens, salt in self._prompts:
            rig.add(tokens, cache_salt=salt, params={"do_remote_decode": True})
        self._finish(rig)


def save_models(folder):
    return [save_llama(folder / str(seed), seed) for seed in range(2)]


def run(seeds, models):
    """Needs a running pool."""
    seen = Counter()
    for seed in seeds:
        try:
            seen += Schedule(seed, models).run()
        except Exception as error:
            error.add_note(f"Repeat: python -m {__spec__.name} --first {seed} --count 1")
            raise
    return seen


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=10_000)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        os.environ["KVPOOL_DIR"] = str(folder / "pool")
        stack.callback(pools.stop_all, folder)
        pools.serve(pool_size="64MiB")
        models, seen = save_models(folder), Counter()
        seeds = range(options.first, options.first + options.count)
        for done in range(0, len(seeds), 100):
            seen += run(seeds[done : done + 100], models)
            print(f"{min(done + 100, len(seeds))} of {len(seeds)} passed", file=sys.stderr)
    for name, count in sorted(seen.items()):
        print(f"{count:12,} {name}")


if __name__ == "__main__":
    main()
