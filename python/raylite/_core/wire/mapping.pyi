from typing import final

from typing_extensions import Self

@final
class Mapping:
    def __new__(cls, fd: int, offset: int, size: int, is_shared: bool) -> Self: ...
    @property
    def size(self) -> int: ...
