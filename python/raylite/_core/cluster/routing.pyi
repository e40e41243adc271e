from collections.abc import Callable
from typing import final

from typing_extensions import Self

from raylite._core.cluster.bus import MessageBus
from raylite._core.cluster.exports import Exports
from raylite._core.scheduler.records import SchedulingClass
from raylite._core.scheduler.scheduler import Scheduler

@final
class Router:
    def __new__(
        cls,
        bus: MessageBus,
        scheduler: Scheduler,
        exports: Exports,
        feasible_nodes: Callable[[SchedulingClass], object],
    ) -> Self: ...
    def forget_the_dead(self) -> None: ...
