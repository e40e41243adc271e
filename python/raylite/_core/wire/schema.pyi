from typing import final

from typing_extensions import Self

@final
class Schema:
    def __new__(cls, annotation: object) -> Self: ...
    def fault(self, value: object) -> str | None: ...
