from collections.abc import Callable
from typing import final

from typing_extensions import Self

from raylite._core.scheduler.effects import Effects
from raylite._core.scheduler.records import Process
from raylite._core.store.store import Store
from raylite._core.wire.channel import Channel
from raylite._core.wire.ids import IdTable
from raylite._daemon.workers.processes import Workers

@final
class Peer:
    def __new__(cls, process: Process, channel: Channel, slot: int, service_fd: int) -> Self: ...
    @property
    def process(self) -> Process: ...
    @property
    def channel(self) -> Channel: ...
    @property
    def slot(self) -> int: ...
    @property
    def is_open(self) -> bool: ...
    @property
    def pins(self) -> IdTable: ...
    def pinned_ids(self) -> list[bytes]: ...

@final
class Outbox(Effects):
    def __new__(
        cls,
        workers: Workers,
        store: Store,
        inline_budget_bytes: int,
        on_unread_error: Callable[[tuple[str, int, str], bytes], None],
    ) -> Self: ...
    def order(self, process: Process, *message: object) -> None: ...
    def notify(self, process: Process, *message: object) -> None: ...
    def reply(self, peer: Peer, number: int, data: bytes, is_error: bool) -> int: ...
