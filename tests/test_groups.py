"""Windowed and recurrent layers on the rig: what is saved, where a hit ends, and failed loads."""

import pytest

from tests.support import pools
from tests.support.caches import BLOCK, Shape
from tests.support.checkpoints import prompt
from vllm_kvpool.compat.cache_groups import Reach

HYBRIDS = {
    "window": Shape(("window", "full")),
    "unequal blocks": Shape(("thin window", "full")),
    "chunked": Shape(("chunked", "full")),
    "state": Shape(("state", "full")),
    "all three": Shape(("state", "window", "full")),
}
each_hybrid = pytest.mark.parametrize("shape", HYBRIDS.values(), ids=HYBRIDS.keys())
windows_and_states = pytest.mark.parametrize("kind", ["window", "state"])


def sparse_group(rig):
    return next(group.index for group in rig.catalog.groups if group.reach is not Reach.PREFIX)


def stored_blocks(rig, tokens):
    return [index for index, is_in in enumerate(rig.stored(tokens, sparse_group(rig))) if is_in]


@pytest.mark.parametrize(
    "shape", [*HYBRIDS.values(), Shape(("window",)), Shape(("state",))], ids=lambda s: str(s.layers)
)
def test_a_hit_is_as_long_as_a_local_one_around_each_boundary(make_rig, shape):
    engine = {"max_num_batched_tokens": 100}
    producer = make_rig(shape=shape, role="kv_producer", engine=engine)
    consumer = make_rig(shape=shape, role="kv_consumer")
    for length in (63, 64, 65, 191, 192, 193, 300):
        tokens = prompt(length, seed=length)
        producer.run(tokens)
        assert consumer.run(tokens, max_tokens=3).computed - 2 == producer.run(tokens).computed
        consumer.forget_local_cache()
        longer = tokens + prompt(70)
        assert consumer.run(longer).computed <= producer.run(longer).computed < 70 + 65
    assert not consumer.totals["failed_load_tokens"]


@pytest.mark.parametrize(("kind", "blocks"), [("window", [16, 17]), ("state", [17])])
def test_only_the_blocks_that_a_hit_needs_are_saved_and_loaded(make_rig, kind, blocks):
    shape, tokens = Shape((kind, "full")), prompt(600)
    producer, consumer = make_rig(shape=shape), make_rig(shape=shape)
    producer.run(tokens)
    assert stored_blocks(producer, tokens) == blocks
    assert consumer.run(tokens).computed == 600 - 576
    assert consumer.totals["chunks_read_in_place"] == 18 + len(blocks)
    assert producer.totals["saved_tokens"] == consumer.totals["loaded_tokens"] == 576


def test_vllms_retention_interval_adds_places_to_resume(make_rig):
    engine = {"prefix_cache_retention_interval": 128}
    make_rig(shape=HYBRIDS["window"], engine=engine).run(prompt(600))
    assert make_rig(shape=HYBRIDS["window"]).run(prompt(300)).computed == 300 - 256


@each_hybrid
def test_the_second_prompt_with_a_common_start_makes_it_a_hit_for_the_third(make_rig, shape):
    first, second, third = (prompt(330) + prompt(200, seed) for seed in (1, 2, 3))
    make_rig(shape=shape).run(first)
    make_rig(shape=shape).run(second)
    assert make_rig(shape=shape).run(third).computed == 530 - 320


@windows_and_states
def test_a_hit_falls_back_to_the_last_place_that_every_group_has(make_rig, kind):
    rig = make_rig(shape=Shape((kind, "full")))
    rig.run(prompt(200))
    rig.run(prompt(600))
    dense = 1 - sparse_group(rig)
    with pools.connect() as session:
        session.remove(rig.keys(prompt(600), group=dense)[12:13])
    rig.forget_local_cache()
    assert rig.run(prompt(600)).computed == 600 - 192
    assert not rig.totals["failed_load_tokens"]


