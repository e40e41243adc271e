from collections.abc import Callable
from typing import final

from typing_extensions import Self

from raylite._core.cluster.bus import MessageBus
from raylite._core.cluster.lineage import Lineages
from raylite._core.cluster.references import References
from raylite._core.scheduler.records import Member, Record
from raylite._core.scheduler.scheduler import Scheduler
from raylite._daemon.store.transfers import Transfers

@final
class PullManager:
    def __new__(
        cls,
        bus: MessageBus,
        scheduler: Scheduler,
        references: References,
        lineages: Lineages,
        transfers: Transfers,
    ) -> Self: ...
    @property
    def pulls(self) -> dict[Record, list[Callable[[bytes | None], object]]]: ...
    @property
    def demands(self) -> dict[Record, dict[Member, Member | None]]: ...
