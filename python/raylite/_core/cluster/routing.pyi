from collections.abc import Callable
from typing import final

from typing_extensions import Self

from raylite._cluster.surveys import Survey
from raylite._core.cluster.exports import Exports
from raylite._core.cluster.post import Post
from raylite._core.scheduler.records import WorkClass
from raylite._core.scheduler.scheduler import Scheduler

@final
class Router:
    def __new__(
        cls,
        post: Post,
        scheduler: Scheduler,
        exports: Exports,
        survey_cluster: Callable[[WorkClass], Survey],
    ) -> Self: ...
    def forget_the_dead(self) -> None: ...
