"""What `kvpool proxy` adds to the first token, and its memory. Run `python -m benchmarks.proxy`.

The servers are the tests' stand-ins, which answer at once, so no GPU is needed.
"""

import asyncio
import json
import random
import statistics
import time
from contextlib import ExitStack

import aiohttp
import psutil
import uvloop

from tests.support.upstream import Proxy, Upstream

ROUNDS, WARM_UP = 1000, 50
STREAMS, TOKENS_PER_SECOND, SAMPLES, SAMPLE_SECONDS = 500, 20, 6, 10
JSON = {"Content-Type": "application/json"}
PROMPTS = {
    "100 characters": "word " * 20,
    "32k tokens as text": "abc " * 32768,
    "32k token ids": random.Random(0).choices(range(128_000), k=32768),
}


def encode(prompt: str | list[int], *, stream: bool = True) -> bytes:
    return json.dumps({"model": "model", "prompt": prompt, "stream": stream}).encode()


async def first_token_ms(session: aiohttp.ClientSession, calls: list[tuple[str, bytes]]) -> float:
    """Make the calls one after another, and stop the clock at the last one's first bytes."""
    start = time.perf_counter()
    for url, body in calls:
        async with session.post(f"{url}/v1/completions", data=body, headers=JSON) as reply:
            await reply.content.readany()
            elapsed = time.perf_counter() - start
            await reply.read()
    return elapsed * 1000


async def added_time(
    session: aiohttp.ClientSession, prefill: str, decode: str, alone: str, both: str
) -> None:
    print("| Prompt | Route | Direct | Proxy | Added, median | Added, 99th percentile |")
    print("|---|---|---|---|---|---|")
    for name, prompt in PROMPTS.items():
        body, once = encode(prompt), encode(prompt, stream=False)
        for route, calls, proxy in (
            ("decode alone", [(decode, body)], alone),
            ("prefill, decode", [(prefill, once), (decode, body)], both),
        ):
            # In pairs, so that the machine's drift falls on both alike.
            pairs = [
                (
                    await first_token_ms(session, calls),
                    await first_token_ms(session, [(proxy, body)]),
                )
                for _ in range(WARM_UP + ROUNDS)
            ][WARM_UP:]
            direct, proxied = map(statistics.median, zip(*pairs, strict=True))
            added = statistics.quantiles([after - before for before, after in pairs], n=100)
            figures = " | ".join(f"{ms:.2f}" for ms in (direct, proxied, added[49], added[98]))
            print(f"| {name} | {route} | {figures} |", flush=True)


async def memory(session: aiohttp.ClientSession, proxy: Proxy) -> None:
    process, events = psutil.Process(proxy.process.pid), 0
    url, body = f"{proxy.url}/v1/completions", encode("abc " * 8192)

    async def read(reply: aiohttp.ClientResponse) -> None:
        nonlocal events
        async for chunk in reply.content.iter_any():
            events += chunk.count(b"\n\n")

    def report(when: str) -> None:
        resident = process.memory_info().rss / 2**20
        print(f"| {when} | {resident:.1f} | {events:,} | {process.cpu_percent():.0f} |", flush=True)

    print(f"\n| {STREAMS} streams | Resident MiB | Events so far | CPU, % of a core |")
    print("|---|---|---|---|")
    report("before")
    posts = [session.post(url, data=body, headers=JSON) for _ in range(STREAMS)]
    readers = [asyncio.create_task(read(reply)) for reply in await asyncio.gather(*posts)]
    for sample in range(1, SAMPLES + 1):
        await asyncio.sleep(SAMPLE_SECONDS)
        assert not any(reader.done() for reader in readers), "a stream has ended"
        report(f"{sample * SAMPLE_SECONDS} s")
    for reader in readers:
        reader.cancel()


async def main() -> None:
    with ExitStack() as stack:
        prefill, decode = stack.enter_context(Upstream()), stack.enter_context(Upstream())
        prefill.behave(record=False)
        decode.behave(record=False)
        flags = [f"--decode={decode.url}", "--min-prompt-chars=0"]
        alone = stack.enter_context(Proxy(*flags))
        both = stack.enter_context(Proxy(*flags, f"--prefill={prefill.url}"))
        while (alone.up(), both.up()) != ((0, 1), (1, 1)):
            await asyncio.sleep(0.1)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
            await added_time(session, prefill.url, decode.url, alone.url, both.url)
            decode.behave(record=False, endless=4, pause=1 / TOKENS_PER_SECOND)
            await memory(session, both)


if __name__ == "__main__":
    uvloop.run(main())
