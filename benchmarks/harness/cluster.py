"""A real Ray cluster on one machine: each node in a network namespace, joined by veth. Needs root.

The namespaces have no name and no way out, and go when their last process does. The head's also
holds the bridge, the server and its clients.
"""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from engine.executors.ray.cluster import node_environment

HEAD = "10.77.0.1"
ADDRESS = f"{HEAD}:6379"
_CLONE_NEWNET = 0x40000000


def possible() -> bool:
    trial = ["unshare", "--net", "--mount", "ip", "link", "add", "type", "veth"]
    return subprocess.run(trial, capture_output=True).returncode == 0


class Cluster:
    """Use it from the thread that made it, or from one that this thread started."""

    def __init__(self, folder: Path) -> None:
        self.environment = {**node_environment(), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        self.environment["RAY_OVERRIDE_RESOURCES"] = "{}"
        self._folder = folder
        self._hosts: dict[int, subprocess.Popen[bytes]] = {}
        self._rays: dict[int, subprocess.Popen[str]] = {}

    @staticmethod
    def address(node: int) -> str:
        return f"10.77.0.{node + 1}"

    def start_head(self) -> None:
        # A bridge otherwise takes a port's MAC address, and that port is then cut one way only.
        _shell("ip link add hub address 02:00:00:00:00:01 type bridge")
        _shell(f"ip addr add {HEAD}/24 dev hub; ip link set hub up")
        flags = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self._folder}"]
        self._start_ray(0, [], [*flags, "--num-cpus=0"])

    def start(self, node: int, resources: Mapping[str, float] | None = None) -> None:
        """Start Ray on a node, from 1 up."""
        flags = [f"--address={ADDRESS}", f"--resources={json.dumps(resources or {})}"]
        self._start_ray(node, self._enter(node), [*flags, "--num-cpus=1"])

    def run(self, node: int, *command: object) -> None:
        """Each node also has mounts of its own."""
        subprocess.run([*self._enter(node), *map(str, command)], check=True)

    def link(self, node: int, up: bool) -> None:
        """The node's packets vanish at the bridge, as they would on a broken network."""
        _shell(f"ip link set to{node} {'master hub' if up else 'nomaster'}")

    def running(self, node: int) -> bool:
        return node in self._rays and self._rays[node].poll() is None

    def kill(self, node: int) -> None:
        """SIGKILL for Ray and every process under it."""
        with self._rays.pop(node) as ray:
            family = []
            with contextlib.suppress(psutil.NoSuchProcess):
                family = psutil.Process(ray.pid).children(recursive=True)
            ray.kill()
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self) -> None:
        for node in list(self._rays):
            self.kill(node)
        for host in self._hosts.values():
            host.communicate()

    def _enter(self, node: int) -> list[str]:
        if node not in self._hosts:
            # `cat` holds the namespaces open, and ends when we close its input or die.
            command = ["unshare", "--net", "--mount", "sh", "-c", "echo; exec cat"]
            host = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert host.stdout and host.stdout.readline()
            self._hosts[node] = host
            _shell(f"ip link add to{node} up master hub type veth peer eth0 netns {host.pid}")
            address = f"ip addr add {self.address(node)}/24 dev eth0"
            self.run(node, "sh", "-ec", f"ip link set lo up; {address}; ip link set eth0 up")
        return ["nsenter", f"--target={self._hosts[node].pid}", "--net", "--mount", "--wd=/"]

    def _start_ray(self, node: int, prefix: list[str], flags: list[str]) -> None:
        command = [*prefix, sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *flags]
        command += [f"--node-ip-address={self.address(node)}", "--object-store-memory=200000000"]
        environment = {**os.environ, **self.environment, "PYTHONUNBUFFERED": "1"}
        output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        ray = self._rays[node] = subprocess.Popen(command, env=environment, text=True, **output)
        assert ray.stdout
        said = ""
        for line in ray.stdout:
            said += line
            if "Ray runtime started" in line:
                return
        raise RuntimeError(f"Ray did not start on node {node}:\n{said}")


@contextmanager
def cluster() -> Iterator[Cluster]:
    """Move this thread, and what it starts, into the head's namespace for a while."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside, tempfile.TemporaryDirectory() as folder:
        if libc.unshare(_CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        try:
            _shell("ip link set lo up")
            with contextlib.closing(Cluster(Path(folder))) as nodes:
                yield nodes
        finally:
            libc.setns(outside.fileno(), _CLONE_NEWNET)


def _shell(commands: str) -> None:
    subprocess.run(["sh", "-ec", commands], check=True)
