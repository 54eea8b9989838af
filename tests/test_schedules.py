"""Seeded schedules on the rig, and proof that they notice when a guard is missing."""

import pytest

from tests.support import pools, schedules

SEEDS = range(300)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return schedules.save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(autouse=True)
def pool(pool_dir):
    pools.serve(pool_size="64MiB")


def test_no_wrong_token_lost_request_or_leak(models):
    seen = schedules.run(SEEDS, models)
    states = ["queued", "looking up", "loading", "running", "saving", "preempted"]
    expected = [f"aborts while {state}" for state in states]
    expected += ["preemptions", "resets", "new weights", "corrupt_chunks", "failed_load_tokens"]
    expected += ["chunks_fetched", "chunks_read_in_place", "full in put", "late in get"]
    expected += ["overlapping transfers", "loads by layer", "lookups spared"]
    assert [name for name in expected if not seen[name]] == []


def test_a_seed_repeats(models):
    first, second = (schedules.run(range(10), models) for _ in range(2))
    assert [name for name in first | second if first[name] != second[name]] == [
        name for name in first if name.endswith("_seconds")
    ]


GUARDS = {
    "block pin": {
        "scheduler.pins.BlockPins._hold": lambda *_: None,
        "scheduler.pins.BlockPins._let_go": lambda *_: None,
    },
    "event wait": {"worker.mover.Mover._await_model": lambda *_: True},
    "checksum": {"worker.chunk_format.ChunkFormat.verify": lambda _, trailers, sums: trailers.fit},
    "identity in the key": {"keys.identity.EngineIdentity.digest": lambda _: "any"},
}


@pytest.mark.parametrize("replacements", GUARDS.values(), ids=GUARDS.keys())
def test_control_a_wrong_token_comes_without_the(models, monkeypatch, replacements):
    for name, replacement in replacements.items():
        monkeypatch.setattr(f"vllm_kvpool.{name}", replacement)
    with pytest.raises(AssertionError, match="a token came from wrong KV"):
        schedules.run(SEEDS, models)
