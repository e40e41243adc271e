"""The journal's format, in Redis's protocol.

A table is the hash raylite:<cluster name>:<table>, and its values are plain-encoded. The hash
raylite:<cluster name>:_journal describes the journal itself, and holds the format's version. In
Redis that hash also has the epoch of the head that may write, and a mark while that head refills
the tables.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

VERSION = 1
_COUNT = re.compile(rb"\*(\d{1,2})\r\n")
_LENGTH = re.compile(rb"\$(\d{1,18})\r\n")


def pack(*words: bytes) -> bytes:
    return b"*%d\r\n%b" % (len(words), b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words))


def unpack(data: bytes) -> Iterator[tuple[list[bytes], int]]:
    """Yield each command and where it ends, up to the first that is incomplete or malformed.

    hiredis is not for damaged files: it makes room for as many items as a count announces.
    """
    at = 0
    while count := _COUNT.match(data, at):
        words, at = [], count.end()
        for _ in range(int(count[1])):
            if (length := _LENGTH.match(data, at)) is None:
                return
            end = length.end() + int(length[1])
            if not data.startswith(b"\r\n", end):
                return
            words.append(data[length.end() : end])
            at = end + 2
        yield words, at


def check_version(stored: bytes, place: str) -> None:
    if stored != b"%d" % VERSION:
        raise OSError(
            f"The journal in {place} has format {stored[:20].decode(errors='replace')}, and this "
            f"raylite reads format {VERSION}. Upgrade raylite, or remove the journal to start an "
            "empty cluster."
        )


class Keys:
    """The keys of one cluster, and the commands that change them."""

    def __init__(self, name: str) -> None:
        self.prefix = f"raylite:{name}:".encode(errors="surrogateescape")
        self.meta = self.prefix + b"_journal"
        self.set_version = pack(b"HSET", self.meta, b"version", b"%d" % VERSION)

    def table(self, key: bytes) -> str | None:
        """None for a key that is no table of this cluster, such as one of "<name>:other"."""
        rest = key[len(self.prefix) :]
        if not key.startswith(self.prefix) or key == self.meta or b":" in rest:
            return None
        return rest.decode(errors="replace")

    def key(self, table: str) -> bytes:
        return self.prefix + table.encode()

    def command(self, entry: tuple[str, bytes], data: bytes | None) -> bytes:
        key = self.key(entry[0])
        if data is None:
            return pack(b"HDEL", key, entry[1])
        return pack(b"HSET", key, entry[1], data)
