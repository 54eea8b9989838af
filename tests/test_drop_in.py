"""Deployments of MooncakeStoreConnector and of vllm-ascend's pool, with only the name changed."""

import json
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import pools
from tests.support.checkpoints import prompt
from vllm_kvpool.config import ConnectorSettings, unneeded
from vllm_kvpool.config.connector import PLACEHOLDER_BUILDS
from vllm_kvpool.config.mooncake_file import Overrides
from vllm_kvpool.errors import SetupError
from vllm_kvpool.pool.network import free_ports

MASTER = "127.0.0.1:50051"  # Only ever parsed.
STORE_FILE = {
    "mode": "embedded",
    "metadata_server": "P2PHANDSHAKE",
    "global_segment_size": "64MB",
    "local_buffer_size": "4GB",
    "protocol": "tcp",
    "device_name": "",
    "enable_offload": False,
}
ASCEND_FILE = {
    "metadata_server": "P2PHANDSHAKE",
    "protocol": "ascend",
    "device_name": "",
    "global_segment_size": 1 << 30,
    "preferred_segment": False,
    "prefer_alloc_in_same_node": True,
}


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    names = [*Overrides.model_fields, *PLACEHOLDER_BUILDS, *unneeded.VARIABLES]
    for name in ("MOONCAKE_CONFIG_PATH", *names):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def save(tmp_path, monkeypatch):
    def save(**content):
        file = tmp_path / "mooncake.json"
        file.write_text(json.dumps({"master_server_address": MASTER} | content, indent=2))
        monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(file))
        return file

    return save


@pytest.fixture
def master():
    """Mooncake's own, with its default time-outs and no memory."""
    port, admin_port = free_ports(2)
    command = [sys.executable, "-m", "mooncake.cli", "--rpc_address=127.0.0.1"]
    command += [f"--rpc_port={port}", "--metrics_host=127.0.0.1", f"--metrics_port={admin_port}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            pools.wait_until(lambda: port in pools.listening_ports(psutil.Process(process.pid)))
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def read(**extra_config):
    return ConnectorSettings.read(extra_config)[0]


def pool_bytes(master):
    with pools.connect(master) as session:
        return session.greeting.pool_bytes


def test_a_mooncake_store_deployment_hits_within_its_tenant(make_rig, save, master, log):
    def engine(tenant, role):
        save(**STORE_FILE, master_server_address=master, tenant_id=tenant)
        keys = {"lookup_async": True, "lookup_rpc_port": 1, "enable_group_semantics": "true"}
        return make_rig(role=role, pool_size=None, **keys)

    engine("a", "kv_both").run(prompt(257))
    assert log.text.count("not using lookup_async, lookup_rpc_port: ") == 1
    assert engine("a", "kv_consumer").run(prompt(257)).computed == 1
    assert engine("b", "kv_consumer").run(prompt(257)).computed == 257
    assert engine("default", "kv_consumer").run(prompt(257)).computed == 257
    assert pool_bytes(master) == 64 << 20
    save(**STORE_FILE, master_server_address=master, tenant_id="a")
    cleared = subprocess.check_output([*pools.KVPOOL, "clear", "--cache-prefix="], text=True)
    assert cleared == "Removed 4 chunks.\n"


def test_an_ascend_deployment_hits_under_its_overrides(make_rig, save, master, monkeypatch):
    save(**ASCEND_FILE, master_server_address="127.0.0.1:1")
    monkeypatch.setenv("MOONCAKE_MASTER", master)
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "32MB")
    keys = {"pool_size": None, "backend": "mooncake", "lookup_rpc_port": "0"}
    make_rig(role="kv_consumer", consumer_is_to_put=True, **keys).run(prompt(257))
    assert make_rig(role="kv_producer", **keys).run(prompt(257)).computed == 1
    assert pool_bytes(master) == 32 << 20


