from typing import final

from typing_extensions import Self

from raylite._core.scheduler.records import Queue
from raylite._core.scheduler.resources import Resources

@final
class Reservations:
    def __new__(cls, queues: list[Queue], resources: Resources) -> Self: ...
    def want_for_group(
        self, group_id: bytes, amounts: dict[str, float], last_sequence: int
    ) -> None: ...
    def free_soon(self) -> dict[str, float]: ...
