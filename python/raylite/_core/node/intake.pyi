from typing import final

from typing_extensions import Self

from raylite._core.node.storage import Storage
from raylite._core.scheduler.records import Process
from raylite._core.scheduler.scheduler import Scheduler
from raylite._core.wire.messages import Dispatcher

EXCESS_LIMIT: int
UNSENT_LIMIT_BYTES: int

@final
class Intake:
    task_limit: int
    def __new__(
        cls, scheduler: Scheduler, storage: Storage, requests: Dispatcher[Process]
    ) -> Self: ...
