"""One run of a dataset: the loop that waits, and the stage that turns jobs into blocks.

A stage pulls its input only when it has room, so later stages go first and a slow consumer stops
all of them. Each may fill an equal share of one budget of bytes, with its finished blocks and with
those that its running tasks are expected to make. A stage that has nothing may always start a task,
so no budget is too small.
"""

from __future__ import annotations

import secrets
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import raylite
from raylite._base.notices import say
from raylite.data._capacity import Capacity
from raylite.data._compute import Placement
from raylite.data._pieces import Piece, RerunDiffers, Stream, View, collect, rows_of
from raylite.data._progress import REFRESH_S, Progress, StageStats
from raylite.data._task import Chain, Job, Report, Step, Task
from raylite.data._workers import Pool, Results, Tasks
from raylite.data.context import DataContext
from raylite.exceptions import RayError, RayTaskError

_CANCEL_WAIT_S = 30.0


@dataclass(frozen=True)
class Flow:
    """A stage that is still being planned, so that more steps can join its tasks.

    One with no names has nothing to run: its jobs' pieces are its output.
    """

    jobs: Iterator[Job | None]
    names: tuple[str, ...] = ()
    steps: tuple[Step, ...] = ()
    placement: Placement = field(default_factory=Placement)
    task_count: int | None = None
    is_coarse: bool = False  # It may have few blocks, and the user has not chosen them.
    keeps_blocks: bool = False
    starts_slowly: bool = False  # A limit may soon end it.
    is_collected: bool = False  # Its consumer keeps all its blocks, so no budget holds it back.
    may_skip: bool = False  # `max_errored_blocks` applies.


def passed_on(stream: Stream, is_coarse: bool = False) -> Flow:
    return Flow((piece and Job([piece]) for piece in stream), is_coarse=is_coarse)


class Execution:
    def __init__(self, name: str, context: DataContext) -> None:
        self.context = context
        self.capacity = Capacity(context)
        self.progress = Progress(name, context.enable_progress_bars)
        self.seed = secrets.randbits(64)
        self.awaited: list[Any] = []  # By the stages that have yielded None since the last wait.
        self.cancelled: list[Any] = []
        self.pools: list[Pool] = []
        self.active_stages = 0
        self._placements: list[Placement] = []
        self._skipped_count = 0

    def stream(self, flow: Flow, stats: StageStats | None = None) -> Stream:
        """Plan a flow's stage, which starts at the first pull. `stats` makes it part of another."""
        if not flow.names:
            return (piece for job in flow.jobs for piece in (job.pieces if job else [None]))
        if stats is not None:
            return _Stage(self, flow, stats).run(self.capacity.slots(flow.placement))
        self._placements.append(flow.placement)
        stage = _Stage(self, flow, self.progress.add("->".join(flow.names), flow.task_count))
        return self._sharing(stage, len(self._placements) - 1, flow.placement)

    def drive(
        self, stream: Stream, prefetches: bool = False, is_loop: bool = False
    ) -> Iterator[Piece]:
        """Yield a stream's pieces, waiting for tasks where it cannot go on.

        With `prefetches`, the next block is copied to this node while the consumer has this one.
        If the consumer `is_loop` of the user's, which may print, bars show only while it waits.
        """
        error: BaseException | None = None
        try:
            for piece in _prefetching(stream) if prefetches else stream:
                if piece is None:
                    # Results wake this. The timeout is for the bars, and for a pool to grow.
                    raylite.wait([*{*self.awaited}], timeout=REFRESH_S, fetch_local=False)
                    self.awaited.clear()
                self.progress.refresh(draws=piece is None or not is_loop)
                if piece is not None:
                    if is_loop:
                        self.progress.clear()
                    yield piece
        except BaseException as raised:
            error = raised
            raise
        finally:
            del stream
            self.awaited.clear()
            with suppress(RayError, RuntimeError):  # An iterator may outlive its session.
                for pool in self.pools if raylite.is_initialized() else ():
                    pool.release()
            self.progress.finish(error)
            del error

    def await_cancelled(self) -> None:
        raylite.wait(self.cancelled, num_returns=len(self.cancelled) or 1, timeout=_CANCEL_WAIT_S)

    def may_skip(self, name: str, error: RayTaskError) -> bool:
        self._skipped_count += 1
        if 0 <= self.context.max_errored_blocks < self._skipped_count:
            return False
        say(f"{name} goes on without the rest of a block, as max_errored_blocks allows: {error}")
        return True

    @cached_property
    def _shares(self) -> list[int] | None:
        return self.capacity.share_out(self._placements)

    def _sharing(self, stage: _Stage, index: int, placement: Placement) -> Stream:
        if self._shares is not None:
            yield from stage.run(self._shares[index])
        elif not self.capacity.held(placement):
            yield from stage.run(self.capacity.slots(placement))
        else:
            yield from self._taking_turns(stage, self.capacity.slots(placement))

    def _taking_turns(self, stage: _Stage, slots: int) -> Stream:
        """Run a stage while no other holds anything, as two pools must on one GPU.

        What lies between them spills. Under a limit, a turn takes twice the jobs of the last.
        """
        jobs, count = stage.jobs, 1 if stage.flow.starts_slowly else sys.maxsize
        while True:
            turn: deque[Job] = deque()
            for job in jobs:
                if job is None:
                    yield None
                    continue
                turn.append(job)
                if len(turn) == count:
                    break
            if not turn:
                return
            stage.jobs, count = _drained(turn), 2 * count
            pieces = deque((yield from collect(stage.run(slots))))
            if isinstance(stage.workers, Pool):
                stage.workers.release()
            yield from _drained(pieces)


