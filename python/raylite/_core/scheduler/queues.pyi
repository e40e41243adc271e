from typing import final

from raylite._core.scheduler.records import Queue

@final
class Lane: ...

@final
class Queues:
    crowd_size: int
    def stuck_hidden(self, limit: int) -> list[Queue]: ...
