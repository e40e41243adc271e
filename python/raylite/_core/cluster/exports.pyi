from typing import final

from typing_extensions import Self

from raylite._core.cluster.bus import MessageBus
from raylite._core.cluster.lineage import Lineages
from raylite._core.cluster.pulls import PullManager
from raylite._core.cluster.references import References
from raylite._core.scheduler.scheduler import Scheduler

@final
class Exports:
    def __new__(
        cls,
        bus: MessageBus,
        scheduler: Scheduler,
        references: References,
        pull_manager: PullManager,
        lineages: Lineages,
    ) -> Self: ...
