"""Run two servers through a series of pool faults, and exit with 1 if anything went wrong."""

import argparse
import asyncio
import pickle
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from tests.soak.faults import Cluster
from tests.soak.traffic import MEAN_TOKENS, Reference, Traffic
from tests.support import pools
from tests.support.checkpoints import HAS_GPU, SMALL_MODEL, prompt, save_llama, save_tokenizer
from tests.support.servers import Server

# A smaller model on the CPU, where the engines would otherwise leave the pool idle.
SHAPE = {} if HAS_GPU else {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 32}
DTYPE, VALUE_BYTES = ("bfloat16", 2) if HAS_GPU else ("float32", 4)
CONVERSATIONS, CLIENTS = (384, 16) if HAS_GPU else (144, 4)
LOCAL_CACHE_TOKENS = CLIENTS * 1536
CHUNK = 256
STALE = "sockets that the other side has closed"
RECOVERY_SECONDS = 15
# Shorter runs are mostly warm-up.
MIN_SAMPLES_FOR_LEVELS = 12


def usage(processes):
    total = Counter()
    for each in processes:
        memory = each.memory_info()
        total["MiB"] += (memory.rss - memory.shared) >> 20
        total["threads"] += each.num_threads()
        stale = sum(c.status == psutil.CONN_CLOSE_WAIT for c in each.net_connections("tcp"))
        total["descriptors"] += each.num_fds() - stale
        total[STALE] += stale
    return total


