from typing import final

from typing_extensions import Self

from raylite._core.cluster.bus import MessageBus
from raylite._core.cluster.references import References
from raylite._core.scheduler.scheduler import Scheduler

@final
class RemoteTasks:
    def __new__(cls, bus: MessageBus, scheduler: Scheduler, references: References) -> Self: ...
