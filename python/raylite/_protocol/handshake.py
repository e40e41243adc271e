"""The start of every TCP link: both sides prove the cluster's token before anything is parsed.

    both      preamble: magic, protocol version, TLS flag, nonce
    both      raylite's version, in 32 bytes, unless the other side speaks protocol 1
    both      TLS 1.3, unless both have turned it off
    dialer    HMAC-SHA256 of its role, both preambles, the version and the binding
    acceptor  the same for its own role, or a denial of that size
    dialer    a length, then its Python version and its hello (greetings.py)
    acceptor  the same with its reply

The binding is the SHA-256 of the acceptor's certificate. No authority vouches for that
certificate, but whoever stands in the middle must show another one, and then the proofs fail.
Without TLS the proofs keep strangers out, and do not protect what follows from the network.

Nothing is negotiated. Each side acts on its own TLS setting, and reads the other's flag only to
report a mismatch, so no peer or relay can downgrade a link to plain text. Loopback is no exception,
since a tunnel or a relay may carry such a link onward.

The first two steps must never change, so that any two versions can name each other. Reads are
exact: whatever follows the handshake stays in the socket.
"""

from __future__ import annotations

import errno
import hashlib
import hmac
import os
import select
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from raylite._base.addresses import format_address
from raylite._base.version import __version__
from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain
from raylite._core.wire.channel import PROTOCOL_VERSION
from raylite._core.wire.cursor import MalformedError
from raylite._core.wire.messages import Message, parse
from raylite._protocol.greetings import Accepted, HelloReply, Refused

_T = TypeVar("_T")
_Steps = Generator[bool, None, _T]  # Yields True to wait until writable, False until readable.
_Hello = TypeVar("_Hello", bound=Message)

_MAGIC = b"raylite\n"  # The newline makes Redis and HTTP servers answer, rather than wait.
_PREAMBLE = struct.Struct("<8sI?3x32s")
_VERSION = struct.Struct("32s")
_LENGTH = struct.Struct("<I")
_DENIAL = bytes(32)
_MAX_MESSAGE_BYTES = 64 << 10
_RAY_CLIENT_PORT = 10001
_PYTHON = "{}.{}".format(*sys.version_info)
_SAME_RAYLITE = "Install the same raylite on both."
_OPT_OUT = (
    "Or, on a network that you trust, give every node --no-tls, and set RAYLITE_TLS=0 for programs "
    "and commands on machines with no node."
)


class HandshakeError(ConnectionError):
    """`is_final` says that retrying is useless. `refusal` is the acceptor's, if it sent one."""

    def __init__(
        self, sides: str, cause: str, remedy: str, is_final: bool, refusal: Refused | None = None
    ) -> None:
        super().__init__(f"{sides}: {cause}. {remedy}".rstrip())
        self.cause = cause
        self.is_final = is_final
        self.refusal = refusal


class NotRayliteError(HandshakeError):
    """The other side is another program. Any other final error means that raylite answered."""


class Credentials:
    """A node's token and TLS contexts. A node that only dials needs no certificate."""

    def __init__(self, token: bytes, use_tls: bool, is_acceptor: bool = False) -> None:
        self.token = token
        self.use_tls = use_tls
        if not use_tls:
            return
        try:
            import ssl
        except ImportError as error:
            raise OSError(
                f"Links between nodes are encrypted, but {sys.executable} has no ssl module "
                f"({error}). Use a Python that has it. {_OPT_OUT}"
            ) from None
        self._client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._client.minimum_version = ssl.TLSVersion.TLSv1_3
        self._client.check_hostname = False
        self._client.verify_mode = ssl.CERT_NONE
        if is_acceptor:
            from raylite._protocol.certificates import load_new_certificate

            self._server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._server.minimum_version = ssl.TLSVersion.TLSv1_3
            self._server.num_tickets = 0
            self._certificate = load_new_certificate(self._server)


