from collections.abc import Container, Iterator
from typing import final

from typing_extensions import disjoint_base

@disjoint_base
class Identified:
    def binary(self) -> bytes: ...
    def hex(self) -> str: ...

@disjoint_base
class Resolver: ...

@final
class IdTable:
    @property
    def count(self) -> int: ...
    def batches(self, size: int, nodes: Container[int] | None = None) -> Iterator[list[bytes]]: ...
