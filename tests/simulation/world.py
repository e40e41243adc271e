"""Virtual time, the links between nodes, and the journal's disk."""

import heapq
import random
import zlib
from collections import deque

from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain
from raylite._daemon.head.journal import Journal
from simulation.ledger import Ledger


class World:
    def __init__(self, seed, log=None):
        self.random = random.Random(seed)
        self.now = 0.0
        self.digest = 0  # Of every message and its time.
        self.nodes = {}  # By key, the dead ones too.
        self.head = None  # The latest, which may be dead.
        self.disk = {}
        self.disk_full_until = -1.0
        self.ledger = Ledger(self)
        self.latency_s = self.random.choice((0.0002, 0.002, 0.01))
        self.stall_chance = self.random.choice((0, 0.01, 0.05))
        self._log = log
        self._events = []
        self._event_count = 0
        self._links = {}

    def later(self, delay_s, callback, *arguments, on=None):
        """An event `on` a node waits while that is paused, and is dropped if it has ended."""
        self._at(self.now + delay_s, on, callback, arguments)

    def delay(self, mean_s):
        return self.random.expovariate(1 / mean_s)

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, *words):
        if self._log is not None:
            self._log(f"{self.now:8.4f} {' '.join(map(_show, words))}")

    def run_for(self, duration_s):
        end = self.now + duration_s
        while self._events and self._events[0][0] <= end:
            self.now, _, node, callback, arguments = heapq.heappop(self._events)
            if node is None:
                callback(*arguments)
            elif node.is_up and node.paused_until > self.now:
                self._at(node.paused_until, node, callback, arguments)
            elif node.is_up:
                callback(*arguments)
                node.wake(callback)
        self.now = end

    def running(self):
        return [node for node in self.nodes.values() if node.is_up]

    def can_talk(self, one, other):
        if max(one.cut_until, other.cut_until, one.paused_until, other.paused_until) > self.now:
            return False
        # It is always the node that dials the head.
        return (one.head is None and other.head is None) or one.head_key == other.head_key

    def send(self, source, key, messages):
        payload = encode_plain(messages)
        self.digest = zlib.crc32(b"%f %d %b" % (self.now, key, payload), self.digest)
        if key in self.nodes:
            link = self._links.setdefault((source.key, key), deque())
            delay_s = self.delay(0.1 if self.chance(self.stall_chance) else self.latency_s)
            link.append((self.now + delay_s, payload))
            if len(link) == 1:
                self.later(delay_s, self._deliver, source, self.nodes[key], link)

    def _deliver(self, source, target, link):
        if not target.is_up or target.refuses(source) or (not source.is_up and self.chance(0.5)):
            link.clear()
        elif not self.can_talk(source, target):
            self.later(0.05, self._deliver, source, target, link)
        else:
            messages = decode_plain(link.popleft()[1])
            if link:
                self.later(max(link[0][0] - self.now, 0), self._deliver, source, target, link)
            if self._log is not None:
                for message in messages:
                    self.note(source, "->", target, message)
            target.bus.check(messages)
            target.bus.receive(source.key, messages)
            target.wake()

    def _at(self, time, node, callback, arguments):
        self._event_count += 1
        heapq.heappush(self._events, (time, self._event_count, node, callback, arguments))


class SlowJournal(Journal):
    """Commits in batches, after a delay or an outage. A head that crashes loses the open batch."""

    def __init__(self, world, node):
        super().__init__()
        self._world = world
        self._node = node
        self._changes = {}
        self._waiters = []
        entries = list(world.disk.items())
        world.random.shuffle(entries)
        for (table, key), data in entries:
            self.tables.setdefault(table, {})[key] = decode_plain(data)

    def set(self, table, key, value):
        self._change((table, key), encode_plain(value))

    def delete(self, table, key):
        self._change((table, key), None)

    def after_commit(self, callback):
        if self._changes:
            self._waiters.append(callback)
        else:
            callback()

    def stored(self, table):
        rows = self._world.disk.items()
        return {key: decode_plain(data) for (name, key), data in rows if name == table}

    def _change(self, entry, data):
        if not self._changes:
            self._world.later(self._world.delay(0.005), self._commit, on=self._node)
        self._changes[entry] = data

    def _commit(self):
        if self._world.now < self._world.disk_full_until:
            self.outage = "The disk is full."
            self._world.later(0.05, self._commit, on=self._node)
            return
        self.outage = None
        self.commit_count += 1
        changes, waiters, self._changes, self._waiters = self._changes, self._waiters, {}, []
        for (table, key), data in changes.items():
            if data is None:
                self._world.disk.pop((table, key), None)
                continue
            self._world.disk[table, key] = data
            if table == "nodes" and (row := decode_plain(data))["reason"] is not None:
                self._world.nodes[int(key)].declared_dead(row["reason"], row["successor"])
        for callback in waiters:
            callback()


def _show(item):
    """Ids appear as node.process.serial."""
    if isinstance(item, bytes) and len(item) == 16:
        parts = item[:4], item[4:8], item[8:]
        return ".".join(str(int.from_bytes(part, "little")) for part in parts)
    if isinstance(item, bytes):
        return "".join(chr(byte) for byte in item[:160] if 32 <= byte < 127).join("''")
    if isinstance(item, list | tuple):
        return f"({' '.join(map(_show, item))})"
    return str(item)[:200]
