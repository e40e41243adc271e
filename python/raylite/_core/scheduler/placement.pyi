from typing import final

from typing_extensions import Self

from raylite._core.scheduler.effects import Effects
from raylite._core.scheduler.neighbours import Neighbours
from raylite._core.scheduler.queues import Queues
from raylite._core.scheduler.records import Queue, Worker
from raylite._core.scheduler.reservations import Reservations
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
    @property
    def order(self) -> Queues: ...
    @property
    def reservations(self) -> Reservations: ...
    def save_up(self, group_id: bytes, amounts: dict[str, float]) -> None: ...
    def needs_ticks(self) -> bool: ...
    def next_number(self) -> int: ...
