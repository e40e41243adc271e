from collections.abc import Callable

from typing_extensions import disjoint_base

from raylite._client.runtime import Runtime
from raylite._core.wire.channel import Board, Channel

@disjoint_base
class Waiter: ...

@disjoint_base
class Connection:
    def __init__(
        self,
        channel: Channel,
        board: Board,
        slot: int,
        socket_fd: int,
        service_fd: int,
        has_spare_cpu: bool,
        host: Runtime,
    ) -> None: ...
    @property
    def closed(self) -> bool: ...
    @property
    def make_error(self) -> Callable[[], Exception] | None: ...
    def close(self, make_error: Callable[[], BaseException]) -> None: ...
    def wake_service(self) -> None: ...
    def rest(self, listen: bool, timeout_ms: int) -> None: ...
    @property
    def host(self) -> Runtime: ...
