"""Real `vllm serve` processes: on the GPU if there is one, and otherwise on the CPU."""

import json
import os
import signal
import sys
from collections import Counter
from contextlib import suppress

import httpx
import psutil

from tests.support import pools
from tests.support.checkpoints import HAS_GPU
from vllm_kvpool.pool.network import free_ports

MODEL_NAME = "model"


class Server:
    """Starts in the background. With a fixed cache size, several can start side by side."""

    def __init__(self, model, transfer, pool_dir, log, *arguments, cache_bytes=128 << 20):
        (port,) = free_ports(1)
        self.url, self.log = f"http://127.0.0.1:{port}", log
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += ["--host=127.0.0.1", f"--port={port}", f"--served-model-name={MODEL_NAME}"]
        command += ["--max-model-len=2048", "--max-num-seqs=16", "--max-num-batched-tokens=640"]
        command += [f"--kv-cache-memory-bytes={cache_bytes}", "--enable-prompt-tokens-details"]
        command += ["--disable-uvicorn-access-log", "--gpu-memory-utilization=0.1"]
        if transfer:
            command += [f"--kv-transfer-config={json.dumps(transfer)}"]
        environment = {"KVPOOL_DIR": str(pool_dir), "VLLM_LOG_STATS_INTERVAL": "0.5"}
        if not HAS_GPU:
            command += ["--enforce-eager", "--block-size=32", "--distributed-executor-backend=uni"]
            environment |= {"TORCH_COMPILE_DISABLE": "1"}
        with log.open("w") as output:
            self.process = psutil.Popen(
                [*command, *arguments],
                env=os.environ | environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._unread_log = log.open(errors="replace")
        self._totals, self._partial_line = Counter(), ""

    def await_start(self):
        def answers():
            assert self.process.poll() is None, self.log.read_text()[-6000:]
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/health", trust_env=False).is_success

        pools.wait_until(answers, seconds=500, pause=0.5)

    def metric(self, name):
        lines = httpx.get(f"{self.url}/metrics", trust_env=False).text.splitlines()
        values = [float(line.split()[-1]) for line in lines if line.startswith(name + "{")]
        assert values, f"no metric {name}"
        return sum(values)

    def totals(self):
        """The connector's counts, as far as they have been logged."""
        *lines, self._partial_line = (self._partial_line + self._unread_log.read()).split("\n")
        for line in lines:
            counts = line.partition("KV Transfer metrics: ")[2]
            for name, _, count in (each.partition("=") for each in counts.split(", ") if each):
                self._totals[name] += int(count)
        return self._totals.copy()

    def close(self):
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            self.process.terminate()
            self.process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self._unread_log.close()
