"""Machines on a network of their own: namespaces joined by a bridge, each with a firewall.

No namespace has a name or a route out. Each ends once its descriptor is closed and its
processes have exited.
"""

import ctypes
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

_CLONE_NEWNET = 0x40000000
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function, *arguments):
    if function(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _open_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def _coming_back():
    original = _open_namespace()
    try:
        yield
    finally:
        try:
            if not os.path.samestat(os.fstat(original), os.stat("/proc/thread-self/ns/net")):
                _call(_libc.setns, original, _CLONE_NEWNET)
        finally:
            os.close(original)


class Machine:
    def __init__(self, ip):
        self.ip = ip
        with _coming_back():
            _call(_libc.unshare, _CLONE_NEWNET)
            self.fd = _open_namespace()

    @contextmanager
    def entered(self):
        """Enter the machine's network: this thread's new sockets and children belong to it."""
        with _coming_back():
            _call(_libc.setns, self.fd, _CLONE_NEWNET)
            yield

    def run(self, command, text=""):
        with self.entered():
            done = subprocess.run(
                command.split(), input=text, text=True, capture_output=True, env={"PATH": _PATH}
            )
        if done.returncode:
            raise OSError(f"{command}: {done.stderr.strip()}")
        return done.stdout

    def drop(self, sender, condition=""):
        """Silently lose what comes from `sender`, or the part that meets nftables' `condition`."""
        rule = f"add rule inet test input ip saddr {sender.ip} {condition} counter drop"
        self.run("nft -f -", rule)

    def refuse(self, sender):
        """Answer `sender` as if every port were closed."""
        rule = f"add rule inet test input ip saddr {sender.ip} tcp flags syn / syn,ack reject"
        self.run("nft -f -", rule)

    def received_bytes(self):
        (link,) = json.loads(self.run("ip -json -statistics link show eth0"))
        return link["stats64"]["rx"]["bytes"]

    def dropped_count(self):
        entries = json.loads(self.run("nft --json list chain inet test input"))["nftables"]
        parts = [part for entry in entries for part in entry.get("rule", {}).get("expr", ())]
        return sum(part["counter"]["packets"] for part in parts if "counter" in part)


class Network:
    def __init__(self):
        """Skips the test if the real machine allows no network namespaces."""
        if os.geteuid():
            pytest.skip("needs root, to make network namespaces")
        for program, package in (("ip", "iproute2"), ("nft", "nftables")):
            if not shutil.which(program, path=_PATH):
                pytest.skip(f"needs {package}")
        try:
            self._switch = Machine(None)
        except OSError as error:
            pytest.skip(f"cannot make a network namespace: {error}")
        self._machines = []
        try:
            self._switch.run("ip link add name switch up type bridge")
            self._switch.run("nft add table inet test")
        except OSError as error:
            self.close()
            pytest.skip(f"needs a kernel with bridges and nftables: {error}")

    def add_machine(self):
        number = len(self._machines) + 1
        machine = Machine(f"192.0.2.{number}")  # This range is reserved for examples.
        self._machines.append(machine)
        far_end = f"name eth0 netns /proc/{os.getpid()}/fd/{machine.fd}"
        self._switch.run(f"ip link add name port{number} up master switch type veth peer {far_end}")
        commands = f"link set lo up\naddress add {machine.ip}/24 dev eth0\nlink set eth0 up\n"
        machine.run("ip -batch -", commands)
        chain = "chain input { type filter hook input priority 0; }"
        machine.run("nft -f -", f"table inet test {{\n{chain}\n}}\n")
        return machine

    def cut(self, machine, *others):
        """Lose all packets, both ways, between a machine and these others, or else all others."""
        for other in others or [each for each in self._machines if each is not machine]:
            machine.drop(other)
            other.drop(machine)

    def heal(self):
        for machine in self._machines:
            machine.run("nft flush chain inet test input")

    def reset_connections(self, machine):
        """Reset the machine's TCP connections, as a NAT router does when it forgets them."""
        if not machine.run("ss --kill --no-header --tcp state established"):
            pytest.skip("needs a kernel that can close other programs' sockets")

    def throttle(self, machine, bytes_per_s):
        """Limit the rate at which a machine receives."""
        port = f"port{self._machines.index(machine) + 1}"
        limit = f"tbf rate {bytes_per_s}bps burst 64k latency 100ms"
        try:
            self._switch.run(f"tc qdisc add dev {port} root {limit}")
        except OSError as error:
            pytest.skip(f"needs a kernel that can limit rates: {error}")

    def close(self):
        for machine in (self._switch, *self._machines):
            os.close(machine.fd)
