"""Which engines share chunks."""

import json
import os
import shutil
import time

import pytest

from tests.support.checkpoints import prompt, save_llama
from vllm_kvpool.keys import weights


def namespace(rig):
    return rig.catalog.namespace


def test_different_weights_at_one_path_never_share(make_rig, tmp_path):
    path = save_llama(tmp_path / "model")
    make_rig(path).run(prompt(200))
    file, other = path / "model.safetensors", save_llama(tmp_path / "other", seed=1)
    before = file.stat()
    file.write_bytes((other / file.name).read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (file.stat().st_ino, file.stat().st_size) == (before.st_ino, before.st_size)
    assert make_rig(path).run(prompt(200)).computed == 200


def test_the_same_weights_share_under_another_path_and_other_limits(make_rig, model, tmp_path):
    make_rig().run(prompt(200))
    moved = shutil.copytree(model, tmp_path / "moved")
    config = json.loads((moved / "config.json").read_text()) | {"transformers_version": "4.50.0"}
    (moved / "config.json").write_text(json.dumps(config))
    engine = {"max_model_len": 512, "seed": 5, "served_model_name": "x", "max_num_seqs": 2}
    assert make_rig(moved, blocks=50, engine=engine).run(prompt(200)).computed == 8


def test_each_thing_that_decides_the_bytes_changes_the_keys(make_rig):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    variants = [
        {},
        {"cache_prefix": "tenant"},
        {"chunk_size": 128},
        {"layout": "LBNHC"},
        {"engine": {"dtype": "float16"}},
        {"engine": {"hf_overrides": {"rms_norm_eps": 0.1}}},
        {"engine": {"hf_overrides": {"rope_parameters": rope}}},
        {"engine": {"hf_overrides": {"rope_parameters": rope}, "max_model_len": 512}},
        {"engine": {"quantization": "fp8_per_tensor"}},
        {"engine": {"kv_cache_dtype": "bfloat16"}},
        {"engine": {"load_format": "dummy"}},
        {"engine": {"load_format": "dummy", "seed": 1}},
    ]
    assert len({namespace(make_rig(**variant)) for variant in variants}) == len(variants)


def test_weights_replaced_during_start_up_share_nothing(make_rig, tmp_path, monkeypatch):
    path = save_llama(tmp_path / "model")
    make_rig(path).run(prompt(200))

    def digest_after_a_rewrite(files, cache):
        time.sleep(0.02)
        files[0].write_bytes(files[0].read_bytes())
        return weights.digest_files(files, cache)

    monkeypatch.setattr("vllm_kvpool.keys.identity.digest_files", digest_after_a_rewrite)
    rig = make_rig(path)
    assert rig.run(prompt(300)).computed == 300
    assert rig.runner._identity.is_private


@pytest.mark.parametrize("swap", ["link", "folder"])
def test_a_swapped_link_or_folder_counts_as_a_change(tmp_path, swap):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights").write_text(name)
    current, moment = tmp_path / "current", time.time_ns()
    assert weights.changed_since([tmp_path / "old/weights"], moment) is None
    time.sleep(0.02)
    current.symlink_to("new") if swap == "link" else (tmp_path / "new").rename(current)
    assert weights.changed_since([current / "weights"], moment) == current


def test_a_file_is_read_once(tmp_path, monkeypatch):
    (file := tmp_path / "weights").write_bytes(b"abc")
    (digest,) = weights.digest_files([file], tmp_path / "cache")
    assert digest.startswith("ba7816bf")
    monkeypatch.delattr("hashlib.file_digest")
    assert weights.digest_files([file], tmp_path / "cache") == [digest]
