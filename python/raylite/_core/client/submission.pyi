from collections.abc import Callable
from typing import Any, final

from typing_extensions import Self

from raylite._client.definitions import Source
from raylite._core.client.client import Client
from raylite._core.client.refs import ObjectRef

def expire_definitions() -> None: ...

@final
class Target:
    before_call: Callable[[ObjectRef[Any]], object] | None
    after_call: Callable[[Client, Any], object] | None
    def __new__(
        cls, source: Source, result_count: int, keeps_inline: bool = False, has_items: bool = False
    ) -> Self: ...
    @property
    def source(self) -> Source: ...
    def defined(self) -> ObjectRef[Any]: ...

@final
class Invoker:
    def __new__(cls, target: Target, actor: ObjectRef[Any] | None = None) -> Self: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
