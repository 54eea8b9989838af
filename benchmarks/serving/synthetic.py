"""Generated traffic: conversations, and prompts that never repeat."""

import random

from benchmarks.serving.scale import ENGINES, Scale
from benchmarks.serving.traffic import ANSWER_TOKENS, Load, Request, completion

_CONVERSATION_TOKENS = 8192
_TURNS, _TURN_TOKENS = 3, 256
_UNIQUE_TOKENS, _UNIQUE_REQUESTS_PER_CLIENT, _MIN_UNIQUE_REQUESTS = 4096, 8, 16
# Somewhat over half of what the engines can serve.
_PACED_REQUESTS, _PACED_SECONDS = 64, 20


def conversations(scale: Scale, clients: int, sticky: bool) -> Load:
    """New conversations that fill the working set by their last turn."""
    seed = f"conversations/{clients}"
    chance = random.Random(seed)
    count = scale.working_set_tokens // _CONVERSATION_TOKENS
    texts = [scale.text(_CONVERSATION_TOKENS, f"{seed}/{each}") for each in range(count)]
    requests = []
    for turn in range(1 + _TURNS):
        length = scale.tokens(_CONVERSATION_TOKENS - (_TURNS - turn) * _TURN_TOKENS)
        # In a fixed order, a cache that is a little too small would never hit.
        for place, each in enumerate(chance.sample(range(count), count)):
            body = completion(texts[each][:length], ANSWER_TOKENS if turn else 1)
            requests.append(Request(body, (each if sticky else place) % ENGINES, each))
    return Load("conversations", clients, [requests[count:]], untimed=requests[:count])


def _unique_requests(scale: Scale, count: int, seed: str) -> list[Request]:
    prompts = (scale.text(_UNIQUE_TOKENS, f"{seed}/{each}") for each in range(count))
    return [
        Request(completion(prompt, ANSWER_TOKENS), each % ENGINES, each)
        for each, prompt in enumerate(prompts)
    ]


def unique(scale: Scale, clients: int, rounds: int) -> Load:
    count = max(_MIN_UNIQUE_REQUESTS, clients * _UNIQUE_REQUESTS_PER_CLIENT)
    seeds = (f"unique/{clients}/{each}" for each in range(rounds))
    return Load("unique", clients, [_unique_requests(scale, count, seed) for seed in seeds])


def _paced_requests(scale: Scale, seed: str) -> list[Request]:
    requests, chance = _unique_requests(scale, _PACED_REQUESTS, seed), random.Random(seed)
    times = sorted(chance.uniform(0, _PACED_SECONDS) for _ in requests)
    return [each._replace(arrival_seconds=at) for each, at in zip(requests, times, strict=True)]


def paced(scale: Scale, rounds: int) -> Load:
    """Clients that wait for their answers can fall into step, which moves their first tokens."""
    return Load("paced", None, [_paced_requests(scale, f"paced/{each}") for each in range(rounds)])


def warm_up(scale: Scale) -> list[Request]:
    """Each engine computes a prompt and meets the other's, so that its kernels are compiled."""
    bodies = [
        completion(scale.text(_CONVERSATION_TOKENS, f"warm-up/{each}"), ANSWER_TOKENS)
        for each in range(ENGINES)
    ]
    return [
        Request(body, (each + shift) % ENGINES, each)
        for shift in range(ENGINES)
        for each, body in enumerate(bodies)
    ]
