"""One member's end of a group: a process group of PyTorch's, apart from its default one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from raylite._base.extras import import_extra
from raylite._base.notices import say
from raylite._base.validators import require, show
from raylite._client.runtime import require_runtime
from raylite.runtime_context import get_gpu_ids
from raylite.util.collective import _network
from raylite.util.collective._rendezvous import Member
from raylite.util.collective.types import Backend

_TIMEOUT = timedelta(minutes=30)
_NOTICE_S = 30.0


class Group:
    def __init__(
        self, name: str, size: int, rank: int, backend: str | None, timeout_ms: int | None
    ) -> None:
        self.name, self.world_size, self.rank = name, size, rank
        self.torch = import_extra("torch", "raylite.util.collective", "train")
        self.backend = Backend(backend or ("nccl" if get_gpu_ids() else "gloo"))
        distributed = self.torch.distributed
        if self.backend is Backend.NCCL and not is_nccl_available():
            raise RuntimeError(
                f"This worker's PyTorch ({self.torch.__version__}) has no NCCL, or no GPU. On "
                "CPUs, pass backend='gloo'."
            )
        joining_s = _TIMEOUT.total_seconds() if timeout_ms is None else timeout_ms / 1000
        member, ip = Member(name, size, rank, joining_s), str(require_runtime().node["ip"])
        ips, backends = zip(*member.gather((ip, self.backend)), strict=True)
        if len(set(backends)) > 1:
            raise ValueError(f"The members of the group {name!r} chose both Gloo and NCCL.")
        host = "127.0.0.1" if len(set(ips)) == 1 else ip
        store = None if rank else _network.serve_store(host, _TIMEOUT)
        address = member.gather(store and (host, store.port))[0]
        self._call: tuple[str, float] | None = "init_collective_group", time.monotonic()
        self._is_closed = threading.Event()
        threading.Thread(target=self._watch, name=f"group {name}", daemon=True).start()
        try:
            store = store or distributed.TCPStore(*address, timeout=_TIMEOUT)
            self.process_group = self._connect(store, host)
        except BaseException:
            self._is_closed.set()
            raise
        self._call = None  # Otherwise the one in progress, and since when.

    def _connect(self, store: Any, host: str) -> Any:
        distributed, rank, size = self.torch.distributed, self.rank, self.world_size
        if self.backend is Backend.GLOO:
            gloo = distributed.ProcessGroupGloo
            options = gloo._Options()
            names = _network.gloo_interfaces(host).split(",")
            options._devices = [gloo.create_device(interface=each) for each in names]
            options._timeout = _TIMEOUT
            return gloo(store, rank, size, options)
        _network.use_interface_of(host)
        return distributed.ProcessGroupNCCL(store, rank, size)

    def check_rank(self, name: str, rank: Any) -> int:
        require(name, rank, (int, np.integer), "an integer")
        if not 0 <= rank < self.world_size:
            raise ValueError(f"{name} must be from 0 to {self.world_size - 1}, not {rank}.")
        return int(rank)

    def check_list(self, values: Any) -> list[Any]:
        if not isinstance(values, list) or len(values) != self.world_size:
            raise RuntimeError(
                f"tensor_list must be a list of {self.world_size} tensors or arrays, one for each "
                f"rank, not {show(values)}."
            )
        return values

    def run(
        self,
        call: str,
        start: Callable[[list[Any], list[Any]], Any],
        outputs: Sequence[Any] = (),
        inputs: Sequence[Any] = (),
    ) -> None:
        """Wait for the work that `start` makes of these as dense tensors, and fill `outputs`."""
        for value in outputs:
            if isinstance(value, np.ndarray) and not value.flags.writeable:
                raise ValueError(
                    f"{call}() writes its result into an array that is read-only, as those from "
                    "the object store are. Pass a copy."
                )
        written, read = list(map(self._dense, outputs)), list(map(self._dense, inputs))
        self._call = call, time.monotonic()
        try:
            start(written, read).wait()
        except RuntimeError as error:
            raise RuntimeError(
                f"{call}() failed on rank {self.rank} of the group {self.name!r}: {error}\nIf a "
                "member has died, destroy the group in the others and make it anew."
            ) from None
        finally:
            self._call = None
        for value, tensor in zip(outputs, written, strict=True):
            if isinstance(value, np.ndarray):
                if value.ctypes.data != tensor.data_ptr():
                    value[...] = tensor.numpy()
            elif value.data_ptr() != tensor.data_ptr():
                value.detach().copy_(tensor)

    def close(self) -> None:
        self._is_closed.set()
        del self.process_group

    def _dense(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            native = value.dtype.newbyteorder("=")
            return self.torch.from_numpy(np.require(value, native, ["C", "A", "W"]))
        if not isinstance(value, self.torch.Tensor):
            raise RuntimeError(f"Expected a tensor or a NumPy array, not {show(value)}.")
        return value.detach().contiguous()

    def _watch(self) -> None:
        patience_s = _NOTICE_S
        while not self._is_closed.wait(_NOTICE_S / 4):
            if (call := self._call) and (waited_s := time.monotonic() - call[1]) > patience_s:
                patience_s *= 2
                say(
                    f"Rank {self.rank} of the group {self.name!r} has waited {waited_s:.0f} s in "
                    f"{call[0]}(). `raylite stack` shows what the other members do."
                )


def is_nccl_available() -> bool:
    torch = import_extra("torch", "raylite.util.collective", "train")
    return bool(torch.distributed.is_nccl_available() and torch.cuda.is_available())
