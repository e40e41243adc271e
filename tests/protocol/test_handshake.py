import os
import random
import select
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from raylite import __version__
from raylite._core.serialization.encoder import encode_plain
from raylite._core.wire.channel import PROTOCOL_VERSION
from raylite._protocol import handshake
from raylite._protocol.greetings import Accepted, RankHello, Refused
from raylite._protocol.handshake import Credentials, HandshakeError, accept, dial

TOKEN = b"0123456789abcdef-secret"
PLAIN = Credentials(TOKEN, False)
PREAMBLE_BYTES = 48
VERSION = __version__.encode().ljust(32, b"\0")
HELLO = RankHello(1, "machine", None)
PATIENCE_S = 30


def preamble(version=PROTOCOL_VERSION, use_tls=False):
    return struct.pack("<8sI?3x32s", b"raylite\n", version, use_tls, bytes(32))


def framed(data):
    return struct.pack("<I", len(data)) + data


def drive(steps, fd):
    try:
        while True:
            lists = ([], [fd]) if next(steps) else ([fd], [])
            assert any(select.select(*lists, [], PATIENCE_S))
    except StopIteration as end:
        return end.value


def never(hello):
    pytest.fail("A stranger's hello was answered.")


def welcome(hello):
    return Accepted(hello.rank, hello.machine)


class Server:
    def __init__(self, listener, pool):
        self.address = listener.getsockname()
        self._listener = listener
        self._pool = pool

    def serve(self, handle):
        def run():
            with self._listener.accept()[0] as sock:
                return handle(sock)

        return self._pool.submit(run)

    def accept(self, credentials, answer=never, then=b""):
        def handle(sock):
            fd = sock.fileno()
            sock.setblocking(False)
            sock, hello = drive(accept(sock, credentials, RankHello, answer), fd)
            with sock:
                assert sock.fileno() == fd
                sock.sendall(then)
            return hello

        return self.serve(handle)

    def failure(self, credentials):
        with pytest.raises(HandshakeError) as caught:
            dial(self.address, credentials, HELLO, PATIENCE_S)
        for part in (socket.gethostname(), "{}:{}".format(*self.address), "protocol"):
            assert part in str(caught.value)
        assert "secret" not in str(caught.value)
        return caught.value


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(2) as pool:
        listener.settimeout(PATIENCE_S)
        yield Server(listener, pool)


@pytest.fixture(scope="module")
def tls():
    return Credentials(TOKEN, True, is_acceptor=True)


@pytest.fixture(params=["plain", "tls"])
def credentials(request, tls):
    return tls if request.param == "tls" else PLAIN


def test_greetings_are_swapped_and_what_follows_is_left_unread(server, credentials):
    hello = RankHello(7, "m" * 60_000, None)
    accepted = server.accept(credentials, welcome, then=b"next")
    sock, answer = dial(("localhost", server.address[1]), credentials, hello, PATIENCE_S)
    with sock:
        assert (answer.key, answer.cluster_id) == (7, hello.machine)
        assert accepted.result().wire == hello.wire
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        if credentials.use_tls:
            assert (sock.version(), sock.pending()) == ("TLSv1.3", 0)
        assert sock.recv(9) == b"next"


def test_a_wrong_token_is_final_on_both_sides(server, credentials):
    accepted = server.accept(credentials)
    error = server.failure(Credentials(b"another secret token", credentials.use_tls))
    for side in (error, accepted.exception()):
        assert side.is_final and side.refusal is None and "tokens differ" in str(side)


def test_an_acceptor_cannot_pass_by_echoing_the_proof(server):
    def echo(sock):
        while data := sock.recv(99):
            sock.sendall(data)

    server.serve(echo)
    assert "tokens differ" in str(server.failure(PLAIN))


def test_a_refusal_reaches_the_dialer(server, credentials):
    accepted = server.accept(credentials, lambda hello: Refused("fenced", "it was too slow"))
    error = server.failure(credentials)
    assert error.is_final and error.refusal.code == accepted.exception().refusal.code == "fenced"
    assert str(error).endswith("it refused, because it was too slow.")


def test_tls_on_one_side_is_named(server, tls):
    for ours, theirs, text in [(tls, PLAIN, "on here"), (PLAIN, tls, "on there")]:
        accepted = server.accept(theirs)
        error = server.failure(ours)
        assert error.is_final and accepted.exception().is_final and text in str(error)
        assert "--no-tls" in str(error) and "RAYLITE_TLS=0" in str(error)


