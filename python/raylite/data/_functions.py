"""The steps that call a user's function or class, on rows, batches or groups."""

from __future__ import annotations

import difflib
import inspect
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sized
from functools import cache, partial
from itertools import islice
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raylite._base.validators import show
from raylite.data import _keys, _tables
from raylite.data._columns import from_values
from raylite.data._compute import Placement, placement
from raylite.data._task import Step, Tables, Task, joined, rebatched
from raylite.data.context import DataContext
from raylite.exceptions import UserCodeException

_AWAITED_AT_ONCE = 16
_AWAITED_AHEAD = 128  # So that one slow call does not hold up those after it.
_ARGUMENTS = ("fn_args", "fn_kwargs", "fn_constructor_args", "fn_constructor_kwargs")
_OWN_OPTIONS = (*_ARGUMENTS, "batch_size", "batch_format", "compute", "concurrency")


@cache
def _event_loop() -> Any:
    """Return the one loop of this worker, to which a function's connections may be bound."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="raylite.data", daemon=True).start()
    return loop


def _is_operator_class(fn: Any) -> bool:
    """A built-in class, like `dict`, is used as a function."""
    if not isinstance(fn, type) or fn.__module__ == "builtins":
        return False
    if "__call__" not in dir(fn):
        raise TypeError(f"{fn.__name__} needs a __call__ method, which takes a row or a batch.")
    return True


class UserFunction:
    def __init__(
        self,
        operator: str,
        fn: Any,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: dict[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: dict[str, Any] | None = None,
        *,
        raises_as_is: bool = False,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"{operator} needs a function or a class, not {show(fn)}.")
        self.is_class = _is_operator_class(fn)
        if not self.is_class and (fn_constructor_args or fn_constructor_kwargs):
            raise ValueError(
                f"fn_constructor_args and fn_constructor_kwargs are for a class, not {show(fn)}. "
                "Use fn_args and fn_kwargs."
            )
        inner = fn.func if isinstance(fn, partial) else fn
        self.name = f"{operator}({getattr(inner, '__name__', type(inner).__name__)})"
        self.fn = fn
        call = inner if inspect.isroutine(inner) else inner.__call__  # type: ignore[operator]
        self._is_async = inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call)
        self._arguments = tuple(fn_args or ()), fn_kwargs or {}
        self._constructor = tuple(fn_constructor_args or ()), fn_constructor_kwargs or {}
        self._raises_as_is = raises_as_is
        self._callable: Any = None

    def start(self) -> None:
        args, kwargs = self._constructor
        self._callable = self.fn(*args, **kwargs) if self.is_class else self.fn

    def calls(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yield what the function returns for each item. For a generator, that is an iterator."""
        if self._callable is None:
            self.start()
        if self._is_async:
            yield from self._awaited(iter(items))
            return
        call, (args, kwargs) = self._callable, self._arguments
        for item in items:
            try:
                result = call(item, *args, **kwargs)
            except Exception as error:
                self._fail(error)
            yield self._guarded(result) if inspect.isgenerator(result) else result

    def _guarded(self, results: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from results
        except Exception as error:
            self._fail(error)

    def _awaited(self, items: Iterator[Any]) -> Iterator[Any]:
        import asyncio

        async def one(item: Any) -> Any:
            async with turns:
                result = self._callable(item, *self._arguments[0], **self._arguments[1])
                if isinstance(result, AsyncIterator):
                    return iter([each async for each in result])
                return await result

        turns, calls = asyncio.Semaphore(_AWAITED_AT_ONCE), deque[Any]()
        try:
            while True:
                for item in islice(items, _AWAITED_AHEAD - len(calls)):
                    calls.append(asyncio.run_coroutine_threadsafe(one(item), _event_loop()))
                if not calls:
                    return
                error = calls[0].exception()
                yield self._fail(error) if error else calls.popleft().result()
        finally:
            for call in calls:
                call.cancel()

    def _fail(self, error: BaseException) -> NoReturn:
        if self._raises_as_is or DataContext.get_current().raise_original_map_exception:
            raise error
        hint = ". To change a batch in place, pass zero_copy_batch=False."
        cause = f"{type(error).__name__}: {error}{hint * ('is read-only' in str(error))}"
        raise UserCodeException(f"{self.name} raised {cause}") from error


def parse(operator: str, fn: Any, options: dict[str, Any]) -> tuple[UserFunction, Placement]:
    """Check an operator's options, and divide them between its function and its workers."""
    arguments = {name: options.pop(name, None) for name in _ARGUMENTS}
    for name in options.keys() - {"max_concurrency"}:
        if (meant := difflib.get_close_matches(name, _OWN_OPTIONS, 1, 0.8)) and meant != [name]:
            raise ValueError(f"{operator} has no option {name!r}. Did you mean {meant[0]!r}?")
    where = placement(_is_operator_class(fn), **options)
    # The core retries an exception by its class, which a wrapper would hide.
    is_listed = isinstance(where.options.get("retry_exceptions"), (list, tuple))
    return UserFunction(operator, fn, **arguments, raises_as_is=is_listed), where


def row_step(function: UserFunction, is_flat: bool) -> Step:
    run = partial(_map_rows, function, is_flat)
    return Step(function.name, run, function=function, keeps_rows=not is_flat)


def _map_rows(function: UserFunction, is_flat: bool, tables: Tables, task: Task) -> Tables:
    most = 1  # A row may be an image, so this grows only while the tables are small.
    for table in tables:
        _refuse_fine_times(function.name, table)
        rows: list[dict[str, Any]] = []
        for result in function.calls(_tables.iter_rows(table)):
            if is_flat and (isinstance(result, Mapping) or not isinstance(result, Iterable)):
                raise ValueError(f"{function.name} must return a list of rows, not {show(result)}.")
            for row in result if is_flat else (result,):
                if not isinstance(row, (dict, Mapping)):
                    raise ValueError(
                        f"{function.name} must give each row as a dict, not {show(row)}. Wrap a "
                        "value as {'item': value}."
                    )
                rows.append({k: _own(v) if type(v) is np.ndarray else v for k, v in row.items()})
                if len(rows) >= most:
                    yield (made := _tables.from_rows(rows, table.schema))
                    fitting = len(rows) * task.block_bytes // (8 * _tables.bytes_of(made) + 1)
                    rows, most = [], max(1, min(16 * most, fitting, _tables.ROWS_AT_ONCE))
        if rows:
            yield _tables.from_rows(rows, table.schema)


def _refuse_fine_times(operator: str, table: pa.Table) -> None:
    """Python's times of day end at microseconds, and Arrow would drop the rest in silence."""
    for field, values in zip(table.schema, table.columns, strict=True):
        if field.type == pa.time64("ns") and pc.any(pc.not_equal(pc.nanosecond(values), 0)).as_py():
            raise ValueError(
                f"{operator} would lose the nanoseconds of the column {field.name!r}. Cast it to "
                "int64 first, or use map_batches with batch_format='pyarrow'."
            )


def filter_step(function: UserFunction) -> Step:
    return Step(function.name, partial(_filter_rows, function), function=function)


def _filter_rows(function: UserFunction, tables: Tables, _: Task) -> Tables:
    for table in tables:
        for start in range(0, len(table) or bool(table.num_columns), _tables.ROWS_AT_ONCE):
            part = table.slice(start, _tables.ROWS_AT_ONCE)
            yield part.filter(
                pa.array(map(bool, function.calls(_tables.iter_rows(part))), pa.bool_())
            )


def column_step(function: UserFunction, name: str, batch_format: str) -> Step:
    run = partial(_add_column, function, name, batch_format)
    return Step(function.name, run, function=function)


def _add_column(
    function: UserFunction, name: str, batch_format: str, tables: Tables, task: Task
) -> Tables:
    for table in filter(len, joined(tables, task.block_bytes)):
        [values] = function.calls([_tables.to_batch(table, batch_format)])
        if isinstance(values, (str, bytes)) or not isinstance(values, Sized):
            values = [values] * len(table)
        elif len(getattr(values, "columns", ())) == 1:  # A DataFrame.
            values = values.iloc[:, 0]  # type: ignore[attr-defined]
        if hasattr(values, "iloc") and sorted(values.index) == list(range(len(table))):
            values = values.sort_index()  # As an assignment in pandas does, it goes by the index.
        if len(values) != len(table):
            raise ValueError(f"{function.name} gave {len(values)} values for {len(table)} rows.")
        yield _tables.with_column(table, name, from_values(values))


def batch_step(
    function: UserFunction,
    batch_format: str,
    may_view: bool,
    batch_size: int | None,
    keeps_rows: bool,
) -> Step:
    batches = partial(_batches, batch_size)
    run = partial(_map_batches, function, batches, batch_format, may_view)
    return Step(
        function.name, run, function=function, keeps_rows=keeps_rows, min_rows=batch_size or 0
    )


def _batches(batch_size: int | None, tables: Tables, task: Task) -> Tables:
    if batch_size is None:
        return filter(len, joined(tables, task.block_bytes))
    return rebatched(tables, batch_size)


def group_step(function: UserFunction, batch_format: str, may_view: bool, keys: list[str]) -> Step:
    """Each table that reaches it must be sorted by the keys, and hold its groups whole."""
    run = partial(_map_batches, function, partial(_groups, keys), batch_format, may_view)
    return Step(function.name, run, function=function)


def _groups(keys: list[str], tables: Tables, _: Task) -> Tables:
    for table in filter(len, tables):
        starts = _keys.group_starts(table, keys) if keys else [0]
        for start, end in zip(starts, [*starts[1:], len(table)], strict=True):
            yield table.slice(start, end - start)


def _map_batches(
    function: UserFunction,
    batches: Callable[[Tables, Task], Tables],
    batch_format: str,
    may_view: bool,
    tables: Tables,
    task: Task,
) -> Tables:
    given: list[tuple[pa.Table, Any]] = []  # The batches that the function has yet to answer.

    def formatted() -> Iterator[Any]:
        for table in batches(tables, task):
            batch = _tables.to_batch(table, batch_format)
            if batch_format == "numpy" and not may_view:
                batch = {name: np.array(values) for name, values in batch.items()}
            elif batch_format == "pandas" and not may_view:
                batch = batch.copy()
            given.append((table, dict(batch) if batch_format == "numpy" else {}))
            yield batch

    for result in function.calls(formatted()):
        table, arrays = given.pop(0)
        for batch in result if isinstance(result, Iterator) else (result,):
            if isinstance(batch, Mapping):
                batch = {name: _kept(name, each, table, arrays) for name, each in batch.items()}
            try:
                yield _tables.from_batch(batch, table.schema)
            except ValueError as error:
                raise ValueError(f"{function.name} returned a bad batch. {error}") from None


def _kept(name: str, values: Any, table: pa.Table, arrays: dict[str, Any]) -> Any:
    """Return the Arrow column if the function passed it on unchanged, since NumPy loses types."""
    if not isinstance(values, np.ndarray):
        return values.numpy(force=True).copy() if hasattr(values, "requires_grad") else values
    if name in arrays and id(values) == id(arrays[name]):
        column = table[name]
        if not values.flags.writeable and len(values) == len(column):
            return column
        is_float = values.dtype.kind == "f" and column.null_count
        if is_float and np.array_equal(values, _tables.to_numpy(column), equal_nan=True):
            return column
    return _own(values)


def _own(values: NDArray[Any]) -> NDArray[Any]:
    """Arrow would share an array's memory, and the function may fill it again at its next call."""
    return values.copy() if values.flags.writeable and values.dtype != object else values
