"""What libraries ask of Ray's global worker: whether it is connected, and in which role."""

from __future__ import annotations

from raylite import is_initialized
from raylite._client.runtime import current_runtime
from raylite.compat._ray import SCRIPT_MODE, WORKER_MODE
from raylite.util import get_node_ip_address

__all__ = ["SCRIPT_MODE", "WORKER_MODE", "global_worker"]


class Worker:
    @property
    def connected(self) -> bool:
        return is_initialized()

    @property
    def mode(self) -> int | None:
        runtime = current_runtime()
        if runtime is None:
            return None
        return SCRIPT_MODE if runtime.worker is None else WORKER_MODE

    @property
    def node_ip_address(self) -> str:
        return get_node_ip_address()


global_worker = Worker()
