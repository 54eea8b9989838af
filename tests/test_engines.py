"""End to end: a pool hit gives what a local hit gives.

The comparison is with a local hit of the same length, since a recompute may round differently.
"""

import shutil

import pytest

from tests.support import pools
from tests.support.checkpoints import HAS_GPU, prompt, save_llama
from tests.support.engines import BLOCK, EXTENSIBLE, assert_same, run_engine, transfer_config
from tests.support.modes import both_modes

# Past, at and just past a boundary of the default 256-token chunks.
HITS = {522: 512, 768: 768 - BLOCK, 1025: 1024}
PROMPTS = [prompt(length, seed=length) for length in HITS]
GENERATE = [["generate", tokens, 8] for tokens in PROMPTS]
PREFILL = [["generate", tokens, 1] for tokens in PROMPTS]
FORGET = ["forget_local_cache"]


@pytest.fixture(scope="module")
def no_pool(model):
    """Each prompt's result when recomputed, and on a local hit."""
    results = run_engine(model, None, GENERATE + GENERATE)
    assert [result["cached"] for result in results] == [0, 0, 0, *HITS.values()]
    return {"recomputed": results[:3], "local_hit": results[3:]}


@pytest.fixture(scope="module")
def this_host(model, tmp_path_factory):
    """A pool that an engine started by itself, and filled just before its script ended."""
    pool_dir = tmp_path_factory.mktemp("this-host")
    transfer = transfer_config(pool_size=pools.POOL_SIZE)
    run_engine(model, transfer, PREFILL, pool_dir, in_process=False)
    yield pool_dir, {}, "chunks_read_in_place"
    pools.stop_all(pool_dir)


@pytest.fixture(scope="module")
def over_tcp(model, tmp_path_factory):
    """A cluster whose memory is all on a host with no engine, as far as the engines can tell."""
    hosts = tmp_path_factory.mktemp("cluster")
    options = {"master_server_address": pools.serve_cluster(hosts / "storage"), "pool_size": 0}
    run_engine(model, transfer_config("kv_producer", **options), PREFILL, hosts / "prefill")
    yield hosts / "decode", options, "chunks_fetched"
    pools.stop_all(hosts)


@both_modes
@pytest.mark.parametrize("pool", ["this_host", "over_tcp"])
def test_a_new_process_gets_the_result_of_a_local_hit(
    request, model, tmp_path, no_pool, pool, load_async
):
    pool_dir, options, route = request.getfixturevalue(pool)
    moved = shutil.copytree(model, tmp_path / "same-weights-elsewhere")
    transfer = transfer_config("kv_consumer", load_async=load_async, **options)
    steps = [["totals"], *GENERATE, ["totals"], ["describe"]]
    _, *results, totals, engine = run_engine(moved, transfer, steps, pool_dir, **EXTENSIBLE)
    assert [result["cached"] for result in results] == list(HITS.values())
    assert (totals["loaded_tokens"], totals[route]) == (sum(HITS.values()), 2 + 3 + 4)
    for result, expected in zip(results, no_pool["local_hit"], strict=True):
        assert_same(result, expected)
    if HAS_GPU:
        assert engine == {
            "async_scheduling": True,
            "extensible_cache": True,
            "cuda_graphs": "FULL_AND_PIECEWISE",
        }


@pytest.mark.parametrize("mode", [True, None], ids=["always", "default"])
def test_loading_by_layer_gives_the_result_of_a_local_hit(model, no_pool, this_host, mode):
    """The first prefill shows which layers wait. On the GPU, the last may be a full graph."""
    steps = [["generate", prompt(20), 1], ["count_gates"], *GENERATE, ["count_gates"], ["describe"]]
    transfer = transfer_config("kv_consumer", use_layerwise=mode)
    _, _, *results, gates, engine = run_engine(model, transfer, steps, this_host[0], **EXTENSIBLE)
    assert [result["cached"] for result in results] == list(HITS.values())
    for result, expected in zip(results, no_pool["local_hit"], strict=True):
        assert_same(result, expected)
    assert len(gates) >= 3 - HAS_GPU and min(gates) > 2
    assert engine["cuda_graphs"] == ("FULL_AND_PIECEWISE" if HAS_GPU else "NONE")


