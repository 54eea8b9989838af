"""Hits, through the real scheduler. The rig checks every KV byte that a request reads."""

import ctypes
import itertools
import threading
import time

import pytest
import torch
from vllm.v1.request import RequestStatus

from tests.support import pools
from tests.support.caches import BLOCK
from tests.support.checkpoints import prompt
from tests.support.modes import both_modes
from tests.support.rig import CHUNK
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.client import Session
from vllm_kvpool.worker import chunk_format
from vllm_kvpool.worker.pinned import PinnedSession

both_routes = pytest.mark.parametrize("read_in_place", [True, False], ids=["in-place", "get"])


@pytest.fixture(autouse=True)
def patient_lookups(monkeypatch):
    """So that a busy machine does not spread one step's requests over two."""
    monkeypatch.setattr("vllm_kvpool.scheduler.lookup._WAIT_SECONDS_PER_STEP", 0.5)


@both_modes
@both_routes
def test_hit_lengths_around_block_and_chunk_boundaries(make_rig, load_async, read_in_place):
    producer = make_rig(role="kv_producer")
    consumer = make_rig(role="kv_consumer", load_async=load_async, read_in_place=read_in_place)
    hits = {1: 0, 33: 0, 63: 0, 64: 32, 65: 64, 96: 64, 127: 64, 128: 96, 129: 128, 700: 640}
    for length, hit in hits.items():
        producer.run(prompt(length, seed=length))
        assert consumer.run(prompt(length, seed=length)).computed == length - hit
    assert consumer.totals["loaded_tokens"] == sum(hits.values())
    assert bool(consumer.totals["chunks_read_in_place"]) == read_in_place
    assert bool(consumer.totals["chunks_fetched"]) != read_in_place


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC", "BLNHC", "BLHNC"])
def test_each_contiguous_layout(make_rig, layout):
    make_rig(layout=layout).run(prompt(300))
    assert make_rig(layout=layout, blocks=100).run(prompt(300)).computed == 300 - 256


@both_modes
def test_a_local_hit_that_ends_inside_a_chunk_is_left_alone(make_rig, load_async):
    consumer = make_rig(role="kv_consumer", load_async=load_async)
    consumer.run(prompt(CHUNK + BLOCK + 1))
    make_rig().run(prompt(300))
    consumer.run(prompt(300))
    ((load,),) = [loads for loads, _ in consumer.plans if loads]
    assert (load.start, load.end) == (CHUNK + BLOCK, 256)
    assert (consumer.format.blocks(load.spans)[0] >= 0).tolist() == [False, True]


@both_routes
def test_both_modes_write_the_same_bytes(make_rig, read_in_place):
    make_rig().run(prompt(500))
    caches = []
    for load_async in (True, False):
        rig = make_rig(role="kv_consumer", load_async=load_async, read_in_place=read_in_place)
        assert rig.run(prompt(500)).computed == 500 - 448
        caches.append(torch.stack(list(rig.kv.values())).view(torch.int16))
    assert caches[0].any() and torch.equal(*caches)


@pytest.fixture
def limit_gets(monkeypatch):
    """To four at a time, each of so many of the rig's chunks."""

    def limit(rig, chunks):
        monkeypatch.setattr(chunk_format, "STAGING_BYTES", 5 * chunks * rig.object_bytes)
        monkeypatch.setattr("vllm_kvpool.worker.loader.Loader._staging_batches", 1)
        monkeypatch.setattr("vllm_kvpool.worker.intake._MAX_GETS", 4)

    return limit


@pytest.mark.parametrize(("chunks", "gets"), [(None, 1), (8, 3)])
def test_a_sync_step_gets_all_its_hits_in_full_batches(make_rig, limit_gets, chunks, gets):
    producer = make_rig()
    prompts = [prompt(5 * CHUNK + 1, seed) for seed in range(4)]
    for tokens in prompts:
        producer.run(tokens)
    if chunks:
        limit_gets(producer, chunks)
    consumer = make_rig(role="kv_consumer", load_async=False, read_in_place=False)
    outcomes = [consumer.add(tokens) for tokens in prompts]
    consumer.finish()
    assert [outcome.computed for outcome in outcomes] == [1] * 4
    assert (consumer.totals["batch_gets"], consumer.totals["chunks_fetched"]) == (gets, 20)


