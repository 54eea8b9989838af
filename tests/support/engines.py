"""Real engines, each in a new process: on the GPU if there is one, and otherwise on the CPU."""

import importlib
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.support.checkpoints import HAS_GPU

BLOCK = 64 if HAS_GPU else 32
_ARGUMENTS = {
    "skip_tokenizer_init": True,
    "max_model_len": 2048,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 320,  # So that prefill is chunked.
    "block_size": BLOCK,
}
if HAS_GPU:
    _ARGUMENTS |= {"dtype": "bfloat16", "gpu_memory_utilization": 0.05}
    _ARGUMENTS |= {"kv_cache_memory_bytes": 512 << 20}
    _ENVIRONMENT = {}
else:
    _ARGUMENTS |= {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 128 << 20}
    _ENVIRONMENT = {"TORCH_COMPILE_DISABLE": "1"}
# vLLM's default on CUDA. Such an engine cannot start while another one allocates or frees.
EXTENSIBLE = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.2} if HAS_GPU else {}
# Importing vLLM takes longer than starting a small engine.
_PROCESSES = multiprocessing.get_context("spawn" if HAS_GPU else "forkserver")
_PROCESSES.set_forkserver_preload(
    ["tests.support.engine_script", "vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"]
)


def transfer_config(role="kv_both", **options):
    return {
        "kv_connector": "KVPoolConnector",
        "kv_role": role,
        "kv_connector_extra_config": {"load_policy": "always"} | options,
    }


def assert_same(result, expected, tolerance=1e-5):
    assert result["tokens"] == expected["tokens"]
    assert result["logprobs"] == pytest.approx(expected["logprobs"], abs=tolerance)


def _run_script(environment, log, *arguments):
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if environment["VLLM_ENABLE_V1_MULTIPROCESSING"] == "1":
        os.execv(sys.executable, [sys.executable, "-m", "tests.support.engine_script", *arguments])
    importlib.import_module("tests.support.engine_script").main(*arguments)


def run_engine(model, transfer, steps, pool_dir=None, in_process=True, **arguments):
    """Follow `steps`, which name functions of engine_script.py, and return their results."""
    environment = os.environ | _ENVIRONMENT
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0" if in_process else "1"
    if pool_dir:
        environment["KVPOOL_DIR"] = str(pool_dir)
    arguments = {"model": str(model)} | _ARGUMENTS | arguments
    with tempfile.TemporaryDirectory() as folder:
        job, results, log = (Path(folder, name) for name in ("job.json", "results.json", "log"))
        job.write_text(json.dumps({"arguments": arguments, "transfer": transfer, "steps": steps}))
        process = _PROCESSES.Process(target=_run_script, args=(environment, log, job, results))
        with mock.patch.dict(os.environ, _ENVIRONMENT):  # The first start does the imports.
            process.start()
        process.join()
        print(output := log.read_text())
        if process.exitcode:
            raise RuntimeError(output[-6000:])
        return json.loads(results.read_text())