@pytest.mark.parametrize("dialer_has_tls", [False, True])
def test_a_relay_that_forges_both_flags_gets_no_plain_text_from_the_side_with_tls(
    server, tls, dialer_has_tls
):
    def relay(near):
        accepted = server.accept(PLAIN if dialer_has_tls else tls)
        with socket.create_connection(server.address) as far:
            onward, streams = {near: far, far: near}, {near: b"", far: b""}
            for source, target in onward.items():
                data = bytearray(source.recv(PREAMBLE_BYTES, socket.MSG_WAITALL))
                data[12] ^= 1
                target.sendall(data)
            for source, target in onward.items():
                target.sendall(source.recv(len(VERSION), socket.MSG_WAITALL))
            with suppress(OSError):
                while True:
                    source = select.select([near, far], [], [], PATIENCE_S)[0][0]
                    if not (data := source.recv(9999)):
                        break
                    streams[source] += data
                    onward[source].sendall(data)
                    if source is near and not dialer_has_tls:
                        # One random proof in 600 reads as the start of a longer TLS record, for
                        # which the acceptor would wait. So tell it that no more will come.
                        far.shutdown(socket.SHUT_WR)
        return accepted.exception(), streams[near if dialer_has_tls else far]

    relayed = server.serve(relay)
    server.failure(tls if dialer_has_tls else PLAIN)
    error, stream = relayed.result()
    assert isinstance(error, HandshakeError)
    assert stream[:2] in (b"", b"\x15\x03", b"\x16\x03")  # An alert or a hello of TLS.


@pytest.mark.parametrize(
    ("reply", "text", "is_final"),
    [
        (preamble(version=1), "(an earlier raylite, protocol 1): their protocols differ", True),
        (preamble(version=9999) + VERSION, "protocol 9999): their protocols differ", True),
        (preamble() + b"9.9\n".ljust(32, b"\0"), r"(raylite 9.9\n, protocol", True),
        (b"-ERR\r\n", "not raylite", True),
        (b"", "ended during the handshake", False),
    ],
    ids=["first protocol", "later protocol", "version", "redis", "nothing"],
)
def test_another_kind_of_server_is_named(server, reply, text, is_final):
    server.serve(lambda sock: (sock.recv(99), sock.sendall(reply), reply and sock.recv(99)))
    error = server.failure(PLAIN)
    assert text in str(error) and error.is_final == is_final


def test_another_python_is_named_on_both_sides(server, monkeypatch):
    monkeypatch.setattr(handshake, "encode_plain", lambda sent: encode_plain(("3.9", sent[1])))
    accepted = server.accept(PLAIN, welcome)
    for side in (server.failure(PLAIN), accepted.exception()):
        assert side.is_final and f"{handshake._PYTHON} here and 3.9 there" in str(side)


def test_a_closed_port_and_a_silent_one_are_named(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionRefusedError, match=r"127.0.0.1:\d+: nothing listens"):
            dial(closed.getsockname(), PLAIN, HELLO, PATIENCE_S)
    with pytest.raises(TimeoutError, match=r"127.0.0.1:\d+.*Check"):
        dial(server.address, PLAIN, HELLO, 0.05)


@pytest.mark.parametrize("is_silent", [False, True])
def test_an_unknown_host_is_named_even_if_the_resolver_hangs(monkeypatch, is_silent):
    released = threading.Event()

    def getaddrinfo(*address, type, flags=0):
        if is_silent and not flags:
            released.wait()
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    before = set(threading.enumerate())
    with pytest.raises(OSError, match="head:1: the host is unknown"):
        dial(("head", 1), PLAIN, HELLO, 0.05)
    released.set()
    for thread in set(threading.enumerate()) - before:
        thread.join()


def test_openssl_accepts_each_new_key_and_the_signature_on_its_certificate(tls):
    """Loading compares the public key with the one that OpenSSL derives."""
    made = {Credentials(TOKEN, True, is_acceptor=True)._certificate for _ in range(50)}
    assert len(made) == 50
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl program, to check the signature")
    with tempfile.NamedTemporaryFile("w", buffering=1) as file:
        file.write(ssl.DER_cert_to_PEM_cert(tls._certificate))
        command = ["openssl", "verify", "-check_ss_sig", "-CAfile", file.name, file.name]
        subprocess.run(command, check=True)


