from typing import Any, final

from typing_extensions import Self

from raylite._core.scheduler.neighbours import Neighbours
from raylite._core.scheduler.placement import LocalScheduler
from raylite._core.scheduler.records import Actor, Definition, Process, Record, Task
from raylite._core.scheduler.tasks import TaskManager

def describe_actor(actor: Actor) -> str: ...
def first_waiting(actor: Actor) -> Task | None: ...

@final
class ActorTable:
    def __new__(cls, neighbours: Neighbours, tasks: TaskManager, local: LocalScheduler) -> Self: ...
    @property
    def living(self) -> dict[Actor, None]: ...
    def at(self, record: Record) -> Actor: ...
    def count_calls(self, actor: Actor, caller: Process) -> int: ...
    def pause(self, actor: Actor, long_call: Task | None) -> None: ...
    def resume(self, actor: Actor) -> None: ...
    def declare(
        self,
        creator: Process | None,
        record: Record,
        definition: Definition,
        name: tuple[str, str] | None,
        interface: bytes,
    ) -> Actor: ...
    def end(
        self,
        actor: Actor,
        reason: str,
        at_once: bool,
        fields: dict[str, Any] | None = None,
        kind: str = "ActorDiedError",
    ) -> int: ...
    def expect_constructor(self, creator: Process, record: Record) -> None: ...
