"""A blocking connection to a Redis or Valkey server, made from the URL given to --redis."""

from __future__ import annotations

import os
import re
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from raylite._daemon.head.resp import pack

# These timeouts limit silence, not whole transfers.
_CONNECT_S = 5.0
_ANSWER_S = 30.0
_CHUNK_BYTES = 64 << 10
_TLS_FILES = "ssl_ca_certs", "ssl_certfile", "ssl_keyfile"  # The names that redis-py gives them.


class RefusedError(OSError):
    """The server answered with an error. `code` is its first word, such as "OOM"."""

    def __init__(self, reply: Exception) -> None:
        super().__init__(f"it answered {str(reply)!r}")
        self.code = str(reply).partition(" ")[0]


class RedisConnection:
    def __init__(self, url: str) -> None:
        self._sock: socket.socket | None = None
        try:
            self._parse(url)
        except ValueError:
            # The message shows no part of the URL: in a malformed URL, any part may be the
            # password.
            raise OSError(
                "The Redis URL is malformed. Write redis://[user:password@]host[:port][/db], or "
                "for TLS rediss://..., which may end in ?ssl_ca_certs=FILE&ssl_certfile=FILE&"
                "ssl_keyfile=FILE. Percent-encode punctuation in the password, or put it in "
                "RAYLITE_REDIS_PASSWORD."
            ) from None

    def open(self) -> None:
        """Connect afresh, and log in. The caller selects `db`."""
        import hiredis

        self.close()
        self._reader = hiredis.Reader()
        self._sock = socket.create_connection(self.address, _CONNECT_S)
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._use_tls:
            self._sock = self._encrypt(self._sock)
        if self._login:
            try:
                self.ask(pack(b"AUTH", *self._login))
            except RefusedError:  # The server's own words may quote the password.
                raise OSError("it rejected the user or the password") from None
        if self.ask(pack(b"UNWATCH")) != [b"OK"]:
            raise OSError("it does not answer like Redis")
        self._sock.settimeout(_ANSWER_S)

    def ask(self, *commands: bytes) -> list[Any]:
        """Return the replies, or raise the first that is an error."""
        return checked(self.exchange(*commands))

    def exchange(self, *commands: bytes) -> list[Any]:
        import hiredis

        assert self._sock is not None
        data = memoryview(b"".join(commands))
        for start in range(0, len(data), _CHUNK_BYTES):
            self._sock.sendall(data[start : start + _CHUNK_BYTES])
        replies: list[Any] = []
        while len(replies) < len(commands):
            try:
                reply = self._reader.gets()
            except hiredis.ProtocolError:
                raise OSError("it does not answer like Redis") from None
            if reply is not False:
                replies.append(reply)
            elif chunk := self._sock.recv(_CHUNK_BYTES):
                self._reader.feed(chunk)
            else:
                checked(replies)
                raise OSError("it closed the connection")
        return replies

    def close(self) -> None:
        if self._sock is not None:
            with suppress(OSError):
                self._sock.close()
            self._sock = None

    def _parse(self, url: str) -> None:
        parts = urlsplit(url)
        self._use_tls = parts.scheme == "rediss"
        db = re.fullmatch(r"/?|/([0-9]+)", parts.path)
        if not (parts.scheme in ("redis", "rediss") and parts.hostname and db) or parts.fragment:
            raise ValueError
        self._files: dict[str, str] = {}
        for field in parts.query.split("&") if parts.query else ():
            name, _, path = field.partition("=")
            if not (self._use_tls and name in _TLS_FILES and path) or name in self._files:
                raise ValueError
            self._files[name] = unquote(path)
        if "ssl_keyfile" in self._files and "ssl_certfile" not in self._files:
            raise ValueError
        parts.hostname.encode("idna")
        self.address = parts.hostname, 6379 if parts.port is None else parts.port
        self.db = int(db[1] or 0)
        user, password = (unquote_to_bytes(part or "") for part in (parts.username, parts.password))
        password = password or os.environb.get(b"RAYLITE_REDIS_PASSWORD", b"")
        # A lone word before the @ is the password, as for redis-cli.
        self._login = [word for word in (user, password) if word]

    def _encrypt(self, sock: socket.socket) -> socket.socket:
        import ssl

        authority, certificate, key = map(self._files.get, _TLS_FILES)
        try:
            context = ssl.create_default_context(cafile=authority)
        except OSError as error:
            raise OSError(f"cannot load {authority} ({error.strerror})") from None
        if certificate is not None:
            try:
                context.load_cert_chain(certificate, key, "")  # With None, OpenSSL would prompt.
            except OSError as error:
                raise OSError(
                    f"cannot load the certificate in {certificate} with the key in "
                    f"{key or certificate}, which must have no passphrase ({error.strerror})"
                ) from None
        return context.wrap_socket(sock, server_hostname=self.address[0])


def checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise RefusedError(reply)
    return replies