@both_routes
def test_one_chunk_for_two_requests_of_a_step(make_rig, read_in_place):
    make_rig().run(prompt(200))
    no_local_cache = {"enable_prefix_caching": False}
    consumer = make_rig(load_async=False, read_in_place=read_in_place, engine=no_local_cache)
    outcomes = [consumer.add(prompt(200)) for _ in range(2)]
    consumer.finish()
    assert [outcome.computed for outcome in outcomes] == [8, 8]


def test_a_load_of_many_batches(make_rig, monkeypatch):
    producer = make_rig()
    monkeypatch.setattr(chunk_format, "STAGING_BYTES", 2 * producer.object_bytes)
    monkeypatch.setattr("vllm_kvpool.scheduler.search._FIRST_BATCH_KEYS", 3)
    make_rig().run(prompt(1000))
    assert make_rig().run(prompt(1000)).computed == 1000 - 960


@both_routes
@pytest.mark.parametrize("short_one_fails", [False, True])
def test_a_short_load_goes_ahead_of_a_long_one_that_has_begun(
    make_rig, monkeypatch, limit_gets, read_in_place, short_one_fails
):
    producer = make_rig()
    limit_gets(producer, 2)
    monkeypatch.setattr("vllm_kvpool.worker.loader._SHORT_BYTES", 2 * producer.object_bytes)
    producer.run(prompt(1000))
    producer.run(prompt(100, seed=1))
    rig, sizes, may_go_on = make_rig(read_in_place=read_in_place), [], threading.Event()
    start = rig.runner._loader._stream.start
    begun = 1 if read_in_place else 4  # The long one's batches.

    def watched_start(copy, *rest):
        sizes.append(len(copy.pages))
        may_go_on.wait()
        if short_one_fails and len(sizes) == begun + 1:
            raise PoolError("injected")
        return start(copy, *rest)

    rig.runner._loader._stream.start = watched_start
    if short_one_fails:  # The long one has yet to clean up after this when the session ends.
        pools.overwrite(rig.keys(prompt(1000))[1], rig.object_bytes, b"\xff" * 64)
    long = rig.add(prompt(1000))
    rig.step_until(lambda: sizes)
    short = rig.add(prompt(100, seed=1))
    rig.step_until(lambda: len(rig.runner._loads) == 2)
    may_go_on.set()
    rig.finish()
    assert sizes[begun] == 6 < sizes[0]  # The pages of one chunk.
    if short_one_fails:
        assert (short.computed, long.computed) == (100, 1000 - CHUNK)
        assert rig.totals["corrupt_chunks"] == 1 and len(sizes) == begun + 1
    else:
        assert (short.computed, long.computed) == (36, 40)


def test_batches_are_fetched_while_the_last_is_still_being_copied(
    make_rig, monkeypatch, limit_gets
):
    """This stream copies as late as a device may."""
    producer = make_rig()
    limit_gets(producer, 2)
    producer.run(prompt(1000))
    rig, gets_meanwhile, under_way = make_rig(read_in_place=False), [], []
    start, finish = rig.runner._loader._stream.start, Session.finish

    def late_start(*arguments):
        gets = rig.totals["batch_gets"]
        return lambda: (
            gets_meanwhile.append(rig.totals["batch_gets"] - gets),
            start(*arguments)(),
        )[1]

    def watched_finish(session):
        under_way.append(session.transfers)
        return finish(session)

    rig.runner._loader._stream.start = late_start
    monkeypatch.setattr(Session, "finish", watched_finish)
    assert rig.run(prompt(1000)).computed == 40
    assert gets_meanwhile == [1] * 7 + [0]
    assert under_way == [4] * 5 + [3, 2, 1]


def test_gets_begin_before_the_rest_is_located_at_once(make_rig, monkeypatch):
    producer, calls = make_rig(), []
    producer.run(prompt(1000))
    monkeypatch.setattr(chunk_format, "STAGING_BYTES", 4 * producer.object_bytes)
    rig, send = make_rig(role="kv_consumer", read_in_place=False), Session._send

    def watched_send(session, operation, *arguments):
        if operation in ("locate", "get"):
            calls.append((operation, len(arguments[0]), session.transfers))
        send(session, operation, *arguments)

    monkeypatch.setattr(Session, "_send", watched_send)
    assert rig.run(prompt(1000)).computed == 40
    assert [call for call in calls if call[0] == "locate"] == [("locate", 4, 0), ("locate", 11, 4)]
    assert max(under_way for _, _, under_way in calls) == 6


