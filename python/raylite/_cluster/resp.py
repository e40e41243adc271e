"""The journal's format, in Redis's protocol.

A table is the hash raylite:<cluster name>:<table>, and its values are plain-encoded. The hash
raylite:<cluster name>:_journal describes the journal itself, and holds the format's version.
"""

from __future__ import annotations

VERSION = 1


def pack(*words: bytes) -> bytes:
    return b"*%d\r\n%b" % (len(words), b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words))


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

    def command(self, entry: tuple[str, bytes], data: bytes | None) -> bytes:
        key = self.prefix + entry[0].encode()
        if data is None:
            return pack(b"HDEL", key, entry[1])
        return pack(b"HSET", key, entry[1], data)