def dial(
    address: tuple[str, int], credentials: Credentials, hello: Message, timeout_s: float
) -> tuple[socket.socket, Accepted]:
    """Connect and shake hands within `timeout_s`. Return a blocking socket and the answer."""
    deadline = time.monotonic() + timeout_s
    peer = format_address(*address)
    exchange = _Exchange(_connect(address, deadline), credentials, peer)
    steps = exchange.run(exchange.as_dialer(hello))
    try:
        while True:
            wants_write = next(steps)
            poller = select.poll()
            poller.register(exchange.sock, select.POLLOUT if wants_write else select.POLLIN)
            left_s = deadline - time.monotonic()
            if left_s <= 0 or not poller.poll(left_s * 1000):
                raise _failure(
                    TimeoutError,
                    exchange.sides(),
                    f"the port is open, but the handshake did not end within {timeout_s:g} s",
                    "Check that it is raylite's port, and that the node there is not paused or "
                    "overloaded. If the network drops large packets, check the MTU.",
                )
    except StopIteration as end:
        exchange.sock.setblocking(True)
        return exchange.sock, end.value[1]
    finally:
        steps.close()


def accept(
    sock: socket.socket,
    credentials: Credentials,
    kind: type[_Hello],
    reply_to: Callable[[_Hello], HelloReply],
) -> Generator[bool, None, tuple[socket.socket, _Hello]]:
    """Shake hands without blocking, and return the socket to use from then on and the hello.

    The generator yields True to wait until the descriptor is writable and False until it is
    readable; the descriptor's number stays the same under TLS. Any other end than a return closes
    the socket.
    """
    try:
        peer = format_address(*sock.getpeername()[:2])
    except (OSError, TypeError):
        peer = "an unknown address"
    exchange = _Exchange(sock, credentials, peer)
    steps = exchange.run(exchange.as_acceptor(kind, reply_to))
    next(steps)  # A generator that has not started would not clean up when closed.
    return steps


