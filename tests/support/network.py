"""A private network of namespaces, whose hosts have names. It has no route to anywhere else."""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.stack import Command

_HOSTS_BYTES = 4096
# `ip netns exec` gives the command mounts of its own.
_WITH_NAMES = 'mount --bind "$0/hosts" /etc/hosts && mount --bind "$0/resolv.conf" /etc/resolv.conf && exec "$@"'


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    link: str  # its port on the switch


class Network:
    def __init__(self, held, folder):
        self._held, self._folder = held, folder
        self._prefix = f"splitfire-{secrets.token_hex(4)}"
        self._hosts, self._commands, self._names = [], [], {}
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")  # nothing listens there
        (folder / "hosts").touch()
        self.name("localhost", Host("", "127.0.0.1", ""))
        self.switch = self._namespace("switch")
        # Left to itself, a bridge takes its lowest port's address, so cutting that host would cut the test off too.
        _ip("-n", self.switch, "link", "add", "name", "switch", "address", "02:00:00:00:00:01", "up", "type", "bridge")
        _ip("-n", self.switch, "address", "add", "192.0.2.254/24", "dev", "switch")

    def add_host(self):
        number = len(self._hosts) + 1
        self._hosts.append(host := Host(self._namespace(number), f"192.0.2.{number}", f"port{number}"))
        _ip("-n", self.switch, "link", "add", host.link, "type", "veth", "peer", "eth0", "netns", host.namespace)
        _ip("-n", self.switch, "link", "set", host.link, "master", "switch", "up")
        _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
        _ip("-n", host.namespace, "link", "set", "eth0", "up")
        return host

    def name(self, name, *hosts):
        """From now on the name resolves to these hosts."""
        self._names[name] = hosts
        lines = "".join(f"{host.address} {name}\n" for name, hosts in self._names.items() for host in hosts)
        with (self._folder / "hosts").open("r+") as file:  # in place, since it is mounted; and never empty
            file.write(lines.ljust(_HOSTS_BYTES, "\n"))

    def cut(self, host):
        """Its packets vanish, and neither end is told."""
        _ip("-n", self.switch, "link", "set", host.link, "nomaster")

    def mend(self, host):
        _ip("-n", self.switch, "link", "set", host.link, "master", "switch")

    def start(self, host, command, env=None):
        log_path = self._folder / f"{len(self._commands)}.log"
        with log_path.open("ab") as log:
            process = subprocess.Popen(
                ["ip", "netns", "exec", host.namespace, "sh", "-c", _WITH_NAMES, self._folder, *command],
                env=os.environ | {"RESOLV_MULTI": "on"} | (env or {}),
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._held.callback(process.wait)
        self._held.callback(process.kill)
        self._commands.append(started := Command(process, log_path))
        return started

    def print_logs(self):
        for command in self._commands:
            print(f"{command.process.args[8:]}\n{command.log()[-6000:]}")

    def _namespace(self, suffix):
        _ip("netns", "add", name := f"{self._prefix}-{suffix}")
        self._held.callback(_ip, "netns", "delete", name)
        _ip("-n", name, "link", "set", "lo", "up")
        return name


def _enter(fd):
    if ctypes.CDLL(None, use_errno=True).setns(fd, 0):
        raise OSError(ctypes.get_errno(), "setns")


@contextmanager
def private_network(folder):
    """Meanwhile this thread, and those that it starts, are on that network and no other."""
    if not shutil.which("ip"):
        pytest.skip("needs Linux's `ip`, from iproute2")
    with ExitStack() as held:
        try:
            network = Network(held, folder)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces, which takes root: {error.stderr.decode().strip()}")
        home = held.enter_context(Path("/proc/thread-self/ns/net").open())
        with Path("/run/netns", network.switch).open() as switch:
            _enter(switch.fileno())
        held.callback(_enter, home.fileno())
        held.callback(network.print_logs)  # pytest shows them if the test fails
        yield network