def _prefetching(stream: Stream) -> Stream:
    held: Piece | None = None
    for piece in stream:
        if piece is not None:
            raylite.wait([piece.ref], timeout=0)
        if piece is None or held is not None:
            yield held
        held = piece
    if held is not None:
        yield held


def _drained(items: deque[Any]) -> Iterator[Any]:
    while items:
        yield items.popleft()


@dataclass
class _Call:
    results: Results
    pieces: deque[Piece] = field(default_factory=deque)
    block: Any = None  # The ref of a block whose report has yet to come, or of the count of rows.
    schema: Any = None
    rows: int = 0
    is_done: bool = False


class _Stage:
    def __init__(self, execution: Execution, flow: Flow, stats: StageStats) -> None:
        self._execution, self.flow, self._stats = execution, flow, stats
        self.jobs = flow.jobs
        self.workers: Tasks | Pool | None = None
        self._calls: deque[_Call] = deque()
        self._running: dict[Results, _Call] = {}
        self._queued_bytes = self._made_bytes = self._done_count = 0
        self._job_count = self._rows_taken = 0

    def run(self, slots: int) -> Stream:
        execution, flow, stats = self._execution, self.flow, self._stats
        chain = Chain(flow.steps, execution.context, flow.keeps_blocks)
        if flow.placement.pool:
            workers: Tasks | Pool = Pool(stats.name, chain, flow.placement, slots)
            execution.pools.append(workers)  # type: ignore[arg-type]
        else:
            is_capped = flow.placement.max_tasks or execution.capacity.held(flow.placement)
            workers = Tasks(stats.name, chain, flow.placement, slots * (1 if is_capped else 2))
        self.workers = workers
        execution.active_stages += 1
        try:
            yield from self._loop(workers)
            # With other nodes, a block may yet be lost, and only its own actor can rebuild it.
            if isinstance(workers, Pool) and len(raylite.nodes()) == 1:
                workers.release()
        finally:
            execution.active_stages -= 1
            stats.tasks_running = 0
            with suppress(RayError, RuntimeError, ValueError):
                for results in self._running if raylite.is_initialized() else ():
                    raylite.cancel(results)
                    execution.cancelled.append(results.completed())
            self._calls.clear()
            self._running.clear()
            self.jobs.close()  # type: ignore[attr-defined]

    def _loop(self, workers: Tasks | Pool) -> Stream:
        execution, calls = self._execution, self._calls
        job: Job | None = None
        has_more = True
        while has_more or calls:
            self._receive(workers)
            while has_more and self._has_room(workers):
                try:
                    job = job or next(self.jobs)
                except StopIteration:
                    has_more = False
                if job is None:
                    break
                views, size = [piece.view for piece in job.pieces], execution.capacity.block_bytes
                task = Task(
                    self._job_count, self._rows_taken, execution.seed, size, views, job.load
                )
                results = workers.submit(task, [piece.ref for piece in job.pieces])
                if results is None:
                    break
                calls.append(self._running.setdefault(results, _Call(results)))
                self._job_count += 1
                self._rows_taken += rows_of(job.pieces)
                job = None
            self._stats.tasks_running, self._stats.actors = len(self._running), workers.actor_count
            if calls and calls[0].pieces:
                self._queued_bytes -= calls[0].pieces[0].size
                yield calls[0].pieces.popleft()
            elif calls and calls[0].is_done:
                calls.popleft()
            elif has_more or calls:
                execution.awaited += self._readable()
                execution.awaited += workers.starting
                yield None

    @property
    def _share_bytes(self) -> int:
        if self.flow.is_collected:
            return 1 << 62
        return self._execution.capacity.budget_bytes // self._execution.active_stages

    def _has_room(self, workers: Tasks | Pool) -> bool:
        if not self._calls:
            return True
        running, done = len(self._running), self._done_count
        if running >= workers.window or (self.flow.starts_slowly and running > 2 * done):
            return False
        block_bytes = min(self._execution.capacity.block_bytes, self._share_bytes)
        each = min(self._made_bytes // done, 2 * block_bytes) if done else block_bytes // 2
        return self._queued_bytes + (running + 1) * each <= self._share_bytes

    def _readable(self) -> list[Results]:
        """A task that is not read pauses, so past the budget only the oldest is."""
        if self._queued_bytes < self._share_bytes:
            return list(self._running)
        first = self._calls[0] if self._calls else None
        return [first.results] if first and not (first.pieces or first.is_done) else []

    def _receive(self, workers: Tasks | Pool) -> None:
        workers.poll()
        while readable := self._readable():
            ready, _ = raylite.wait(
                readable, num_returns=len(readable), timeout=0, fetch_local=False
            )
            if not ready:
                return
            for results in ready:
                call = self._running[results]
                self._read(call)
                if call.is_done:
                    del self._running[results]
                    workers.finished(results)
                    self._done_count += 1
                    self._stats.tasks_done += 1

    def _read(self, call: _Call) -> None:
        try:
            ref = next(call.results, None)
            if ref is None:
                call.is_done = True
                raylite.get(call.results.completed())
                if call.block is None or raylite.get(call.block) != call.rows:
                    raise RerunDiffers
            elif call.block is None:
                call.block = ref
            else:
                self._add(call, raylite.get(ref))
        except RayTaskError as error:
            call.is_done = True
            if not (self.flow.may_skip and self._execution.may_skip(self._stats.name, error)):
                raise

    def _add(self, call: _Call, report: Report) -> None:
        if report.position != call.rows:
            raise RerunDiffers
        call.schema = call.schema if report.schema is None else report.schema
        view = None if report.is_only else View(0, report.rows, report.rows, report.position)
        piece = Piece(call.block, report.rows, report.size, call.schema, view, report.number)
        call.pieces.append(piece)
        call.block, call.rows = None, call.rows + report.rows
        self._queued_bytes += report.size
        self._made_bytes += report.size
        if self.flow.steps and self.flow.steps[-1].is_write:
            written = piece.fetch()
            report = report._replace(
                rows=written["rows"][0].as_py(), size=written["bytes"][0].as_py()
            )
        self._stats.add(report)
