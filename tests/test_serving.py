"""What operators, routers and clients see of the pool through a real `vllm serve`."""

import itertools
import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path
from unittest import mock

import httpx
import msgspec
import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families
from vllm.distributed.kv_events import BlockStored, KVEventBatch

from tests.support import pools
from tests.support.checkpoints import prompt
from tests.support.engines import transfer_config
from tests.support.servers import MODEL_NAME, Server
from vllm_kvpool import metrics
from vllm_kvpool.pool.network import free_ports

ROOT = Path(__file__).parents[1]
SEEDS = itertools.count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("serving"))
    pools.stop_all(folder)


@pytest.fixture(scope="module")
def subscriber():
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.bind(f"tcp://127.0.0.1:{free_ports(1)[0]}")  # Or vLLM would, on every interface.
        socket.subscribe(b"")
        socket.rcvtimeo = 30_000
        yield socket


@pytest.fixture(scope="module")
def server(model, folder, subscriber):
    events = {"enable_kv_cache_events": True, "endpoint": subscriber.last_endpoint.decode()}
    arguments = ["--skip-tokenizer-init", f"--kv-events-config={json.dumps(events)}"]
    transfer = transfer_config(pool_size=pools.POOL_SIZE, chunk_size=128)
    with mock.patch.dict(os.environ, VLLM_SERVER_DEV_MODE="1", VLLM_LOG_STATS_INTERVAL="0.5"):
        server = Server(model, transfer, folder, folder / "log", arguments)
    try:
        server.await_start()
        subscriber.poll(100)  # Takes in the publisher's connection, and so subscribes.
        yield server
    finally:
        server.close()


@pytest.fixture(autouse=True)
def same_pool(pool_dir, folder, monkeypatch):
    monkeypatch.setenv("KVPOOL_DIR", str(folder))


@pytest.fixture
def tokens():
    return prompt(400, seed=next(SEEDS))


def complete(server, tokens, **fields):
    """Returns the tokens that came from the pool, once the request's save has ended too."""
    body = {"model": MODEL_NAME, "prompt": tokens, "max_tokens": 2} | fields
    with httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client:
        reply = client.post("/v1/completions", json=body).raise_for_status().json()
        # A pause waits for the connector, and empties vLLM's own cache.
        client.post("/pause", params={"mode": "wait"}).raise_for_status()
        client.post("/resume").raise_for_status()
    return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def samples(server):
    page = httpx.get(f"{server.url}/metrics", trust_env=False).text
    return [each for family in text_string_to_metric_families(page) for each in family.samples]


def series(server):
    """Ours, as `name` or `name/value of our label`."""
    found = Counter()
    for name, labels, value, *_ in samples(server):
        ours = [labels[label] for label in ("source", "cause", "work") if label in labels]
        if name.startswith("vllm:kvpool_"):
            found["/".join([name.removeprefix("vllm:kvpool_"), *ours])] += value
    return found


def test_the_metrics_follow_a_miss_a_hit_and_a_corrupt_hit(server, tokens):
    before = series(server)
    assert [complete(server, tokens) for _ in range(2)] == [0, 384]
    pools.fill_with_nans()
    complete(server, tokens)
    expected = {
        "looked_up_tokens_total": 3 * 384,
        "saved_tokens_total": 2 * 384,
        "loaded_tokens_total/host": 384,
        "loaded_tokens_total/remote": 0,
        "failed_load_tokens_total/corrupt": 384,
        "load_seconds_count": 2,
        "save_seconds_count": 2,
    }
    pools.wait_until(lambda: (series(server) - before)["saved_tokens_total"] == 2 * 384)
    new = series(server) - before
    assert {name: new[name] for name in expected} == expected
    assert new["lookup_seconds_count"] >= 3
    assert 0 < new["loaded_bytes_total/host"] == new["load_size_bytes_sum"]
    assert new["saved_bytes_total"] == new["save_size_bytes_sum"] > 2 * new["load_size_bytes_sum"]


def test_a_busy_engine_logs_one_line(server, tokens):
    def has_logged_a_hit():
        complete(server, tokens)
        return re.search(r"KV Transfer metrics: .*loaded_tokens/host=\d", server.log.read_text())

    pools.wait_until(has_logged_a_hit)


