"""vLLM's real scheduler, both halves of the connector and real Mooncake, with no engine.

Only the forward pass is a stand-in: it writes KV that is a function of the whole prefix, and
checks all the KV that it reads.
"""

import itertools
import time
from collections import deque
from dataclasses import dataclass, field, fields

import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory, KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_utils
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from tests.support import pools
from tests.support.checkpoints import DEVICE

BLOCK = 32
CHUNK = 64
LAYERS, HEAD_SIZE = 3, 32
SAMPLED_TOKEN = 7
IS_OLD_VLLM = hasattr(kv_cache_interface, "FullAttentionSpec")


def plan_cache(config, layout, blocks, heads):
    """The scheduler's and the worker's description of the cache, as the engine would plan them."""
    names = [f"model.layers.{index}.attn" for index in range(LAYERS)]
    shape = {"num_kv_heads": heads, "head_size": HEAD_SIZE, "dtype": config.model_config.dtype}
    spec_class = "FullAttentionSpec" if IS_OLD_VLLM else "AttentionSpec"
    spec = getattr(kv_cache_interface, spec_class)(block_size=BLOCK, **shape)
    memory = [blocks * LAYERS * spec.page_size_bytes]
    if IS_OLD_VLLM:
        layout = resolve_kv_cache_layout(config, [[layout]], [spec])
        (worker,) = kv_cache_utils.get_kv_cache_configs(
            config, [dict.fromkeys(names, spec)], memory
        )
        scheduler = kv_cache_utils.generate_scheduler_kv_cache_config([worker])
    else:
        from vllm.v1.core import kv_cache_planning as planning
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        layers = dict.fromkeys(names, FullAttentionManager.layer_config(spec))
        layout = resolve_kv_cache_layout(config, [[layout]], layers.values())
        groups = planning.get_global_kv_cache_groups(config, [layers])
        scheduler, (worker,) = planning.plan_kv_cache(config, [layers], memory, groups)
    for cache in (scheduler, worker):
        cache.hash_block_size = cache.cache_hit_alignment_tokens = BLOCK
    config.cache_config.num_gpu_blocks = scheduler.num_blocks
    return scheduler, worker, layout


@dataclass
class Outcome:
    request: Request
    computed: int = 0
    """Tokens that went through the forward pass, repeats included."""
    tokens: list = field(default_factory=list)