class _Exchange:
    """One side of one handshake."""

    def __init__(self, sock: socket.socket, credentials: Credentials, peer: str) -> None:
        self.sock = sock
        self._credentials = credentials
        self._peer = peer
        self._transcript = b""
        self._wants_read: tuple[type[OSError], ...] = ()
        self._wants_write: tuple[type[OSError], ...] = ()

    def sides(self) -> str:
        return _sides(self._peer)

    def run(self, role: _Steps[_T]) -> _Steps[tuple[socket.socket, _T]]:
        try:
            yield True
            self.sock.setblocking(False)
            if self.sock.family != socket.AF_UNIX:
                self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            message = yield from role
        except BaseException as error:
            self.sock.close()
            if isinstance(error, OSError) and not isinstance(error, HandshakeError):
                raise self._cut_short(error.strerror or str(error)) from error
            raise
        return self.sock, message

    def as_dialer(self, hello: Message) -> _Steps[Accepted]:
        yield from self._open(is_dialer=True)
        yield from self._send(self._proof(b"dialer"))
        proof = yield from self._receive(len(_DENIAL))
        if not hmac.compare_digest(proof, self._proof(b"acceptor")):
            raise self._wrong_token()
        yield from self._send_message(hello)
        python, reply = yield from self._receive_message(HelloReply)
        self._check_python(python)
        return self._accepted(reply, "it refused")

    def as_acceptor(
        self, kind: type[_Hello], reply_to: Callable[[_Hello], HelloReply]
    ) -> _Steps[_Hello]:
        yield from self._open(is_dialer=False)
        proof = yield from self._receive(len(_DENIAL))
        if not hmac.compare_digest(proof, self._proof(b"dialer")):
            yield from self._send(_DENIAL)
            raise self._wrong_token()
        yield from self._send(self._proof(b"acceptor"))
        python, hello = yield from self._receive_message(kind)
        reply = reply_to(hello)
        yield from self._send_message(reply)
        self._check_python(python)
        self._accepted(reply, "it was refused")
        return hello

    def _open(self, is_dialer: bool) -> _Steps[None]:
        """Swap preambles, start TLS, and note what the proofs must cover."""
        use_tls = self._credentials.use_tls
        ours = _PREAMBLE.pack(_MAGIC, PROTOCOL_VERSION, use_tls, os.urandom(32))
        yield from self._send(ours)
        theirs = yield from self._receive(_PREAMBLE.size, _MAGIC)
        _, protocol, their_tls, _ = _PREAMBLE.unpack(theirs)
        if protocol == 1:
            self._peer += " (an earlier raylite, protocol 1)"
            raise self._final("their protocols differ", _SAME_RAYLITE)
        yield from self._send(_VERSION.pack(__version__.encode()))
        packed = yield from self._receive(_VERSION.size)
        version = repr(packed.rstrip(b"\0"))[2:-1]  # Escaped, since a stranger may have sent it.
        self._peer += f" (raylite {version}, protocol {protocol})"
        if version != __version__:
            raise self._final("their versions of raylite differ", _SAME_RAYLITE)
        if protocol != PROTOCOL_VERSION:
            raise self._final("their protocols differ", _SAME_RAYLITE)
        if their_tls != use_tls:
            on, off = ("here", "there") if use_tls else ("there", "here")
            raise self._final(
                f"TLS is on {on} but not {off}",
                f"Leave out --no-tls and RAYLITE_TLS=0 {off}. {_OPT_OUT}",
            )
        self._transcript = (ours + theirs if is_dialer else theirs + ours) + packed
        if use_tls:
            certificate = yield from self._start_tls(is_dialer)
            self._transcript += hashlib.sha256(certificate).digest()

    def _start_tls(self, is_dialer: bool) -> _Steps[bytes]:
        """Return the acceptor's certificate, as this side knows it."""
        import ssl

        self._wants_read, self._wants_write = (ssl.SSLWantReadError,), (ssl.SSLWantWriteError,)
        context = self._credentials._client if is_dialer else self._credentials._server
        self.sock = sock = context.wrap_socket(
            self.sock, server_side=not is_dialer, do_handshake_on_connect=False
        )
        yield from self._retry(sock.do_handshake, False)
        if is_dialer:
            return sock.getpeercert(binary_form=True) or b""
        return self._credentials._certificate

    def _proof(self, role: bytes) -> bytes:
        return hmac.digest(self._credentials.token, role + b"\0" + self._transcript, "sha256")

    def _retry(self, call: Callable[[], _T], is_write: bool) -> _Steps[_T]:
        while True:
            try:
                return call()
            except BlockingIOError:
                wants_write = is_write
            except self._wants_read:
                wants_write = False
            except self._wants_write:
                wants_write = True
            yield wants_write

    def _send(self, data: bytes) -> _Steps[None]:
        while data:
            count = yield from self._retry(partial(self.sock.send, data), True)
            data = data[count:]

    def _receive(self, size: int, magic: bytes = b"") -> _Steps[bytes]:
        data = b""
        while len(data) < size:
            chunk = yield from self._retry(partial(self.sock.recv, size - len(data)), False)
            if not chunk:
                raise self._cut_short("the other side closed it")
            data += chunk
            if not magic.startswith(data[: len(magic)]):
                raise self._final(
                    "the other side is not raylite; it may be Redis, Ray or another program",
                    "Use the address that the head printed when it started.",
                    NotRayliteError,
                )
        return data

    def _send_message(self, message: Message) -> _Steps[None]:
        data = encode_plain((_PYTHON, message.wire))
        self._check_size(len(data))
        yield from self._send(_LENGTH.pack(len(data)) + data)

    def _receive_message(self, kind: type[_Hello]) -> _Steps[tuple[str, _Hello]]:
        """Return the other side's Python version and its message."""
        (size,) = _LENGTH.unpack((yield from self._receive(_LENGTH.size)))
        self._check_size(size)
        data = yield from self._receive(size)
        problem = ""
        try:
            match decode_plain(data):
                case (str(python), wire):
                    return python, parse(kind, wire)
        except MalformedError as error:
            problem = f"{error} "
        raise self._final("its greeting is malformed", f"{problem}{_SAME_RAYLITE}")

    def _check_size(self, size: int) -> None:
        if size > _MAX_MESSAGE_BYTES:
            cause = f"a greeting of {size} bytes exceeds the limit of {_MAX_MESSAGE_BYTES}"
            raise self._final(cause, _SAME_RAYLITE)

    def _check_python(self, theirs: str) -> None:
        if theirs != _PYTHON:
            raise self._final(
                f"Python is {_PYTHON} here and {theirs} there, and functions cannot travel "
                "between them",
                "Use one minor version everywhere; patch versions may differ.",
            )

    def _accepted(self, reply: HelloReply, verb: str) -> Accepted:
        if isinstance(reply, Refused):
            raise HandshakeError(self.sides(), f"{verb}, because {reply.text}", "", True, reply)
        assert isinstance(reply, Accepted)
        return reply

    def _wrong_token(self) -> HandshakeError:
        doubt = ", or something between them intercepts TLS" if self._credentials.use_tls else ""
        return self._final(
            f"their tokens differ{doubt}",
            "Copy the head's token file, and name it with --token-file or RAYLITE_TOKEN_FILE; or "
            "put its contents in RAYLITE_TOKEN.",
        )

    def _cut_short(self, cause: str) -> HandshakeError:
        return HandshakeError(
            self.sides(),
            f"the connection ended during the handshake ({cause})",
            "Check that the other side is raylite and is still running, and try again.",
            is_final=False,
        )

    def _final(
        self, cause: str, remedy: str, kind: type[HandshakeError] = HandshakeError
    ) -> HandshakeError:
        return kind(self.sides(), cause, remedy, is_final=True)


