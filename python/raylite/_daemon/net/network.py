"""Ordered, exactly-once delivery of messages to every living node.

Frames are numbered, and kept until they are acknowledged, so they can be sent again by another way:
over a new connection, dialled by either side, or through the head when two nodes cannot reach each
other. A channel ends only when the head declares the other node dead.

A node that cannot keep up with the values that it gets withholds its acknowledgements. The sender
then makes its own clients wait, once too much is unacknowledged.

A connection that falls silent is passed over but left open. The connection may only be slow, and
the head takes a closed link as a sign of a node's death.

The head drops the frames that it cannot relay. Sending again on a timer would swamp a slow link, so
a sender asks instead: a *poll* has no payload, and the number of the last frame sent. The poll
travels behind the frames, so if they have not all come, the receiver answers with the poll's
*round*. Each resending begins a new round, which makes the answers to earlier polls void.
"""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from raylite._core.node.loop import Loop
from raylite._core.scheduler.records import Member
from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain
from raylite._core.wire.cursor import MalformedError
from raylite._daemon.net.connection import PAYLOAD_LIMIT_BYTES, Connection
from raylite._daemon.threads import Done
from raylite._protocol.messages import Fragment

TICK_S = 0.25
_PING_TICKS = 2
_SILENT_TICKS = 8  # After this much silence on a connection, frames take another way.
_DIAL_WAIT_TICKS = 3  # How long frames wait for a first direct connection.
_LONGEST_REDIAL_TICKS = 120
_PROVEN_TICKS = 20  # A connection that has brought bytes in this many ticks is known to work.
_DIALLING = float("inf")
_LAST_ROUND = (1 << 32) - 1
_STALLS_TO_TELL = 2
_BATCH_BYTES = 4 << 20
_ACK_BYTES = 1 << 20
_RELAY_BYTES = 64 << 20
_WITHHOLD_S = 0.005


class Peers(Protocol):
    """What the network needs to know of other nodes, and what it reports about them."""

    @property
    def head_key(self) -> int: ...
    def is_dead(self, key: int) -> bool: ...
    def dial(self, key: int, done: Done) -> bool:
        """Start to dial a node, or return False if this side is not to dial."""

    def check(self, batch: object) -> None: ...
    def receive(self, key: int, batch: list[tuple[Any, ...]]) -> None: ...
    def note_unacknowledged(self, key: int, size: int) -> None: ...
    def heard(self, key: int) -> None: ...
    def link_closed(self, key: int) -> None: ...
    def garbled(self, key: int, problem: str) -> None: ...
    def relaying(self, key: int, problem: Exception) -> None: ...
    def stalling(self, key: int) -> None: ...


class _Channel:
    def __init__(self, key: int) -> None:
        self.key = key
        self.connection: Connection | None = None
        self.unacknowledged: deque[tuple[int, bytes]] = deque()
        self.unacknowledged_bytes = 0
        self.sent = 0
        self.received = self.acknowledged = 0
        self.is_withholding = False  # A timer is set to acknowledge what has been received.
        # The fragments so far of a message that is too large for a frame.
        self.fragments = bytearray()
        self.bytes_to_acknowledge = 0
        self.round = 1
        self.relay_at = 0  # The tick from which frames go through the head.
        self.dial_at: float = 0
        self.dial_failures = 0
        self.stall_count = 0  # Connections in a row that fell silent before they were proven.
        self.is_relayed = False  # Frames have come through the head since the last connection.
        self.has_told_of_relay = False


