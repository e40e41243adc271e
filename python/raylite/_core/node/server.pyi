from collections.abc import Callable
from typing import final

from typing_extensions import Self

from raylite._core.cluster.cluster import Cluster
from raylite._core.node.intake import Intake
from raylite._core.node.loop import Loop, Turn
from raylite._core.node.outbox import Outbox, Peer
from raylite._core.node.storage import Storage, StoreErrors
from raylite._core.scheduler.records import Process
from raylite._core.scheduler.scheduler import TICK_S as TICK_S
from raylite._core.wire.channel import Board, Channel
from raylite._core.wire.messages import Dispatcher

@final
class Server(Turn):
    on_next_message: Callable[[], object] | None
    def __new__(
        cls,
        loop: Loop,
        board: Board,
        outbox: Outbox,
        cluster: Cluster,
        has_spare_cpu: bool,
        requests: Dispatcher[Process],
        store_errors: StoreErrors,
        disconnect_garbled: Callable[[Process, str], None],
    ) -> Self: ...
    @property
    def outbox(self) -> Outbox: ...
    @property
    def storage(self) -> Storage: ...
    @property
    def intake(self) -> Intake: ...
    @property
    def board(self) -> Board: ...
    def connect(self, process: Process, channel: Channel, service_fd: int) -> Peer: ...
    def drain(self, peer: Peer) -> None: ...
    def disconnect(self, peer: Peer) -> None: ...
    def heard_from_node(self) -> None: ...
