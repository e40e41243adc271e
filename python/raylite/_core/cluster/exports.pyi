from typing import final

from typing_extensions import Self

from raylite._core.cluster.copies import Copies
from raylite._core.cluster.holds import Holds
from raylite._core.cluster.lineage import Lineages
from raylite._core.cluster.post import Post
from raylite._core.scheduler.scheduler import Scheduler

@final
class Exports:
    def __new__(
        cls, post: Post, scheduler: Scheduler, holds: Holds, copies: Copies, lineages: Lineages
    ) -> Self: ...
