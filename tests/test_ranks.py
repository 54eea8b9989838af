"""Several workers on the rig, with vLLM's own merging of their reports."""

import itertools

import pytest

from tests.support import pools
from tests.support.caches import Shape
from tests.support.checkpoints import prompt
from tests.support.modes import both_modes

# With the number of objects that make up one chunk of the first group.
TOPOLOGIES = {
    "tensor": (Shape(heads=4, tensor_ranks=4), 4),
    "pipeline": (Shape(stages=2), 2),
    "both": (Shape(tensor_ranks=2, stages=3), 6),
    "fewer heads than ranks": (Shape(heads=2, tensor_ranks=4), 2),
    "one head, as in MLA": (Shape(heads=1, tensor_ranks=4), 1),
    "decode context": (Shape(heads=2, tensor_ranks=4, context_ranks=2), 4),
    "decode context, one head": (Shape(heads=1, tensor_ranks=4, context_ranks=2), 2),
}
each_topology = pytest.mark.parametrize(("shape", "shards"), TOPOLOGIES.values(), ids=TOPOLOGIES)
TOKENS = prompt(520)


@each_topology
def test_each_byte_is_stored_once_and_a_hit_needs_every_shard(make_rig, shape, shards):
    producer, consumer = make_rig(shape=shape), make_rig(shape=shape, role="kv_consumer")
    producer.run(TOKENS)
    assert len(producer.catalog.groups[0].shards) == shards and all(producer.stored(TOKENS))
    saved = [worker.counters.totals()["saved_bytes"] for worker in producer.workers]
    assert all(saved) and (shape.stages > 1 or len(set(saved)) == 1)
    if shape.stages == 1:
        assert sum(saved) == len(producer.keys(TOKENS)) * producer.object_bytes
    assert consumer.run(TOKENS, max_tokens=3).computed == 8 + 2
    assert producer.totals["saved_tokens"] == consumer.totals["loaded_tokens"] == 512
    with pools.connect() as session:
        session.remove(producer.keys(TOKENS)[shards - 1 : shards])
    consumer.forget_local_cache()
    assert consumer.run(TOKENS).computed == 520
    assert not consumer.totals["failed_load_tokens"]


@both_modes
@pytest.mark.parametrize("shape", [Shape(tensor_ranks=2), Shape(stages=2)], ids=["TP", "PP"])
def test_a_failed_load_of_one_rank_recomputes_that_request_alone(make_rig, shape, load_async):
    rig, other = make_rig(shape=shape, load_async=load_async), prompt(520, seed=1)
    rig.run(TOKENS)
    rig.run(other)
    rig.forget_local_cache()
    size = rig.runners[1]._holdings.shards[0].format.object_bytes
    pools.overwrite(rig.keys(TOKENS)[2 * 3 + 1], size, b"wrong")
    failing, neighbour = rig.add(prompt(700), max_tokens=5), rig.add(other)
    rig.finish()
    assert failing.computed >= 700 - 192 and neighbour.computed == 8
    assert rig.totals["failed_load_tokens"] == 512 - 192
    # Had the sound rank saved what it computed from the other's garbage, this would read it.
    assert make_rig(shape=shape).run(prompt(700)).computed == 700 - 640


def test_ranks_count_as_copies_only_if_no_layer_can_have_more_heads(make_rig):
    engine = {"hf_overrides": {"swa_num_key_value_heads": 4}}
    rig = make_rig(shape=Shape(heads=1, tensor_ranks=4), engine=engine)
    assert len(rig.catalog.groups[0].shards) == 4


def test_stages_with_different_groups(make_rig):
    shape = Shape(("full", "full", "window", "state"), tensor_ranks=2, stages=2)
    make_rig(shape=shape).run(TOKENS)
    assert make_rig(shape=shape).run(TOKENS).computed == 8


def test_blocks_stay_pinned_until_the_last_rank_has_saved(make_rig, hold):
    rig = make_rig(shape=Shape(tensor_ranks=2))
    with hold(rig.runners[1]._saver):
        rig.step_until(rig.add(TOKENS).request.is_finished)
        rig.runners[0].drain()
        for _ in range(5):
            rig.step()
        assert rig.held_blocks == 16
    rig.finish()


@pytest.mark.parametrize("heads", [1, 2, 8])
def test_store_tp_size_lets_all_tensor_sizes_hand_off_to_each_other(make_rig, heads):
    shapes = [Shape(("full",) * 2, heads=heads, tensor_ranks=ranks) for ranks in (1, 2, 4)]
    rigs = [make_rig(shape=shape, store_tp_size=4) for shape in shapes]
    for seed, (prefill, decode) in enumerate(itertools.permutations(rigs, 2)):
        tokens = prompt(300, seed)
        receipt = prefill.run(tokens, params={"do_remote_decode": True}).kv_transfer_params
        assert decode.run(tokens, params=receipt).computed == 1


def test_without_it_no_two_topologies_share(make_rig):
    shapes = [Shape(), Shape(heads=1), *(shape for shape, _ in TOPOLOGIES.values())]
    assert len({make_rig(shape=shape).catalog.namespace for shape in shapes}) == len(shapes)
