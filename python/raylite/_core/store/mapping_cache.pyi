from typing import final

from typing_extensions import Self

from raylite._core.wire.mapping import Mapping

@final
class MappingCache:
    def __new__(cls, budget_bytes: int) -> Self: ...

@final
class MappingLease:
    def __new__(cls, cache: MappingCache, key: tuple[int, int], mapping: Mapping) -> Self: ...
