"""Network addresses: reading them, finding this machine's, and listening on one."""

from __future__ import annotations

import errno
import fcntl
import re
import socket
import struct
import sys
from contextlib import suppress

from raylite._base.calls import call

HEAD_PORT = 6379
DASHBOARD_PORT = 8265

_SIOCGIFFLAGS = 0x8913
_SIOCGIFADDR = 0x8915
_IFF_UP = 0x1
_IFF_LOOPBACK = 0x8
_RTF_REJECT = 0x200
_IFA_F_UNSTABLE = 0x69  # Temporary, duplicate, deprecated or tentative.


def parse_address(text: str) -> tuple[str, int]:
    pattern = r"(?:ray://)?(?:\[([0-9A-Fa-f.]*:[\w:.%-]+)\]|([\w.-]+)):([0-9]{1,5})/?"
    match = re.fullmatch(pattern, text.strip())
    if match is None or not 0 < int(match[3]) < 65536:
        raise ValueError(
            f"{text!r} is not an address. Write HOST:PORT with a port from 1 to 65535, such as "
            "10.0.0.5:6379, or [fd00::5]:6379 for IPv6."
        )
    return match[1] or match[2], int(match[3])


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def default_ip() -> str:
    """The address that other machines most likely reach. It sends no packet and asks no DNS."""
    routes4 = sorted(
        (int(row[6]), row[0])
        for row in _rows("/proc/net/route")
        if row[1] == row[7] == "00000000" and not int(row[3], 16) & _RTF_REJECT
    )
    routes6 = sorted(
        (int(row[5], 16), row[9])
        for row in _rows("/proc/net/ipv6_route")
        if row[1] == "00" and not int(row[8], 16) & _RTF_REJECT
    )
    routed = [name for _, name in routes4 + routes6]
    usable = _interfaces()
    for names in (routed, usable):
        for address_of in (_ipv4_of, _ipv6_of):
            for name in names:
                if name in usable and (address := address_of(name)):
                    return address
    return "127.0.0.1"


def interface_ip(name: str) -> str:
    if (address := _ipv4_of(name) or _ipv6_of(name)) is None:
        raise ValueError(
            f"{socket.gethostname()} has no interface {name!r} with an address. Choose from: "
            f"{', '.join(_interfaces()) or 'lo'}."
        )
    return address


def interface_of(host: str) -> str:
    """Return the interface that has this address of this machine's, or that a route to it uses."""
    import ipaddress

    ip = ipaddress.ip_address(str(socket.getaddrinfo(host, 0)[0][4][0]).partition("%")[0])
    if ip.is_loopback:
        return "lo"
    if ip.version == 6:
        owners = [row[5] for row in _rows("/proc/net/if_inet6") if row[0] == ip.packed.hex()]
    else:
        owners = [name for name in _interfaces() if _ipv4_of(name) == str(ip)]
        # An interface's second address, or one behind NAT. The table is in the machine's order.
        number = int.from_bytes(ip.packed, sys.byteorder)
        routes = [(int(row[7], 16), row) for row in _rows("/proc/net/route")[1:]]
        routes.sort(key=lambda route: (-route[0].bit_count(), int(route[1][6])))
        owners += [row[0] for mask, row in routes if number & mask == int(row[1], 16)]
    if not owners:
        raise OSError(f"No interface of {socket.gethostname()} has the address {host}.")
    return owners[0]


def is_local(host: str) -> bool:
    """Whether `host` names one of this machine's own addresses. A name is looked up."""
    return _own_address(host) is not None


def listen(host: str | None, port: int) -> socket.socket:
    """Listen on `host` if it is local, and otherwise, as behind NAT, on every interface."""
    family, address = _address_to_bind(host)
    sock = socket.socket(family)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        call(sock.bind, (address[0], port, *address[2:]))
        call(sock.listen, socket.SOMAXCONN)
    except OverflowError:
        problem = "ports end at 65535. Choose another"
    except OSError as error:
        problem = f"{errno.errorcode.get(error.errno or 0)} ({error.strerror}). Choose another port"
        if error.errno == errno.EADDRINUSE:
            problem = (
                "the port is taken, perhaps by raylite, Ray or Redis. Stop that program, or "
                "choose another port"
            )
    else:
        return sock
    sock.close()
    where = format_address(str(address[0]), port)
    flags = "--port (on a joining node, --node-manager-port)"
    raise OSError(f"Cannot listen on {where}: {problem} with {flags}.")


def _address_to_bind(host: str | None) -> tuple[int, tuple[object, ...]]:
    if host and (own := _own_address(host)):
        return own
    if ":" in (host or default_ip()):
        return socket.AF_INET6, ("::", 0)
    return socket.AF_INET, ("0.0.0.0", 0)


def _own_address(host: str) -> tuple[int, tuple[object, ...]] | None:
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return None
    for family, _, _, _, address in sorted(found, key=lambda entry: entry[0]):
        if family == socket.AF_INET and socket.inet_aton(str(address[0]))[0] >= 224:
            continue  # Anyone may bind a multicast or broadcast address.
        with suppress(OSError), socket.socket(family) as probe:
            probe.bind(address)
            return family, address
    return None


def _rows(path: str) -> list[list[str]]:
    try:
        with open(path, errors="surrogateescape") as file:
            return [line.split() for line in file]
    except OSError:
        return []


def _interfaces() -> list[str]:
    """Return the interfaces that are up, except loopback."""
    try:
        names = [name for _, name in socket.if_nameindex()]
    except OSError:  # Some sandboxes forbid netlink.
        names = [row[0].partition(":")[0] for row in _rows("/proc/net/dev")[2:]]
    return [
        name
        for name in names
        if (reply := _ask_interface(name, _SIOCGIFFLAGS))
        and struct.unpack_from("H", reply, 16)[0] & (_IFF_UP | _IFF_LOOPBACK) == _IFF_UP
    ]


def _ipv4_of(name: str) -> str | None:
    reply = _ask_interface(name, _SIOCGIFADDR)
    return socket.inet_ntoa(reply[20:24]) if reply else None


def _ipv6_of(name: str) -> str | None:
    for address, _, _, scope, flags, owner in _rows("/proc/net/if_inet6"):
        if owner == name and scope == "00" and not int(flags, 16) & _IFA_F_UNSTABLE:
            return socket.inet_ntop(socket.AF_INET6, bytes.fromhex(address))
    return None


def _ask_interface(name: str, request: int) -> bytes | None:
    ifreq = name.encode(errors="surrogateescape").ljust(40, b"\0")
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
            return fcntl.ioctl(sock, request, ifreq)
    except OSError:
        return None
