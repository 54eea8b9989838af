"""Settings of MooncakeStoreConnector and of vllm-ascend's pool that change nothing here."""

from collections.abc import Iterator, Mapping

type Reasons = Mapping[str, str]


def _by_name(names_of: Mapping[str, str]) -> Reasons:
    return {name: reason for reason, names in names_of.items() for name in names.split()}


_PLACEMENT = "saves go to this host's memory first, if it gives any"
_STAGING = "workers size their own staging memory and transfers"
_HOST_MEMORY = "Mooncake sees only host memory"
_HOST_NAME = "a host is known by the address from which it reaches the master"

OPTIONS = _by_name(
    {
        "lookups start on arrival, have a deadline and use no port": (
            "lookup_async lookup_timeout_s lookup_prefetch_limit lookup_prefetch_ttl_s "
            "lookup_rpc_port mooncake_rpc_port"
        ),
        _PLACEMENT: "preferred_segment",
        "a stored object holds all layers of its chunk": (
            "enable_cross_layers_blocks enable_group_semantics"
        ),
        "only engines with the same block size share": "store_chunk_size",
        "only engines with the same pipeline stages share": (
            "store_pp_size prefill_pp_size prefill_pp_layer_partition"
        ),
        _HOST_MEMORY: "custom_mem_pool reuse_pd_transfer_engine register_buffer",
        _STAGING: (
            "layerwise_prefetch_layers layerwise_num_shared_buffers layerwise_independent_layers "
            "layerwise_max_transfer_blocks layerwise_max_transfer_bytes h2d_stagger_us"
        ),
    }
)
FILE_KEYS = _by_name(
    {
        _STAGING: "local_buffer_size enable_offload",
        _PLACEMENT: "preferred_segment prefer_alloc_in_same_node alloc_in_same_node",
        _HOST_NAME: "local_hostname",
        _HOST_MEMORY: "use_ascend_direct",
    }
)
VARIABLES = _by_name(
    {
        _STAGING: "VLLM_MOONCAKE_LOAD_RECV_THREADS VLLM_MOONCAKE_DISK_STAGING_USABLE_RATIO",
        "the metrics count the route that chunks take": "VLLM_MOONCAKE_STORE_TIER_LOG",
        "no lease is relied on, since loads are checksummed": "VLLM_MOONCAKE_STORE_SELECTIVE_LEASE",
        _PLACEMENT: "MOONCAKE_PREFERRED_SEGMENT",
        _HOST_NAME: "MOONCAKE_REQUESTER_LOCAL_HOSTNAME",
        _HOST_MEMORY: "ASCEND_ENABLE_USE_FABRIC_MEM",
        "the store is always Mooncake": "MMC_LOCAL_CONFIG_PATH YR_CONFIG_PATH",
    }
)


def notes(given: Mapping[str, object], reasons: Reasons) -> Iterator[str]:
    """One line for each reason that applies."""
    names_of: dict[str, list[str]] = {}
    for name in filter(reasons.__contains__, given):
        names_of.setdefault(reasons[name], []).append(name)
    for reason, names in names_of.items():
        yield f"not using {', '.join(names)}: {reason}."
