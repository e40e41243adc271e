from typing import final

from typing_extensions import Self

from raylite._core.wire.mapping import Mapping

@final
class Spares:
    def __new__(cls, budget_bytes: int) -> Self: ...

@final
class Loan:
    def __new__(cls, spares: Spares, key: tuple[int, int], mapping: Mapping) -> Self: ...
