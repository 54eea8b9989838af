"""Each contender's two engines, with the same host memory behind them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks import geometry
from benchmarks.engine import CPU_ENVIRONMENT, connector
from benchmarks.pools import our_pool, peer_pool, peer_tuning
from benchmarks.servers import HTTP, Server, serving, vllm_serve
from benchmarks.serving.scale import ENGINES, LONGEST_PROMPT, Scale
from vllm_kvpool.pool.network import free_ports

TITLES = {
    "none": "No connector",
    "kvpool": "KVPoolConnector",
    "async": "KVPoolConnector, load_async=true",
    "layerwise": "KVPoolConnector, use_layerwise=true",
    "offloading": "OffloadingConnector",
    "mooncake": "MooncakeStoreConnector, tuned",
    "ideal": "Loads that take no time",
}
_OURS = ("kvpool", "async", "layerwise")
# Enough that under one prompt in a hundred is taken to have one block more than it has.
_IDEAL_MARKS = 16 << 20
_CPU_ARGUMENTS = ["--enforce-eager", "--block-size=32", "--distributed-executor-backend=uni"]


def _arguments(scale: Scale) -> list[str]:
    return [
        f"--max-model-len={scale.tokens(LONGEST_PROMPT + 1024)}",
        f"--dtype={scale.model['dtype']}",  # Or vLLM would halve float32, and the sizes be wrong.
        f"--kv-cache-memory-bytes={scale.cache_bytes}",
        *("--max-num-seqs=32", "--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
        *([f"--block-size={geometry.BLOCK_SIZE}"] if scale.has_gpu else _CPU_ARGUMENTS),
    ]


def _transfer(name: str, engine: int, scale: Scale, path: Path) -> dict[str, Any] | None:
    return {
        "none": None,
        "kvpool": connector("KVPoolConnector"),
        "async": connector("KVPoolConnector", load_async=True),
        "layerwise": connector("KVPoolConnector", use_layerwise=True),
        "offloading": connector(
            "OffloadingConnector", cpu_bytes_to_use=scale.host_bytes // ENGINES
        ),
        # Its engines would otherwise answer each other's lookups, and fail a request on a miss.
        "mooncake": connector("MooncakeStoreConnector", lookup_rpc_port=engine + 1)
        | {"kv_load_failure_policy": "recompute"},
        "ideal": connector("IdealConnector", marks=str(path))
        | {"kv_connector_module_path": "benchmarks.serving.ideal"},
    }[name]


@contextmanager
def deployed(
    names: Sequence[str], scale: Scale, model: Path, logs: Path
) -> Iterator[dict[str, list[str]]]:
    """Start all their engines side by side. Yields each contender's URLs."""
    with ExitStack() as stack:
        servers, urls = {}, {name: list[str]() for name in names}
        ports = free_ports(len(names) * ENGINES)
        for name in names:
            arguments = _arguments(scale)
            environment = {} if scale.has_gpu else dict(CPU_ENVIRONMENT)
            if name in _OURS:
                stack.enter_context(our_pool(logs / name, scale.host_bytes))
                environment["KVPOOL_DIR"] = str(logs / name)
                arguments.append("--worker-cls=benchmarks.probe.ProbedWorker")
                environment["VLLM_SERVER_DEV_MODE"] = "1"  # For /collective_rpc.
            elif name == "mooncake":
                environment |= stack.enter_context(
                    peer_pool(logs / "peer", scale.host_bytes, peer_tuning(scale.has_gpu))
                )
            elif name == "ideal":
                (logs / name).write_bytes(bytes(_IDEAL_MARKS))
            for engine in range(ENGINES):
                command = vllm_serve(model, _transfer(name, engine, scale, logs / name), *arguments)
                server = servers[f"{name}-{engine}"] = Server(command, ports.pop(), environment)
                urls[name].append(server.url)
        stack.enter_context(serving(logs, servers))
        # Ours pins its memory in the background; OffloadingConnector does so before it serves.
        for url in (url for name in _OURS for url in urls.get(name, [])):
            HTTP.post(f"{url}/collective_rpc", json={"method": "kvpool_totals"}).raise_for_status()
        yield urls
