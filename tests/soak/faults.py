"""A cluster of two pool servers on this host, and what is done to it."""

import ctypes
import itertools
import os
import subprocess
import time
from unittest import mock

from tests.support import pools
from vllm_kvpool.pool.network import free_ports


class Cluster:
    """Each fault is a method that returns once the pool is back."""

    def __init__(self, folder, pool_bytes, outage_seconds, restarts_hosts):
        self._restarts_hosts = restarts_hosts
        self.address = f"127.0.0.1:{free_ports(1)[0]}"
        self.head, self.member = folder / "head", folder / "member"
        self._pool_bytes, self._outage_seconds = pool_bytes, outage_seconds
        self._serve(self.head)
        self._serve(self.member)

    def _serve(self, host):
        flag = "--listen" if host == self.head else "--master-server-address"
        call = pools.serve_call(
            f"{flag}={self.address}", directory=host, pool_size=self._pool_bytes // 2
        )
        with host.with_suffix(".log").open("a") as log:
            subprocess.run(**call, stdout=log, stderr=log, check=True)

    def server(self, host):
        (server,) = pools.servers(host)
        return server

    def faults(self):
        """The head is killed only once, so that a leak in a server has time to show."""
        repeated = [self.pause_member, self.kill_member, self.pause_master, self.kill_master]
        repeated += [self.corrupt_memory, self.pause_head, self.stop_member]
        if not self._restarts_hosts:
            restarts = (self.kill_member, self.stop_member)
            return itertools.cycle(fault for fault in repeated if fault not in restarts)
        return itertools.chain([self.kill_head], itertools.cycle(repeated))

    def _pause(self, process):
        process.suspend()
        time.sleep(self._outage_seconds)
        process.resume()

    def _restart(self, host, end):
        end(server := self.server(host))
        time.sleep(self._outage_seconds)
        pools.wait_until(lambda: pools.is_gone(server))
        self._serve(host)

    def kill_head(self):
        self._restart(self.head, lambda server: server.kill())

    def kill_member(self):
        self._restart(self.member, lambda server: server.kill())

    def stop_member(self):
        self._restart(self.member, lambda server: server.terminate())

    def kill_master(self):
        pools.master_of(self.server(self.head)).kill()

    def pause_master(self):
        self._pause(pools.master_of(self.server(self.head)))

    def pause_head(self):
        self._pause(self.server(self.head))

    def pause_member(self):
        self._pause(self.server(self.member))

    def corrupt_memory(self):
        with (
            mock.patch.dict(os.environ, KVPOOL_DIR=str(self.head)),
            pools.connect(self.address) as session,
        ):
            for offset in range(0, session.segment.size, 1 << 20):
                ctypes.memset(session.segment.address + offset, 0xFF, 1 << 18)
