from typing import Any, TypeVar, final

from raylite._core.client.client import Client, Reply
from raylite._core.client.connection import Waiter
from raylite._core.client.refs import ObjectRef

_T = TypeVar("_T")

@final
class Watch(Waiter): ...

def get(
    client: Client, wanted: ObjectRef[Any] | list[ObjectRef[Any]], timeout_s: float | None
) -> Any: ...
def read_reply(client: Client, reply: Reply) -> Any: ...
def wait(
    client: Client, wanted: list[_T], num_returns: int, timeout_s: float | None, fetch_local: bool
) -> tuple[list[_T], list[_T]]: ...
