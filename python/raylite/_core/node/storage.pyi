from typing import Protocol, final, type_check_only

from typing_extensions import Self

from raylite._core.node.outbox import Outbox, Peer
from raylite._core.scheduler.records import Record
from raylite._core.wire.ids import IdTable

@type_check_only
class StoreErrors(Protocol):
    def full(self, size: int, error: Exception) -> bytes: ...
    def unreadable(self, record: Record, error: Exception) -> bytes: ...

@final
class Storage:
    def __new__(cls, outbox: Outbox, errors: StoreErrors) -> Self: ...
    def copy_pins(self, peer: Peer) -> IdTable: ...
    def unpin_all(self, pins: IdTable) -> int: ...
