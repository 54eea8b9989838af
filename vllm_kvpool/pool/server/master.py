"""The `mooncake_master` child process."""

import ctypes
import ipaddress
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException

from prometheus_client.parser import text_string_to_metric_families

from vllm_kvpool.errors import PoolError, SetupError
from vllm_kvpool.log import logger
from vllm_kvpool.pool.network import LOOPBACK, free_ports, own_address_toward
from vllm_kvpool.pool.server.report import Usage

_PR_SET_PDEATHSIG = 1
_START_SECONDS = 20
_TIMINGS = (
    # Leased chunks cannot be evicted, so long leases crowd out new chunks. A lease need only
    # outlast one piece of a get.
    "--default_kv_lease_ttl=1000",
    # Until these pass, the keys of a dead host or of a broken put can be neither read nor written.
    "--client_ttl=4",
    "--put_start_discard_timeout_sec=4",
)
_METRICS = {
    "objects": "key_count",
    "memory_bytes": "allocated_bytes",
    "ssd_bytes": "allocated_file_size_bytes",
    "evicted_objects": "evicted_key_count",
    "evicted_bytes": "evicted_size_bytes",
}


class Master:
    def __init__(self, address: tuple[str, int] | None, is_fenced: bool) -> None:
        rpc_port, admin_port = free_ports(2)
        self.address = address or (LOOPBACK, rpc_port)
        self._metrics_url = f"http://{LOOPBACK}:{admin_port}/metrics"
        host, port = self.address
        if ipaddress.ip_address(host).is_unspecified:
            raise SetupError(f"--listen needs the address that other hosts use, not {host}")
        try:
            socket.create_server(self.address).close()
        except OSError as error:
            raise SetupError(f"cannot listen on {host}:{port}: {error.strerror}") from error
        self._command = [sys.executable, "-P", "-m", "mooncake.cli"]
        self._command += [f"--rpc_address={host}", f"--rpc_port={port}"]
        self._command += [f"--metrics_host={LOOPBACK}", f"--metrics_port={admin_port}"]
        self._command += ["--enable_metric_reporting=false", "--enable_offload=true"]
        self._command += _TIMINGS
        if is_fenced:
            # Leaves room in each part: a put that overflows would take a slow, signed connection.
            self._command += ["--eviction_high_watermark_ratio=0.8"]
        self._start()

    def _start(self) -> None:
        prctl = ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            self._command,
            stdout=subprocess.DEVNULL,
            process_group=0,  # Ctrl-C is for the server, whose clients need the master to leave.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(PoolError):
                # Briefly: behind the fence a closed port is silent, since a refusal is unsigned.
                own_address_toward(self.address, seconds=0.05)
                return
            time.sleep(0.02)
        self.close()
        raise PoolError(f"mooncake_master did not start (status {self._process.returncode})")

    def restart_if_dead(self) -> None:
        if (status := self._process.poll()) is not None:
            logger.warning("mooncake_master ended with status %d; starting an empty one.", status)
            self._start()

    def usage(self) -> Usage:
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with without_proxy.open(self._metrics_url, timeout=2) as response:
                families = text_string_to_metric_families(response.read().decode())
        except (OSError, HTTPException) as error:
            raise PoolError(f"Mooncake's master does not answer: {error}") from error
        values = {
            sample.name.removeprefix("master_").removesuffix("_total"): sample.value
            for family in families
            for sample in family.samples
        }
        return Usage(**{field: int(values.get(name, 0)) for field, name in _METRICS.items()})

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
