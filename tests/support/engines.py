"""Real engines, each in a new process: on the GPU if there is one, and otherwise on the CPU."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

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
    # No cache size is given, since that would turn off the extensible cache.
    _ARGUMENTS |= {"dtype": "bfloat16", "gpu_memory_utilization": 0.2}
    _ENVIRONMENT = {}
else:
    _ARGUMENTS |= {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 128 << 20}
    _ENVIRONMENT = {"TORCH_COMPILE_DISABLE": "1"}


def transfer_config(role="kv_both", **options):
    return {
        "kv_connector": "KVPoolConnector",
        "kv_role": role,
        "kv_connector_extra_config": {"load_policy": "always"} | options,
    }


def run_engine(model, transfer, steps, pool_dir=None, in_process=True, **arguments):
    """Follow `steps`, which name functions of engine_script.py, and return their results."""
    environment = os.environ | _ENVIRONMENT
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0" if in_process else "1"
    if pool_dir:
        environment["KVPOOL_DIR"] = str(pool_dir)
    arguments = {"model": str(model)} | _ARGUMENTS | arguments
    with tempfile.TemporaryDirectory() as folder:
        job, results = Path(folder, "job.json"), Path(folder, "results.json")
        job.write_text(json.dumps({"arguments": arguments, "transfer": transfer, "steps": steps}))
        process = subprocess.run(
            [sys.executable, "-m", "tests.support.engine_script", job, results],
            env=environment,
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(process.stdout)
        if process.returncode:
            raise RuntimeError(process.stdout[-6000:])
        return json.loads(results.read_text())
