"""Hosts on one machine: each has its own network, processes, /tmp and home. Needs root.

They share one bridge and have no route beyond it. Nothing is changed outside their namespaces.
"""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.service import wait_until

ROOT = Path(__file__).parents[2]
ADDRESSES = {"operator": "10.0.0.100", "head": "10.0.0.1", "worker": "10.0.0.2"}
LIFE_SECONDS = 1800
UNSHARE = "unshare --net --pid --mount --ipc --uts --fork --kill-child --mount-proc".split()  # noqa: SIM905

# Ray would find its own address by pointing a socket at a public DNS server.
SITECUSTOMIZE = """
import importlib.machinery, sys

class Finder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "ray._common.network_utils":
            return None
        spec = super().find_spec(name, path, target)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            module.node_ip_address_from_perspective = lambda address=None: {address!r}

        spec.loader.exec_module = execute_and_patch
        return spec

sys.meta_path.insert(0, Finder)
"""


class Host:
    def __init__(self, name, folder):
        self.name = name
        self.address = ADDRESSES[name]
        self.home = folder / name
        self._write_files(folder)
        tmp = self.home / "tmp"
        in_tmp = [
            path for path in (ROOT, Path(sys.prefix).resolve()) if path.is_relative_to("/tmp")
        ]
        steps = [
            f"hostname {name}",
            "ip link set lo up",
            *(f"mount --bind {self.home}/etc/{file} /etc/{file}" for file in self._etc),
            *(f"mount --bind -o X-mount.mkdir {path} {self.home}{path}" for path in in_tmp),
            f"mount --rbind {tmp} /tmp",
            "mount -t tmpfs none /dev/shm",
            "mount -t tmpfs none /run",
            "mkdir /run/sshd",
            f"touch {self.home}/booted",
            f"sleep {LIFE_SECONDS} & wait",  # The shell is init, and reaps orphans.
        ]
        self._process = subprocess.Popen([*UNSHARE, "bash", "-ec", "\n".join(steps)])
        wait_until(lambda: (self.home / "booted").exists() or self._process.poll(), 30)
        (init,) = psutil.Process(self._process.pid).children()
        self.pid = init.pid

    def _write_files(self, folder):
        for part in ("etc", "tmp", "site"):
            (self.home / part).mkdir(parents=True)
        self._etc = {
            "passwd": f"root:x:0:0::{self.home}:/bin/bash\nsshd:x:100:100::/run:/bin/false\n",
            "shadow": "root:*:1::::::\n",
            "hosts": "127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in ADDRESSES.items()),
            "resolv.conf": "",
        }
        for file, text in self._etc.items():
            (self.home / "etc" / file).write_text(text)
        # With this file in its home, Ray doesn't ask the cloud metadata addresses.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        (self.home / "site/sitecustomize.py").write_text(SITECUSTOMIZE.format(address=self.address))
        environment = {
            "PYTHONPATH": f"{self.home}/site:{ROOT}",
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"),
            "HF_HUB_OFFLINE": 1,
            "RAY_USAGE_STATS_ENABLED": 0,
        }
        lines = [
            f"export {name}={shlex.quote(str(value))}\n" for name, value in environment.items()
        ]
        (self.home / ".bashrc").write_text("".join(lines))
        (self.home / "sshd_config").write_text(
            f"HostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\n"
        )

    def start(self, command, **options):
        script = f"cd; . ~/.bashrc; {command}"
        path = f"{Path(sys.prefix) / 'bin'}:/usr/sbin:/usr/bin:/sbin:/bin"
        return subprocess.Popen(
            ["nsenter", "--all", f"--target={self.pid}", "bash", "-c", script],
            env={"HOME": str(self.home), "PATH": path},
            text=True,
            **options,
        )

    def run(self, command, seconds=300):
        """Its output. A file takes that, since a daemon would hold a pipe open."""
        with tempfile.TemporaryFile("w+") as log:
            process = self.start(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            log.seek(0)
            output = log.read()
        assert process.returncode == 0, f"{command} on {self.name}:\n{output[-6000:]}"
        return output

    def ip(self, *arguments):
        """In this host's network, where other hosts are named by their `pid`."""
        command = ["nsenter", "--net", f"--target={self.pid}", "ip", *map(str, arguments)]
        subprocess.run(command, check=True)

    def close(self):
        """Ending its first process ends them all."""
        os.kill(self.pid, 9)
        self._process.wait(60)


@contextlib.contextmanager
def network():
    """Yields a folder that all can read, and the operator's host, the head and the worker."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        operator, *nodes = (
            stack.enter_context(contextlib.closing(Host(name, folder))) for name in ADDRESSES
        )
        operator.ip("link", "add", "switch", "up", "type", "bridge")
        operator.ip("address", "add", f"{operator.address}/24", "dev", "switch")
        for node in nodes:
            peer = ["peer", "name", "eth0", "netns", node.pid]
            operator.ip("link", "add", "name", node.name, "type", "veth", *peer)
            operator.ip("link", "set", "dev", node.name, "master", "switch", "up")
            node.ip("address", "add", f"{node.address}/24", "dev", "eth0")
            node.ip("link", "set", "eth0", "up")
            node.run("mount -t sysfs none /sys")  # UCX lists the interfaces from there.
            node.run("/usr/sbin/sshd -f ~/sshd_config")
        yield folder, operator, *nodes
