from typing import final

from _typeshed import ReadableBuffer
from typing_extensions import Self

from raylite._core.wire.buffer import Buffer

@final
class Chunk:
    def __new__(cls, source: ReadableBuffer) -> Self: ...

@final
class Encoder(Buffer): ...

def encode_plain(value: object) -> bytes: ...
def encode(value: object) -> bytes: ...
