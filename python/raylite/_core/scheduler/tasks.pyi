from typing import final

from typing_extensions import Self

from raylite._core.scheduler.effects import Effects
from raylite._core.scheduler.history import History
from raylite._core.scheduler.objects import ObjectTable
from raylite._core.scheduler.streams import Streams

@final
class TaskManager:
    def __new__(cls, effects: Effects, objects: ObjectTable) -> Self: ...
    @property
    def open_count(self) -> int: ...
    @property
    def history(self) -> History: ...
    @property
    def streams(self) -> Streams: ...
