from collections.abc import Callable
from types import GenericAlias
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, final

from typing_extensions import Self, dataclass_transform, disjoint_base

_Fields = ParamSpec("_Fields")
_Answer = TypeVar("_Answer")
_Sender = TypeVar("_Sender")
_Message = TypeVar("_Message", bound=Message)

@disjoint_base
@dataclass_transform(frozen_default=True)
class Message:
    @property
    def wire(self) -> tuple[Any, ...]: ...

class Request(Message, Generic[_Answer]):
    @classmethod
    def __class_getitem__(cls, answer_type: Any) -> GenericAlias: ...

@final
class Builder:
    def __new__(cls, kind: type[Message]) -> Self: ...

def kinds_of(family: type[_Message]) -> dict[str, type[_Message]]: ...
def answer_type_of(kind: type[Request[Any]]) -> Any: ...
def one_of(family: type[Message]) -> Callable[[Any], str | None]: ...
def answer_to(family: type[Request[Any]]) -> Callable[[Any], str | None]: ...
def parse(family: type[_Message], wire: object) -> _Message: ...

@final
class Dispatcher(Generic[_Sender]):
    @property
    def kinds(self) -> dict[str, type[Message]]: ...
    @property
    def handlers(self) -> dict[str, Callable[..., Any]]: ...
    # A request's handler returns the answer, or else a function that is given one to reply through.
    def on(
        self,
        kind: Callable[_Fields, Request[_Answer]],
        handler: Callable[
            Concatenate[_Sender, _Fields], _Answer | Callable[[Callable[[_Answer], None]], object]
        ],
    ) -> None: ...
    def check(self, wire: object) -> None: ...
    def dispatch(self, sender: _Sender, wire: tuple[Any, ...]) -> Any: ...