def test_the_dashboard_and_the_manual_name_real_metrics(server):
    real = {each.name: each.labels for each in samples(server)}
    dashboard = json.loads((ROOT / "examples/grafana/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries.append(dashboard["templating"]["list"][1]["query"])
    assert len(queries) > 10
    for query in queries:
        names = re.findall(r"vllm:\w+", query)
        labels = re.findall(r"by \((\w+)\)", query) + re.findall(r"\{(\w+)=", query)
        assert names and all(real[name].keys() >= set(labels) for name in names), query
    manual = (ROOT / "docs/metrics.md").read_text()
    for name, metric in (metrics.COUNTERS | metrics.HISTOGRAMS | metrics.GAUGES).items():
        assert any(each.startswith(f"vllm:kvpool_{name}") for each in real)
        assert all(f"`{word}`" in manual for word in (name, *filter(None, metric.values)))


def test_a_subscriber_hears_of_stored_chunks_as_of_the_devices_own_blocks(server, subscriber):
    tokens = prompt(1100, seed=next(SEEDS))  # Two steps, so that one event has a parent.
    complete(server, tokens, cache_salt="salt")
    heard = {"GPU": {}, "cpu": {}}
    while sum(len(block[1]) for block in heard["cpu"].values()) < 1024:
        batch = msgspec.msgpack.decode(subscriber.recv_multipart()[-1], type=KVEventBatch)
        for event in filter(lambda each: isinstance(each, BlockStored), batch.events):
            size, parents = event.block_size, [event.parent_block_hash, *event.block_hashes]
            for index, block_hash in enumerate(event.block_hashes):
                own = event.token_ids[index * size : (index + 1) * size]
                if any(own == tokens[at : at + size] for at in range(0, len(tokens), size)):
                    block = parents[index], own, event.extra_keys[index], event.kv_cache_spec_kind
                    heard[event.medium][block_hash] = block
    assert heard["cpu"] == dict(itertools.islice(heard["GPU"].items(), len(heard["cpu"])))


@pytest.mark.parametrize(
    ("params", "saved"),
    [
        ({"skip_save": True}, 0),
        ({"skip_save": "false", "skip_load": None}, 384),
        ({"max_offload_tokens": 300}, 256),
        ({"max_offload_tokens": 0}, 0),
        ({"max_offload_tokens": "lots"}, 0),
        ({"skip-save": True}, 0),
        ({"max_load_tokens": 5, "remote_host": "another connector's"}, 384),
    ],
)
def test_a_request_limits_its_own_save(server, tokens, params, saved):
    complete(server, tokens, kv_transfer_params=params)
    assert complete(server, tokens) == saved


def test_a_request_that_skips_loading_still_saves_and_the_reverse(server, tokens):
    for params, cached in [({"skip_load": True}, 0)] * 2 + [({"skip_save": True}, 384)]:
        assert complete(server, tokens, kv_transfer_params=params) == cached


def test_the_breakers_show_an_outage_and_its_end(server, folder):
    def open_breakers():
        complete(server, prompt(400, seed=next(SEEDS)))
        return [series(server)[f"breaker_open/{work}"] for work in ("lookups", "saves")]

    (pool,) = pools.servers(folder)
    assert open_breakers() == [0, 0]
    pool.suspend()
    try:
        pools.wait_until(lambda: open_breakers() == [1, 1])
    finally:
        pool.resume()
    assert series(server)["dropped_save_tokens_total/unavailable"] >= 384
    pools.wait_until(lambda: open_breakers() == [0, 0])


def test_status_lists_the_engine_and_clear_knows_its_served_name(server, tokens):
    def kvpool(*arguments):
        return subprocess.check_output([*pools.KVPOOL, *arguments], text=True)

    pools.wait_until(lambda: complete(server, tokens) == 384)
    (engine,) = json.loads(kvpool("status", "--json"))["engines"]
    assert MODEL_NAME in engine["models"] and engine["keys_found"] >= 3
    assert "Removed" in kvpool("clear", f"--model={MODEL_NAME}")
    assert complete(server, tokens) == 0
