"""What an engine tells the pool of itself, so that an operator can see why two do not share."""

from typing import Any

from vllm.config import VllmConfig

from vllm_kvpool import compat
from vllm_kvpool.scheduler.catalog import Catalog


def describe_engine(
    config: VllmConfig, catalog: Catalog, cache_prefix: str, worker_facts: dict[str, str]
) -> dict[str, Any]:
    names = [config.model_config.model, config.model_config.served_model_name]
    facts = {
        "chunk_size": str(catalog.chunk_size),
        "prefix_caching_hash_algo": config.cache_config.prefix_caching_hash_algo,
        "PYTHONHASHSEED": f"(digest {compat.digest_of_names('')})",
    }
    return {
        "models": list(map(str, names)),
        "cache_prefix": cache_prefix,
        "namespace": catalog.namespace,
        "facts": facts | worker_facts,
    }
