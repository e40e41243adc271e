from typing import final

from typing_extensions import Self

from raylite._core.cluster.bus import MessageBus
from raylite._core.scheduler.objects import ObjectTable

@final
class References:
    def __new__(cls, bus: MessageBus, objects: ObjectTable) -> Self: ...
