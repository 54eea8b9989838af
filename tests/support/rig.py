"""vLLM's real scheduler, both halves of the connector and real Mooncake, with no engine.

Only the forward pass is a stand-in.
"""

import copy
import functools
import itertools
import json
import pickle
import time
import zlib
from collections import Counter, deque
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from vllm import EngineArgs, SamplingParams
from vllm.config import CUDAGraphMode, KVTransferConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory, KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from tests.support import pools
from tests.support.caches import BLOCK, Shape, plan_cache
from tests.support.checkpoints import DEVICE
from tests.support.forward import SAMPLED_TOKEN, Forward, Layer
from vllm_kvpool.compat.weight_calls import Effect
from vllm_kvpool.scheduler.catalog import Names

CHUNK = 64


@dataclass
class Outcome:
    request: Request
    computed: int = 0
    """Tokens that went through the forward pass, repeats included."""
    tokens: list = field(default_factory=list)
    kv_transfer_params: dict | None = None


@functools.cache
def _engine_config(model, arguments):
    transfer = KVTransferConfig(kv_connector="KVPoolConnector", kv_role="kv_both")
    arguments = EngineArgs(model=model, kv_transfer_config=transfer, **json.loads(arguments))
    return arguments.create_engine_config()


def engine_config(model, arguments, transfer):
    """Building one takes longer than most tests, so they are copied."""
    config = copy.copy(_engine_config(str(model), json.dumps(arguments)))
    for section in ("cache_config", "scheduler_config", "parallel_config", "model_config"):
        setattr(config, section, copy.copy(getattr(config, section)))
    config.instance_id = str(time.time_ns())
    config.kv_transfer_config = KVTransferConfig(**transfer)
    return config


def transfer_config(role, options):
    defaults = {"pool_size": pools.POOL_SIZE, "chunk_size": CHUNK, "load_policy": "always"}
    defaults["use_layerwise"] = False  # Or how a test loads would depend on its other requests.
    return {
        "kv_connector": "KVPoolConnector",
        "kv_role": role,
        "kv_connector_extra_config": defaults | options,
    }


@functools.cache
def _checkpoint_name(file, changed_ns):
    return zlib.crc32(file.read_bytes())


def checkpoint_name(model):
    file = Path(model, "model.safetensors")
    return _checkpoint_name(file, file.stat().st_ctime_ns)


