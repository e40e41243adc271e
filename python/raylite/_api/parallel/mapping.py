"""`raylite.map`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any

from raylite._api.lifecycle import is_initialized
from raylite._api.objects import cancel, get, wait
from raylite._api.parallel import calls
from raylite._base.extras import import_extra
from raylite._base.validators import require, show
from raylite._core.client.refs import ObjectRef
from raylite.remote_function import RemoteFunction

_TASKS_PER_WORKER = 4


def map(
    fn: Callable[..., Any] | RemoteFunction,
    iterable: Iterable[Any],
    /,
    *iterables: Iterable[Any],
    ordered: bool = True,
    chunksize: int = 1,
    max_in_flight: int | None = None,
    progress: bool | str = False,
    **options: Any,
) -> Generator[Any, None, None]:
    """Like the built-in `map`, in parallel. It reads its input only as its results are taken.

    An error ends the generator, as does closing or dropping it. Unfinished tasks are cancelled.

    Args:
        fn: Any callable, or a remote function.
        ordered: With False, results come as they are ready.
        chunksize: How many items make one task.
        max_in_flight: How many tasks may have been submitted and not yet taken. By default, four
            times what the cluster can run at once.
        progress: True, or a title, shows a bar on stderr. That needs tqdm.
        options: The options of each task, such as `num_gpus=1`.
    """
    plain, own_options = calls.unwrap(fn)
    if not callable(plain):
        raise TypeError(f"map() takes a function first, but got {show(fn)}.")
    calls.check_options(options)
    options = {**own_options, **options}
    size = calls.positive("chunksize", chunksize)
    bound = None if max_in_flight is None else calls.positive("max_in_flight", max_in_flight)
    require("progress", progress, (bool, str), "True, False or a title")
    sources = iterable, *iterables
    arguments: Iterator[tuple[Any, ...]] = zip(*sources, strict=False)
    if size > 1:
        arguments = zip(calls.chunks(arguments, size))
    capacity = calls.Capacity(options)
    results = _results(
        calls.as_task(plain, options, is_chunked=size > 1),
        arguments,
        lambda: bound or _TASKS_PER_WORKER * capacity(),
        ordered,
        size > 1,
    )
    if not progress:
        return results
    lengths = [len(source) for source in sources if isinstance(source, Sized)]
    total = min(lengths) if len(lengths) == len(sources) else None
    title = progress if isinstance(progress, str) else calls.name_of(plain)
    bar_class = import_extra("tqdm.auto", "map(progress=...)", "progress").tqdm
    return _with_bar(bar_class, results, title, total)


def _results(
    task: RemoteFunction,
    arguments: Iterator[tuple[Any, ...]],
    limit: Callable[[], int],
    is_ordered: bool,
    is_chunked: bool,
) -> Generator[Any, None, None]:
    in_flight: deque[ObjectRef[Any]] = deque()
    input_error: Exception | None = None
    calls.connect()
    try:
        while True:
            try:
                while len(in_flight) < limit() and (args := next(arguments, None)) is not None:
                    in_flight.append(task.remote(*args))
            except Exception as error:  # Raised after the earlier results have been yielded.
                input_error, arguments = error, iter(())
            if not in_flight:
                break
            ref = in_flight[0] if is_ordered else wait(list(in_flight))[0][0]
            value = get(ref)
            in_flight.remove(ref)
            del ref
            if is_chunked:
                yield from value
            else:
                yield value
        if input_error is not None:
            raise input_error
    finally:
        while in_flight and is_initialized():
            cancel(in_flight.pop())


def _with_bar(
    bar_class: Any, results: Generator[Any, None, None], title: str, total: int | None
) -> Generator[Any, None, None]:
    try:
        with bar_class(desc=title, total=total) as bar:
            for value in results:
                bar.update()
                yield value
    finally:
        results.close()