def test_a_standalone_store_holds_all_the_chunks(make_rig, save, tmp_path):
    address = pools.serve_cluster(tmp_path / "store")
    save(master_server_address=address, mode="standalone-store", protocol="tcp")
    make_rig(pool_size=None).run(prompt(257))
    rig = make_rig(pool_size=None)
    assert rig.run(prompt(257)).computed == 1
    assert (rig.totals["chunks_fetched"], rig.totals["chunks_read_in_place"]) == (4, 0)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({}, {"protocol": "rdma", "pool_size": None, "master_server_address": MASTER}),
        ({"protocol": "Ascend"}, {"protocol": "tcp"}),
        ({"protocol": " TCP"}, {"protocol": "tcp"}),
        ({"metadata_server": "", "tenant_id": None}, {"metadata_server": "P2PHANDSHAKE"}),
        ({"global_segment_size": "1.5 gb"}, {"pool_size": 6 << 30}),
        ({"global_segment_size": 0}, {"pool_size": 0}),
        ({"mode": "standalone-store", "global_segment_size": "0"}, {"pool_size": 0}),
        ({"device_name": "mlx5_0, mlx5_1"}, {"device_name": "mlx5_0,mlx5_1"}),
        ({"device_name_per_gpu": ["a", "a,b", "c"]}, {"device_name": "a,b,c"}),
        ({"enable_ssd_offload": "True", "ssd_offload_path": "~/kv"}, {"ssd": Path.home() / "kv"}),
        ({"enable_ssd_offload": "false", "ssd_offload_path": "/kv"}, {"ssd": None}),
    ],
)
def test_what_a_file_means_for_an_engine_of_four_ranks(save, content, expected):
    save(**content)
    settings, _ = ConnectorSettings.read({}, local_ranks=4)
    assert {name: getattr(settings, name) for name in expected} == expected


def test_the_disk_limit_is_per_rank_too(save, monkeypatch):
    monkeypatch.setenv("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", str(1 << 40))
    save()
    assert read().ssd_size is None
    save(enable_ssd_offload=True, ssd_offload_path="/kv")
    assert ConnectorSettings.read({}, local_ranks=2)[0].ssd_size == 2 << 40


def test_our_options_win_over_the_environment_and_the_file(save, monkeypatch):
    save(**STORE_FILE)
    monkeypatch.setenv("MOONCAKE_MASTER", "127.0.0.1:1")
    ours = {"master_server_address": "127.0.0.1:2", "pool_size": 1 << 30, "protocol": "rdma"}
    settings, notes = ConnectorSettings.read(ours | {"enable_lookup": False})
    assert settings.model_dump(include=set(ours)) == ours
    assert not settings.loads("kv_both")
    assert all(note.startswith("not using") for note in notes)


def test_a_variable_without_a_file_leaves_the_pool_private(monkeypatch):
    monkeypatch.setenv("MOONCAKE_MASTER", MASTER)
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", "")
    note = "not using MOONCAKE_MASTER: MOONCAKE_CONFIG_PATH is not set."
    assert ConnectorSettings.read({}) == (ConnectorSettings(), [note])


def test_each_unneeded_setting_changes_nothing_and_is_noted(save, monkeypatch):
    save()
    plain = read()
    save(**dict.fromkeys(unneeded.FILE_KEYS, 1))
    for name in unneeded.VARIABLES:
        monkeypatch.setenv(name, "1")
    settings, notes = ConnectorSettings.read(dict.fromkeys(unneeded.OPTIONS, 1))
    assert settings == plain
    noted = ", ".join(re.findall(r"not using (.*?):", "\n".join(notes))).split(", ")
    assert sorted(noted) == sorted([*unneeded.OPTIONS, *unneeded.FILE_KEYS, *unneeded.VARIABLES])


@pytest.mark.parametrize(
    ("keys", "store_tp_size"),
    [
        ({"enable_store_tp_lcm": True, "prefill_tp_sizes": [4, 6]}, 12),
        ({"prefill_tp_sizes": [4, 6]}, None),
        ({"prefill_tp_size": 8}, 8),
        ({"decode_tp_size": "1"}, 2),
        ({"prefill_tp_size": 4, "store_tp_size": 8}, 8),
    ],
)
def test_tensor_sizes_give_a_common_one(keys, store_tp_size):
    assert ConnectorSettings.read(keys, tensor_size=2)[0].store_tp_size == store_tp_size


