"""A prefill server, a decode server and the proxy, as real processes."""

import math
import os
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest

from tests.support import pools
from tests.support.checkpoints import SMALL_MODEL, prompt, save_llama, save_tokenizer
from tests.support.engines import BLOCK, transfer_config
from tests.support.hosts import HERE, THERE, SecondHost, call_on_a_new_host
from tests.support.servers import MODEL_NAME, Server, await_health
from vllm_kvpool.pool.network import free_ports

CHUNK = 256
# In 16 bits, even vLLM's own prefix cache can change a near-tied token.
EXACT = "--dtype=float32"


def client_of(url):
    http = httpx.Client(trust_env=False, timeout=60)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=http)


@contextmanager
def deployment(folder, options, decode_place):
    model = save_tokenizer(save_llama(folder / "model"))
    with ExitStack() as stack:
        stack.callback(pools.stop_all, folder)
        prefill_transfer = transfer_config("kv_both", **options)
        decode_transfer = transfer_config("kv_consumer", save_decode_cache=True, **options)
        prefill = Server(model, prefill_transfer, folder / "pool", folder / "prefill.log", [EXACT])
        stack.enter_context(closing(prefill))
        decode = Server(model, decode_transfer, **decode_place, arguments=[EXACT])
        stack.enter_context(closing(decode))
        for server in (prefill, decode):
            server.await_start()
        (port,) = free_ports(1)
        flags = [f"--prefill={prefill.url}", f"--decode={decode.url}", "--min-prompt-chars=0"]
        proxy = psutil.Popen([*pools.KVPOOL, "proxy", *flags, f"--port={port}"])
        stack.callback(proxy.kill)
        await_health(url := f"http://127.0.0.1:{port}", proxy)
        yield SimpleNamespace(
            prefill=prefill, decode=decode, proxied=client_of(url), alone=client_of(decode.url)
        )


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployment")
    place = {"pool_dir": folder / "pool", "log": folder / "decode.log"}
    with deployment(folder, {"pool_size": "512MiB"}, place) as servers:
        yield servers


def words(length, seed=0):
    return " ".join(f"w{token}" for token in prompt(length, seed))


def ask(client, text, is_chat=False, stream=False, salt=None, max_tokens=12, **options):
    """Unless a salt is given, no cache has the prompt."""
    options |= {"model": MODEL_NAME, "max_tokens": max_tokens, "temperature": 0, "stream": stream}
    options["extra_body"] = {"cache_salt": salt or uuid.uuid4().hex, "ignore_eos": True}
    if is_chat:
        messages = [{"role": "user", "content": text}]
        reply = client.chat.completions.create(messages=messages, **options)
    else:
        reply = client.completions.create(prompt=text, **options)
    return list(reply) if stream else [reply]


def text_of(replies):
    choices = [choice.model_dump() for reply in replies for choice in reply.choices]
    parts = (
        c.get("text") or (c.get("delta") or c.get("message") or {}).get("content") for c in choices
    )
    return "".join(part or "" for part in parts)


@contextmanager
def loading(server, tokens):
    """Checks, by the server's own metrics, that so many tokens were promised and arrived."""
    names = ("external_prefix_cache_hits_total", "kvpool_loaded_tokens_total")
    before = server.metrics()
    yield
    after = server.metrics()
    assert [after[name] - before[name] for name in names] == [tokens, tokens]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("is_chat", [False, True], ids=["completion", "chat"])
def test_the_text_is_that_of_a_single_engine(servers, is_chat, stream):
    text = words(700, seed=is_chat + 2 * stream)
    expected = text_of(ask(servers.alone, text, is_chat))
    with loading(servers.decode, 699 + 2 * is_chat):
        assert text_of(ask(servers.proxied, text, is_chat, stream)) == expected
    assert len(expected.split()) == 12


@pytest.mark.parametrize("boundary", [BLOCK, 3 * BLOCK, CHUNK, 2 * CHUNK + BLOCK])
def test_decode_loads_all_but_the_last_token(servers, boundary):
    for length in (boundary - 1, boundary, boundary + 1, boundary + 2):
        tokens = prompt(length, seed=length)
        (expected,) = ask(servers.alone, tokens, logprobs=0)[0].choices
        with loading(servers.decode, length - 1):
            (found,) = ask(servers.proxied, tokens, logprobs=0)[0].choices
        assert found.text == expected.text
        logprobs = expected.logprobs.token_logprobs
        assert found.logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-3)


def test_the_next_turn_hits_on_the_last_answer(servers):
    question, salt = words(200), uuid.uuid4().hex
    answer = text_of(ask(servers.proxied, question, salt=salt, max_tokens=100))
    next_turn = f"{question} {answer} {words(20, seed=1)}"
    expected = text_of(ask(servers.alone, next_turn))
    # Prefill has three or six blocks of the question, and the rest of the chunk is in the pool.
    with loading(servers.prefill, CHUNK - 192):
        assert text_of(ask(servers.proxied, next_turn, salt=salt)) == expected


def test_many_at_once_all_load(servers):
    with loading(servers.decode, 24 * 399), ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda seed: ask(servers.proxied, prompt(400, seed)), range(24)))
    assert servers.decode.totals()["missed_hand_offs"] == 0


def test_models_and_errors_come_from_the_servers(servers):
    assert [model.id for model in servers.proxied.models.list()] == [MODEL_NAME]
    messages = []
    for client in (servers.alone, servers.proxied):
        with pytest.raises(openai.BadRequestError) as error:
            ask(client, prompt(3000))
        messages.append(error.value.message)
    assert messages[0] == messages[1]


def test_a_prefill_server_killed_in_mid_request_costs_only_time(servers):
    """The last test of these servers."""
    expected, prefill = text_of(ask(servers.alone, words(500))), servers.prefill.process
    for engine in prefill.children():
        engine.suspend()
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(ask, servers.proxied, words(500), stream=True)
        time.sleep(0.5)
        assert not reply.done()
        os.killpg(prefill.pid, signal.SIGKILL)
        assert text_of(reply.result()) == expected


def hand_off_between_two_hosts(folder):
    folder, there, master = Path(folder), SecondHost(), f"{HERE}:50051"
    pools.serve(f"--listen={master}", directory=folder / "pool")
    pools.serve(
        f"--master-server-address={master}", directory=folder / "there", prefix=there.prefix
    )
    place = {"pool_dir": folder / "there", "log": folder / "decode.log"}
    place |= {"host": THERE, "prefix": there.prefix}
    with deployment(folder, {"master_server_address": master}, place) as servers:
        expected = text_of(ask(servers.alone, words(1000)))
        before = there.bytes_received()
        with loading(servers.decode, 999):
            found = text_of(ask(servers.proxied, words(1000)))
        return found, expected, there.bytes_received() - before, servers.decode.totals()


def test_the_kv_crosses_a_network_between_two_hosts(tmp_path):
    found, expected, crossed, totals = call_on_a_new_host(hand_off_between_two_hosts, str(tmp_path))
    sizes = ("num_hidden_layers", "num_key_value_heads", "head_dim")
    assert found == expected
    assert crossed > 999 * 2 * 4 * math.prod(SMALL_MODEL[name] for name in sizes)
    assert totals["chunks_fetched"] == 4 and totals["chunks_read_in_place"] == 0
