"""What a hand-off adds to the first token: a prefill and a decode server behind the proxy."""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks import geometry
from benchmarks.engine import connector
from benchmarks.pools import PEER_TUNING, our_pool, peer_pool
from benchmarks.servers import HTTP, Server, counts, metrics, serving, vllm_serve
from vllm_kvpool.pool.network import free_ports

_WARM_UPS = 2
_BURST_CLIENTS = 16


class Urls(NamedTuple):
    prefill: str
    decode: str
    proxy: str


@contextmanager
def _deployment(
    folder: Path, name: str, environment: dict[str, str], tokens: int
) -> Iterator[Urls]:
    ports = free_ports(3)
    engines = {}
    for index, (role, prompts) in enumerate([("kv_producer", 4), ("kv_consumer", _BURST_CLIENTS)]):
        # The peer's engines would otherwise answer each other's lookups.
        options = {} if name == "KVPoolConnector" else {"lookup_rpc_port": index + 1}
        command = vllm_serve(
            folder / "model",
            connector(name, **options) | {"kv_role": role},
            *(f"--max-model-len={tokens + 64}", f"--max-num-seqs={_BURST_CLIENTS}"),
            f"--kv-cache-memory-bytes={prompts * (tokens + 128) * geometry.TOKEN_BYTES}",
        )
        engines[f"{name}-{role}"] = Server(command, ports[index], environment)
    prefill, decode = (engine.url for engine in engines.values())
    command = ["vllm_kvpool", "proxy", f"--prefill={prefill}", f"--decode={decode}"]
    proxy = Server(command, ports[2], environment)
    with serving(folder, engines), serving(folder, {f"{name}-proxy": proxy}):
        yield Urls(prefill, decode, proxy.url)


def _first_token_ms(url: str, tokens: int) -> float:
    prompt = random.choices(range(100, 100_000), k=tokens)
    body = json.dumps({"prompt": prompt, "max_tokens": 1, "temperature": 0})
    began = time.perf_counter()
    headers = {"content-type": "application/json"}
    HTTP.post(f"{url}/v1/completions", content=body, headers=headers).raise_for_status()
    return (time.perf_counter() - began) * 1000


def _median_ms(url: str, tokens: int, repeats: int) -> float:
    samples = []
    for _ in range(_WARM_UPS + repeats):
        time.sleep(1)  # Until the last request's save has ended.
        samples.append(_first_token_ms(url, tokens))
    return statistics.median(samples[_WARM_UPS:])


def _report(name: str, urls: Urls, tokens: int, repeats: int) -> None:
    recompute = _median_ms(urls.decode, tokens, repeats)
    before = counts(urls.decode)
    proxied = _median_ms(urls.proxy, tokens, repeats)
    hits = (counts(urls.decode) - before)["external_prefix_cache_hits"]
    share = hits / (_WARM_UPS + repeats) / tokens
    row = f"{recompute:.0f} | {proxied:.0f} | {proxied - recompute:.0f} | {share:.1%}"
    print(f"| {name} | {row} |", flush=True)


def _mean_ms(url: str, histogram: str) -> float:
    samples = metrics(url)
    return 1000 * samples[f"{histogram}_sum"] / samples[f"{histogram}_count"]


def _burst(urls: Urls, tokens: int, requests: int) -> str:
    before = counts(urls.decode)
    with ThreadPoolExecutor(_BURST_CLIENTS) as threads:
        list(threads.map(lambda _: _first_token_ms(urls.proxy, tokens), range(requests)))
    new = counts(urls.decode) - before
    return (
        f"{requests} requests, {_BURST_CLIENTS} at a time: {new['kvpool_hand_offs']} handed "
        f"off, {new['kvpool_missed_hand_offs']} missed, {new['kvpool_loaded_tokens']} of "
        f"{requests * (tokens - 1)} tokens loaded"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--burst", type=int, default=200, help="requests at the end, to ours")
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    tokens, folder = arguments.tokens, Path(tempfile.mkdtemp(prefix="kvpool-hand-off-"))
    geometry.save_model(folder / "model")
    print(f"Logs are in {folder}\n")
    print("| First token, ms | Recomputed | Handed off | Added | Loaded |\n|---|---|---|---|---|")
    with our_pool(folder / "pool"), _deployment(folder, "KVPoolConnector", {}, tokens) as urls:
        _report("KVPoolConnector", urls, tokens, arguments.repeats)
        save = _mean_ms(urls.prefill, "kvpool_save_seconds")
        load = _mean_ms(urls.decode, "kvpool_load_seconds")
        print(f"A save took {save:.0f} ms, and a load {load:.0f}", file=sys.stderr)
        print(_burst(urls, tokens, arguments.burst), file=sys.stderr, flush=True)
    if not arguments.peer:
        return
    with (
        peer_pool(folder / "peer", 16 * tokens * geometry.TOKEN_BYTES, PEER_TUNING) as environment,
        _deployment(folder, "MooncakeStoreConnector", environment, tokens) as urls,
    ):
        _report("MooncakeStoreConnector, tuned", urls, tokens, arguments.repeats)


if __name__ == "__main__":
    main()
