from typing import final

from typing_extensions import Self

from raylite._core.scheduler.effects import Effects

@final
class Growth:
    def __new__(cls, effects: Effects, cpu_count: int) -> Self: ...
