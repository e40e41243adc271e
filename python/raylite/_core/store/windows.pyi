from typing import final

from typing_extensions import Self

@final
class Windows:
    def __new__(cls, arena_fd: int, arena_bytes: int, spill_folder: str) -> Self: ...
    def close(self) -> None: ...
