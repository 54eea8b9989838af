"""Each kind of model on a real engine: a new process gets from the pool what a local hit gives."""

from contextlib import closing

import httpx
import pytest

from tests.support import pools
from tests.support.checkpoints import HAS_GPU, prompt, save_llama, save_tokenizer
from tests.support.engines import BLOCK, assert_same, run_engine, transfer_config
from tests.support.kinds import KINDS
from tests.support.servers import MODEL_NAME, Server

TOKENS = prompt(522)
OTHER_CONTEXT = [*TOKENS[:470], *prompt(10, seed=1), *TOKENS[480:]]
GENERATE = ["generate_with_drafts", TOKENS, 12]


def marks(kind):
    return [pytest.mark.gpu] * kind.needs_gpu + [pytest.mark.two_devices] * (kind.devices == 2)


@pytest.mark.parametrize("name", [pytest.param(n, marks=marks(k)) for n, k in KINDS.items()])
def test_a_new_process_gets_the_result_of_a_local_hit(tmp_path, name):
    kind = KINDS[name]
    model, arguments = kind.build(tmp_path)
    options = {"pool_size": pools.POOL_SIZE, "chunk_size": BLOCK}
    steps = [["generate", TOKENS, 1], GENERATE, ["generate", OTHER_CONTEXT, 12], ["block_size"]]
    producer = transfer_config("kv_producer", **options)
    _, local, other, block = run_engine(model, producer, steps, **arguments)
    consumer = transfer_config("kv_consumer", **options)
    steps = [["generate", prompt(20, seed=2), 1], ["count_gates"], GENERATE]
    steps += [["count_gates"], ["totals"]]
    *_, loaded, gates, totals = run_engine(model, consumer, steps, **arguments)

    # Where vLLM's hashes do not cover a drafter's next token, a hit gives up its last block.
    drops_a_block = kind.drafter in ("eagle", "mtp") and not HAS_GPU
    hit = (521 // block - drops_a_block) * block
    assert loaded["cached"] == totals["loaded_tokens"] == hit > 0
    if name == "MLA" and not HAS_GPU:  # That backend has no prefix cache.
        assert_same(loaded, local, tolerance=1e-3)
    else:
        assert local["cached"] == hit
        assert_same(loaded, local)
    assert loaded["drafts"] == local["drafts"] and bool(local["drafts"]) == bool(kind.drafter)
    with pytest.raises(AssertionError):
        assert_same(other, local, tolerance=1e-3)
    assert bool(gates) == kind.loads_by_layer


@pytest.mark.two_devices
def test_two_ranks_hand_off_to_one_and_one_to_two(model):
    transfer = transfer_config(store_tp_size=2, pool_size=pools.POOL_SIZE)
    prefill = {"sampling": {"extra_args": {"kv_transfer_params": {"do_remote_decode": True}}}}
    decode = {"sampling": {"extra_args": {"kv_transfer_params": {"do_remote_prefill": True}}}}
    first, second = prompt(300), prompt(300, seed=1)
    steps = [["generate", second, 8, prefill]]
    (on_one,) = run_engine(model, transfer, steps)
    steps = [["generate", first, 8, prefill], ["generate", second, 8, decode]]
    on_two, from_one = run_engine(model, transfer, steps, tensor_parallel_size=2)
    (from_two,) = run_engine(model, transfer, [["generate", first, 8, decode]])
    assert on_one["kv_transfer_params"] == on_two["kv_transfer_params"] is not None
    assert from_one["cached"] == from_two["cached"] == 299
    # Ranks add up their shares in another order.
    assert_same(from_one, on_one, tolerance=0.1 if HAS_GPU else 1e-3)
    assert_same(from_two, on_two, tolerance=0.1 if HAS_GPU else 1e-3)


@pytest.mark.two_devices
def test_data_parallel_ranks_share(tmp_path, pool_dir):
    model = save_tokenizer(save_llama(tmp_path / "model"))
    transfer = transfer_config(pool_size=pools.POOL_SIZE)
    arguments = ["--data-parallel-size=2", "--api-server-count=1"]
    body = {"model": MODEL_NAME, "prompt": TOKENS, "max_tokens": 6, "temperature": 0, "logprobs": 0}

    def complete(rank):
        headers = {"X-data-parallel-rank": str(rank)}
        url = f"{server.url}/v1/completions"
        reply = httpx.post(url, json=body, headers=headers, timeout=60, trust_env=False).json()
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, reply["choices"][0]["logprobs"]["token_logprobs"]

    with closing(Server(model, transfer, pool_dir, tmp_path / "log", arguments)) as server:
        server.await_start()
        complete(0)
        pools.wait_until(lambda: server.totals()["saved_tokens"] == 512)
        local, loaded = complete(0), complete(1)
        assert local[0] == loaded[0] == server.totals()["loaded_tokens"] == 512
        assert loaded[1] == pytest.approx(local[1], abs=1e-5)