def test_a_python_without_ssl_is_named_and_gets_no_plain_link(monkeypatch):
    monkeypatch.setitem(sys.modules, "ssl", None)
    with pytest.raises(OSError, match=r"has no ssl module.*--no-tls"):
        Credentials(TOKEN, True)


@pytest.mark.parametrize("has_the_key", [False, True])
def test_a_relay_in_the_middle_of_tls_fails_unless_it_has_the_key(server, tls, has_the_key):
    own = tls if has_the_key else Credentials(b"", True, is_acceptor=True)

    def relay(near):
        accepted = server.accept(tls, welcome)
        with socket.create_connection(server.address) as far:
            for size in (PREAMBLE_BYTES, len(VERSION)):
                far.sendall(near.recv(size))
                near.sendall(far.recv(size))
            with (
                own._server.wrap_socket(near, server_side=True) as near,
                own._client.wrap_socket(far) as far,
                suppress(OSError),
            ):
                for source, target in [(near, far), (far, near)] * 2:
                    target.sendall(source.recv(999))
        return accepted.exception()

    relayed = server.serve(relay)
    if has_the_key:
        dial(server.address, tls, HELLO, PATIENCE_S)[0].close()
        assert relayed.result() is None
    else:
        assert "intercepts TLS" in str(server.failure(tls))
        assert "intercepts TLS" in str(relayed.result())


def feed(data, credentials=PLAIN, answer=never):
    """Run an acceptor on `data`, which arrives a byte at a time and then ends."""
    ours, theirs = socket.socketpair()
    with ours:
        fd = theirs.fileno()
        steps = accept(theirs, credentials, RankHello, answer)
        try:
            for byte in data:
                assert next(steps) is False
                ours.send(bytes([byte]))
            ours.shutdown(socket.SHUT_WR)
            sock, hello = drive(steps, fd)
        except HandshakeError:
            assert not os.path.exists(f"/proc/self/fd/{fd}")
            raise
        sock.close()
        return hello


@pytest.fixture
def proven(monkeypatch):
    """The bytes of a dialer up to its hello, valid while the acceptor's nonce is fixed."""
    monkeypatch.setattr(os, "urandom", bytes)
    proof = handshake.hmac.digest(TOKEN, b"dialer\0" + preamble() * 2 + VERSION, "sha256")
    return preamble() + VERSION + proof


def test_a_handshake_cut_at_any_byte_fails_and_a_replay_too(proven, monkeypatch):
    data = proven + framed(encode_plain((handshake._PYTHON, HELLO.wire)))
    assert feed(data, answer=welcome).wire == HELLO.wire
    for size in range(len(data)):
        with pytest.raises(HandshakeError) as caught:
            feed(data[:size])
        assert not caught.value.is_final
    monkeypatch.undo()
    with pytest.raises(HandshakeError, match="tokens differ"):
        feed(data)


def test_garbage_at_any_stage_is_a_handshake_error(proven, tls):
    noise = random.Random(0).randbytes
    for size in range(1, 100):
        for credentials, data in [
            (PLAIN, noise(size)),
            (PLAIN, preamble() + noise(size)),
            (PLAIN, preamble() + VERSION + noise(size)),
            (tls, preamble(use_tls=True) + VERSION + noise(size)),
            (PLAIN, proven + framed(noise(size))),
        ]:
            with pytest.raises(HandshakeError):
                feed(data, credentials)
    for value in (
        [],
        {},
        None,
        (handshake._PYTHON, HELLO.wire[:-1]),
        (handshake._PYTHON, Accepted(1, "").wire),
    ):
        with pytest.raises(HandshakeError, match="malformed"):
            feed(proven + framed(encode_plain(value)))
    with pytest.raises(HandshakeError, match="exceeds the limit"):
        feed(proven + struct.pack("<I", 65537))


@pytest.mark.parametrize("turns", [0, 1])
def test_closing_the_generator_closes_the_socket(credentials, turns):
    ours, theirs = socket.socketpair()
    with ours:
        fd = theirs.fileno()
        ours.send(preamble(use_tls=credentials.use_tls))
        steps = accept(theirs, credentials, RankHello, never)
        for _ in range(turns):
            next(steps)
        steps.close()
        assert not os.path.exists(f"/proc/self/fd/{fd}")