@windows_and_states
def test_a_local_hit_is_saved_again_if_the_pool_has_lost_it(make_rig, kind):
    rig, tokens = make_rig(shape=Shape((kind, "full"))), prompt(300)
    rig.run(tokens)
    with pools.connect() as session:
        session.remove(rig.keys(tokens, group=sparse_group(rig)))
    assert rig.run(tokens).computed == 300 - 288
    assert stored_blocks(rig, tokens)[-1] == 8


def test_the_window_at_the_end_of_an_answer_is_saved(make_rig):
    answer = make_rig(shape=HYBRIDS["window"], save_decode_cache=True).run(
        prompt(100), max_tokens=99
    )
    next_turn = prompt(100) + answer.tokens + prompt(20)
    assert make_rig(shape=HYBRIDS["window"]).run(next_turn).computed == 219 - 192


@windows_and_states
@pytest.mark.parametrize("fault", ["evicted", "corrupt"])
@pytest.mark.parametrize("group", [0, 1])
def test_a_failed_load_of_one_group_recomputes_that_request_alone(make_rig, kind, group, fault):
    rig = make_rig(shape=Shape((kind, "full")))
    prompts = [prompt(300, seed) for seed in range(3)]
    for tokens in prompts:
        rig.run(tokens)
    rig.forget_local_cache()

    def damage():
        key, size = rig.keys(prompts[1], group=group)[8], rig.format_of(group).object_bytes
        with pools.connect() as session:
            session.remove([key]) if fault == "evicted" else pools.flip(session, key, size, 5)

    outcomes = [rig.add(tokens) for tokens in prompts]
    rig.before_next_load(damage, of=outcomes[1].request)
    rig.finish()
    assert [each.computed for each in outcomes] == [12, 300, 12]
    assert rig.totals["failed_load_tokens"] == 288
    rig.forget_local_cache()
    assert rig.run(prompts[1]).computed == 12


def test_a_request_that_starts_over_gets_the_blocks_of_loaded_ones_behind_it(make_rig, hold):
    rig = make_rig(shape=HYBRIDS["window"], blocks=26, engine={"max_model_len": 320})
    prompts = [prompt(length, seed=length) for length in (300, 70, 71)]
    for tokens in prompts:
        rig.run(tokens)
    rig.forget_local_cache()
    with hold(rig.runner._loader):
        outcomes = [rig.add(tokens) for tokens in prompts]
        rig.step_until(lambda: len(rig.planner._loads._pending) == 3)
        with pools.connect() as session:
            session.remove(rig.keys(prompts[0]) + rig.keys(prompts[0], group=1))
    rig.runner.drain()
    rig.step_until(lambda: all(each.tokens for each in outcomes), seconds=20)
    rig.finish()


@each_hybrid
def test_a_hand_off_resumes_at_the_last_boundary(make_rig, shape):
    prefill, decode = make_rig(shape=shape), make_rig(shape=shape, role="kv_consumer")
    for length in (256, 300):
        tokens = prompt(length, seed=length)
        receipt = prefill.run(tokens, params={"do_remote_decode": True}).kv_transfer_params
        block = decode.catalog.block_size
        assert decode.run(tokens, params=receipt).computed == (length - 1) % block + 1
    assert (decode.totals["hand_offs"], decode.totals["missed_hand_offs"]) == (2, 0)


def test_options_that_a_hybrid_cannot_follow_are_noted_once(make_rig, log):
    rig = make_rig(shape=HYBRIDS["state"], load_async=False, chunk_size=4 * BLOCK)
    said = log.text
    assert said.count("loading asynchronously") == said.count("chunk_size is not used") == 1
    assert rig.connector.may_load_async(None) and rig.catalog.chunk_size == BLOCK


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC"])
def test_kernel_blocks_smaller_than_the_schedulers(make_rig, layout):
    options = {"shape": Shape(kernel_block=8), "layout": layout, "discard_partial_chunks": False}
    make_rig(**options).run(prompt(300))
    assert make_rig(**options).run(prompt(300)).computed == 1
