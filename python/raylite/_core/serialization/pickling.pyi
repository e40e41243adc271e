import pickle
from typing import Any

from raylite._core.client.refs import ObjectRef

class Pickler(pickle.Pickler):
    has_numpy: bool
    def reducer_override(self, value: Any) -> Any: ...

def dumps(
    value: object, refs: list[ObjectRef[Any]], buffers: list[pickle.PickleBuffer] | None = None
) -> bytes: ...
