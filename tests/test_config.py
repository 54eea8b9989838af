from pathlib import Path

import pytest

from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.errors import SetupError


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("pool_size", "4GiB", 4 << 30),
        ("pool_size", " 4 gib ", 4 << 30),
        ("pool_size", "1.5GB", 1_500_000_000),
        ("pool_size", "512mb", 512_000_000),
        ("pool_size", 1 << 30, 1 << 30),
        ("load_async", "false", False),
        ("load_async", "False", False),
        ("load_async", 0, False),
        ("chunk_size", "256", 256),
        ("master_server_address", " head-0.local:50051\r\n", "head-0.local:50051"),
        ("use_layerwise", False, False),
    ],
)
def test_values_as_people_type_them(name, typed, value):
    assert getattr(ConnectorSettings.parse({name: typed}), name) == value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_asnyc": True}, "'load_asnyc' .* nearest is 'load_async'"),
        ({"POOL-SIZE": 1}, "'POOL-SIZE' .* nearest is 'pool_size'"),
        ({"load_async": "maybe"}, "load_async='maybe': expected true or false"),
        ({"pool_size": "lots"}, "pool_size='lots': expected a size"),
        ({"pool_size": "1,5GB"}, "pool_size='1,5GB': expected a size"),
        ({"pool_size": "4 GiB 512 MiB"}, "pool_size=.*: expected a size"),
        ({"pool_size": 8}, "pool_size=8: .* with its unit"),
        ({"pool_size": -1}, "pool_size=-1"),
        ({"pool_size": 0}, "pool_size=0 .* master_server_address"),
        ({"chunk_size": 1.5}, "chunk_size=1.5: .* integer"),
        ({"chunk_size": 0}, "chunk_size=0: .* greater than 0"),
        ({"cache_prefix": ["a"]}, "cache_prefix=.* string"),
        ({"master_server_address": "localhost"}, "master_server_address=.* HOST:PORT"),
        ({"master_server_address": "http://a:1"}, "HOST:PORT"),
        ({"protocol": "udp"}, "protocol='udp': .* 'tcp' or 'rdma'"),
        ({"protocol": "rdma"}, "protocol applies to a cluster"),
        ({"chunksize": 1, "read_inplace": 1}, "'chunk_size'.*'read_in_place'"),
    ],
)
def test_a_bad_option_is_named_with_its_remedy(options, message):
    with pytest.raises(SetupError, match=message):
        ConnectorSettings.parse(options)


def test_the_manual_names_every_option():
    manual = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    assert [name for name in ConnectorSettings.model_fields if f"`{name}`" not in manual] == []
