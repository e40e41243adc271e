from typing import final

from typing_extensions import Self

from raylite._core.cluster.bus import MessageBus
from raylite._core.scheduler.scheduler import Scheduler

@final
class Lineages:
    def __new__(cls, bus: MessageBus, scheduler: Scheduler, limit_bytes: int) -> Self: ...
    @property
    def used_bytes(self) -> int: ...

@final
class Lineage: ...

@final
class Ancestor: ...