def inject(cluster, servers, seconds, interval):
    """The seconds until both engines loaded again after each fault, and the usage before it."""
    recoveries, samples, began = [], [], time.monotonic()
    for index, fault in zip(range(1, int(seconds // interval)), cluster.faults(), strict=False):
        time.sleep(max(0, began + index * interval - time.monotonic()))
        groups = {f"engine {i}": [s.process, *s.process.children()] for i, s in enumerate(servers)}
        groups["pool server"] = [cluster.server(cluster.head)]
        samples.append({name: usage(processes) for name, processes in groups.items()})
        fault()
        returned = time.monotonic()
        time.sleep(0.5)  # Loads from before the fault have ended by then.
        marks = {server: server.totals()["loaded_tokens"] for server in servers}
        while marks and time.monotonic() < returned + RECOVERY_SECONDS:
            marks = {s: mark for s, mark in marks.items() if s.totals()["loaded_tokens"] == mark}
            time.sleep(0.25)
        recoveries.append(time.monotonic() - returned)
        print(f"{fault.__name__}: both engines load after {recoveries[-1]:.1f} s", flush=True)
    return recoveries, samples


def check_service(traffic, servers, recoveries):
    turns = [turn for each in traffic.conversations for turn in each.turns]
    held = [server.metrics()["kv_cache_usage_perc"] for server in servers]
    totals = sum((server.totals() for server in servers), Counter())
    yield not traffic.failures, f"failed: {len(traffic.failures)} of {len(turns)} turns"
    for failure in traffic.failures[:3]:
        yield False, failure
    for is_hand_off, kind in enumerate(("plain turns", "hand-offs")):
        times = [turn.seconds for turn in turns if turn.is_hand_off == is_hand_off]
        yield True, f"{kind}: {statistics.median(times):.2f} s median, {max(times):.2f} s worst"
    yield not any(held), f"share of KV blocks held at the end: {held}"
    yield max(recoveries) < RECOVERY_SECONDS, f"slowest recovery: {max(recoveries):.1f} s"
    yield totals["loaded_tokens"] > 0, f"counts: {dict(totals)}"


def check_answers(model, conversations):
    """Answers that used no cache show how far rounding alone strays from the reference."""
    reference = Reference(model)
    cached, uncached, control = [], [], []
    for each in (each for each in conversations if each.turns):
        for turn, error in zip(each.turns, reference.errors(each.tokens, each.turns), strict=True):
            (cached if turn.used_cache else uncached).append(error)
        if len(control) < 200:
            control += reference.errors(prompt(CHUNK, seed="") + each.tokens[CHUNK:], each.turns)
    tolerance = 3 * max(uncached)
    wrong = sum(error > tolerance for error in cached)
    caught = statistics.mean(error > tolerance for error in control)
    yield wrong == 0, f"wrong answers: {wrong} of {len(cached)} that used cached KV"
    yield True, f"worst logprob error: {max(cached):.2g} cached, {max(uncached):.2g} uncached"
    yield caught > 0.9, f"control: one wrong chunk is noticed in {caught:.0%} of {len(control)}"


def check_levels(samples, restarts_hosts):
    quarter = len(samples) // 4
    for name, first in samples[0].items():
        for kind in first:
            values = [sample[name][kind] for sample in samples]
            early, late = map(statistics.median, (values[quarter : 2 * quarter], values[-quarter:]))
            # Mooncake keeps up to 32 for each restart of a host, which is two faults in seven.
            may_grow = restarts_hosts and (name, kind) == ("pool server", STALE)
            allowed = 32 * quarter if may_grow else 0.05 * early + 4
            yield late <= early + allowed, f"{name}, {kind}: {early:.0f}, then {late:.0f}"


async def soak(traffic, cluster, servers, seconds, interval):
    faults = asyncio.to_thread(inject, cluster, servers, seconds, interval)
    return (await asyncio.gather(faults, traffic.run(CLIENTS, seconds)))[0]


def run(folder, seconds, interval, restarts_hosts):
    model = save_tokenizer(save_llama(folder / "model", **SHAPE))
    shape = SMALL_MODEL | SHAPE
    token_bytes = 2 * VALUE_BYTES * shape["head_dim"]
    token_bytes *= shape["num_hidden_layers"] * shape["num_key_value_heads"]
    with ExitStack() as stack:
        stack.callback(pools.stop_all, folder)
        pool_bytes = CONVERSATIONS * MEAN_TOKENS * token_bytes // 3
        cluster = Cluster(folder, pool_bytes, interval / 4, restarts_hosts)
        servers = []
        for host, by_layer in ((cluster.head, None), (cluster.member, True)):
            options = {"master_server_address": cluster.address, "use_layerwise": by_layer}
            transfer = {"kv_connector": "KVPoolConnector", "kv_role": "kv_both"}
            server = Server(
                model,
                transfer | {"kv_connector_extra_config": options},
                host,
                folder / f"{host.name}-engine.log",
                [f"--dtype={DTYPE}"],
                cache_bytes=LOCAL_CACHE_TOKENS * token_bytes,
            )
            servers.append(stack.enter_context(closing(server)))
        for server in servers:
            server.await_start()
        traffic = Traffic([server.url for server in servers], CONVERSATIONS)
        recoveries, samples = asyncio.run(soak(traffic, cluster, servers, seconds, interval))
        time.sleep(2)
        with (folder / "conversations.pickle").open("wb") as file:
            pickle.dump(traffic.conversations, file)
        yield from check_service(traffic, servers, recoveries)
        if len(samples) >= MIN_SAMPLES_FOR_LEVELS:
            yield from check_levels(samples, restarts_hosts)
        yield from check_answers(model, traffic.conversations)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=5 if HAS_GPU else 20)
    parser.add_argument("--fault-every", type=float, default=20, metavar="SECONDS")
    parser.add_argument("--restart-hosts", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    if options.minutes * 60 < 2 * options.fault_every:
        parser.error("the run must last for two faults' intervals")
    folder = Path(tempfile.mkdtemp(prefix="kvpool-soak-"))
    print(f"Logs are in {folder}", flush=True)
    passed = True
    for is_good, finding in run(
        folder, options.minutes * 60, options.fault_every, options.restart_hosts
    ):
        print("ok  " if is_good else "FAIL", finding, flush=True)
        passed &= is_good
    sys.exit(not passed)


if __name__ == "__main__":
    main()
