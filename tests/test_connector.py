"""The hooks' contracts with vLLM, and what is refused at start-up."""

import pickle
import re
import time
from pathlib import Path

import pytest
from prometheus_client import REGISTRY
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory, KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorProm
from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import (
    PrefillPrefixLMAttention,
)

import vllm_kvpool
from tests.support.caches import BLOCK, IS_OLD_VLLM, Shape
from tests.support.checkpoints import prompt
from tests.support.modes import both_modes
from vllm_kvpool.connector import KVPoolConnector
from vllm_kvpool.errors import SetupError
from vllm_kvpool.jobs import LoadEnd, WorkerReport
from vllm_kvpool.metrics import COUNTERS


def answer(rig, request, local_tokens=0):
    while (result := rig.connector.get_num_new_matched_tokens(request, local_tokens))[0] is None:
        time.sleep(0.001)
    return result


def test_the_connector_is_found_by_name_and_by_module():
    vllm_kvpool.register()
    vllm_kvpool.register()
    for path in (None, "vllm_kvpool.connector"):
        config = KVTransferConfig(
            kv_connector="KVPoolConnector", kv_role="kv_both", kv_connector_module_path=path
        )
        assert KVConnectorFactory.get_connector_class(config) is KVPoolConnector


@pytest.mark.parametrize("load_async", [True, False])
def test_get_num_new_matched_tokens(make_rig, load_async):
    make_rig().run(prompt(256))
    rig = make_rig(load_async=load_async)
    request = rig.request(prompt(256))
    assert answer(rig, request, 3 * BLOCK) == (4 * BLOCK, load_async)
    assert answer(rig, request) == answer(rig, request) == (7 * BLOCK, load_async)
    assert answer(rig, request, 7 * BLOCK) == (0, False)
    assert answer(rig, rig.request(prompt(256, seed=1))) == (0, False)
    assert rig.connector.may_load_async(request) == load_async
    assert rig.worker.supports_transfer_polling == load_async
    assert not rig.connector.requires_kv_delivery


def test_only_an_allocation_with_external_tokens_starts_a_load(make_rig):
    make_rig().run(prompt(256))
    rig = make_rig()
    request = rig.request(prompt(256))
    assert answer(rig, request)[0]
    blocks = rig.scheduler.kv_cache_manager.allocate_slots(request, 256)
    rig.connector.update_state_after_alloc(request, blocks, 0)
    assert rig.connector.build_connector_meta(rig.scheduler.schedule()).loads == []
    rig.connector.update_state_after_alloc(request, blocks, 3 * BLOCK)
    plan = pickle.loads(pickle.dumps(rig.scheduler.schedule().kv_connector_metadata))
    (load,) = plan.loads
    assert (load.start, load.end) == (0, 3 * BLOCK)
    assert [f"{key}/0.0.0" for key in load.spans[0].keys] == rig.keys(prompt(128))
    assert rig.scheduler.schedule().kv_connector_metadata.loads == []

    worker = rig.worker
    worker.bind_connector_metadata(plan)
    worker.start_load_kv(None, anything="is accepted")
    worker.wait_for_layer_load("model.layers.0.attn")
    worker.save_kv_layer("model.layers.0.attn", None, None)
    worker.wait_for_save()
    worker.clear_connector_metadata()
    worker.unregister_kv_caches()
    # Polled with no metadata bound, it reports the load once.
    assert worker.get_transfer_results(set()).finished_recving == {request.request_id}
    assert worker.get_transfer_results(set()).finished_recving == set()
    assert worker.get_block_ids_with_load_errors() == set()
    assert worker.build_connector_worker_meta().ended_loads == [LoadEnd(load.id, 3 * BLOCK)]
    assert worker.build_connector_worker_meta() is None


def test_request_finished_never_delays_a_free_and_keeps_no_state(make_rig):
    rig = make_rig()
    rig.run(prompt(100))
    never_seen = rig.request(prompt(100))
    assert rig.connector.request_finished(never_seen, []) == (False, None)
    assert rig.connector.request_finished_all_groups(never_seen, ([],)) == (False, None)
    assert not rig.connector._planner._requests


def test_reports_merge_in_order():
    first = WorkerReport({0: "old", 1: "other"}, [1], 1, ["a"])
    merged = first.aggregate(WorkerReport({0: "new"}, [2], 1, ["b"]))
    assert merged == WorkerReport({0: "new", 1: "other"}, [1, 2], 2, ["a", "b"])


def test_stats_give_what_is_new(make_rig):
    rig = make_rig()
    rig.run(prompt(130))
    first = rig.worker.get_kv_connector_stats()
    assert rig.worker.get_kv_connector_stats() is None
    rig.run(prompt(70, seed=1))
    second = KVPoolConnector.build_kv_connector_stats(rig.worker.get_kv_connector_stats().data)
    assert first.aggregate(second).reduce() == {
        "longest_save_seconds": round(
            max(first.data["save_seconds"] + second.data["save_seconds"]), 4
        ),
        "saved_bytes": 3 * rig.object_bytes,
        "saved_tokens": 192,
    }


