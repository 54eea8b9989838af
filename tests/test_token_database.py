import hashlib

import pytest

from vllm_kvpool.errors import SetupError
from vllm_kvpool.keys import ChunkedTokenDatabase, Tail
from vllm_kvpool.keys.token_database import default_chunk_size, object_key

HASHES = [hashlib.sha256(bytes([block])).digest() for block in range(7)]
DATABASE = ChunkedTokenDatabase("identity", block_size=16, chunk_size=32)


@pytest.mark.parametrize(
    ("start", "end", "ranges"),
    [
        (0, 0, []),
        (40, 40, []),
        (0, 1, [(0, 32)]),
        (0, 32, [(0, 32)]),
        (0, 33, [(0, 32), (32, 64)]),
        (31, 64, [(0, 32), (32, 64)]),
        (48, 80, [(32, 64), (64, 96)]),
        (64, 1000, [(64, 96)]),  # The seventh block is only half of a chunk.
        (96, 112, []),
    ],
)
def test_a_range_maps_to_the_whole_chunks_it_overlaps(start, end, ranges):
    assert DATABASE.process_tokens(start, end, HASHES) == [
        (first, last, DATABASE.namespace + HASHES[last // 16 - 1].hex()) for first, last in ranges
    ]


def test_identity_prefix_and_chunk_size_each_change_the_key():
    databases = [
        DATABASE,
        ChunkedTokenDatabase("another", 16, 32),
        ChunkedTokenDatabase("identity", 16, 16),
        *(ChunkedTokenDatabase("identity", 16, 32, p) for p in ("a", "A", "a/", ".*", "é\ud800")),
    ]
    keys = {database.process_tokens(31, 32, HASHES)[0].key for database in databases}
    assert len(keys) == len(databases)
    assert all(key.isascii() and key.count("/") == 4 for key in keys)


def test_bad_arguments():
    with pytest.raises(SetupError, match=r"chunk_size=100 .* 16-token blocks, such as 96"):
        ChunkedTokenDatabase("identity", 16, 100)
    with pytest.raises(ValueError, match="negative"):
        DATABASE.process_tokens(-1, 32, HASHES)


@pytest.mark.parametrize(
    ("block_size", "block_bytes", "tokens"),
    [(16, 2 << 20, 32), (64, 8 << 20, 64), (16, 4096, 256), (96, 4096, 192), (512, 4096, 512)],
)
def test_default_chunk_size(block_size, block_bytes, tokens):
    assert default_chunk_size(block_size, block_bytes) == tokens


def test_a_tail_names_only_a_range_that_ends_within_it():
    database, tail = ChunkedTokenDatabase("id", 16, 64), Tail(100, b"tail")
    hashes = [bytes([index]) for index in range(8)]
    first, second = database.process_tokens(0, 128, hashes)
    assert database.process_tokens(0, 128, hashes, tail) == [first, second]
    assert database.process_tokens(0, 64, hashes, tail) == [first]
    head, last = database.process_tokens(16, 100, hashes[:6], tail)
    assert head == first and last[:2] == (64, 100) and last.key != second.key
    assert database.process_tokens(80, 96, hashes[:6], tail) == [last]


def test_the_form_of_a_key_is_frozen():
    """Pools and disks hold chunks under these."""
    database = ChunkedTokenDatabase("identity", 16, 32, "team-a")
    whole, tail = database.process_tokens(0, 40, [b"a", b"b"], Tail(40, b"t"))
    namespace = f"kvpool/{hashlib.sha256(b'team-a').hexdigest()[:24]}/identity/32/"
    assert object_key(whole.key, "0.1.2") == f"{namespace}62/0.1.2"
    assert tail.key == f"{namespace}74/40"