def cause_of(error: Exception) -> str:
    """Return why `dial` has failed, without the two sides' names and the remedy."""
    return getattr(error, "cause", None) or getattr(error, "strerror", None) or str(error)


def _failure(kind: type[OSError], sides: str, cause: str, remedy: str) -> OSError:
    error = kind(f"{sides}: {cause}. {remedy}")
    vars(error)["cause"] = cause
    return error


def _sides(peer: str) -> str:
    us = f"{socket.gethostname()} (raylite {__version__}, protocol {PROTOCOL_VERSION})"
    return f"This machine, {us}, cannot link with {peer}"


def _connect(address: tuple[str, int], deadline: float) -> socket.socket:
    sides = _sides(format_address(*address))
    try:
        found = _resolve(address, deadline)
    except (OSError, ValueError) as error:
        cause = f"the host is unknown ({cause_of(error)})"
        remedy = "Check its spelling, or give its IP address."
        raise _failure(socket.gaierror, sides, cause, remedy) from None
    errors: list[OSError] = []
    for index, (family, kind, protocol, _, target) in enumerate(found):
        sock = None
        try:
            sock = socket.socket(family, kind, protocol)
            # Share the time, so that a silent address leaves some for the name's other addresses.
            sock.settimeout(max((deadline - time.monotonic()) / (len(found) - index), 0.001))
            sock.connect(target)
            if sock.getsockname() == sock.getpeername():  # TCP lets a closed port dial itself.
                raise ConnectionRefusedError
            return sock
        except BaseException as error:
            if sock is not None:
                sock.close()
            if not isinstance(error, OSError):
                raise
            errors.append(error.with_traceback(None))
    if any(isinstance(error, ConnectionRefusedError) for error in errors):
        remedy = "Check the address, and that raylite runs there"
        if address[1] == _RAY_CLIENT_PORT:
            remedy = "raylite has no separate port for clients, so give the head's own"
        remedy += "; `raylite start --head` starts a head and prints its address."
        raise _failure(ConnectionRefusedError, sides, "nothing listens on that port", remedy)
    remedy = "Check the address, that the machine is up, and that no firewall blocks the port."
    if isinstance(errors[0], TimeoutError):
        raise _failure(TimeoutError, sides, "connecting timed out", remedy)
    if errors[0].errno in (errno.EMFILE, errno.ENFILE):
        raise errors[0]  # Keep the errno, from which the caller names the limit that was reached.
    raise _failure(OSError, sides, cause_of(errors[0]), remedy)


def _resolve(address: tuple[str, int], deadline: float) -> list[Any]:
    """The resolver takes no timeout, so a name is looked up on a thread that can be abandoned."""
    look_up = partial(socket.getaddrinfo, *address, type=socket.SOCK_STREAM)
    with suppress(socket.gaierror):
        return look_up(flags=socket.AI_NUMERICHOST)
    outcomes: list[list[Any] | Exception] = []

    def work() -> None:
        try:
            outcomes.append(look_up())
        except Exception as error:
            outcomes.append(error)

    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # A limit on processes has refused the thread.
        return look_up()
    thread.join(deadline - time.monotonic())
    outcome = outcomes[0] if outcomes else TimeoutError("the name server did not answer")
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
