from typing import Any, final

from typing_extensions import Self

def reap_children() -> list[tuple[int, int]]: ...

@final
class Forker:
    def __new__(cls, socket_fd: int) -> Self: ...
    def serve(self, fork_limit: int | None) -> tuple[Any, ...]: ...
