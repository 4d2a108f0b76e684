"""Hosts on a private network: one namespace each, joined by a bridge inside the first."""

import contextlib
import ctypes
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.support.processes import require, run

MTU = 9000  # of rails. With smaller packets, sixteen rate limits at once use up two cores.


def must(*command, **options):
    """Run a command, assert that it succeeded, and return its standard output."""
    done = run(*command, **options)
    assert done.returncode == 0, f"{' '.join(done.args)}: {done.stdout}{done.stderr}"
    return done.stdout


def require_namespaces(*flags):
    """Skip the test unless it can create these namespaces. Root in a container may not."""
    require("unshare", root=True)
    if (done := run("unshare", *flags, "true")).returncode:
        pytest.skip(f"needs namespaces: {done.stderr.strip()}")


def _join_namespace(file):
    assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


@dataclass(frozen=True)
class Host:
    """One host of a private network, with its own network namespace."""

    name: str
    address: str
    namespace: str

    @property
    def launcher(self):
        """A prefix that runs a command on this host, under its name.

        Not `ip netns exec`: that remounts /sys, and slurmd then finds no cgroups.
        """
        enter = ("nsenter", f"--net=/run/netns/{self.namespace}", "unshare", "--uts")
        return (*enter, "sh", "-c", 'hostname "$0" && exec "$@"', self.name)

    def thread(self):
        """Return an executor whose thread opens its sockets on this host."""
        return ThreadPoolExecutor(1, initializer=self._enter)

    @contextlib.contextmanager
    def entered(self):
        """Put this thread, and any process that it starts, on this host while the block runs."""
        with open("/proc/thread-self/ns/net") as own:
            self._enter()
            try:
                yield
            finally:
                _join_namespace(own)

    def _enter(self):
        with open(f"/run/netns/{self.namespace}") as namespace:
            _join_namespace(namespace)

    def ip(self, words):
        """Run an `ip` command on this host."""
        must("ip", "-netns", self.namespace, *words.split())

    def limit(self, interface, megabits, burst_kb=256):
        """Cap the rate at which the host sends on an interface.

        The burst lets a sender make up for a wait for the CPU, so that the cap alone sets its
        speed. It must stay well below a message's size, or whole messages pass uncapped.
        """
        cap = f"rate {megabits}mbit burst {burst_kb}kb latency 100ms"
        must(
            "tc", "-netns", self.namespace, *f"qdisc replace dev {interface} root tbf {cap}".split()
        )


@contextlib.contextmanager
def private_network(names):
    """Yield a `Host` for each name. Nothing joins them to this machine's own network."""
    require("ip", "nsenter", "hostname", root=True)
    require_namespaces("--net", "--uts")
    tag = uuid.uuid4().hex[:8]
    hosts = [
        Host(name, f"192.0.2.{number}", f"preflight-{tag}-{name}")
        for number, name in enumerate(names, start=1)
    ]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            must("ip", "netns", "add", host.namespace)
            stack.callback(must, "ip", "netns", "delete", host.namespace)
        hub, *spokes = hosts
        hub.ip("link add eth0 type bridge")
        for number, host in enumerate(spokes):
            hub.ip(f"link add port{number} type veth peer name eth0 netns {host.namespace}")
            hub.ip(f"link set port{number} master eth0 up")
        for host in hosts:
            host.ip(f"address add {host.address}/24 dev eth0")
            host.ip("link set eth0 up")
            host.ip("link set lo up")
        yield hosts


def add_rail(hub, leaves, number):
    """Give each host an interface `rail<number>`, on a network of its own.

    `leaves` lists the hosts of each bridge. Two bridges are joined by the hub's interfaces
    `up<number>-0` and `up<number>-1`.
    """
    rail = f"rail{number}"
    for leaf, hosts in enumerate(leaves):
        bridge = f"leaf{number}-{leaf}"
        hub.ip(f"link add {bridge} up type bridge")
        for host in hosts:
            port, last = f"{rail}-{host.name}", host.address.rpartition(".")[2]
            hub.ip(f"link add {port} type veth peer name {rail} netns {host.namespace}")
            hub.ip(f"link set {port} mtu {MTU} master {bridge} up")
            host.ip(f"address add 198.18.{number}.{last}/24 dev {rail}")
            host.ip(f"link set {rail} mtu {MTU} up")
    if len(leaves) == 2:
        hub.ip(f"link add up{number}-0 type veth peer name up{number}-1")
        for leaf in (0, 1):
            hub.ip(f"link set up{number}-{leaf} mtu {MTU} master leaf{number}-{leaf} up")
