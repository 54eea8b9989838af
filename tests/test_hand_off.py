"""A prompt's way from a prefill engine to a decode engine, partial chunks, and saved answers."""

import ctypes
import time

import numpy as np
import pytest
import torch

from tests.support import pools
from tests.support.caches import BLOCK
from tests.support.checkpoints import prompt
from tests.support.forward import SAMPLED_TOKEN
from tests.support.modes import both_modes
from tests.support.rig import CHUNK
from vllm_kvpool.jobs import SlowRates

TO_DECODE = {"do_remote_decode": True}
LENGTHS = [2, 20, 31, 32, 33, 34, 63, 64, 65, 66, 96, 97, 127, 128, 129, 700]


def hand_off(prefill, decode, tokens, **options):
    params = prefill.run(tokens, params=TO_DECODE, **options).kv_transfer_params
    return decode.run(tokens, params=params, **options)


@both_modes
@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC", "BLNHC"])
def test_decode_computes_one_token_whatever_the_length(make_rig, load_async, layout):
    chunked = {"max_num_batched_tokens": 100}
    prefill = make_rig(role="kv_producer", layout=layout, engine=chunked)
    decode = make_rig(role="kv_consumer", layout=layout, load_async=load_async)
    for length in LENGTHS:
        assert hand_off(prefill, decode, prompt(length, seed=length)).computed == 1, length
    assert decode.totals["loaded_tokens"] == sum(LENGTHS) - len(LENGTHS)
    assert (decode.totals["hand_offs"], decode.totals["missed_hand_offs"]) == (len(LENGTHS), 0)


def test_a_hand_off_adds_to_local_hits_on_both_sides(make_rig):
    prefill, decode = make_rig(role="kv_producer"), make_rig(role="kv_consumer")
    for length in (100, 110, 110, 300, 40):
        assert hand_off(prefill, decode, prompt(length)).computed == 1


def test_a_backend_with_unknown_pages_hands_off_whole_blocks(make_rig, monkeypatch):
    monkeypatch.setattr("vllm_kvpool.worker.holdings.token_slots", lambda *_: None)
    prefill, decode = make_rig(role="kv_producer"), make_rig(role="kv_consumer")
    assert hand_off(prefill, decode, prompt(110)).computed == 110 - 3 * BLOCK
    assert decode.totals["missed_hand_offs"] == 0


@pytest.mark.parametrize("length", [20, 110])
def test_a_tail_is_named_by_its_prefix_its_tokens_and_its_salt(make_rig, length):
    rig = make_rig(discard_partial_chunks=False, engine={"enable_prefix_caching": False})
    tokens = prompt(length)
    rig.run(tokens, cache_salt="ours")
    assert rig.run(tokens, cache_salt="ours").computed == 1
    assert rig.run(tokens, cache_salt="theirs").computed == length
    assert rig.run(tokens).computed == length
    assert rig.run([4, *tokens[1:]], cache_salt="ours").computed == length
    assert rig.run([*tokens[:-2], 4, 4], cache_salt="ours").computed == length % CHUNK


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC"])
@pytest.mark.parametrize("length", [12, 33, 50])
def test_no_byte_beyond_a_tail_leaves_the_engine(make_rig, hold, layout, length):
    rig = make_rig(discard_partial_chunks=False, layout=layout)
    for view in rig.kv.values():
        view.view(torch.int16).fill_(-1)  # An earlier request's.
    rig.run(prompt(CHUNK + 1, seed=1))  # Staging is left full too.
    with hold(rig.runner._saver):  # The answer is written into the block before it is saved.
        rig.step_until(rig.add(prompt(length), max_tokens=8).request.is_finished)
    rig.finish()
    (job,) = [jobs for _, jobs in rig.plans if jobs][-1]
    with pools.connect(staging_bytes=rig.object_bytes) as session:
        assert session.get([f"{job.spans[0].keys[0]}/0.0.0"], rig.object_bytes) == [True]
        payload = ctypes.string_at(session.staging_address, rig.format.payload_bytes)
    words = np.frombuffer(payload, np.int16)
    valid_words = len(words) // CHUNK * (length - 1)
    assert 0.99 * valid_words < np.count_nonzero(words) <= valid_words


@both_modes
def test_decode_waits_for_a_late_save_and_serves_others_meanwhile(make_rig, hold, load_async):
    prefill = make_rig(role="kv_producer")
    decode = make_rig(role="kv_consumer", load_async=load_async)
    with hold(prefill.runner._saver):
        sent = prefill.add(prompt(300), params=TO_DECODE)
        prefill.step_until(sent.request.is_finished)
        waiting = decode.add(prompt(300), params=sent.kv_transfer_params)
        other = decode.add(prompt(50, seed=1), max_tokens=20)
        decode.step_until(other.request.is_finished)
        assert waiting.computed == 0
    decode.finish()
    assert waiting.computed == 1


