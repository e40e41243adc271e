from typing import final

from typing_extensions import Self

from raylite._core.cluster.post import Post
from raylite._core.scheduler.objects import ObjectTable

@final
class Holds:
    def __new__(cls, post: Post, objects: ObjectTable) -> Self: ...