def test_every_count_is_a_prometheus_counter(make_rig):
    rig = make_rig()
    rig.run(prompt(130))
    metrics = KVConnectorProm(rig.config, ["engine"], {0: ["0"]})
    metrics.observe(rig.worker.get_kv_connector_stats().data)
    assert REGISTRY.get_sample_value("vllm:kvpool_saved_tokens_total", {"engine": "0"}) == 128
    source = "".join(file.read_text() for file in Path(vllm_kvpool.__file__).parent.rglob("*.py"))
    calls = re.findall(r"_counters\.add\((.*?)\)\n", source, re.DOTALL)
    assert set(re.findall(r"(\w+)=", " ".join(calls))) == set(COUNTERS)


def test_a_bad_option_is_reported_before_the_model_loads():
    assert not KVPoolConnector.requires_piecewise_for_cudagraph({})
    with pytest.raises(SetupError, match=r"kv_connector_extra_config: .*'chunk_size'"):
        KVPoolConnector.requires_piecewise_for_cudagraph({"chunk": 64})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"chunk_size": 48}, "whole number of 32-token blocks"),
        ({"chunk_size": 1 << 20}, "must be smaller than 16 MiB"),
        ({"pool_size": "1PB"}, "of memory is available"),
        ({"shape": Shape(tensor_ranks=2), "store_tp_size": 3}, "must be a multiple of 2"),
        ({"shape": Shape(("state", "full")), "store_tp_size": 2}, "cannot divide .* Mamba"),
        ({"layout": "LBNHC", "store_tp_size": 2}, "VLLM_KV_CACHE_LAYOUT=LBHNC"),
        ({"engine": {"hf_overrides": {"is_causal": False}}}, "non-causal"),
        ({"shape": Shape(("ring", "full"))}, "CircularBuffer cache"),
        ({"engine": {"load_format": "sharded_state"}}, "load_format=sharded_state"),
    ],
)
def test_refused_at_start_up(make_rig, options, reason):
    with pytest.raises(SetupError, match=reason):
        make_rig(**options)


@pytest.mark.parametrize(
    ("section", "name", "value", "reason"),
    [
        ("parallel_config", "prefill_context_parallel_size", 2, "prefill context"),
        ("parallel_config", "distributed_executor_backend", "external_launcher", "launcher"),
        ("parallel_config", "nnodes", 2, "set master_server_address"),
        ("cache_config", "enable_prefix_caching", False, "without --enable-prefix-caching"),
        ("cache_config", "prefix_caching_hash_algo", "xxhash", "without PYTHONHASHSEED"),
    ],
)
def test_refused_where_the_rig_cannot_go(make_rig, monkeypatch, section, name, value, reason):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    rig = make_rig(shape=Shape(("state", "full"), tensor_ranks=2))
    setattr(getattr(rig.config, section), name, value)
    with pytest.raises(SetupError, match=reason):
        KVPoolConnector(rig.config, KVConnectorRole.WORKER, rig.cache)


def test_a_layer_that_attends_to_later_tokens_is_refused(make_rig, monkeypatch):
    rig = make_rig()
    layer = PrefillPrefixLMAttention.__new__(PrefillPrefixLMAttention)
    monkeypatch.setitem(rig.config.compilation_config.static_forward_context, "layer", layer)
    with pytest.raises(SetupError, match="non-causal"):
        KVPoolConnector(rig.config, KVConnectorRole.WORKER, rig.cache)


def test_sync_loads_are_kept_only_where_vllm_recovers_from_their_failure(make_rig):
    rig = make_rig(load_async=False)
    rig.config.scheduler_config.async_scheduling = True
    connector = KVPoolConnector(rig.config, KVConnectorRole.WORKER, rig.cache)
    assert connector.may_load_async(None) == IS_OLD_VLLM


def test_a_multi_connector_must_recompute(make_rig):
    with pytest.raises(SetupError, match=r'needs "kv_load_failure_policy": "recompute"'):
        make_rig(neighbour={}, failure_policy="fail")


def test_a_hash_seed_that_limits_sharing_is_named(make_rig, monkeypatch, log):
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    make_rig()
    assert "only engines with this PYTHONHASHSEED" in log.text


HOSTILE_PARAMETERS = [
    *("text", 7, 1e308, True, ["list"], {}, {"a": {"b": [None] * 100_000}}),
    {"do_remote_prefill": True, "remote_block_ids": [[-1, 2**62]], "remote_host": "\0"},
    {"do_remote_decode": "yes", "do_remote_prefill": [0]},
    {"cache_salt": "theirs", "cache_prefix": "", "load_async": None},
    {"do_remote_prefill": 1, "kvpool_names": {"a": []}},
]


@both_modes
def test_kv_transfer_params_neither_stop_the_engine_nor_cross_a_salt(
    make_rig, monkeypatch, load_async
):
    monkeypatch.setattr("vllm_kvpool.scheduler.hand_off._PATIENCE_SECONDS", 0.05)
    rig = make_rig(load_async=load_async)
    rig.run(prompt(200), cache_salt="theirs")
    keys = rig.keys(prompt(200), "theirs")
    for index, parameters in enumerate([*HOSTILE_PARAMETERS, {"keys": keys}]):
        options = {"cache_salt": str(index), "params": parameters}
        assert rig.run(prompt(200), **options).computed == 200
        rig.forget_local_cache()
        assert rig.run(prompt(200), **options).computed <= 8
