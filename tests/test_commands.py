"""`kvpool status`, `clear` and `doctor`, run as an operator would."""

import json
import os
import pty
import re
import signal
import subprocess
from contextlib import contextmanager

from tests.support import pools
from tests.support.chunks import SIZE, await_disk, buckets, intact, save
from tests.support.pools import run_kvpool
from vllm_kvpool.config import ServerSettings
from vllm_kvpool.keys import ChunkedTokenDatabase
from vllm_kvpool.pool.network import LOOPBACK, free_ports
from vllm_kvpool.pool.server.master import Master


@contextmanager
def engine(model, cache_prefix="", master=None, dtype="bfloat16"):
    """An engine's lookup connection, and the keys that it would use."""
    identity = f"{model}-{dtype}".encode().hex()
    namespace = ChunkedTokenDatabase(identity, 16, 16, cache_prefix).namespace
    with pools.connect(master) as session:
        names = {"models": [f"/models/{model}", model], "cache_prefix": cache_prefix}
        session.introduce(names | {"namespace": namespace, "facts": {"kv.dtype": dtype}})
        yield session, namespace


def saved_by(model, cache_prefix="", master=None):
    with engine(model, cache_prefix, master) as (_, namespace):
        return save(namespace, 2, master)


def succeed(*arguments, **options):
    result = run_kvpool(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout


def status(*arguments, **options):
    return json.loads(succeed("status", "--json", *arguments, **options))


def test_status_counts_use_evictions_and_the_ssd(tmp_path):
    pools.serve(f"--ssd={tmp_path}", "--ssd-size=1GiB", pool_size="32MiB")
    save("a", 40)
    pools.wait_until(lambda: status()["usage"]["ssd_bytes"] >= 40 * SIZE)
    usage = status()["usage"]
    assert usage["objects"] == 40 and 0 < usage["memory_bytes"] <= 32 * SIZE
    assert usage["evicted_bytes"] == usage["evicted_objects"] * SIZE >= 8 * SIZE
    text = succeed("status")
    assert "of 32.0 MiB" in text and "40.0 MiB of 1.0 GiB (4%)" in text and str(tmp_path) in text


def test_status_shows_why_an_engine_gets_no_hits():
    pools.serve()
    saved_by("llama")
    with engine("llama", dtype="float16") as (session, namespace):
        session.exists([namespace + "0", namespace + "1"])
        text = succeed("status")
    assert "(gone)" in text and "found 0 of 2 keys" in text
    assert "kv.dtype is float16 here and bfloat16 there" in text


def test_engines_that_share_show_no_difference():
    pools.serve()
    keys = saved_by("llama", "not Unicode: \udc80")
    with engine("llama", "not Unicode: \udc80") as (session, _):
        session.exists(keys)
        (listed,) = status()["engines"]
    assert (listed["keys_found"], listed["differs_from"]) == (2, None)


def test_watch_outlasts_the_pool_and_ends_quietly(pool_dir):
    pools.serve()
    command = [*pools.KVPOOL, "status", "--json", "--watch=0.1"]
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as it:
        answers = map(json.loads, it.stdout)
        assert "usage" in next(answers)
        pools.stop_all(pool_dir)
        assert any("error" in answer for answer in answers)
        it.send_signal(signal.SIGINT)
        assert it.communicate()[1] == b"" and it.returncode == 130


def test_clear_takes_only_what_is_named_and_text_is_no_pattern():
    pools.serve()
    keys = [saved_by(*who)[0] for who in (("a", ""), ("a", ".*"), ("ab", ".*"), ("ab", "team"))]
    for model in (".*", "", "a|ab"):
        result = run_kvpool("clear", "--model", model)
        assert result.returncode == 1 and "it knows '/models/a'" in result.stderr
    assert succeed("clear", "--cache-prefix=t.*") == "Removed 0 chunks.\n"
    assert succeed("clear", "--model=/models/a/", "--cache-prefix=") == "Removed 2 chunks.\n"
    assert intact(keys) == [False, True, True, True]
    succeed("clear", "--model=a")
    assert intact(keys) == [False, False, True, True]
    succeed("clear", "--cache-prefix=.*")
    assert intact(keys) == [False, False, False, True]


def test_clearing_everything_needs_a_yes():
    pools.serve()
    keys = saved_by("a")
    refused = run_kvpool("clear")
    assert refused.returncode == 2 and "--yes" in refused.stderr and all(intact(keys))
    keyboard, terminal = pty.openpty()
    for answer, code in ((b"\n", 1), (b"y\n", 0)):
        os.write(keyboard, answer)
        assert run_kvpool("clear", stdin=terminal).returncode == code
        assert intact(keys) == [bool(code)] * 2
    os.close(keyboard), os.close(terminal)


def test_clear_reaches_the_disk_and_knows_models_after_a_restart(pool_dir, tmp_path):
    pools.serve(ssd := f"--ssd={tmp_path}")
    cleared, kept = saved_by("a"), saved_by("b")
    await_disk(tmp_path, cleared + kept)
    pools.stop_all(pool_dir)
    pools.serve(ssd)
    assert succeed("clear", "--model=a") == "Removed 2 chunks.\n"
    assert buckets(tmp_path).keys() == set(kept) and all(intact(kept))
    assert succeed("clear", "--yes") == "Removed 2 chunks.\n"
    assert not buckets(tmp_path)
    await_disk(tmp_path, saved_by("b"))


def test_a_cluster_is_seen_and_cleared_from_any_host(tmp_path, monkeypatch):
    head, elsewhere = tmp_path / "head", {"KVPOOL_DIR": str(tmp_path / "elsewhere")}
    master = pools.serve_cluster(head)
    pools.serve(cluster := f"--master-server-address={master}", f"--ssd={tmp_path}")
    assert f"add --master-server-address {master}" in run_kvpool("status").stderr
    await_disk(tmp_path, keys := saved_by("llama", master=master))
    monkeypatch.setenv("KVPOOL_DIR", str(head))
    with engine("llama", master=master, dtype="float16"):
        difference = "kv.dtype is float16 here and bfloat16 there"
        pools.wait_until(lambda: difference in succeed("status", cluster, **elsewhere))
    assert [x["capacity_bytes"] for x in status(cluster)["hosts"]] == [128 * SIZE] * 2
    assert "the running pool" in succeed("doctor", cluster, **elsewhere)
    assert succeed("clear", "--model=llama", cluster, **elsewhere) == "Removed 2 chunks.\n"
    assert not any(intact(keys, master))
    pools.wait_until(lambda: buckets(tmp_path).keys().isdisjoint(keys))


def test_under_another_master_only_our_keys_are_cleared(request):
    master = Master((LOOPBACK, free_ports(1)[0]), is_fenced=False)
    request.addfinalizer(master.close)
    address = "{}:{}".format(*master.address)
    pools.serve(cluster := f"--master-server-address={address}")
    keys = saved_by("a", master=address) + save("another program's kvpool/", 1, address)
    assert "Memory   128.0 MiB\n" in succeed("status", cluster)
    succeed("clear", "--yes", cluster)
    assert intact(keys, address) == [False, False, True]


def test_without_a_pool_the_commands_say_so():
    nowhere = f"--master-server-address={LOOPBACK}:{free_ports(1)[0]}"
    cases = {
        ("status",): (1, "start one with `kvpool serve`"),
        ("clear", "--yes"): (1, "no local pool runs"),
        ("status", nowhere): (1, "no Mooncake master answers"),
        ("status", "--watch=nan"): (2, "expected 0.1 to"),
        ("status", "--master-server-address=nonsense"): (2, "expected HOST:PORT"),
    }
    for arguments, (code, message) in cases.items():
        result = run_kvpool(*arguments)
        assert result.returncode == code and message in result.stderr, result.stderr


def test_doctor_passes_and_leaves_nothing_behind(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    assert "through a throw-away pool" in succeed("doctor", TMPDIR=str(scratch))
    assert not list(scratch.iterdir()) and not pools.servers(tmp_path)
    pools.serve()
    assert "through the running pool" in succeed("doctor")
    assert status()["usage"]["objects"] == 0


def test_doctor_prints_the_fix_beside_each_failure(tmp_path, monkeypatch):
    site = tmp_path / "site"
    files = {"mooncake/__init__.py": "raise ImportError('libnuma.so.1: cannot open it')"}
    for name in ("vllm", "mooncake_transfer_engine", "mooncake_transfer_engine_cuda13"):
        files[f"{name}-0.9.dist-info/METADATA"] = f"Name: {name}\nVersion: 0.9\n"
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True)
        (site / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    nowhere = f"--master-server-address={LOOPBACK}:{free_ports(1)[0]}"
    result = run_kvpool("doctor", nowhere, "--protocol=rdma", "--device-name=none_0")
    lines = result.stdout.splitlines()
    fixes = {x[6:21].strip(): lines[at + 1] for at, x in enumerate(lines) if x.startswith("FAIL")}
    assert result.returncode == 1 and all("fix: " in fix for fix in fixes.values())
    assert fixes.keys() >= {"vLLM", "RDMA", "Master", "Put and get"}
    assert "pip uninstall" in fixes["Mooncake"] and "libnuma1" in fixes["Libraries"]


def test_serve_keeps_mooncakes_noise_to_its_log(pool_dir, tmp_path):
    call = pools.serve_call(f"--ssd={tmp_path}")
    with subprocess.Popen(**call, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as starter:
        assert starter.wait(60) == 0
        assert intact([*save("a", 1), "missing"]) == [True, False]
        pools.servers(pool_dir)[0].terminate()
        lines = starter.stdout.readlines()
    assert [line.split()[3] for line in lines] == [b"Keeping", b"Serving", b"Stopping."]


def test_help_has_every_setting_and_the_exit_codes():
    text = succeed("serve", "--help")
    assert all(f"--{name.replace('_', '-')} " in text for name in ServerSettings.model_fields)
    assert "exit codes" in text and succeed("--version").startswith("kvpool ")


def test_status_names_the_field_in_which_two_real_engines_differ(make_rig):
    make_rig(), make_rig(engine={"hf_overrides": {"rms_norm_eps": 0.5}})
    pools.wait_until(lambda: "does not share" in succeed("status"))
    differences = re.findall(r"(\S+) is (.*) here", succeed("status"))
    assert {name for name, _ in differences} == {"model.config.rms_norm_eps"}
    assert ("model.config.rms_norm_eps", "0.5") in differences
