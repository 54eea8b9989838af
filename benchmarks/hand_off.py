"""What a hand-off adds to the first token: a prefill and a decode server behind the proxy."""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks import geometry
from benchmarks.pools import PEER_TUNING, our_pool, peer_pool, running
from vllm_kvpool.pool.network import free_ports

_START_SECONDS = 900
_WARM_UPS = 2
_BURST_REQUESTS, _BURST_CLIENTS = 200, 16
_HTTP = httpx.Client(trust_env=False, timeout=600)


class Urls(NamedTuple):
    prefill: str
    decode: str
    proxy: str


@contextmanager
def _deployment(
    folder: Path, connector: str, environment: dict[str, str], tokens: int
) -> Iterator[Urls]:
    ports = free_ports(3)
    urls = Urls(*(f"http://127.0.0.1:{port}" for port in ports))
    commands = {}
    for index, (role, prompts) in enumerate([("kv_producer", 4), ("kv_consumer", _BURST_CLIENTS)]):
        # The peer's engines would otherwise answer each other's lookups.
        options = {} if connector == "KVPoolConnector" else {"lookup_rpc_port": index + 1}
        transfer = {"kv_connector": connector, "kv_role": role}
        commands[urls[index]] = [
            *("vllm.entrypoints.cli.main", "serve", str(folder / "model")),
            *("--load-format=dummy", "--host=127.0.0.1", f"--port={ports[index]}"),
            *(f"--max-model-len={tokens + 64}", f"--max-num-seqs={_BURST_CLIENTS}"),
            f"--kv-cache-memory-bytes={prompts * (tokens + 128) * geometry.TOKEN_BYTES}",
            *("--gpu-memory-utilization=0.1", "--skip-tokenizer-init"),
            "--kv-transfer-config=" + json.dumps(transfer | {"kv_connector_extra_config": options}),
        ]
    proxy = ["vllm_kvpool", "proxy", f"--prefill={urls.prefill}", f"--decode={urls.decode}"]
    stages = [commands, {urls.proxy: [*proxy, f"--port={ports[2]}"]}]
    with ExitStack() as stack:
        for stage in stages:
            logs = {url: folder / f"{connector}-{url.rpartition(':')[2]}.log" for url in stage}
            processes = {
                url: stack.enter_context(
                    running([sys.executable, "-m", *command], logs[url], environment)
                )
                for url, command in stage.items()
            }
            for url, process in processes.items():
                _await_health(url, process, logs[url])
        yield urls


def _await_health(url: str, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if _HTTP.get(f"{url}/health").is_success:
                return
        time.sleep(0.2)
    raise RuntimeError(f"a server did not start:\n{log.read_text()[-6000:]}")


def _first_token_ms(url: str, tokens: int) -> float:
    prompt = random.choices(range(100, 100_000), k=tokens)
    body = json.dumps({"prompt": prompt, "max_tokens": 1, "temperature": 0})
    began = time.perf_counter()
    headers = {"content-type": "application/json"}
    _HTTP.post(f"{url}/v1/completions", content=body, headers=headers).raise_for_status()
    return (time.perf_counter() - began) * 1000


def _median_ms(url: str, tokens: int, repeats: int) -> float:
    samples = []
    for _ in range(_WARM_UPS + repeats):
        time.sleep(1)  # Until the last request's save has ended.
        samples.append(_first_token_ms(url, tokens))
    return statistics.median(samples[_WARM_UPS:])


def _counts(url: str) -> Counter[str]:
    page = _HTTP.get(f"{url}/metrics").text
    found = re.findall(r"^vllm:(\w+)_total\{.*\} (\S+)$", page, re.MULTILINE)
    return Counter({name: int(float(value)) for name, value in found})


def _report(name: str, urls: Urls, tokens: int, repeats: int) -> None:
    recompute = _median_ms(urls.decode, tokens, repeats)
    before = _counts(urls.decode)
    proxied = _median_ms(urls.proxy, tokens, repeats)
    hits = (_counts(urls.decode) - before)["external_prefix_cache_hits"]
    share = hits / (_WARM_UPS + repeats) / tokens
    row = f"{recompute:.0f} | {proxied:.0f} | {proxied - recompute:.0f} | {share:.1%}"
    print(f"| {name} | {row} |", flush=True)


def _burst(urls: Urls, tokens: int) -> str:
    before = _counts(urls.decode)
    with ThreadPoolExecutor(_BURST_CLIENTS) as threads:
        list(threads.map(lambda _: _first_token_ms(urls.proxy, tokens), range(_BURST_REQUESTS)))
    new = _counts(urls.decode) - before
    return (
        f"{_BURST_REQUESTS} requests, {_BURST_CLIENTS} at a time: {new['kvpool_hand_offs']} handed "
        f"off, {new['kvpool_missed_hand_offs']} missed, {new['kvpool_loaded_tokens']} of "
        f"{_BURST_REQUESTS * (tokens - 1)} tokens loaded"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    tokens, folder = arguments.tokens, Path(tempfile.mkdtemp(prefix="kvpool-hand-off-"))
    geometry.save_model(folder / "model")
    print(f"Logs are in {folder}\n")
    print("| First token, ms | Recomputed | Handed off | Added | Loaded |\n|---|---|---|---|---|")
    with our_pool(folder / "pool"), _deployment(folder, "KVPoolConnector", {}, tokens) as urls:
        _report("KVPoolConnector", urls, tokens, arguments.repeats)
        print(_burst(urls, tokens), file=sys.stderr, flush=True)
    with (
        peer_pool(folder / "peer", 16 * tokens * geometry.TOKEN_BYTES, PEER_TUNING) as environment,
        _deployment(folder, "MooncakeStoreConnector", environment, tokens) as urls,
    ):
        _report("MooncakeStoreConnector, tuned", urls, tokens, arguments.repeats)


if __name__ == "__main__":
    main()
