"""An engine's settings: its `kv_connector_extra_config`, over any file of the other connectors."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from vllm_kvpool.config import unneeded
from vllm_kvpool.config.mooncake_file import MooncakeFile, Overrides
from vllm_kvpool.config.peer_options import PeerOptions
from vllm_kvpool.config.pool import PoolSettings
from vllm_kvpool.config.values import AnyCase, Count, Switch
from vllm_kvpool.errors import SetupError

_EXTRA_CONFIG = "kv_connector_extra_config"
# What vLLM's images have where their build gave no value.
PLACEHOLDER_BUILDS = {"VLLM_IMAGE_TAG": "local/vllm-openai:dev", "VLLM_BUILD_COMMIT": "unknown"}


class ConnectorSettings(PoolSettings):
    load_async: Switch = True
    read_in_place: Switch = True
    chunk_size: Count | None = None
    cache_prefix: Annotated[str, Field(coerce_numbers_to_str=True)] = ""
    use_layerwise: Annotated[bool | Literal["auto"], AnyCase] = "auto"
    save_decode_cache: Switch = False
    discard_partial_chunks: Switch = True
    store_tp_size: Count | None = None
    load_policy: Annotated[Literal["auto", "always"], AnyCase] = "auto"
    enable_lookup: Switch | None = None
    consumer_is_to_load: Switch = True
    consumer_is_to_put: Switch = False

    @classmethod
    def read(
        cls, extra_config: Mapping[str, Any], *, local_ranks: int = 1, tensor_size: int = 1
    ) -> tuple[Self, list[str]]:
        """The settings of an engine with `local_ranks` on this host, and notes for the user."""
        given = {name: value for name, value in extra_config.items() if value is not None}
        variables = {name: text.strip() for name, text in os.environ.items() if text.strip()}
        notes = [
            *unneeded.notes(given, unneeded.OPTIONS),
            *unneeded.notes(variables, unneeded.VARIABLES),
        ]
        theirs = {name: given[name] for name in PeerOptions.model_fields if name in given}
        implied = list(PeerOptions.parse(theirs, _EXTRA_CONFIG).as_options(tensor_size))
        source, file = _EXTRA_CONFIG, MooncakeFile()
        if path := variables.get("MOONCAKE_CONFIG_PATH"):
            source, file = f"{source} over {path}", MooncakeFile.read(path, notes)
            implied += file.as_options(variables, local_ranks)
        else:
            # A variable meant for another program must not take a private pool into a cluster.
            reasons = dict.fromkeys(Overrides.model_fields, "MOONCAKE_CONFIG_PATH is not set")
            notes += unneeded.notes(variables, reasons)
        notes += [note for name, _, note in implied if note and name not in given]
        options = {name: value for name, value, _ in implied if value is not None} | given
        if "load_async" in options:
            options.setdefault("use_layerwise", False)  # They have chosen how to load.
        if path and "master_server_address" not in options:
            raise SetupError(
                f"{path} has no master_server_address: add one, or unset MOONCAKE_CONFIG_PATH "
                "for a pool that is private to this host"
            )
        settings = cls.parse(options, source, [*PeerOptions.model_fields, *unneeded.OPTIONS])
        namespace = _namespace(settings.cache_prefix, file.tenant_id, variables, notes)
        return settings.model_copy(update={"cache_prefix": namespace}), notes

    def loads(self, kv_role: str | None) -> bool:
        if kv_role == "kv_consumer" and not self.consumer_is_to_load:
            return False
        return kv_role != "kv_producer" if self.enable_lookup is None else self.enable_lookup

    def saves(self, kv_role: str | None) -> bool:
        return kv_role != "kv_consumer" or self.save_decode_cache or self.consumer_is_to_put


def _namespace(prefix: str, tenant: str, variables: Mapping[str, str], notes: list[str]) -> str:
    """The `cache_prefix` that keeps apart all that the other connectors would."""
    if prefix == "auto":
        prefix = f"auto-{_build(variables)}"
        notes.append(f"cache_prefix is {prefix!r}.")
    if tenant in ("", "default"):
        return prefix
    notes.append(
        f"tenant_id={tenant!r} is part of every key. The master sees its default tenant, so this "
        "one's quota does not apply."
    )
    return json.dumps([tenant, prefix])  # Joined plainly, two pairs could read the same.


def _build(variables: Mapping[str, str]) -> str:
    for name, placeholder in PLACEHOLDER_BUILDS.items():
        if variables.get(name, placeholder) != placeholder:
            return variables[name]
    raise SetupError(
        f"{_EXTRA_CONFIG}: option cache_prefix='auto' keeps builds apart, so it needs "
        f"{' or '.join(PLACEHOLDER_BUILDS)}; set one, or give a prefix of your own"
    )
