"""The actors of one attempt at a run: starting them, calling them, and finding who has failed."""

from __future__ import annotations

import os
import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import raylite
from raylite._base.notices import say
from raylite._base.validators import show
from raylite._training.location import Location
from raylite.exceptions import RayError, RayTaskError
from raylite.train._rank import Place, Status
from raylite.train._session import RankInfo
from raylite.train.error import WorkerGroupError
from raylite.tune import _session as trial
from raylite.util.scheduling_strategies import NodeAffinitySchedulingStrategy

Ref = raylite.ObjectRef[Any]
_T = TypeVar("_T")

TICK_S = 0.25
_ANSWER_S = 5.0  # A rank that holds the GIL for longer is taken to be alive.
_EXIT_S = 30.0  # For a finished rank's `atexit` handlers.
_SHOWN_RANKS = 4
_BROKEN_LINK = re.compile("(?i)gloo|nccl|connection (closed|reset)|socket (recv|send)|broken pipe")
_NO_RESTARTS = re.compile(r"( while running \S+)?, and it has no restarts left \(max_restarts=0\)")


class WorkerGroup:
    """`on_tick` is called a few times a second during any wait, and may raise to end it."""

    def __init__(self) -> None:
        self.actors: list[Any] = []  # By rank.
        self.places: list[Place] = []
        self.infos: list[RankInfo] = []
        self.on_tick: Callable[[], None] = lambda: None
        self.used_scratch: dict[str, str] = {}  # By node.
        self._pending: dict[Ref, int] = {}
        self._leftovers: list[Ref] = []

    def __len__(self) -> int:
        return len(self.actors)

    def locate(self) -> None:
        self.places = self._gather([actor.locate.remote() for actor in self.actors])

    def set_up(self, run: Location, shares_gpus: bool, has_own_folder: bool) -> None:
        """Tell each worker its place among the others."""
        here, in_trial = raylite.get_runtime_context().get_node_id(), trial.current
        nodes: dict[str, list[Place]] = {}
        for place in self.places:
            nodes.setdefault(place.node_id, []).append(place)
        is_one_machine = len({place.ip for place in self.places}) == 1
        attempt, calls = f"{zlib.crc32(os.fsencode(str(run))):x}-{os.urandom(8).hex()}", []
        for rank, (place, actor) in enumerate(zip(self.places, self.actors, strict=True)):
            peers = nodes[place.node_id]
            info = RankInfo(
                run_name=run.name,
                world_rank=rank,
                world_size=len(self),
                local_rank=peers.index(place),
                local_world_size=len(peers),
                node_rank=list(nodes).index(place.node_id),
                host="127.0.0.1" if is_one_machine else place.ip,
                scratch=os.path.join(place.session_folder, "train", attempt),
                trial=in_trial.info if in_trial else None,
            )
            folder = os.getcwd() if place.node_id == here else None
            if folder is None and in_trial:  # Trials must not write over each other's files.
                folder = self.used_scratch[place.node_id] = info.scratch
            gpus = [*dict.fromkeys(gpu for peer in peers for gpu in peer.gpus)] * shares_gpus
            calls.append(actor.set_up.remote(info, gpus, None if has_own_folder else folder))
            self.infos.append(info)
        self._gather(calls)

    def execute(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[_T]:
        """Run a function in every worker, and return the results by rank."""
        return self._gather(self.execute_async(fn, *args, **kwargs))

    def execute_async(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Ref]:
        return [actor.execute.remote(fn, *args, **kwargs) for actor in self.actors]

    def execute_single(self, rank: int, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        self.expect(rank, self.execute_single_async(rank, fn, *args, **kwargs))
        result: _T = self.next_answer()[1]
        return result

    def execute_single_async(
        self, rank: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Ref:
        ref: Ref = self.actors[rank].execute.remote(fn, *args, **kwargs)
        return ref

    def expect(self, rank: int, ref: Ref) -> None:
        self._pending[ref] = rank

    def next_answer(self) -> tuple[int, Any]:
        """Return a rank and its answer to an expected call, or raise for the group's failure."""
        while not (ready := raylite.wait(list(self._pending), timeout=TICK_S)[0]):
            self.on_tick()
        rank = self._pending.pop(ready[0])
        try:
            return rank, raylite.get(ready[0])
        except RayError as error:
            self.fail(rank, error)

    def statuses(self, timeout_s: float) -> dict[int, Status | RayError]:
        """Return the answers that come in time. That of a dead rank is the error of its death."""
        refs = {actor.status.remote(): rank for rank, actor in enumerate(self.actors)}
        ready, late = raylite.wait(list(refs), num_returns=len(refs), timeout=timeout_s)
        self._leftovers = [*raylite.wait(self._leftovers, timeout=0)[1], *late]
        return {refs[ref]: _outcome(ref) for ref in ready}

    def check_is_alive(self) -> None:
        for rank, status in self.statuses(_ANSWER_S).items():
            if isinstance(status, RayError):
                self.fail(rank, status)

    def fail(self, rank: int, error: RayError) -> NoReturn:
        """Raise for the first cause. A death makes the other ranks raise, and may be seen later."""
        failures: dict[int, BaseException] = {rank: error}
        if isinstance(error, RayTaskError):
            # A `finally` that leaves the process group makes others fail before its own error.
            deadline = time.monotonic() + _ANSWER_S
            while self._pending and all(map(_blames_peer, failures.values())):
                left_s = max(deadline - time.monotonic(), 0)
                if not (ready := raylite.wait(list(self._pending), timeout=left_s)[0]):
                    break
                if isinstance(outcome := _outcome(ready[0]), RayError):
                    failures[self._pending[ready[0]]] = outcome
                del self._pending[ready[0]]
            failed_at = {}
            for each, status in self.statuses(_ANSWER_S).items():
                if isinstance(status, RayError):
                    failures[each] = status
                elif status.failed_at is not None:
                    failed_at[each] = status.failed_at
            for ref, other in self._pending.items():
                if other in failed_at and raylite.wait([ref], timeout=_ANSWER_S)[0]:
                    failures[other] = _outcome(ref)
            order = sorted(failures, key=lambda each: failed_at.get(each, 0))
            deaths = [each for each in order if not isinstance(failures[each], RayTaskError)]
            causes = [each for each in order if not _blames_peer(failures[each])]
            failures = {each: failures[each] for each in deaths or causes or order}
        (rank, first), *others = failures.items()
        # A first line names a method of the rank's actor, which is never restarted itself.
        text = f"{self.describe(rank)} was lost:\n{_NO_RESTARTS.sub('', str(first))}"
        if isinstance(first, RayTaskError):
            traceback = str(first).partition("\n")[2]
            text = f"{self.describe(rank)} raised an exception:\n{traceback}"
        for other, its in others[:_SHOWN_RANKS]:
            cause = f"raised {show(its.cause)}" if isinstance(its, RayTaskError) else "was lost too"
            text += f"\nRank {other} {cause}."
        for failure in failures.values():
            failure.__traceback__ = None
        raise WorkerGroupError(text, failures) from None

    def describe(self, rank: int) -> str:
        if not self.infos:
            return "A worker that was starting"
        place = self.places[rank]
        return f"Rank {rank} (pid {place.pid} on {place.hostname}, {place.ip})"

    def finish(self, shut_down: Callable[[], None]) -> None:
        """End the workers as programs end, so that their files and loggers are flushed."""
        deadline = time.monotonic() + _EXIT_S

        def check_time() -> None:
            if time.monotonic() > deadline:
                say(f"Killing the workers, which have finished but not exited in {_EXIT_S:g} s.")
                raise TimeoutError

        self.on_tick = check_time
        with suppress(WorkerGroupError, TimeoutError):  # The work is done, whatever happens now.
            shut_down()
            self._leftovers += (
                exits := [actor.__ray_terminate__.remote() for actor in self.actors]
            )
            while raylite.wait(exits, num_returns=len(exits), timeout=TICK_S)[1]:
                check_time()

    def close(self) -> None:
        for ref in [*self._pending, *self._leftovers]:
            raylite.cancel(ref)  # Its error would otherwise be reported as one that nobody read.
        for actor in self.actors:
            raylite.kill(actor)
        removals = [
            _remove.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote(
                folder
            )
            for node, folder in self.used_scratch.items()
        ]
        for removal in removals:
            with suppress(RayError):  # The node may be gone.
                raylite.get(removal, timeout=_ANSWER_S)
        self.actors, self._pending, self._leftovers, self.used_scratch = [], {}, [], {}
        self.on_tick = lambda: None  # It refers back here, and would keep the run's objects.

    def _gather(self, refs: list[Ref]) -> list[Any]:
        for rank, ref in enumerate(refs):
            self.expect(rank, ref)
        answers = dict(self.next_answer() for _ in refs)
        return [answers[rank] for rank in range(len(refs))]


def _blames_peer(error: BaseException) -> bool:
    """These libraries have no class for a broken link. This only decides what is shown."""
    return isinstance(error, RayTaskError) and bool(_BROKEN_LINK.search(str(error.cause)))


def _outcome(ref: Ref) -> Any:
    try:
        return raylite.get(ref)
    except RayError as error:
        return error


@raylite.remote(num_cpus=0)
def _remove(folder: str) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)
