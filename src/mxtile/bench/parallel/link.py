"""A slow link on one machine: two network namespaces joined by a pair of virtual interfaces. Linux only, as root."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

INTERFACE = "link0"
PAYLOAD = 1448 / 1514  # of an Ethernet frame that carries TCP


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"`{command}` failed: {done.stderr.strip()}")


def limit(names: list[str], megabits: float) -> None:
    """In each direction. A burst holds a whole offloaded segment, since splitting those would occupy the cores."""
    for name in names:
        _run(f"tc -n {name} qdisc replace dev {INTERFACE} root tbf rate {megabits}mbit burst 80kb limit 16mb")


@contextmanager
def namespaces() -> Iterator[list[str]]:
    """They reach nothing but each other. Raises OSError where they cannot be made."""
    names = [f"mxtile-{os.getpid()}-{end}" for end in range(2)]
    with ExitStack() as stack:
        for name in names:
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {names[0]} link add name {INTERFACE} type veth peer name {INTERFACE} netns {names[1]}")
        for host, name in enumerate(names, 1):
            _run(f"ip -n {name} address add 192.0.2.{host}/30 dev {INTERFACE}")
            _run(f"ip -n {name} link set {INTERFACE} up")
            # BBR, where it is the default, stalls every few seconds to measure the round trip.
            _run(f"ip -n {name} route replace 192.0.2.0/30 dev {INTERFACE} congctl cubic")
        limit(names, 1000)
        yield names


def enter(name: str) -> None:
    """Move the calling thread. Sockets that are open stay where they were."""
    with open(f"/var/run/netns/{name}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {name}")
