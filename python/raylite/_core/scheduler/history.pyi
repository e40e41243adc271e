from collections import OrderedDict, deque
from typing import TypeAlias, final

from raylite._core.scheduler.records import Actor, Tally, Task

_Label: TypeAlias = tuple[str, int, str]
_Row: TypeAlias = tuple[
    bytes, bytes | None, bytes | None, _Label, int, int, int, int, int, int, bool, bool
]
_ActorRow: TypeAlias = tuple[bytes, _Label, tuple[str, str], int, bool, bool, dict[str, float]]

OTHER_NAMES: str

def row_of(task: Task) -> _Row: ...
def actor_row(actor: Actor) -> _ActorRow: ...

@final
class History:
    @property
    def capacity(self) -> int: ...
    @property
    def count(self) -> int: ...
    @property
    def failures(self) -> OrderedDict[int, tuple[_Row, bytes]]: ...
    @property
    def tallies(self) -> dict[tuple[str, int], Tally]: ...
    @property
    def dead_actors(self) -> deque[tuple[_ActorRow, bytes]]: ...
    def reserve(self, capacity: int) -> None: ...
    def rows_before(self, position: int, count: int) -> list[_Row]: ...
