"""One load on one contender's engines, reduced to figures."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import httpx
import numpy as np

from benchmarks.servers import counts
from benchmarks.serving.client import Outcome, Reply, send
from benchmarks.serving.results import Latency, Measurement
from benchmarks.serving.traffic import Load, Request

_UNTIMED_CLIENTS = 4
_SETTLE_SECONDS = 2


def send_untimed(urls: Sequence[str], requests: Sequence[Request], limit_seconds: float) -> None:
    outcome = asyncio.run(send(urls, requests, _UNTIMED_CLIENTS, limit_seconds))
    for reason, count in Counter(outcome.failures).items():
        print(f"    {count} untimed requests failed: {reason}", flush=True)


def _counters(urls: Sequence[str]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for url in urls:
        with suppress(httpx.TransportError):  # A dead engine shows in the failed requests.
            totals += counts(url)
    return totals


def _latency(seconds: list[float]) -> Latency | None:
    if not seconds:
        return None
    milliseconds = np.array(seconds) * 1000
    return Latency(float(milliseconds.mean()), *np.percentile(milliseconds, [50, 95]).tolist())


def _round(
    urls: Sequence[str], requests: Sequence[Request], clients: int | None, limit_seconds: float
) -> tuple[Outcome, Counter[str]]:
    time.sleep(_SETTLE_SECONDS)  # Until the saves of earlier requests have ended.
    before = _counters(urls)
    outcome = asyncio.run(send(urls, requests, clients, limit_seconds))
    return outcome, _counters(urls) - before


def _first_token(replies: Sequence[Reply]) -> Latency | None:
    return _latency([each.first_token_seconds for each in replies])


def measure(contender: str, urls: Sequence[str], load: Load, limit_seconds: float) -> Measurement:
    if load.untimed:
        send_untimed(urls, load.untimed, limit_seconds)
    rounds = [_round(urls, requests, load.clients, limit_seconds) for requests in load.rounds]
    outcomes = [outcome for outcome, _ in rounds]
    replies = [reply for outcome in outcomes for reply in outcome.replies]
    seconds = sum(outcome.seconds for outcome in outcomes)
    prompt_tokens = sum(each.prompt_tokens for each in replies)
    # By request, since the server joins tokens into one event when it is behind.
    gaps = [
        (each.last_token_seconds - each.first_token_seconds) / (each.answer_tokens - 1)
        for each in replies
        if each.answer_tokens > 1
    ]
    return Measurement(
        workload=load.workload,
        clients=load.clients,
        contender=contender,
        requests=sum(map(len, load.rounds)),
        failures=dict(Counter(reason for outcome in outcomes for reason in outcome.failures)),
        seconds=seconds,
        first_token_ms=_first_token(replies),
        first_token_ms_by_round=[_first_token(outcome.replies) for outcome in outcomes],
        inter_token_ms=_latency(gaps),
        requests_per_second=len(replies) / seconds,
        answer_tokens_per_second=sum(each.answer_tokens for each in replies) / seconds,
        cached_share=sum(r.cached_tokens for r in replies) / prompt_tokens if replies else None,
        engine_counters=dict(sum((rise for _, rise in rounds), Counter[str]())),
    )
