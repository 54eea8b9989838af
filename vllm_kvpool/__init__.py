"""Share KV cache between vLLM engines through Mooncake Store."""


def register() -> None:
    """Make `KVPoolConnector` known to vLLM, which calls this as a general plugin."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if "KVPoolConnector" not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(
            "KVPoolConnector", "vllm_kvpool.connector", "KVPoolConnector"
        )
