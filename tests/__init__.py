"""Runs before any test imports vLLM, so that its CUDA build can schedule without a GPU."""

import os

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
)
os.environ.pop("MOONCAKE_CONFIG_PATH", None)  # Or the tests would join a real cluster.

from vllm import platforms


class Host(platforms.interface.UnspecifiedPlatform):
    device_type = "cpu"

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True


if platforms.current_platform.is_unspecified():
    platforms.current_platform = Host()
