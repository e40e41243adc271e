import re
import socket

import pytest

from raylite._base import addresses
from raylite._base.addresses import default_ip, format_address, is_local, listen, parse_address


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("10.0.0.5:6379", ("10.0.0.5", 6379)),
        (" ray://head-1.example:10001\n", ("head-1.example", 10001)),
        ("[::1]:1", ("::1", 1)),
        ("ray://[fe80::1%eth0]:65535", ("fe80::1%eth0", 65535)),
    ],
)
def test_addresses_are_parsed_and_formatted(text, address):
    assert parse_address(text) == parse_address(format_address(*address)) == address


@pytest.mark.parametrize(
    "text", ["", "head", "head:", ":1", "a:0", "a:65536", "a:x", "::1:80", "[a]:1", "http://a:1"]
)
def test_a_bad_address_is_named_with_the_fix(text):
    with pytest.raises(ValueError, match=f"{re.escape(repr(text))}.*HOST:PORT"):
        parse_address(text)


def test_the_default_ip_is_local():
    assert is_local(default_ip())


@pytest.mark.parametrize(
    ("metrics", "ipv4", "expected"),
    [
        ({"b": 600, "c": 100}, {"a": "10.0.0.1", "b": "10.0.0.2", "c": "10.0.0.3"}, "10.0.0.3"),
        ({"down": 0}, {"down": "10.0.0.9", "b": "10.0.0.2"}, "10.0.0.2"),
        ({"c": 0}, {"a": "10.0.0.1", "c": None}, "fd00::2"),
        ({}, {"a": None}, "127.0.0.1"),
    ],
)
def test_the_default_ip_follows_the_best_route(monkeypatch, metrics, ipv4, expected):
    zero = "00000000"
    files = {
        "/proc/net/route": [f"{n} {zero} {zero} 0003 0 0 {m} {zero}" for n, m in metrics.items()],
        "/proc/net/if_inet6": [f"fe80{1:028} 04 40 20 80 c", f"fd00{2:028} 04 40 00 80 c"],
    }
    monkeypatch.setattr(addresses, "_rows", lambda path: [r.split() for r in files.get(path, [])])
    monkeypatch.setattr(addresses, "_interfaces", lambda: [n for n in ipv4 if n != "down"])
    monkeypatch.setattr(addresses, "_ipv4_of", ipv4.get)
    assert default_ip() == expected


def test_only_own_addresses_are_local():
    assert all(map(is_local, ["127.0.0.1", "127.0.0.2", "localhost"]))
    assert not any(map(is_local, ["203.0.113.7", "224.0.0.1", "255.255.255.255", "a..b"]))


def test_a_foreign_address_means_every_interface():
    assert addresses._address_to_bind("203.0.113.7") == (socket.AF_INET, ("0.0.0.0", 0))
    assert addresses._address_to_bind("2001:db8::7") == (socket.AF_INET6, ("::", 0))
    assert addresses._address_to_bind(None)[1][0] in ("0.0.0.0", "::")


def test_a_port_is_refused_while_taken_and_free_at_once_afterwards():
    with listen("127.0.0.1", 0) as server:
        host, port = server.getsockname()
        assert (host, server.getblocking()) == ("127.0.0.1", False)
        with pytest.raises(OSError, match=f"127.0.0.1:{port}: the port is taken.*--port"):
            listen(host, port)
        server.setblocking(True)
        with socket.create_connection((host, port)):
            server.accept()[0].close()
    listen(host, port).close()
    with pytest.raises(OSError, match="--port"):
        listen(host, 70000)
