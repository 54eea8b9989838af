"""The worker side: where KV pages lie, and moving them to and from the pool."""

from vllm_kvpool.worker.layout import PageLayout, Pages, prepare_value

__all__ = ["PageLayout", "Pages", "prepare_value"]