def test_a_scheduler_that_was_busy_asks_once_more(make_rig):
    prefill, decode = make_rig(role="kv_producer"), make_rig(role="kv_consumer")
    waiting = decode.add(prompt(300), params={"do_remote_prefill": True})
    decode.step_until(lambda: decode.planner._progress(waiting.request).wait)
    decode.planner._hits.lookups._lane.drain()
    prefill.run(prompt(300), params=TO_DECODE)
    time.sleep(1.2)
    decode.finish()
    assert waiting.computed == 1


def test_a_hand_off_that_never_lands_is_recomputed_and_counted(make_rig):
    make_rig().run(prompt(130))
    decode, began = make_rig(role="kv_consumer"), time.monotonic()
    assert decode.run(prompt(300), params={"do_remote_prefill": True}).computed == 300 - 128
    assert 1 < time.monotonic() - began < 5
    assert (decode.totals["hand_offs"], decode.totals["missed_hand_offs"]) == (1, 1)


def test_a_hand_off_between_unlike_engines_is_not_waited_for(make_rig, monkeypatch, log):
    monkeypatch.setattr("vllm_kvpool.scheduler.hand_off.Wait", None)
    prefill, decode = make_rig(role="kv_producer", cache_prefix="a"), make_rig(role="kv_consumer")
    assert hand_off(prefill, decode, prompt(300)).computed == 300
    assert decode.totals["missed_hand_offs"] == 1 and "other chunk names" in log.text


def test_nothing_is_promised_that_will_not_be_saved(make_rig, pool_dir):
    pools.serve()
    consumer, producer = make_rig(role="kv_consumer"), make_rig(role="kv_producer")
    assert consumer.run(prompt(100), params=TO_DECODE).kv_transfer_params is None
    assert producer.run(prompt(100)).kv_transfer_params is None
    assert producer.run(prompt(1), params=TO_DECODE).kv_transfer_params is None
    pools.stop_all(pool_dir)
    pools.wait_until(lambda: not producer.planner._hits.lookups.is_up)
    assert producer.run(prompt(100), params=TO_DECODE).kv_transfer_params is None


def test_a_hand_off_is_saved_ahead_of_ordinary_prompts_within_a_larger_budget(make_rig, hold):
    rig = make_rig(role="kv_producer", blocks=40)
    saver, order = rig.runner._saver, []
    save = saver._save
    saver._save = lambda spans, *rest: (order.append(spans[0].end), save(spans, *rest))
    with hold(saver):
        for seed in range(3):
            rig.step_until(rig.add(prompt(256, seed)).request.is_finished)
        assert not rig.planner._pins.has_room(is_urgent=False)
        sent = rig.add(prompt(200, seed=9), params=TO_DECODE)
        rig.step_until(sent.request.is_finished)
        too_much = rig.add(prompt(200, seed=10), params=TO_DECODE)
        rig.step_until(too_much.request.is_finished)
    rig.finish()
    assert too_much.kv_transfer_params is None
    assert sent.kv_transfer_params and order == [199, 256, 256, 256]


def test_beside_another_connector_hand_offs_are_left_alone(make_rig, monkeypatch):
    monkeypatch.setattr("vllm_kvpool.scheduler.hand_off.Wait", None)
    rig = make_rig(neighbour={"cache_prefix": "theirs"})
    assert rig.run(prompt(100), params=TO_DECODE).kv_transfer_params is None
    assert rig.run(prompt(100, seed=1), params={"do_remote_prefill": True}).computed == 100


def test_a_hand_off_is_never_declined(make_rig):
    prefill, decode = make_rig(role="kv_producer"), make_rig(role="kv_consumer", load_policy="auto")
    decode.planner._hits.policy.take_rates(SlowRates(near=1.0))
    assert hand_off(prefill, decode, prompt(300)).computed == 1


@both_modes
def test_a_tail_that_fails_to_load_is_recomputed(make_rig, load_async):
    prefill = make_rig(role="kv_producer")
    decode = make_rig(role="kv_consumer", load_async=load_async)

    def remove_tail():
        with pools.connect() as session:
            session.remove([f"{decode.plans[-1][0][0].spans[0].keys[-1]}/0.0.0"])

    decode.before_next_load(remove_tail)
    assert hand_off(prefill, decode, prompt(CHUNK + 10), max_tokens=3).computed >= 12
    assert decode.totals["failed_load_tokens"] == 9


@pytest.mark.parametrize("role", ["kv_both", "kv_consumer"])
@pytest.mark.parametrize("saves_answers", [True, False])
def test_the_next_turn_hits_on_the_last_answer(make_rig, role, saves_answers):
    prefill, decode = make_rig(), make_rig(role=role, save_decode_cache=saves_answers)
    params = prefill.run(prompt(100), params=TO_DECODE).kv_transfer_params
    decode.run(prompt(100), params=params, max_tokens=100)
    next_turn = prompt(100) + [SAMPLED_TOKEN] * 100 + prompt(10, seed=1)
    prefill.forget_local_cache()
    assert prefill.run(next_turn).computed == 210 - (3 if saves_answers else 1) * CHUNK
