"""The journal in a Redis or Valkey server, which is as durable as that server's own settings.

Each batch is a transaction that watches the journal's own hash. A rewrite touches that hash, so a
batch that was given up on, and arrives late over the old connection, cannot undo it.
"""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from raylite._cluster.addresses import format_address
from raylite._cluster.resp import Keys, check_version, pack

if TYPE_CHECKING:
    from raylite._cluster.journal import Changes, Records

# These limit silence, not whole transfers. Callbacks wait only for an append.
_APPEND_S = 1.0
_CONNECT_S = 5.0
_BULK_S = 30.0
_CHUNK_BYTES = 64 << 10


class RedisBackend:
    def __init__(self, url: str, name: str) -> None:
        self._keys = Keys(name)
        self._sock: socket.socket | None = None
        try:
            self._parse(url)
        except ValueError:
            # No part of it is shown: in a malformed URL, any part may be the password.
            raise OSError(
                "The Redis URL is malformed. Write redis://[user:password@]host[:port][/db], or "
                "for TLS rediss://..., which may end in ?ssl_ca_certs=FILE. Percent-encode "
                "punctuation in the password, or put it in RAYLITE_REDIS_PASSWORD."
            ) from None
        self.place = f"Redis at {format_address(*self._address)}"

    def load(self) -> Records:
        with self._opening():
            keys = self._connect()
            (version,) = self._ask([pack(b"HGET", self._keys.meta, b"version")])
        if version is not None:
            check_version(version, self.place)
        with self._opening():
            # The write also shows at once whether this is a read-only replica.
            hashes = self._transact([self._keys.set_version, *(pack(b"HGETALL", k) for k in keys)])
        return {
            (table, field): data
            for table, words in zip(keys.values(), hashes[1:], strict=True)
            for field, data in zip(words[::2], words[1::2], strict=True)
        }

    def append(self, changes: Changes) -> None:
        assert self._sock is not None
        self._sock.settimeout(_APPEND_S)
        self._transact([self._keys.command(*item) for item in changes.items()])

    def compact(self, records: Records) -> None:
        pass

    def rewrite(self, records: Records) -> None:
        commands = [pack(b"DEL", self._keys.meta, *self._connect()), self._keys.set_version]
        self._transact(commands + [self._keys.command(*item) for item in records.items()])

    def close(self) -> None:
        if self._sock is not None:
            with suppress(OSError):
                self._sock.close()
            self._sock = None

    def _parse(self, url: str) -> None:
        parts = urlsplit(url)
        self._use_tls = parts.scheme == "rediss"
        db = re.fullmatch(r"/?|/([0-9]+)", parts.path)
        query = re.fullmatch(r"|ssl_ca_certs=([^&]+)" if self._use_tls else "", parts.query)
        is_redis = parts.scheme in ("redis", "rediss")
        if not (is_redis and parts.hostname and db and query) or parts.fragment:
            raise ValueError
        parts.hostname.encode("idna")
        self._address = parts.hostname, 6379 if parts.port is None else parts.port
        self._db = int(db[1] or 0)
        self._ca_file = unquote(query[1]) if parts.query else None
        user, password = (unquote_to_bytes(part or "") for part in (parts.username, parts.password))
        password = password or os.environb.get(b"RAYLITE_REDIS_PASSWORD", b"")
        # A lone word before the @ is the password, as for redis-cli.
        self._login = [word for word in (user, password) if word]

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"Cannot open the journal in {self.place}: {error.strerror or error}. Check that "
                "the server runs, and the URL given to --redis: its password (or "
                "RAYLITE_REDIS_PASSWORD), rediss:// for TLS, and ?ssl_ca_certs=FILE for a private "
                "certificate authority."
            ) from None

    def _connect(self) -> dict[bytes, str]:
        """Connect afresh, and return the server's tables by their keys."""
        import hiredis

        self.close()
        self._reader = hiredis.Reader()
        self._sock = socket.create_connection(self._address, _CONNECT_S)
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._use_tls:
            import ssl

            try:
                context = ssl.create_default_context(cafile=self._ca_file)
            except OSError as error:
                raise OSError(f"cannot load {self._ca_file} ({error.strerror})") from None
            self._sock = context.wrap_socket(self._sock, server_hostname=self._address[0])
        if self._login:
            try:
                self._ask([pack(b"AUTH", *self._login)])
            except _RefusedError:  # The server's own words may quote the password.
                raise OSError("it rejected the user or the password") from None
        select = [pack(b"SELECT", b"%d" % self._db)] if self._db else []
        if self._ask([*select, pack(b"WATCH", self._keys.meta)])[-1] != b"OK":
            raise OSError("it does not answer like Redis")
        self._sock.settimeout(_BULK_S)

        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", self._keys.prefix) + b"*"
        tables: dict[bytes, str] = {}
        cursor = b"0"
        while True:
            ((cursor, keys),) = self._ask(
                [pack(b"SCAN", cursor, b"MATCH", pattern, b"COUNT", b"1000")]
            )
            tables.update((key, table) for key in keys if (table := self._keys.table(key)))
            if cursor == b"0":
                return tables

    def _transact(self, commands: list[bytes]) -> list[Any]:
        watch, exists = (pack(verb, self._keys.meta) for verb in (b"WATCH", b"EXISTS"))
        replies = self._ask([pack(b"MULTI"), *commands, pack(b"EXEC"), watch, exists])
        if replies[-3] is None or not replies[-1]:
            raise OSError("its keys were removed or changed by someone else")
        return _checked(replies[-3])

    def _ask(self, commands: list[bytes]) -> list[Any]:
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
                _checked(replies)
                raise OSError("it closed the connection")
        return _checked(replies)


class _RefusedError(OSError):
    """The server answered with an error."""


def _checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise _RefusedError(f"it answered {str(reply)!r}")
    return replies