def test_a_failed_load_does_not_change_an_answer_with_a_seed(model):
    seeded = ["generate", prompt(300), 8, {"sampling": {"temperature": 2, "seed": 1}}]
    steps = [seeded, FORGET, ["corrupt_pool"], seeded, ["totals"]]
    first, *_, again, totals = run_engine(model, transfer_config(pool_size=pools.POOL_SIZE), steps)
    assert totals["failed_load_tokens"] == 256
    assert_same(again, first)


def test_control_the_comparison_fails_on_wrong_kv(model, no_pool, this_host):
    steps = [["swap_layers_on_load"], *GENERATE]
    _, *results = run_engine(model, transfer_config("kv_consumer"), steps, this_host[0])
    assert [result["cached"] for result in results] == list(HITS.values())
    for result, expected in zip(results, no_pool["local_hit"], strict=True):
        with pytest.raises(AssertionError):
            assert_same(result, expected)


@both_modes
def test_corruption_sleep_and_new_weights(model, tmp_path, load_async):
    """On the GPU, each sleep unmaps the extensible cache and maps new pages in its place."""
    other = str(save_llama(tmp_path / "other", seed=1))
    generate, prefill = GENERATE[0], ["generate", PROMPTS[2], 1]
    scenes = {
        "recomputed": [generate],
        "local hit": [generate],
        "corrupted": [FORGET, ["corrupt_pool"], generate],
        "mended": [FORGET, generate],
        "saved just before a sleep": [prefill, ["sleep", 1], prefill],
        "slept": [generate],
        "slept deeply": [["sleep", 2], generate],
        "reloaded": [["reload_weights", other], FORGET, generate],
        "reloaded, local hit": [generate],
        "reloaded, pool hit": [FORGET, generate],
        "reloaded the first": [["reload_weights", str(model)], FORGET, generate],
        "trained": [["write_parameters"], FORGET, generate],
        "totals": [["totals"]],
        "engine": [["describe"]],
    }
    transfer = transfer_config(load_async=load_async, pool_size=pools.POOL_SIZE)
    steps = [step for scene in scenes.values() for step in scene]
    results = iter(run_engine(model, transfer, steps, enable_sleep_mode=HAS_GPU, **EXTENSIBLE))
    seen = {name: [next(results) for _ in scene][-1] for name, scene in scenes.items()}

    assert_same(seen["corrupted"], seen["recomputed"])
    assert seen["totals"]["failed_load_tokens"] == 512
    assert seen["saved just before a sleep"]["cached"] == 1024
    for name in ("mended", "slept", "slept deeply", "reloaded the first"):
        assert seen[name]["cached"] == 512, name
        assert_same(seen[name], seen["local hit"])
    assert seen["reloaded"]["cached"] == seen["trained"]["cached"] == 0
    assert seen["reloaded"]["tokens"] != seen["local hit"]["tokens"]
    assert seen["reloaded, pool hit"]["cached"] == 512
    assert_same(seen["reloaded, pool hit"], seen["reloaded, local hit"])
    assert seen["engine"]["extensible_cache"] == HAS_GPU


def test_a_partial_block_is_saved_and_loaded_as_the_backend_lays_it_out(model):
    """In steps of 40 tokens, the first run computes the last token in a step of its own too."""
    steps = [["generate", prompt(length, seed=length), 4] for length in (41, 81)]
    transfer = transfer_config(discard_partial_chunks=False, pool_size=pools.POOL_SIZE)
    results = run_engine(model, transfer, [*steps, FORGET, *steps], max_num_batched_tokens=40)
    assert [result["cached"] for result in results[3:]] == [40, 80]
    for result, expected in zip(results[3:], results[:2], strict=True):
        assert_same(result, expected)
