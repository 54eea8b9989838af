"""All settings, parsed once into frozen, typed objects."""

from vllm_kvpool.config.base import Settings
from vllm_kvpool.config.connector import ConnectorSettings
from vllm_kvpool.config.pool import PoolSettings, ServerSettings, pool_directory_path
from vllm_kvpool.config.values import MIN_POOL_BYTES, Address, Size

__all__ = [
    "MIN_POOL_BYTES",
    "Address",
    "ConnectorSettings",
    "PoolSettings",
    "ServerSettings",
    "Settings",
    "Size",
    "pool_directory_path",
]
