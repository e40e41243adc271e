from collections.abc import Callable
from typing import Protocol, final, type_check_only

from typing_extensions import Self

from raylite._core.cluster.bus import MessageBus
from raylite._core.cluster.lineage import Lineages
from raylite._core.cluster.references import References
from raylite._core.scheduler.records import Member, Record
from raylite._core.scheduler.scheduler import Scheduler
from raylite._core.store.store import Blob

@type_check_only
class Transfers(Protocol):
    def copy(
        self,
        object_id: bytes,
        source: Member,
        size: int,
        done: Callable[[Blob | None, bytes | None], None],
    ) -> None: ...
    def unreadable(self, record: Record) -> bytes: ...

@final
class PullManager:
    transfers: Transfers
    def __new__(
        cls,
        bus: MessageBus,
        scheduler: Scheduler,
        references: References,
        lineages: Lineages,
    ) -> Self: ...
    @property
    def pulls(self) -> dict[Record, list[Callable[[bytes | None], object]]]: ...
    @property
    def demands(self) -> dict[Record, dict[Member, Member | None]]: ...
