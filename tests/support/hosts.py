"""Two hosts for a test: network namespaces that nothing else is in, joined by a cable."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support import pools

HERE, THERE = "192.0.2.1", "192.0.2.2"


def call_on_a_new_host(function, *arguments):
    """Run a test module's function in a process of its own, and return its result."""
    script = f"""if True:
        import json, {function.__module__} as module
        print(json.dumps(module.{function.__name__}(*{arguments!r})))
    """
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    output = subprocess.check_output(
        ["unshare", "--net", *as_root, sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"},
    )
    return json.loads(output.splitlines()[-1])


class SecondHost:
    """Only for a function under `call_on_a_new_host`, with whose process it ends."""

    def __init__(self):
        self._holder = subprocess.Popen(["unshare", "--net", "--ipc", "cat"], stdin=subprocess.PIPE)
        namespace = f"/proc/{self._holder.pid}/ns/net"
        pools.wait_until(lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"))
        self.prefix = ["nsenter", f"--target={self._holder.pid}", "--net", "--ipc"]
        cable = f"link add cable type veth peer name cable netns {self._holder.pid}"
        subprocess.run(["ip", *cable.split()], check=True)
        for prefix, address in (([], HERE), (self.prefix, THERE)):
            for command in (
                f"address add {address}/24 dev cable",
                "link set cable up",
                "link set lo up",
            ):
                subprocess.run([*prefix, "ip", *command.split()], check=True)

    def bytes_received(self):
        lines = Path(f"/proc/{self._holder.pid}/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[0]) for line in lines if "cable:" in line)
