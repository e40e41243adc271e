from typing import final

from typing_extensions import Self

from raylite._core.node.outbox import Outbox, Peer
from raylite._core.wire.ids import IdTable
from raylite._daemon.store.errors import StoreErrors

@final
class Storage:
    def __new__(cls, outbox: Outbox, arena_fd: int, errors: StoreErrors) -> Self: ...
    def copy_pins(self, peer: Peer) -> IdTable: ...
    def unpin_all(self, pins: IdTable) -> int: ...
