from collections.abc import Callable
from typing import final

from typing_extensions import Self

from raylite._cluster.transfers import Transfers
from raylite._core.cluster.holds import Holds
from raylite._core.cluster.lineage import Lineages
from raylite._core.cluster.post import Post
from raylite._core.scheduler.records import Member, Record
from raylite._core.scheduler.scheduler import Scheduler

@final
class Copies:
    def __new__(
        cls,
        post: Post,
        scheduler: Scheduler,
        holds: Holds,
        lineages: Lineages,
        transfers: Transfers,
    ) -> Self: ...
    @property
    def pulls(self) -> dict[Record, list[Callable[[bytes | None], object]]]: ...
    @property
    def demands(self) -> dict[Record, dict[Member, Member | None]]: ...
