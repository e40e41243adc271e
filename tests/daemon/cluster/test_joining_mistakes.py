"""A node or a driver that cannot join is told why, with both sides named, and leaves nothing."""

import os
import socket
import sys

import pytest

import raylite as ray
from api.support import call
from raylite import __version__
from raylite._client import connecting
from raylite._core.wire.channel import PROTOCOL_VERSION
from support import wait_until

MAJOR, MINOR, PATCH = sys.version_info[:3]


def with_prelude(tmp_path, source):
    """Return the variables under which every Python process first runs `source`."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(source)
    return {"PYTHONPATH": f"{tmp_path}/site:{os.environ['PYTHONPATH']}"}


def messages(machine, address):
    """Return what a joining node is told, and what a driver with no node is."""
    with pytest.raises(ConnectionError) as caught:
        ray.init(address)
    assert not ray.is_initialized()
    told = machine().fail_to_join(address).removeprefix("raylite start: "), str(caught.value)
    for text in told:
        assert text.startswith(f"This machine, {socket.gethostname()} (raylite {ray.__version__}")
        assert f"cannot link with {address}" in text
    return told


@pytest.fixture
def token(folder, monkeypatch):
    monkeypatch.setenv("RAYLITE_TOKEN", "the token of this cluster")


def test_a_wrong_token(machine, token):
    head = machine("head", RAYLITE_TOKEN="the token of another cluster").start_head()
    for text in messages(machine, head.address):
        assert "their tokens differ" in text and "--token-file" in text
    wait_until(lambda: head.log.count("their tokens differ") == 2)


def test_a_closed_port(machine, token):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for text in messages(machine, f"127.0.0.1:{closed.getsockname()[1]}"):
            assert "nothing listens on that port" in text


def test_another_protocol_version(machine, token, tmp_path):
    source = "from raylite._protocol import handshake; handshake.PROTOCOL_VERSION = 9999"
    head = machine("head", **with_prelude(tmp_path, source)).start_head()
    for text in messages(machine, head.address):
        assert f"protocol {PROTOCOL_VERSION})" in text and "protocol 9999)" in text
    wait_until(lambda: "their protocols differ" in head.log)


def test_another_version_of_raylite(machine, token, tmp_path):
    source = "from raylite._protocol import handshake; handshake.__version__ = '9.9'"
    head = machine("head", **with_prelude(tmp_path, source)).start_head()
    for text in messages(machine, head.address):
        assert f"(raylite {__version__}, " in text and "(raylite 9.9, " in text
    wait_until(lambda: "their versions of raylite differ" in head.log)


def test_a_driver_refuses_a_local_node_of_another_version(machine, monkeypatch):
    here = machine()
    head = here.start_head()
    monkeypatch.setattr(connecting, "__version__", "9.9")
    monkeypatch.setenv("RAYLITE_TMPDIR", str(here.root.parent))
    with pytest.raises(ConnectionError, match=f"runs raylite {__version__} .* program raylite 9.9"):
        ray.init(head.address)


def test_another_minor_version_of_python(machine, token, tmp_path):
    source = "from raylite._protocol import handshake; handshake._PYTHON = '3.99'"
    head = machine("head", **with_prelude(tmp_path, source)).start_head()
    for text in messages(machine, head.address):
        assert f"Python is {MAJOR}.{MINOR} here and 3.99 there" in text
    wait_until(lambda: f"Python is 3.99 here and {MAJOR}.{MINOR} there" in head.log)


def test_patch_versions_may_differ(machine, token, tmp_path):
    source = (
        "import collections, sys\n"
        "fields = collections.namedtuple('version', 'major minor micro releaselevel serial')\n"
        "sys.version_info = fields(*sys.version_info)._replace(micro=99)\n"
    )
    head = machine("head", **with_prelude(tmp_path, source)).start_head()
    machine().join(head.address, "--num-cpus=0")
    ray.init(head.address)
    assert ray.get(call.remote(lambda: sys.version_info[2])) == 99 != PATCH


def test_a_nodes_address_in_place_of_the_heads(machine, token):
    head = machine("head").start_head()
    machine("far").join(head.address)
    with ray.init(head.address):
        port = ray.nodes()[1]["NodeManagerPort"]
    for text in messages(machine, f"127.0.0.1:{port}"):
        assert f"is a node, not the head. Use the address {head.address}" in text