def test_a_far_head_leaves_the_rest_in_batches(make_rig, monkeypatch):
    producer = make_rig()
    producer.run(prompt(1000))
    monkeypatch.setattr(chunk_format, "STAGING_BYTES", 4 * producer.object_bytes)
    rig, locate, chunks = make_rig(role="kv_consumer", load_async=True), Session.locate, []
    rig.runner._loader.await_pinning()
    head, start = rig.keys(prompt(1000))[0], rig.runner._loader._stream.start

    def locate_the_head_elsewhere(session, keys, size):
        offsets = zip(keys, locate(session, keys, size), strict=True)
        return [wire.ELSEWHERE if key == head else offset for key, offset in offsets]

    monkeypatch.setattr(Session, "locate", locate_the_head_elsewhere)
    rig.runner._loader._stream.start = lambda copy, *rest: (
        chunks.append(len(copy.pages) // 6),
        start(copy, *rest),
    )[1]
    assert rig.run(prompt(1000)).computed == 40 and chunks == [3, 4, 4, 3, 1]


def test_an_idle_engine_waits_for_a_load_and_does_not_spin(make_rig, monkeypatch):
    monkeypatch.setattr("vllm_kvpool.worker.runner._IDLE_WAIT_SECONDS", 30)
    make_rig().run(prompt(300))
    rig = make_rig()
    rig.before_next_load(lambda: rig.runner._loader.lane.submit(lambda: time.sleep(0.1)))
    request = rig.add(prompt(300)).request
    rig.step_until(lambda: rig.plans[-1][0])
    assert request.request_id in rig.scheduler.finished_recving_kv_req_ids


def test_other_requests_run_during_an_async_load(make_rig, hold):
    make_rig().run(prompt(300))
    rig = make_rig()
    with hold(rig.runner._loader):
        loading, other = rig.add(prompt(300)), rig.add(prompt(50, seed=1), max_tokens=5)
        rig.step_until(lambda: len(other.tokens) == 2)
        assert not rig.runner._loader.model_is_idle
        rig.step_until(lambda: len(other.tokens) == 5)
        rig.step()
        assert rig.runner._loader.model_is_idle
        assert loading.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    rig.finish()
    assert loading.computed == 300 - 256


def test_an_abort_during_a_load_holds_the_blocks_until_it_ends(make_rig, hold):
    make_rig().run(prompt(300))
    rig = make_rig()
    with hold(rig.runner._loader):
        request = rig.add(prompt(300)).request
        rig.step_until(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        rig.abort(request)
        rig.step()
        assert rig.held_blocks == 256 // BLOCK
    rig.finish()


def test_roles(make_rig):
    consumer, producer = make_rig(role="kv_consumer"), make_rig(role="kv_producer")
    consumer.run(prompt(200))
    assert make_rig().run(prompt(200)).computed == 200
    assert producer.run(prompt(200)).computed == 200


def test_salts_and_prompt_logprobs_are_respected(make_rig):
    make_rig().run(prompt(200), cache_salt="ours")
    rig = make_rig(role="kv_consumer", engine={"enable_prefix_caching": False})
    assert rig.run(prompt(200)).computed == 200
    assert rig.run(prompt(200), cache_salt="theirs").computed == 200
    assert rig.run(prompt(200), cache_salt="ours", prompt_logprobs=0).computed == 200
    assert rig.run(prompt(200), cache_salt="ours").computed == 8


def replace(rig, key, size, source_key=None):
    with pools.connect(staging_bytes=2 * rig.object_bytes) as session:
        ctypes.memset(session.staging_address, 1, size)
        if source_key:
            assert session.get([source_key], size) == [True]
        session.remove([key])
        assert session.put([key], size) == [True]


def remove(rig, keys, index):
    with pools.connect() as session:
        session.remove([keys[index]])


def swap_pages(rig, keys, index):
    page = rig.kv["model.layers.0.attn"][0].nbytes
    with pools.connect() as session:
        (offset,) = session.locate([keys[index]], rig.object_bytes)
        pages = ctypes.string_at(session.segment.address + offset, 2 * page)
    pools.overwrite(keys[index], rig.object_bytes, pages[page:] + pages[:page])


DAMAGE = {
    "swapped": swap_pages,
    "removed": remove,
    "flipped": lambda rig, keys, i: pools.overwrite(keys[i], rig.object_bytes, b"\xff", at=9001),
    "short": lambda rig, keys, i: replace(rig, keys[i], rig.object_bytes // 2),
    "long": lambda rig, keys, i: replace(rig, keys[i], rig.object_bytes * 2),
    "another-key": lambda rig, keys, i: replace(rig, keys[i], rig.object_bytes, keys[i - 1]),
}


@both_modes
@both_routes
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE.keys())
def test_a_bad_chunk_is_recomputed_and_replaced(make_rig, load_async, read_in_place, damage):
    rig = make_rig(load_async=load_async, read_in_place=read_in_place)
    assert rig.scheduler.recompute_kv_load_failures
    for index in (0, 2, 3):
        tokens = prompt(4 * CHUNK + 10, seed=index)
        rig.run(tokens)
        rig.forget_local_cache()
        rig.before_next_load(lambda t=tokens, i=index: damage(rig, rig.keys(t), i))
        failed_before = rig.totals["failed_load_tokens"]
        assert rig.run(tokens, max_tokens=3).computed > (4 - index) * CHUNK
        assert rig.totals["failed_load_tokens"] - failed_before == (4 - index) * CHUNK
        rig.forget_local_cache()
        assert rig.run(tokens).computed == 10


@both_modes
def test_memory_that_is_reused_after_its_lease_has_run_out(make_rig, monkeypatch, load_async):
    rig = make_rig(load_async=load_async, pool_size="16MiB")
    rig.run(prompt(300))
    rig.forget_local_cache()
    locate = PinnedSession.locate

    def locate_and_dawdle(session, keys, size):
        monkeypatch.setattr(PinnedSession, "locate", locate)
        offsets, names = locate(session, keys, size), map(str, itertools.count())
        with pools.connect(staging_bytes=32 * size) as other:
            ctypes.memset(other.staging_address, 1, 32 * size)

            def is_overwritten():
                other.put(list(itertools.islice(names, 32)), size)
                return ctypes.string_at(other.segment.address + offsets[0], size) == b"\1" * size

            pools.wait_until(is_overwritten)
        return offsets

    monkeypatch.setattr(PinnedSession, "locate", locate_and_dawdle)
    assert rig.run(prompt(300)).computed >= 300 and rig.totals["corrupt_chunks"]
    pools.wait_until(lambda: all(rig.stored(prompt(300))))
    rig.forget_local_cache()
    assert rig.run(prompt(300)).computed == 300 - 256


def test_a_failed_sync_load_poisons_neither_the_pool_nor_the_local_cache(make_rig):
    rig = make_rig(load_async=False)
    rig.run(prompt(2 * CHUNK))
    rig.forget_local_cache()
    rig.before_next_load(lambda: remove(rig, rig.keys(prompt(2 * CHUNK)), 0))
    request = rig.add(prompt(400), max_tokens=4).request
    rig.step_until(lambda: rig.totals["failed_load_tokens"])
    rig.abort(request)
    rig.finish()
    assert rig.run(prompt(400)).computed == 400
    assert make_rig().run(prompt(400)).computed == 400 - 384


def test_a_failed_sync_load_spoils_no_request_that_shares_its_prefix(make_rig):
    shared = prompt(4 * CHUNK)
    make_rig().run(shared)
    rig = make_rig(load_async=False)
    rig.before_next_load(lambda: remove(rig, rig.keys(shared), 0))
    first, second = (rig.add(shared + [token] * 10, max_tokens=3) for token in (5, 6))
    rig.step_until(lambda: rig.totals["failed_load_tokens"])
    rig.abort(first.request)
    rig.finish()
    assert len(second.tokens) == 3


def test_a_failed_sync_load_spoils_no_request_that_hits_round_its_blocks(make_rig):
    rig, tokens = make_rig(load_async=False), prompt(4 * CHUNK + 1)
    rig.run(tokens[: 2 * CHUNK])
    pool = rig.scheduler.kv_cache_manager.block_pool
    head = rig.request(tokens).block_hashes[: CHUNK // BLOCK]
    pool.evict_blocks({pool.get_cached_block(each, [0])[0].block_id for each in head})
    rig.before_next_load(lambda: remove(rig, rig.keys(tokens), 1))
    rig.add(tokens, max_tokens=3)
    rig.step_until(lambda: rig.plans[-1][0])
    rig.run(tokens, max_tokens=3)
    assert rig.totals["failed_load_tokens"] == CHUNK
    assert make_rig().run(tokens).computed == 1


def test_a_producer_that_loads_gives_no_token_of_a_failed_step_when_memory_is_short(make_rig):
    make_rig().run(prompt(CHUNK))
    options = {"role": "kv_producer", "enable_lookup": True, "load_async": False}
    rig = make_rig(**options, blocks=CHUNK // BLOCK + 3, engine={"max_model_len": CHUNK + BLOCK})
    rig.before_next_load(lambda: remove(rig, rig.keys(prompt(CHUNK)), 0))
    rig.add(prompt(BLOCK, seed=1), max_tokens=3)
    rig.run(prompt(CHUNK + 1), max_tokens=3)
    assert rig.totals["failed_load_tokens"] == CHUNK


def test_a_request_with_a_seed_loads_beside_others_that_have_none(make_rig):
    producer, prompts = make_rig(), [prompt(300, seed) for seed in range(4)]
    for tokens in prompts:
        producer.run(tokens)
    rig = make_rig(load_async=False)
    outcomes = [rig.add(x, seed=seed) for x, seed in zip(prompts, (None, 1, None, 1), strict=True)]
    rig.finish()
    assert [outcome.computed for outcome in outcomes] == [44] * 4


def test_corrupt_bytes_do_not_stay_in_the_cache(make_rig):
    make_rig().run(prompt(300))
    pools.fill_with_nans()
    rig = make_rig(role="kv_consumer")
    request = rig.add(prompt(300)).request
    rig.step_until(lambda: rig.totals["failed_load_tokens"])
    rig.abort(request)
    assert rig.totals["corrupt_chunks"] == 4
    assert not any(view.isnan().any() for view in rig.kv.values())


@both_modes
def test_a_bug_in_the_load_costs_a_recompute(make_rig, load_async):
    make_rig().run(prompt(300))
    rig = make_rig(load_async=load_async)
    rig.runner._loader._stream.start = lambda *_: 1 / 0
    assert rig.run(prompt(300)).computed >= 300


def test_unpinnable_memory_is_read_by_copying(make_rig, monkeypatch):
    producer = make_rig()
    producer.run(prompt(300))
    device = type(producer.runner._device)
    monkeypatch.setattr("vllm_kvpool.worker.pinned._SLAB_BYTES", 1 << 20)
    pin, staging = device.pin, chunk_format.STAGING_BYTES

    def pin_only_staging(self, address, size):
        # An empty range makes CUDA itself refuse, with all that follows from that.
        return pin(self, address, size if size >= staging else 0) and size >= staging

    monkeypatch.setattr(device, "pin", pin_only_staging)
    rig = make_rig()
    assert rig.run(prompt(300)).computed == 300 - 256
    assert (rig.totals["chunks_fetched"], rig.totals["chunks_read_in_place"]) == (4, 0)


@both_modes
def test_a_step_stuck_on_the_device_holds_no_transfer_for_ever(make_rig, monkeypatch, load_async):
    monkeypatch.setattr("vllm_kvpool.worker.mover._MODEL_SECONDS", 0.05)
    make_rig().run(prompt(200))
    rig = make_rig(load_async=load_async)
    rig.runner._device.has_reached = lambda marker: False
    assert rig.run(prompt(300)).computed >= 300
    assert (rig.totals["failed_load_tokens"], rig.totals["dropped_save_tokens"]) == (192, 64)


@both_modes
@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_many_long_hits_get_through_a_tiny_cache(make_rig, load_async, policy):
    producer, prompts = make_rig(), [prompt(330, seed) for seed in range(12)]
    for tokens in prompts:
        producer.run(tokens)
    engine = {"scheduling_policy": policy, "max_model_len": 384}
    rig = make_rig(blocks=16, load_async=load_async, engine=engine)
    outcomes = [rig.add(tokens, max_tokens=4, priority=-i) for i, tokens in enumerate(prompts)]
    for _ in range(12 * 10):
        rig.step()
        rig.runner.drain()
    assert [outcome.computed for outcome in outcomes] == [10 + 3] * 12
    rig.finish()


@pytest.mark.parametrize("is_first", [True, False], ids=["first", "second"])
def test_beside_another_connector_that_hits(make_rig, is_first):
    theirs = {"cache_prefix": "theirs"}
    make_rig(**theirs).run(prompt(300))
    if not is_first:
        make_rig().run(prompt(300))  # We have a hit too, but vLLM takes the first.
    rig = make_rig(role="kv_consumer", neighbour=theirs, is_first=is_first)
    assert rig.run(prompt(300)).computed == 300 - 256
    assert not any(loads or save for loads, save in rig.plans)


def test_what_another_connector_failed_to_load_is_not_saved(make_rig):
    theirs = {"cache_prefix": "theirs", "load_async": False}
    make_rig(**theirs).run(prompt(200))
    pools.fill_with_nans()
    rig = make_rig(neighbour=theirs)
    rig.run(prompt(300), max_tokens=5)
    assert rig.runners[1]._bad_steps == 1
    assert make_rig().run(prompt(300)).computed == 300 - 256
