import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_kvpool.config import ConnectorSettings, unneeded
from vllm_kvpool.config.connector import PLACEHOLDER_BUILDS
from vllm_kvpool.config.mooncake_file import MooncakeFile, Overrides
from vllm_kvpool.config.peer_options import PeerOptions
from vllm_kvpool.errors import SetupError


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("pool_size", "4GiB", 4 << 30),
        ("pool_size", " 4 gib ", 4 << 30),
        ("pool_size", "4GB", 4 << 30),
        ("pool_size", "4Gi", 4 << 30),
        ("pool_size", "1.5g", 3 << 29),
        ("pool_size", "512mb", 512 << 20),
        ("pool_size", "1048576KB", 1 << 30),
        ("pool_size", "1073741824B", 1 << 30),
        ("pool_size", "1073741824", 1 << 30),
        ("pool_size", 4e9, 4_000_000_000),
        ("pool_size", 1 << 30, 1 << 30),
        ("load_async", "false", False),
        ("load_async", "False", False),
        ("load_async", " OFF\r\n", False),
        ("load_async", 0, False),
        ("use_layerwise", "yes", True),
        ("use_layerwise", "Auto", "auto"),
        ("load_policy", "Always", "always"),
        ("cache_prefix", 2027, "2027"),
        ("cache_prefix", " Team A", " Team A"),
        ("ssd", "~/kv", Path.home() / "kv"),
        ("ssd", "kv ", Path.cwd() / "kv"),
        ("chunk_size", "256", 256),
        ("master_server_address", " head-0.local:50051\r\n", "head-0.local:50051"),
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
        ({"pool_size": "8Gbit"}, "pool_size='8Gbit': expected a size"),
        ({"ssd": ""}, "ssd='': expected a directory"),
        ({"ssd": True}, "ssd=True: expected a directory"),
        ({"ssd": "~no-such-user/kv"}, "expected a directory"),
        ({"ssd_size": "1TB"}, "ssd_size needs a directory"),
        ({"ssd": "kv", "ssd_size": 500}, "ssd_size=500: .* with its unit"),
        ({"ssd": "kv", "ssd_size": 0}, "ssd_size=0: .* greater than 0"),
        ({"ssd": "kv", "pool_size": 0, "master_server_address": "a:1"}, "ssd .* pool_size is 0"),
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


@pytest.mark.parametrize(
    ("role", "options", "loads", "saves"),
    [
        ("kv_both", {}, True, True),
        ("kv_producer", {}, False, True),
        ("kv_consumer", {}, True, False),
        ("kv_both", {"enable_lookup": False}, False, True),
        ("kv_both", {"consumer_is_to_load": False}, True, True),
        ("kv_producer", {"enable_lookup": True}, True, True),
        ("kv_consumer", {"enable_lookup": False}, False, False),
        ("kv_consumer", {"save_decode_cache": True}, True, True),
        ("kv_consumer", {"consumer_is_to_load": False, "consumer_is_to_put": True}, False, True),
    ],
)
def test_what_a_role_does(role, options, loads, saves):
    settings = ConnectorSettings.parse(options)
    assert (settings.loads(role), settings.saves(role)) == (loads, saves)


def test_settings_need_neither_vllm_nor_torch():
    script = "import sys, vllm_kvpool.config; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "pydantic" in modules
    assert {"vllm", "torch", "mooncake", "numpy"}.isdisjoint(modules)


def documented(page, heading):
    """Each name in the first column of a section's tables, with its second column."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.MULTILINE)
    return {name: cell for names, cell in rows for name in re.findall(r"`(\w+)`", names)}


def test_the_manual_has_exactly_the_options_and_their_defaults():
    def as_written(default):
        if default is None:
            return "unset"
        return f"`{default if default and isinstance(default, str) else json.dumps(default)}`"

    defaults = {name: as_written(default) for name, default in ConnectorSettings()}
    assert documented("configuration.md", "Options") == defaults


@pytest.mark.parametrize(
    ("heading", "used", "unused", "also_ours"),
    [
        ("The file", MooncakeFile.model_fields, unneeded.FILE_KEYS, {}),
        (
            "Extra config",
            PeerOptions.model_fields,
            unneeded.OPTIONS,
            ConnectorSettings.model_fields,
        ),
        ("Environment", Overrides.model_fields | PLACEHOLDER_BUILDS, unneeded.VARIABLES, {}),
    ],
)
def test_the_migration_guide_says_which_settings_are_used(heading, used, unused, also_ours):
    rows = documented("migrating.md", heading)
    said_unused = {name for name, fate in rows.items() if fate.startswith("Not used")}
    assert said_unused == set(unused)
    assert rows.keys() - said_unused - also_ours.keys() == set(used)