def test_tenants_and_prefixes_never_run_together(save):
    def namespace(tenant, prefix):
        save(tenant_id=tenant)
        return read(cache_prefix=prefix).cache_prefix

    pairs = [("a", "b"), ("b", "a"), ("ab", ""), ("", "ab"), ("a", ""), ("A", ""), ("", "a")]
    assert len({namespace(*pair) for pair in pairs}) == len(pairs)
    assert {namespace(tenant, "p") for tenant in ("default", "", " ", None)} == {"p"}


def test_an_automatic_prefix_keeps_builds_apart(monkeypatch):
    for name, placeholder in PLACEHOLDER_BUILDS.items():
        monkeypatch.setenv(name, placeholder)
    with pytest.raises(SetupError, match="needs VLLM_IMAGE_TAG or VLLM_BUILD_COMMIT"):
        read(cache_prefix="auto")
    monkeypatch.setenv("VLLM_BUILD_COMMIT", "abc")
    assert read(cache_prefix="auto").cache_prefix == "auto-abc"
    monkeypatch.setenv("VLLM_IMAGE_TAG", "serving:7")
    assert read(cache_prefix="auto").cache_prefix == "auto-serving:7"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_saved_on_windows(save, encoding):
    file = save(**STORE_FILE, tenant_id="Zoë")
    clean = read()
    text = file.read_text().replace("\\u00eb", "ë")
    file.write_text(text, encoding=encoding, newline="\r\n")
    assert read() == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"tenantid": "a"}, "'tenantid' .* nearest is 'tenant_id'"),
        ({"local_bufer_size": 1}, "nearest is 'local_buffer_size'"),
        ({"tenant_id": 7}, "tenant_id=7: .* string"),
        ({"global_segment_size": "4 gigs"}, "global_segment_size='4 gigs': expected a size"),
        ({"global_segment_size": 4}, "global_segment_size=4: .* with its unit"),
        ({"protocol": "efa"}, "protocol='efa': .* 'tcp', 'rdma'"),
        ({"mode": "standalone-store", "global_segment_size": "1GB"}, "must be 0"),
        ({"device_name": "a", "device_name_per_gpu": ["b"]}, "not both"),
        ({"enable_ssd_offload": True}, "needs a directory in ssd_offload_path"),
        ({"master_server_address": "etcd://a:1"}, "'etcd://a:1': expected HOST:PORT"),
        ({"master_server_address": ""}, "has no master_server_address"),
        (b'{\n"protocol": "tcp"\n"mode": "embedded"}', "not valid JSON: .* line 3"),
        (b'{"tenant_id": "Zo\xeb"}', "not valid JSON: 'utf-8'"),
        (b"[]", "must hold an object"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(save, content, message):
    if isinstance(content, dict):
        file = save(**content)
    else:
        (file := save()).write_bytes(content)
    with pytest.raises(SetupError, match=f"^{re.escape(str(file))}.*{message}"):
        read()


def test_a_missing_file_is_not_taken_for_no_file(save):
    save().unlink()
    with pytest.raises(SetupError, match=r"MOONCAKE_CONFIG_PATH=.*mooncake\.json: No such file"):
        read()


def test_a_bad_variable_is_named(save, monkeypatch):
    save()
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "big")
    with pytest.raises(SetupError, match="MOONCAKE_GLOBAL_SEGMENT_SIZE='big': expected a size"):
        read()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"backend": "memcache"}, "backend='memcache': the store is always Mooncake"),
        ({"lookup_asnyc": True}, "nearest is 'lookup_async'"),
        ({"prefil_tp_size": 2}, "nearest is 'prefill_tp_size'"),
        ({"enable_store_tp_lcm": True}, "needs prefill_tp_sizes"),
    ],
)
def test_a_bad_key_of_theirs_is_named(keys, message):
    with pytest.raises(SetupError, match=f"^kv_connector_extra_config: .*{message}"):
        read(**keys)


def test_a_consumer_that_neither_loads_nor_saves_still_serves(make_rig):
    make_rig().run(prompt(257))
    rig = make_rig(role="kv_consumer", enable_lookup=False)
    assert [rig.run(prompt(257, seed)).computed for seed in range(2)] == [257, 257]
    assert not rig.totals
