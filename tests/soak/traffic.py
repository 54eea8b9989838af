"""Conversations that move between servers, and the check of every answer."""

import asyncio
import random
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx
import torch

from tests.support.checkpoints import DEVICE, VOCABULARY, prompt
from tests.support.servers import MODEL_NAME

MAX_TOKENS, TURN_TOKENS, ANSWER_TOKENS = 1900, 260, 8
MEAN_TOKENS = MAX_TOKENS // 2
_PAUSE_SECONDS = 0.15
_HAND_OFF_SHARE = 0.25


class Turn(NamedTuple):
    prompt_tokens: int
    used_cache: bool
    logprobs: list
    seconds: float
    is_hand_off: bool


@dataclass
class Conversation:
    tokens: list
    turns: list = field(default_factory=list)


class Traffic:
    def __init__(self, urls, conversations):
        self._urls = urls
        self._random = random.Random(0)
        self.conversations, self.failures = [], []
        lengths = (self._random.randrange(MAX_TOKENS - TURN_TOKENS) for _ in range(conversations))
        self._idle = deque(self._begin(length) for length in lengths)

    def _begin(self, length):
        self.conversations.append(Conversation(prompt(length, seed=len(self.conversations))))
        return self.conversations[-1]

    async def run(self, clients, seconds):
        async def client():
            while time.monotonic() < end:
                self._idle.rotate(self._random.randrange(len(self._idle)))
                conversation = self._idle.pop()
                if len(conversation.tokens) + TURN_TOKENS > MAX_TOKENS:
                    conversation = self._begin(0)
                try:
                    await self._take_turn(http, conversation)
                except (httpx.HTTPError, AssertionError) as error:
                    self.failures.append(repr(error))
                self._idle.append(conversation)
                await asyncio.sleep(_PAUSE_SECONDS)

        end = time.monotonic() + seconds
        # Shorter than the server keeps an idle connection, or a request could meet its closing.
        limits = httpx.Limits(keepalive_expiry=1)
        async with httpx.AsyncClient(timeout=60, limits=limits, trust_env=False) as http:
            await asyncio.gather(*(client() for _ in range(clients)))

    async def _take_turn(self, http, conversation):
        tokens = conversation.tokens + self._random.choices(range(3, VOCABULARY), k=TURN_TOKENS)
        body = {"model": MODEL_NAME, "prompt": tokens, "max_tokens": ANSWER_TOKENS, "logprobs": 0}
        body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        began = time.monotonic()
        prefill, decode = self._random.sample(self._urls, 2)
        hand_off = None
        if is_hand_off := self._random.random() < _HAND_OFF_SHARE:
            to_prefill = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
            hand_off = (await _complete(http, prefill, body | to_prefill))["kv_transfer_params"]
        reply = await _complete(http, decode, body | {"kv_transfer_params": hand_off})
        (choice,) = reply["choices"]
        assert len(choice["token_ids"]) == ANSWER_TOKENS, choice
        cached = bool(
            hand_off or (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens")
        )
        logprobs = choice["logprobs"]["token_logprobs"]
        conversation.tokens = tokens + choice["token_ids"]
        seconds = time.monotonic() - began
        conversation.turns.append(Turn(len(tokens), cached, logprobs, seconds, is_hand_off))


async def _complete(http, url, body):
    return (await http.post(f"{url}/v1/completions", json=body)).raise_for_status().json()


class Reference:
    """The same checkpoint in Transformers, in 32 bits, with no cache."""

    def __init__(self, model):
        from transformers import LlamaForCausalLM

        self._model = LlamaForCausalLM.from_pretrained(model, dtype=torch.float32).to(DEVICE)

    @torch.inference_mode()
    def errors(self, tokens, turns):
        """For each turn, the mean distance of its logprobs from what these tokens give."""
        tokens = torch.tensor(tokens, device=DEVICE)
        logprobs = self._model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        expected = logprobs.gather(1, tokens[1:, None])[:, 0].cpu()
        answers = (expected[turn.prompt_tokens - 1 :][:ANSWER_TOKENS] for turn in turns)
        return [
            float((answer - torch.tensor(turn.logprobs)).abs().mean().nan_to_num(float("inf")))
            for answer, turn in zip(answers, turns, strict=True)
        ]
