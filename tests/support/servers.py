"""Real `vllm serve` processes: on the GPU if there is one, and otherwise on the CPU."""

import json
import os
import re
import signal
import sys
from collections import Counter
from contextlib import suppress

import httpx
import psutil

from benchmarks.servers import metrics
from tests.support import pools
from tests.support.checkpoints import HAS_GPU
from vllm_kvpool.pool.network import free_ports

MODEL_NAME = "model"


def await_health(url, process):
    def answers():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    pools.wait_until(answers, seconds=500, pause=0.3)


class Server:
    """Starts in the background. With a fixed cache size, several can start side by side."""

    def __init__(
        self,
        model,
        transfer,
        pool_dir,
        log,
        arguments,
        cache_bytes=256 << 20,
        host="127.0.0.1",
        prefix=(),
    ):
        (port,) = free_ports(1)
        self.url, self.log = f"http://{host}:{port}", log
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += [f"--host={host}", f"--port={port}", f"--served-model-name={MODEL_NAME}"]
        command += ["--max-model-len=2048", "--max-num-seqs=16", "--max-num-batched-tokens=640"]
        command += [f"--kv-cache-memory-bytes={cache_bytes}", "--enable-prompt-tokens-details"]
        command += ["--disable-uvicorn-access-log", "--gpu-memory-utilization=0.1"]
        if transfer:
            command += [f"--kv-transfer-config={json.dumps(transfer)}"]
        environment = {"KVPOOL_DIR": str(pool_dir)}
        if not HAS_GPU:
            command += ["--enforce-eager", "--block-size=32", "--distributed-executor-backend=uni"]
            environment |= {"TORCH_COMPILE_DISABLE": "1"}
        with log.open("w") as output:
            self.process = psutil.Popen(
                [*prefix, *command, *arguments],
                env=os.environ | environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def await_start(self):
        try:
            await_health(self.url, self.process)
        except AssertionError:
            raise AssertionError(self.log.read_text()[-8000:]) from None

    def metrics(self):
        return metrics(self.url)

    def totals(self):
        """The connector's own counts."""
        ours = ((re.fullmatch("kvpool_(.*)_total", k), v) for k, v in self.metrics().items())
        return Counter({name[1]: int(value) for name, value in ours if name})

    def close(self):
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            self.process.terminate()
            self.process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
