from typing import final

from typing_extensions import Self

from raylite._core.scheduler.effects import Effects
from raylite._core.scheduler.neighbours import Neighbours
from raylite._core.scheduler.records import Queue, Worker
from raylite._core.scheduler.resources import Resources
from raylite._core.scheduler.tasks import TaskManager

@final
class LocalScheduler:
    def __new__(
        cls, effects: Effects, neighbours: Neighbours, tasks: TaskManager, totals: dict[str, float]
    ) -> Self: ...
    @property
    def resources(self) -> Resources: ...
    @property
    def queues(self) -> list[Queue]: ...
    @property
    def workers(self) -> dict[Worker, None]: ...
    def next_number(self) -> int: ...
