"""The journal in a Redis or Valkey server, which is as durable as that server's own settings.

A head takes the journal by storing a greater epoch in the journal's own hash. Each batch is a
transaction that runs only if that hash is untouched since the head last saw its own epoch there. So
a head that has been replaced writes nothing. Each new connection stores the epoch again, which also
aborts any abandoned batch that arrives late over the old connection.

Behind a new connection may be a server that has lost writes. The head compares the server's tables
with its own copy, and sends the difference. Redis holds a whole transaction or reply in memory,
beside the data, so both the reading and the refilling go in small parts.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from raylite._base.addresses import format_address
from raylite._daemon.head.journal import Changes, Records, StoreError, TakenOverError
from raylite._daemon.head.redis_connection import RedisConnection, RefusedError, checked
from raylite._daemon.head.resp import Keys, check_version, pack

_PART_BYTES = 256 << 10
_LONGEST_PAGE = 1000
_CHECK_URL = (
    "Check that the server runs, and the URL given to --redis: its password (or "
    "RAYLITE_REDIS_PASSWORD), rediss:// for TLS, ?ssl_ca_certs=FILE for a private certificate "
    "authority, and &ssl_certfile=FILE&ssl_keyfile=FILE if it asks for a client's certificate."
)
_USE_PRIMARY = "Give --redis the address of the primary, or promote this server."
_USE_NO_CLUSTER = (
    "A transaction cannot span its slots. Use a server with cluster-enabled no, or --state-dir."
)
_REMEDIES = {
    "OOM": "Raise its maxmemory, or delete other keys.",
    "MISCONF": "Make room on its disk, or see its log for why it cannot save.",
    "NOREPLICAS": "Start its replicas, or lower its min-replicas-to-write.",
    "NOPERM": "Let this user run that command, on the keys raylite:*.",
    **dict.fromkeys(("READONLY", "MASTERDOWN"), _USE_PRIMARY),
    **dict.fromkeys(("CLUSTERDOWN", "CROSSSLOT", "MOVED"), _USE_NO_CLUSTER),
}


class RedisBackend:
    remedy = "Start that server again, or mend the way to it."

    def __init__(self, url: str, name: str) -> None:
        self._keys = Keys(name)
        self._redis = RedisConnection(url)
        self.place = f"Redis at {format_address(*self._redis.address)}"
        self._epoch = 0
        self._tables: set[str] = set()  # The tables that may have a key in Redis.
        self._key_count = 0  # How many tables had a key after the last transaction.
        self._is_in_step = False  # The server has all that was stored, and nothing else.

    def peek(self, table: str) -> Records:
        """Read a table, without taking the journal from the head that has it."""
        with self._opening():
            self._connect()
        self._check_header()
        with self._opening():
            return dict(self._scan(table))

    def load(self) -> Records:
        """Take the journal and read it. Call `peek` first, which opens the connection."""
        with self._opening():
            # The epoch is at least the time, so the later head wins even if the server was emptied
            # between the two heads.
            self._epoch = max(self._watch() + 1, time.time_ns() // 1000)
            self._claim()
            records = {entry: data for table in self._tables for entry, data in self._scan(table)}
            self._transact({})
        self._is_in_step = True
        return records

    def write(self, records: Records, changes: Changes) -> None:
        try:
            if self._is_in_step:
                self._transact(changes)
            else:
                self._catch_up(records, changes)
        except RefusedError as error:
            # A full server has run none of the batch, so it is still in step. Comparing all tables
            # again would only add to its load.
            self._is_in_step &= error.code == "OOM"
            raise StoreError(str(error), _REMEDIES.get(error.code, "See its log.")) from None
        except BaseException:
            self._is_in_step = False
            raise

    def has_garbage(self, records: Records) -> bool:
        return False

    def purge(self, records: Records) -> None:
        pass

    def close(self) -> None:
        self._redis.close()

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = _REMEDIES.get(getattr(error, "code", ""), getattr(error, "remedy", _CHECK_URL))
            cause = error.strerror or error
            raise OSError(f"Cannot open the journal in {self.place}: {cause}. {remedy}") from None

    def _connect(self) -> None:
        self._redis.open()
        (info,) = self._redis.exchange(pack(b"INFO"))
        if isinstance(info, bytes):  # The user may lack the right to run INFO.
            _check_server(dict(re.findall(r"(\w+):(\S*)", info.decode(errors="replace"))))
        if self._redis.db:
            self._redis.ask(pack(b"SELECT", b"%d" % self._redis.db))

    def _check_header(self) -> None:
        with self._opening():
            fields = pack(b"HMGET", self._keys.meta, b"version", b"refilling")
            ((version, is_refilling),) = self._redis.ask(fields)
        if version is not None:
            check_version(version, self.place)
        if is_refilling:
            raise OSError(
                f"The journal in {self.place} is incomplete: that server lost data, and the head "
                "has not finished filling it again. If that head has ended, restore a backup, or "
                f"delete the keys {self._keys.prefix.decode(errors='replace')}* to start an empty "
                "cluster."
            )

    def _watch(self) -> int:
        """Return the stored epoch. The next transaction runs only if the epoch is unchanged."""
        return _epoch_of(self._redis.ask(*self._watching())[-1])

    def _watching(self) -> list[bytes]:
        return [pack(b"WATCH", self._keys.meta), pack(b"HGET", self._keys.meta, b"epoch")]

    def _claim(self) -> None:
        """Store this head's epoch, and then find the tables, which no other head can now change."""
        self._tables, self._key_count = set(), 0
        epoch = pack(b"HSET", self._keys.meta, b"epoch", b"%d" % self._epoch)
        self._transact({}, self._keys.set_version, epoch)
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", self._keys.prefix) + b"*"
        cursor = None
        while cursor != b"0":
            ((cursor, keys),) = self._redis.ask(
                pack(b"SCAN", cursor or b"0", b"MATCH", pattern, b"COUNT", b"1000")
            )
            self._tables.update(table for key in keys if (table := self._keys.table(key)))
        self._key_count = len(self._tables)

    def _scan(self, table: str) -> Iterator[tuple[tuple[str, bytes], bytes]]:
        key, cursor, count = self._keys.key(table), None, 1
        while cursor != b"0":
            ((cursor, words),) = self._redis.ask(
                pack(b"HSCAN", key, cursor or b"0", b"COUNT", b"%d" % count)
            )
            for field, data in zip(words[::2], words[1::2], strict=True):
                yield (table, field), data
            is_small = sum(map(len, words)) < _PART_BYTES
            count = min(2 * count, _LONGEST_PAGE) if is_small else max(count // 2, 1)

    def _catch_up(self, records: Records, changes: Changes) -> None:
        self._connect()
        self._check_epoch(self._watch())
        self._claim()
        repairs: Changes = dict(records)
        for table in self._tables:
            for entry, data in self._scan(table):
                if data == records.get(entry):
                    repairs.pop(entry, None)
                else:
                    repairs[entry] = records.get(entry)
        # No head may load the tables while the mark "refilling" is set.
        mark = pack(b"HSET", self._keys.meta, b"refilling", b"1")
        unmark = pack(b"HDEL", self._keys.meta, b"refilling")
        if repairs.keys() - changes.keys():  # Otherwise, the batch that failed has arrived.
            part: Changes = {}
            size_bytes = 0
            for entry, repair in sorted(repairs.items(), key=lambda item: item[1] is not None):
                part[entry] = repair
                size_bytes += len(self._keys.command(entry, repair))
                if size_bytes >= _PART_BYTES:
                    self._transact(part, mark)
                    part, size_bytes = {}, 0
            self._transact(part, unmark)
        self._transact(changes, unmark)
        self._is_in_step = True

    def _transact(self, changes: Changes, *more: bytes) -> None:
        tables = self._tables | {table for table, _ in changes}
        # An evicted or deleted table shows as a key fewer than the last transaction left. EXISTS
        # needs at least one key, and no table is named "".
        count_keys = pack(b"EXISTS", *map(self._keys.key, ("", *tables)))
        commands = [count_keys, *(self._keys.command(*item) for item in changes.items()), *more]
        replies = self._redis.exchange(
            pack(b"MULTI"), *commands, count_keys, pack(b"EXEC"), *self._watching()
        )
        epoch = _epoch_of(checked(replies[-2:])[1])
        self._check_epoch(epoch)
        self._is_in_step &= epoch == self._epoch
        results = checked(replies)[-3]
        if not results or checked(results)[0] != self._key_count or epoch != self._epoch:
            raise StoreError(
                "its keys were removed or changed by someone else",
                "The head writes them again. Find out what changed them.",
            )
        self._tables, self._key_count = tables, results[-1]

    def _check_epoch(self, stored: int) -> None:
        if stored > self._epoch:
            raise TakenOverError(
                f"another head has taken over its journal in {self.place}. Use that head, or give "
                "each a database of its own, as in --redis redis://HOST:PORT/1"
            )


def _epoch_of(stored: bytes | None) -> int:
    return int(stored) if stored and stored.isdigit() else 0


def _check_server(info: dict[str, str]) -> None:
    if info.get("cluster_enabled") == "1":
        raise StoreError("it is part of a Redis Cluster", _USE_NO_CLUSTER)
    if info.get("role") == "slave":
        raise StoreError("it is a replica", _USE_PRIMARY)
    policy = info.get("maxmemory_policy", "")
    if policy.startswith("allkeys-") and info.get("maxmemory") != "0":
        raise StoreError(
            f"its maxmemory-policy, {policy}, lets it evict the journal's keys",
            "Set that to noeviction, or to a volatile- policy.",
        )