class Rig:
    def __init__(
        self, model, role="kv_both", layout="LBHNC", blocks=256, heads=2, engine=(), **options
    ):
        options = {"pool_size": pools.POOL_SIZE, "chunk_size": CHUNK} | options
        transfer = KVTransferConfig(
            kv_connector="KVPoolConnector", kv_role=role, kv_connector_extra_config=options
        )
        arguments = {
            "skip_tokenizer_init": True,
            "dtype": "bfloat16",
            "max_model_len": 1024,
            "block_size": BLOCK,
            "max_num_batched_tokens": 2048,
            "max_num_seqs": 16,
            "enforce_eager": True,
        } | dict(engine)
        self.config = EngineArgs(
            model=str(model), kv_transfer_config=transfer, **arguments
        ).create_engine_config()
        scheduler_cache, self.cache, layout = plan_cache(self.config, layout, blocks, heads)
        self.worker = KVConnectorFactory.create_connector(
            self.config, KVConnectorRole.WORKER, self.cache
        )
        self.kv = allocate_kv_cache(self.cache, DEVICE, layout)
        self.worker.register_kv_caches(self.kv)
        kv_cache_utils.init_none_hash(sha256)
        self.scheduler = self.config.scheduler_config.get_scheduler_cls()(
            self.config, scheduler_cache, StructuredOutputManager(self.config), BLOCK, BLOCK
        )
        self.connector = self.scheduler.connector
        self.outcomes = {}
        self.plans = []
        self.before_forward = lambda: None
        self._ids = itertools.count()
        self._in_flight = deque()
        self.step()
        self.runner = self.worker._runner
        self.object_bytes = self.runner._format.object_bytes
        for mover in self.runner._movers:
            mover.await_pinning()

    @property
    def totals(self):
        return self.worker.counters.totals() + self.connector.counters.totals()

    def request(self, tokens, max_tokens=1, cache_salt=None, **sampling):
        return Request(
            f"request-{next(self._ids)}",
            list(tokens),
            SamplingParams(max_tokens=max_tokens, ignore_eos=True, **sampling),
            None,
            cache_salt=cache_salt,
            block_hasher=kv_cache_utils.get_request_block_hasher(BLOCK, sha256),
        )

    def keys(self, tokens):
        chunks = self.runner._database.process_tokens(
            0, len(tokens), self.request(tokens).block_hashes
        )
        return [chunk.key for chunk in chunks]

    def add(self, tokens, **options):
        request = self.request(tokens, **options)
        self.outcomes[request.request_id] = Outcome(request)
        self.scheduler.add_request(request)
        return self.outcomes[request.request_id]

    def run(self, tokens, **options):
        outcome = self.add(tokens, **options)
        self.finish()
        assert len(outcome.tokens) == options.get("max_tokens", 1)
        return outcome

    def step_until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the rig made no progress"
            if not self.step():
                time.sleep(0.001)

    def finish(self):
        self.step_until(lambda: not self.scheduler.has_requests())
        while self._in_flight:
            self._deliver()
        assert self.held_blocks == 0

    @property
    def held_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def forget_local_cache(self):
        assert self.scheduler.reset_prefix_cache()
        for view in self.kv.values():
            view.zero_()

    def step(self):
        """Schedule and run one step. With async scheduling, its output arrives a step later."""
        step = self.scheduler.schedule()
        plan, worker = step.kv_connector_metadata, self.worker
        self.plans.append((list(plan.loads), plan.save))
        worker.handle_preemptions(plan)
        worker.bind_connector_metadata(plan)
        if step.has_sync_kv_loads:
            worker.start_load_kv(None)
        self.before_forward()
        ids = list(step.num_scheduled_tokens)
        sampled = [self._forward(each, step.num_scheduled_tokens[each]) for each in ids]
        if not step.has_sync_kv_loads:
            worker.start_load_kv(None)
        worker.wait_for_save()
        results = worker.get_transfer_results(step.finished_req_ids)
        report = KVConnectorOutput(
            finished_recving=results.finished_recving,
            invalid_block_ids=worker.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
        )
        worker.clear_connector_metadata()
        output = {"req_ids": ids, "sampled_token_ids": sampled, "kv_connector_output": report}
        if "req_id_to_index" in {each.name for each in fields(ModelRunnerOutput)}:
            output["req_id_to_index"] = {each: index for index, each in enumerate(ids)}
        self._in_flight.append((step, ModelRunnerOutput(**output)))
        while len(self._in_flight) >= (self.config.max_concurrent_batches if ids else 1):
            self._deliver()
        return bool(ids)

    def _deliver(self):
        for outputs in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
            for output in outputs.outputs:
                assert set(output.new_token_ids) <= {SAMPLED_TOKEN}, "a token came from wrong KV"
                self.outcomes[output.request_id].tokens += output.new_token_ids

    def _forward(self, request_id, count):
        """Wrong KV spoils the new KV and the token, as it would in a model."""
        request = self.scheduler.requests[request_id]
        self.outcomes[request_id].computed += count
        end = request.num_computed_tokens
        start = end - count
        tokens = [*request.all_token_ids, *[SAMPLED_TOKEN] * 2][:end]
        prefixes = itertools.accumulate(tokens, lambda state, token: (state * 31 + token) % 32749)
        states = torch.tensor(list(prefixes))
        (table,) = self.scheduler.kv_cache_manager.get_block_ids(request_id)
        positions = torch.arange(end)
        blocks = torch.tensor(table)[positions // BLOCK].to(DEVICE)
        slots = (positions % BLOCK).to(DEVICE)
        is_right = True
        for layer, view in enumerate(self.kv.values()):
            words = view.view(torch.int16)
            within_token = torch.arange(words[0, :, 0].numel()).view(words[0, :, 0].shape)
            expected = ((states[:, None, None] + 999 * layer + within_token) % 32749).short()
            expected = expected.to(DEVICE)
            is_right &= torch.equal(words[blocks[:start], :, slots[:start]], expected[:start])
            words[blocks[start:], :, slots[start:]] = expected[start:] + (not is_right)
        return [SAMPLED_TOKEN + (not is_right)] if end >= request.num_tokens else []

    def close(self):
        self.worker.shutdown()
        self.connector.shutdown()
