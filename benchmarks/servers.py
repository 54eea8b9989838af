"""Starting `vllm serve` with dummy weights, and asking a server about itself."""

import json
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.pools import running

_START_SECONDS = 900
HTTP = httpx.Client(trust_env=False, timeout=600)


class Server(NamedTuple):
    """`command` is what follows `python -m`, less the port."""

    command: list[str]
    port: int
    environment: dict[str, str]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


def vllm_serve(model: Path, transfer: dict[str, Any] | None, *arguments: str) -> list[str]:
    return [
        *("vllm.entrypoints.cli.main", "serve", str(model), "--host=127.0.0.1"),
        *("--load-format=dummy", "--skip-tokenizer-init"),
        "--gpu-memory-utilization=0.1",  # Only checked against free memory; the size is given.
        *([f"--kv-transfer-config={json.dumps(transfer)}"] if transfer else []),
        *arguments,
    ]


@contextmanager
def serving(logs: Path, servers: Mapping[str, Server]) -> Iterator[None]:
    """Start the servers side by side, and wait until all are healthy."""
    with ExitStack() as stack:
        started = []
        for name, server in servers.items():
            command = [sys.executable, "-m", *server.command, f"--port={server.port}"]
            log = logs / f"{name}.log"
            process = stack.enter_context(running(command, log, server.environment))
            started.append((server.url, process, log))
        for each in started:
            _await_health(*each)
        yield


def _await_health(url: str, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if HTTP.get(f"{url}/health").is_success:
                return
        time.sleep(0.2)
    raise RuntimeError(f"a server did not start; {log} ends:\n{log.read_text()[-6000:]}")


def metrics(url: str) -> defaultdict[str, float]:
    """vLLM's Prometheus samples, each summed over its labels."""
    page = HTTP.get(f"{url}/metrics", timeout=10).raise_for_status().text
    totals = defaultdict[str, float](float)
    for family in text_string_to_metric_families(page):
        for sample in family.samples if family.name.startswith("vllm:") else ():
            totals[sample.name.removeprefix("vllm:")] += sample.value
    return totals


def counts(url: str) -> Counter[str]:
    samples = metrics(url).items()
    return Counter({k.removesuffix("_total"): int(v) for k, v in samples if k.endswith("_total")})