class Rig:
    """With a `neighbour`'s options, two connectors stand side by side in a MultiConnector."""

    def __init__(
        self,
        model,
        role="kv_both",
        layout="LBHNC",
        blocks=256,
        shape=None,
        engine=(),
        neighbour=None,
        is_first=True,
        failure_policy="recompute",
        **options,
    ):
        transfer = transfer_config(role, options)
        if neighbour is not None:
            both = [transfer, transfer_config("kv_both", neighbour)][:: 1 if is_first else -1]
            transfer = {
                "kv_connector": "MultiConnector",
                "kv_role": "kv_both",
                "kv_load_failure_policy": failure_policy,
                "kv_connector_extra_config": {"connectors": both},
            }
        arguments = {
            "skip_tokenizer_init": True,
            "dtype": "bfloat16",
            "max_model_len": 1024,
            "block_size": BLOCK,
            "max_num_batched_tokens": 2048,
            "max_num_seqs": 16,
            "enforce_eager": True,
        } | dict(engine)
        self.config = engine_config(model, arguments, transfer)
        shape = shape or Shape()
        shape.apply(self.config)
        scheduler_cache, caches, layout = plan_cache(self.config, shape, layout, blocks)
        self.workers, self.kvs, layers = [], [], []
        for place, cache in zip(shape.places, caches, strict=True):
            self._start_worker(place, cache, layout, shape.kernel_block)
            groups = enumerate(cache.kv_cache_groups)
            group_of = {name: index for index, group in groups for name in group.layer_names}
            for name, index in shape.layers_of(place).items():
                layers.append(Layer(self.kvs[-1][name], index, group_of[name], shape, place))
                layers[-1].name, layers[-1].worker = name, self.workers[-1]
        self.worker, self.kv, self.cache = self.workers[0], self.kvs[0], caches[0]
        kv_cache_utils.init_none_hash(sha256)
        self._hash_size = scheduler_cache.hash_block_size
        self.scheduler = self.config.scheduler_config.get_scheduler_cls()(
            self.config,
            scheduler_cache,
            StructuredOutputManager(self.config),
            scheduler_cache.cache_hit_alignment_tokens,
            self._hash_size,
        )
        self.connector = self.scheduler.connector
        self._aggregator = KVOutputAggregator(len(self.workers))
        self._halves = [getattr(c, "_connectors", [c]) for c in (*self.workers, self.connector)]
        self._ours = 0 if is_first else -1
        self.runners = [each._runner for half in self._halves[:-1] for each in half]
        self.runner = self._halves[0][self._ours]._runner
        self.planner = self._halves[-1][self._ours]._planner
        self.format = self.format_of(0)
        self.object_bytes = self.format.object_bytes
        self.forward = Forward(layers, checkpoint_name(model))
        self.outcomes = {}
        self.plans = []
        self.forward_context = {"cudagraph_runtime_mode": CUDAGraphMode.PIECEWISE}
        self.unhooked_layers = set()
        self.before_forward = self.after_forward = self.before_delivery = lambda: None
        self._ids = itertools.count()
        self._in_flight = deque()
        self._unreported_loads = Counter()
        self.step()
        for runner in self.runners:
            for mover in runner._movers:
                mover.await_pinning()

    def _start_worker(self, place, cache, layout, kernel_block):
        worker = KVConnectorFactory.create_connector(self.config, KVConnectorRole.WORKER, cache)
        self.workers.append(worker)
        kernel_blocks = kernel_block and [kernel_block] * len(cache.kv_cache_groups)
        self.kvs.append(allocate_kv_cache(cache, DEVICE, layout, kernel_blocks))
        with (
            mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", worker),
            mock.patch("vllm_kvpool.compat.own_place", lambda: place),
        ):
            worker.register_kv_caches(self.kvs[-1])

    @property
    def catalog(self):
        return self.planner._workers.catalog

    @property
    def totals(self):
        return sum((half[self._ours].counters.totals() for half in self._halves), Counter())

    def request(self, tokens, max_tokens=1, cache_salt=None, priority=0, params=None, **sampling):
        sampling["extra_args"] = {"kv_transfer_params": params}
        return Request(
            f"request-{next(self._ids)}",
            list(tokens),
            SamplingParams(max_tokens=max_tokens, ignore_eos=True, **sampling),
            None,
            cache_salt=cache_salt,
            priority=priority,
            block_hasher=kv_cache_utils.get_request_block_hasher(self._hash_size, sha256),
        )

    def keys(self, tokens, cache_salt=None, group=0):
        """Of every whole chunk and every shard, stored or not."""
        names = Names(self.request(tokens, cache_salt=cache_salt).block_hashes, None, None)
        group = self.catalog.groups[group]
        return group.object_keys(names.chunks(group, 0, len(tokens)))

    def add(self, tokens, **options):
        request = self.request(tokens, **options)
        self.outcomes[request.request_id] = Outcome(request)
        self.scheduler.add_request(request)
        return self.outcomes[request.request_id]

    def run(self, tokens, **options):
        outcome = self.add(tokens, **options)
        self.finish()
        return outcome

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def state_of(self, request):
        progress = self.planner._requests.get(request.request_id)
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            return "loading"
        if request.status == RequestStatus.RUNNING:
            table = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)[0]
            return "running" if self.planner._pins._pins.keys().isdisjoint(table) else "saving"
        if progress and progress.lookup and not progress.lookup.found.done():
            return "looking up"
        return "preempted" if request.status == RequestStatus.PREEMPTED else "queued"

    def step_until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the rig made no progress"
            if not self.step():
                time.sleep(0.001)

    def finish(self):
        self.step_until(lambda: not self.scheduler.has_requests())
        self.deliver_all()
        self.check_idle()

    def check_idle(self):
        """Every request has its answer, and every job has ended once and left nothing behind."""
        for outcome in self.outcomes.values():
            if outcome.request.status != RequestStatus.FINISHED_ABORTED:
                assert len(outcome.tokens) == outcome.request.max_tokens, "a request was lost"
        assert self.held_blocks == 0, "blocks have leaked"
        assert not any(self._unreported_loads.values())
        assert not any(r._loads or r._step_loads or r._saves for r in self.runners)
        assert not (self.planner._async_loads._holders or self.planner._loads._pending)
        assert self.planner._requests.keys().isdisjoint(self.outcomes)

    @property
    def held_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def forget_local_cache(self):
        assert self.scheduler.reset_prefix_cache()
        for view in (view for kv in self.kvs for view in kv.values()):
            view.zero_()

    def stored(self, tokens, group=0):
        with pools.connect() as session:
            return session.exists(self.keys(tokens, group=group))

    def format_of(self, group):
        return next(each.format for each in self.runner._holdings.shards if each.group == group)

    def before_next_load(self, action, of=None):
        """Act between a lookup and its load."""
        loader = self.runner._loader

        def submit(loads, *arguments):
            if of is None or of.request_id in [load.request_id for load in loads]:
                del loader.submit
                action()
            return type(loader).submit(loader, loads, *arguments)

        loader.submit = submit

    def change_weights(self, weights):
        with ExitStack() as stack:
            for runner in self.runners:
                stack.enter_context(runner._around_worker_call("the rig", Effect.ALTERS_WEIGHTS))
            self.forward.weights = weights

    def step(self):
        """Schedule and run one step. With async scheduling, its output arrives a step later."""
        step = self.scheduler.schedule()
        metadata = step.kv_connector_metadata
        plans = getattr(metadata, "metadata", [metadata])
        self.plans.append((list(plans[self._ours].loads), plans[self._ours].saves))
        for plan in plans:
            if not plan.needs_its_loads:
                self._unreported_loads.update(
                    [x.request_id for x in plan.loads] * len(self.workers)
                )
        for worker in self.workers:
            worker.handle_preemptions(metadata)
            worker.bind_connector_metadata(pickle.loads(pickle.dumps(metadata)))
            if step.has_sync_kv_loads:
                worker.start_load_kv(SimpleNamespace(attn_metadata={}, **self.forward_context))
        ids = list(step.num_scheduled_tokens)
        self.forward.begin_step()
        self.before_forward()
        has_hooks = ids and self.forward_context["cudagraph_runtime_mode"] != CUDAGraphMode.FULL
        self.forward.before_layer = self._call_hook if has_hooks else lambda _: None
        sampled = [self._forward(each, step.num_scheduled_tokens[each]) for each in ids]
        self.after_forward()
        output = {"req_ids": ids, "sampled_token_ids": sampled}
        if "req_id_to_index" in {each.name for each in fields(ModelRunnerOutput)}:
            output["req_id_to_index"] = {each: index for index, each in enumerate(ids)}
        outputs = [
            ModelRunnerOutput(**output, kv_connector_output=self._end_step(worker, step))
            for worker in self.workers
        ]
        self._in_flight.append((step, self._aggregator.aggregate(outputs)))
        self.before_delivery()
        while len(self._in_flight) >= (self.config.max_concurrent_batches if ids else 1):
            self._deliver()
        return bool(ids)

    def _call_hook(self, layer):
        if layer.name not in self.unhooked_layers:
            layer.worker.wait_for_layer_load(layer.name)

    def _end_step(self, worker, step):
        if not step.has_sync_kv_loads:
            worker.start_load_kv(None)
        worker.wait_for_save()
        results = worker.get_transfer_results(step.finished_req_ids)
        self._unreported_loads.subtract(results.finished_recving)
        report = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=worker.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
        )
        worker.clear_connector_metadata()
        return report

    def deliver_all(self):
        while self._in_flight:
            self._deliver()

    def _deliver(self):
        if len(self._in_flight) == 1:
            self.forward.catch_up()
        for outputs in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
            for output in outputs.outputs:
                assert set(output.new_token_ids) <= {SAMPLED_TOKEN}, "a token came from wrong KV"
                self.outcomes[output.request_id].tokens += output.new_token_ids
                self.outcomes[output.request_id].kv_transfer_params = output.kv_transfer_params

    def _forward(self, request_id, count):
        self.outcomes[request_id].computed += count
        tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
        return self.forward(self.scheduler.requests[request_id], tables, count)

    def close(self):
        for half in (*self.workers, self.connector):
            half.shutdown()
