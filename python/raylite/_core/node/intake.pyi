from typing import final

from typing_extensions import Self

from raylite._core.node.storage import Storage
from raylite._core.scheduler.records import Process
from raylite._core.scheduler.scheduler import Scheduler
from raylite._core.wire.messages import Dispatcher

@final
class Intake:
    def __new__(
        cls, scheduler: Scheduler, storage: Storage, requests: Dispatcher[Process]
    ) -> Self: ...