class Network:
    def __init__(self, loop: Loop, key: int, peers: Peers) -> None:
        self._loop = loop
        self._key = key
        self._peers = peers
        self._channels: dict[int, _Channel] = {}
        self._connections: set[Connection] = set()
        self._ticks = 0
        self.is_closed = False
        self.is_full: Callable[[], bool] = lambda: False

    def is_connected(self, key: int) -> bool:
        return key in self._channels and self._channels[key].connection is not None

    def count_channels(self) -> int:
        return len(self._channels)

    def send(self, key: int, messages: list[tuple[Any, ...]]) -> None:
        if self.is_closed:
            return
        payload = encode_plain(messages)
        if len(payload) > _BATCH_BYTES and len(messages) > 1:
            step = max(len(messages) * _BATCH_BYTES // len(payload) // 2, 1)
            for start in range(0, len(messages), step):
                self.send(key, messages[start : start + step])
            return
        if len(payload) > PAYLOAD_LIMIT_BYTES:
            for start in range(0, len(payload), _BATCH_BYTES):
                end = start + _BATCH_BYTES
                self.send(key, [Fragment(payload[start:end], end >= len(payload)).wire])
            return
        channel = self._channels.get(key) or self._open(key)
        channel.sent += 1
        channel.unacknowledged.append((channel.sent, payload))
        self._count_unacknowledged(channel, len(payload))
        self._transmit(channel, channel.sent, payload)

    def take_fragment(self, sender: Member, data: bytes, is_last: bool) -> None:
        channel = self._channels[sender.key]
        channel.fragments += data
        if is_last:
            payload, channel.fragments = bytes(channel.fragments), bytearray()
            try:
                batch = decode_plain(payload)
                self._peers.check(batch)
            except MalformedError as error:
                for connection in self._connections_to(sender.key):
                    connection.close(str(error))
            else:
                self._peers.receive(sender.key, batch)

    def adopt(self, key: int, sock: socket.socket) -> None:
        """Use a connection that has passed its handshake."""
        if self.is_closed or self._peers.is_dead(key):
            sock.close()
            return
        connection = Connection(self._loop, sock, key, self._on_frame, self._on_close)
        self._connections.add(connection)
        channel = self._channels.setdefault(key, _Channel(key))
        channel.connection, channel.dial_failures, channel.is_relayed = connection, 0, False
        for old in self._connections_to(key):
            if old.silent_ticks > _SILENT_TICKS:
                old.close()
        self._resend(channel)

    def drop(self, key: int) -> None:
        self._channels.pop(key, None)
        for connection in self._connections_to(key):
            connection.close()

    def close(self) -> None:
        self.is_closed = True
        for key in list(self._channels):
            self.drop(key)

    def tick(self) -> None:
        self._ticks += 1
        for connection in list(self._connections):
            if connection.is_open:
                self._check(connection, self._channels[connection.key])
        for channel in list(self._channels.values()):
            if channel.bytes_to_acknowledge:
                self._transmit(channel, 0, b"")
            if channel.connection is None:
                self._dial(channel)
                if self._ticks == channel.relay_at:
                    self._resend(channel)
                elif channel.unacknowledged:
                    self._transmit(channel, channel.sent, b"", channel.round)

    def _check(self, connection: Connection, channel: _Channel) -> None:
        was_silent = connection.silent_ticks > _SILENT_TICKS
        connection.silent_ticks += 1
        if connection.has_news:
            connection.has_news, connection.silent_ticks = False, 0
            connection.lively_ticks += 1
            self._peers.heard(channel.key)
        is_silent = connection.silent_ticks > _SILENT_TICKS
        if connection.lively_ticks >= _PROVEN_TICKS:
            channel.stall_count = 0
        elif is_silent and not was_silent and connection is channel.connection:
            channel.stall_count += 1
            if channel.stall_count == _STALLS_TO_TELL:
                self._peers.stalling(channel.key)
        if is_silent != was_silent:
            self._reroute(channel.key)
        if self._ticks % _PING_TICKS == 0 and not (is_silent or connection.unsent_bytes):
            connection.send(self._key, channel.key, 0, 0, 0, b"")

    def _connections_to(self, key: int) -> list[Connection]:
        return [each for each in self._connections if each.key == key]

    def _open(self, key: int) -> _Channel:
        channel = self._channels[key] = _Channel(key)
        if self._dial(channel):
            channel.relay_at = self._ticks + _DIAL_WAIT_TICKS
        return channel

    def _dial(self, channel: _Channel) -> bool:
        if self._ticks < channel.dial_at:
            return False
        done = partial(self._dialled, channel, channel.is_relayed)
        is_dialling = self._peers.dial(channel.key, done)
        if is_dialling:
            channel.dial_at = _DIALLING
        return is_dialling

    def _dialled(
        self, channel: _Channel, was_relayed: bool, sock: socket.socket | None, error: Any
    ) -> None:
        if self._channels.get(channel.key) is not channel:  # The node has died meanwhile.
            if sock is not None:
                sock.close()
            return
        if sock is not None:
            # Redial only much later. If this connection stalls, another would stall too, and would
            # keep the frames from being relayed through the head.
            channel.dial_at = self._ticks + _LONGEST_REDIAL_TICKS
            self.adopt(channel.key, sock)
            return
        channel.dial_failures += 1
        channel.dial_at = self._ticks + min(2**channel.dial_failures, _LONGEST_REDIAL_TICKS)
        # Frames through the head have shown that the node is alive.
        if was_relayed and channel.is_relayed and not channel.has_told_of_relay:
            channel.has_told_of_relay = True
            self._peers.relaying(channel.key, error)

    def _dial_soon(self, channel: _Channel) -> None:
        if channel.dial_at != _DIALLING:
            channel.dial_at = self._ticks + 1

    def _way(self, channel: _Channel) -> Connection | None:
        if channel.connection is not None or self._ticks < channel.relay_at:
            return channel.connection
        head = self._channels.get(self._peers.head_key)
        return None if head is None else head.connection

    def _transmit(self, channel: _Channel, sequence: int, payload: bytes, round: int = 0) -> None:
        connection = channel.connection or self._way(channel)
        if connection is not None:
            if not self.is_full():
                channel.bytes_to_acknowledge, channel.acknowledged = 0, channel.received
            elif not channel.is_withholding:
                channel.is_withholding = True
                self._loop.later(_WITHHOLD_S, partial(self._end_withholding, channel))
            connection.send(self._key, channel.key, round, sequence, channel.acknowledged, payload)

    def _end_withholding(self, channel: _Channel) -> None:
        channel.is_withholding = False
        if self._channels.get(channel.key) is channel:
            self._transmit(channel, 0, b"")

    def _count_unacknowledged(self, channel: _Channel, size: int) -> None:
        """Tell of a change only around `_ACK_BYTES` and above, since most frames are small."""
        before, channel.unacknowledged_bytes = (
            channel.unacknowledged_bytes,
            channel.unacknowledged_bytes + size,
        )
        if max(before, channel.unacknowledged_bytes) > _ACK_BYTES:
            self._peers.note_unacknowledged(channel.key, channel.unacknowledged_bytes)

    def _resend(self, channel: _Channel) -> None:
        channel.round = channel.round % _LAST_ROUND + 1
        for sequence, payload in list(channel.unacknowledged):
            self._transmit(channel, sequence, payload)

    def _reroute(self, key: int) -> None:
        channel = self._channels.get(key)
        usable = [each for each in self._connections_to(key) if each.silent_ticks <= _SILENT_TICKS]
        if channel is not None and channel.connection not in usable:
            old, channel.connection = channel.connection, usable[0] if usable else None
            if old is not channel.connection:
                channel.is_relayed = False
                self._resend(channel)

    def _on_close(self, connection: Connection) -> None:
        self._connections.remove(connection)
        if connection.problem is not None:
            self._peers.garbled(connection.key, connection.problem)
        self._reroute(connection.key)
        if connection.key in self._channels and not self.is_connected(connection.key):
            self._dial_soon(self._channels[connection.key])
            self._peers.link_closed(connection.key)

    def _on_frame(
        self,
        way: Connection,
        source: int,
        target: int,
        round: int,
        sequence: int,
        ack: int,
        payload: bytes,
    ) -> None:
        if self._peers.is_dead(source):
            return
        if target != self._key:
            onward = self._channels[target].connection if target in self._channels else None
            if onward is not None and onward.unsent_bytes < _RELAY_BYTES:
                onward.send(source, target, round, sequence, ack, payload)
            return
        channel = self._channels.get(source) or self._open(source)
        if way.key != source and channel.connection is None and not channel.is_relayed:
            channel.is_relayed = True
            if channel.dial_failures:
                self._dial_soon(channel)
        while channel.unacknowledged and channel.unacknowledged[0][0] <= ack:
            self._count_unacknowledged(channel, -len(channel.unacknowledged.popleft()[1]))
        if not payload:
            if sequence:
                self._transmit(channel, 0, b"", round if sequence > channel.received else 0)
            elif round == channel.round:
                self._resend(channel)
            return
        channel.bytes_to_acknowledge += len(payload)
        if sequence != channel.received + 1:
            return  # A repeat, or one after a gap that the sender will fill.
        try:
            messages = decode_plain(payload)
            self._peers.check(messages)
        except MalformedError as error:
            way.close(str(error))
            return
        channel.received = sequence
        if channel.bytes_to_acknowledge > _ACK_BYTES:
            self._transmit(channel, 0, b"")
        self._peers.receive(source, messages)
