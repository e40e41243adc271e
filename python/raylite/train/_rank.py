"""The actor in which one rank trains.

The training function runs in a thread. Each `step` hands it the controller's last answer, and
returns its next message. The actor's second thread answers `status` meanwhile.
"""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
from _queue import SimpleQueue
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import raylite
import raylite.util
from raylite._base.gpus import CUDA, HIP
from raylite._base.notices import say
from raylite.train import _session

THREAD_NAME = "training"
# Where PyTorch blocks while it waits for other ranks: collectives, DDP's forward, and backward.
_WAITING_MODULES = ("torch.distributed", "torch.nn.parallel", "torch.autograd")


class Place(NamedTuple):
    node_id: str
    ip: str
    hostname: str
    pid: int
    actor_id: str
    session_folder: str
    gpus: list[str]  # Its own, as the entries of the variable that lists them.


class Returned(NamedTuple):
    value: raylite.ObjectRef[Any] | None  # Only that of rank 0.


class Status(NamedTuple):
    failed_at: float | None
    cpu_s: float  # Of the training thread.
    collectives: int  # How many it has begun in PyTorch's default process group.
    is_in_torch_wait: bool


class Rank:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        _lead_a_session()
        self._messages: SimpleQueue[Any] = SimpleQueue()
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._clock: int | None = None
        self._failed_at: float | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__} rank {self._rank}"

    def locate(self) -> Place:
        context, listed = raylite.get_runtime_context(), _listed_gpus()
        ids = context.get_accelerator_ids().get("GPU", [])
        return Place(
            context.get_node_id(),
            raylite.util.get_node_ip_address(),
            socket.gethostname(),
            os.getpid(),
            str(context.get_actor_id()),
            os.path.join(context.get_temp_dir(), context.get_session_name()),
            listed if len(listed) == len(ids) else ids,
        )

    def set_up(self, info: _session.RankInfo, shared_gpus: list[str], folder: str | None) -> None:
        """`shared_gpus` are those of all the node's ranks, which NCCL must see to link them."""
        session = _session.current = _session.Session(info, self._send)
        own, listed = self.locate().gpus, _listed_gpus()
        if shared_gpus and own == listed:  # Otherwise the user has asked to leave the list alone.
            listed = shared_gpus
            os.environ.update(
                {name: ",".join(listed) for name in (CUDA, HIP) if name in os.environ}
            )
        session.gpus = [listed.index(each) if listed else int(each) for each in own]
        if info.local_rank == 0:
            _remove_leftovers(info.scratch)
        if folder is not None:
            os.makedirs(folder, exist_ok=True)
            os.chdir(folder)

    def execute(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def begin(
        self,
        function: Callable[[], Any],
        context: Callable[[], AbstractContextManager[Any]],
        shards: dict[str, Any],
    ) -> Any:
        _session.required("A rank").shards = shards
        self._thread = threading.Thread(
            target=self._main, args=(function, context), name=THREAD_NAME, daemon=True
        )
        self._thread.start()
        return self._next_message()

    def step(self, answer: Any) -> Any:
        self._answers.put(answer)
        return self._next_message()

    def status(self) -> Status:
        frame = self._thread and sys._current_frames().get(self._thread.ident or 0)
        module = frame.f_globals.get("__name__", "") if frame else ""
        distributed, collectives = sys.modules.get("torch.distributed"), 0
        if distributed is not None and distributed.is_available() and distributed.is_initialized():
            try:
                collectives = distributed.group.WORLD._get_sequence_number_for_group()
            except RuntimeError:  # Only Gloo, NCCL and UCC count.
                collectives = 0
        try:
            cpu_s = 0.0 if self._clock is None else time.clock_gettime(self._clock)
        except OSError:  # The thread has ended.
            cpu_s = 0.0
        return Status(self._failed_at, cpu_s, collectives, module.startswith(_WAITING_MODULES))

    def _next_message(self) -> Any:
        message = self._messages.get()
        if isinstance(message, BaseException):
            raise message
        return message

    def _send(self, message: Any) -> Any:
        self._messages.put(message)
        return self._answers.get()

    def _main(
        self, function: Callable[[], Any], context: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        session, outcome = _session.required("A rank"), None
        try:
            with context():
                try:
                    outcome = self._run(function, session)
                except BaseException as error:
                    # Leaving the context may wait for the other ranks, or make them fail too.
                    self._fail(error)
                    threading.Event().wait()
        except BaseException as error:
            self._fail(error)
        else:
            self._messages.put(outcome)

    def _run(self, function: Callable[[], Any], session: _session.Session) -> Returned:
        try:
            value = function()
        except SystemExit as error:
            if error.code:
                raise
            value = None
        session.before_report()
        _flush()
        if value is None or session.info.world_rank:
            return Returned(None)
        try:
            return Returned(raylite.put(value))
        except Exception as error:
            say(f"return_value is None, since the function's result cannot be sent: {error}")
            return Returned(None)

    def _fail(self, error: BaseException) -> None:
        self._failed_at = time.time()
        if not isinstance(error, Exception):
            error, cause = RuntimeError(f"The training function raised {error!r}."), error
            error.__cause__ = cause
        _flush()
        self._messages.put(error)


def _lead_a_session() -> None:
    """Linux shares CPUs out by session (autogroup, in sched(7)), and torchrun gives each rank one.

    A worker leads a process group, which `setsid` forbids. It ends up leading that group again.
    """
    try:
        os.setpgid(0, os.getsid(0))
        os.setsid()
    except OSError:  # It has a session of its own already, or a child that is in its group.
        with suppress(OSError):
            os.setpgid(0, 0)


def _remove_leftovers(scratch: str) -> None:
    """Delete what a killed driver of the same run has left. The names begin alike."""
    import glob
    import shutil

    for path in set(glob.glob(f"{glob.escape(scratch.rpartition('-')[0])}-*")) - {scratch}:
        shutil.rmtree(path, ignore_errors=True)


def _listed_gpus() -> list[str]:
    return [each for each in os.environ.get(HIP, os.environ.get(CUDA, "")).split(",") if each]


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
