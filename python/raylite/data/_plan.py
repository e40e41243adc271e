"""A dataset's logical plan, and how it becomes stages.

Lowering a node tells its input what is `Wanted` of it, which pushes columns, filters and limits
towards the read. The input answers with a `Flow`, whose tasks the node joins if it can.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

import raylite
from raylite.data import _steps, _tables
from raylite.data._capacity import Capacity
from raylite.data._compute import Placement
from raylite.data._execution import Execution, Flow, passed_on
from raylite.data._pieces import Piece, Stream, limited, rows_of, sliced, spread
from raylite.data._task import Columns, Job, Step, Tables, every_column
from raylite.data.context import DataContext
from raylite.data.datasource.datasource import Datasource, ReadTask
from raylite.util.scheduling_strategies import NodeAffinitySchedulingStrategy

BLOCKS_PER_SLOT = 4  # For a user's function, whose rows may take any time.


@dataclass(frozen=True)
class Wanted:
    columns: Columns = None
    predicate: Any = None
    is_limited: bool = False
    slots: int = 0  # The most workers that a user's function will have.


class Node:
    name: str
    inputs: tuple[Node, ...]

    def lower(self, execution: Execution, wanted: Wanted) -> Flow:
        raise NotImplementedError

    def known_rows(self, context: DataContext) -> int | None:
        """Return the count of rows, if it can be told without running a task."""
        return None

    def known_schema(self, context: DataContext) -> pa.Schema | None:
        return None

    def describe(self) -> list[str]:
        below = [node.describe() for node in self.inputs]
        marked = [
            f"{'   ' if at else '+- '}{line}" for each in below for at, line in enumerate(each)
        ]
        return [self.name, *marked]


def on_this_node(placement: Placement) -> Placement:
    here = NodeAffinitySchedulingStrategy(raylite.get_runtime_context().get_node_id(), soft=False)
    return replace(placement, options={**placement.options, "scheduling_strategy": here})


@dataclass(frozen=True)
class Blocks(Node):
    name: str
    pieces: list[Piece]
    is_coarse: bool = False
    inputs = ()

    def lower(self, execution: Execution, wanted: Wanted) -> Flow:
        return passed_on(iter(self.pieces), self.is_coarse)

    def known_rows(self, context: DataContext) -> int:
        return rows_of(self.pieces)

    def known_schema(self, context: DataContext) -> pa.Schema:
        return schema_of(self.pieces)


def schema_of(pieces: list[Piece]) -> pa.Schema:
    filled = [piece for piece in pieces if piece.rows] or pieces
    return _tables.unify((piece.schema for piece in filled), may_pickle=True)


@dataclass(frozen=True)
class Read(Node):
    name: str
    source: Datasource
    block_count: int | None
    placement: Placement
    inputs = ()

    def lower(self, execution: Execution, wanted: Wanted) -> Flow:
        source = self.source
        if wanted.columns is not None or wanted.predicate is not None:
            columns = None if wanted.columns is None else sorted(wanted.columns)
            source = source._narrowed(columns, wanted.predicate)
        tasks = self.tasks(execution.context, execution.capacity, source, wanted.slots)
        is_here = not source.supports_distributed_reads
        flow = Flow(
            (Job([], partial(_read, task.read_fn)) for task in tasks),
            (self.name,),
            placement=on_this_node(self.placement) if is_here else self.placement,
            task_count=len(tasks),
            is_coarse=self.block_count is None and len(tasks) < wanted.slots,
            starts_slowly=wanted.is_limited,
            may_skip=True,
        )
        if not tasks or len(tasks) >= (self.block_count or 0):
            return flow
        return passed_on(_each_sliced(execution.stream(flow), -(-self.block_count // len(tasks))))  # type: ignore[operator]

    def tasks(
        self,
        context: DataContext,
        capacity: Capacity | None = None,
        source: Datasource | None = None,
        slots: int = 0,
    ) -> list[ReadTask]:
        capacity, source = capacity or Capacity(context), source or self.source
        size, count = source.estimate_inmemory_data_size(), 2 * capacity.cpus
        if size is not None:
            count = min(count, size // context.target_min_block_size)
            count = max(count, -(-size // capacity.block_bytes), 1)
        count = self.block_count or int(max(count, slots * BLOCKS_PER_SLOT))
        if "data_context" not in inspect.signature(source.get_read_tasks).parameters:
            return list(source.get_read_tasks(count))
        fitted = replace(context, target_max_block_size=capacity.block_bytes)
        return list(source.get_read_tasks(count, data_context=fitted))

    def known_rows(self, context: DataContext) -> int | None:
        counts = [task.metadata.num_rows for task in self.tasks(context)]
        return None if None in counts else sum(filter(None, counts))

    def known_schema(self, context: DataContext) -> pa.Schema | None:
        schema = next((task.schema for task in self.tasks(context)), None)
        return schema if isinstance(schema, pa.Schema) else None


def _read(read_fn: Callable[[], Any], _: object) -> Tables:
    blocks = read_fn()
    is_one = isinstance(blocks, (pa.Table, dict)) or hasattr(blocks, "iloc")
    return map(_tables.from_batch, [blocks] if is_one else blocks)


def _each_sliced(stream: Stream, parts: int) -> Stream:
    for piece in stream:
        yield from [None] if piece is None else sliced(piece, -(-piece.rows // parts))


@dataclass(frozen=True)
class Map(Node):
    input: Node
    step: Step
    placement: Placement = field(default_factory=Placement)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.step.name

    @property
    def inputs(self) -> tuple[Node, ...]:  # type: ignore[override]
        return (self.input,)

    def describe(self) -> list[str]:
        return self.input.describe() if self.step.is_inner else super().describe()

    def lower(self, execution: Execution, wanted: Wanted) -> Flow:
        step, capacity = self.step, execution.capacity
        slots = capacity.slots(self.placement) if step.function else 0
        predicate = wanted.predicate if step.keeps_values else None
        if step.predicate is not None:
            predicate = step.predicate if predicate is None else step.predicate & predicate
        needed = step.needs(wanted.columns)
        flow = self.input.lower(
            execution, Wanted(needed, predicate, wanted.is_limited, max(slots, wanted.slots))
        )
        should_spread = flow.is_coarse and slots > 1
        # Only the errors of reads and of users' functions may be skipped, and never a writer's.
        is_apart = flow.may_skip and execution.context.max_errored_blocks and not step.function
        if flow.names and not (should_spread or is_apart) and self._may_join(flow):
            return replace(
                flow,
                names=(*flow.names, step.name),
                steps=(*flow.steps, step),
                keeps_blocks=False,
                may_skip=flow.may_skip or bool(step.function),
            )
        stream = execution.stream(flow)
        if should_spread:
            lookahead_bytes = capacity.budget_bytes // 2
            stream = spread(stream, slots * BLOCKS_PER_SLOT, step.min_rows or 1, lookahead_bytes)
        return Flow(
            _jobs(stream, step.min_rows),
            (step.name,),
            (step,),
            self.placement,
            is_coarse=flow.is_coarse and not should_spread,
            starts_slowly=wanted.is_limited,
            may_skip=bool(step.function),
        )

    def _may_join(self, flow: Flow) -> bool:
        if self.step.min_rows or self.step.counts_rows or self.placement.pool:
            return False
        is_free = self.step.is_light and self.placement == Placement()
        return is_free or self.placement == flow.placement


def _jobs(stream: Stream, min_rows: int) -> Iterator[Job | None]:
    held: list[Piece] = []
    rows = 0
    for piece in stream:
        if piece is None:
            yield None
            continue
        held.append(piece)
        if (rows := rows + piece.rows) >= min_rows:
            yield Job(held)
            held, rows = [], 0
    if held:
        yield Job(held)


@dataclass(frozen=True)
class Limit(Node):
    input: Node
    rows: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"Limit({self.rows})"

    @property
    def inputs(self) -> tuple[Node, ...]:  # type: ignore[override]
        return (self.input,)

    def lower(self, execution: Execution, wanted: Wanted) -> Flow:
        below = self.input
        if isinstance(below, Map) and below.step.keeps_rows:
            return replace(below, input=Limit(below.input, self.rows)).lower(execution, wanted)
        flow = below.lower(execution, Wanted(wanted.columns, is_limited=True))
        if flow.names:
            steps = (*flow.steps, _steps.limit(self.rows))
            flow = replace(flow, names=(*flow.names, self.name), steps=steps, starts_slowly=True)
        return passed_on(limited(execution.stream(flow), self.rows), is_coarse=True)


@dataclass(frozen=True)
class Combine(Node):
    """An operator over whole streams. `plan` takes the execution and a stream for each input."""

    name: str
    inputs: tuple[Node, ...]
    plan: Callable[..., Flow]
    needs: Callable[[Columns], Columns] = every_column
    only_moves_rows: bool = False
    collects: bool = False  # It takes all its input before it gives anything.

    def lower(self, execution: Execution, wanted: Wanted) -> Flow:
        below = Wanted(self.needs(wanted.columns), slots=wanted.slots)
        flows = [
            replace(node.lower(execution, below), is_collected=self.collects)
            for node in self.inputs
        ]
        flow = self.plan(execution, *map(execution.stream, flows))
        is_coarse = flow.is_coarse or (not flow.keeps_blocks and any(f.is_coarse for f in flows))
        return replace(flow, is_coarse=is_coarse)

    def known_schema(self, context: DataContext) -> pa.Schema | None:
        return self.inputs[0].known_schema(context) if self.only_moves_rows else None
