"""Runs a generator task: each value that it yields is sent on at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raylite._client.generators import DynamicItems
from raylite._client.worker_context import is_stream_dropped
from raylite._core.client.results import get
from raylite._protocol import requests

if TYPE_CHECKING:
    from raylite._core.client.refs import ObjectRef
    from raylite._worker.host import CallHost

_MAX_ITEMS = 2**32 - 3  # RL_GENERATOR_IDS, less the ids of the task and of the end marker.
_NO_READER = 2**63 - 1  # The daemon's count of read items, once nobody can read any.


def run(worker: CallHost, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return the task's result, or a coroutine for it if the generator is async."""
    sender, values = _Sender(worker), function(*args, **kwargs)
    del args, kwargs
    if hasattr(values, "__anext__"):
        return _run_async(sender, values)
    try:
        for value in values:
            is_last = sender.send(value)
            del value
            if is_last:
                break
            if (permit := sender.ask_permit()) is not None:
                sender.permitted(get(sender.client, permit, None))
    except Exception as error:
        sender.fail(error)
    finally:
        values.close()
    return sender.result()


async def _run_async(sender: _Sender, values: Any) -> Any:
    try:
        async for value in values:
            is_last = sender.send(value)
            del value
            if is_last:
                break
            if (permit := sender.ask_permit()) is not None:
                sender.permitted(await permit)
    except Exception as error:
        sender.fail(error)
    finally:
        await values.aclose()
    return sender.result()


class _Sender:
    def __init__(self, worker: CallHost) -> None:
        call = worker.current_call()
        assert call is not None
        self.client = worker.ref_client
        self._worker = worker
        self._call = call
        self._mode = call.callee.description["yields"]
        self._lead = call.callee.description["backpressure"]
        self._count = self._read_count = 0
        is_stream_dropped.set(False)

    def send(self, value: Any) -> bool:
        """Return whether no more values are wanted."""
        call = self._call
        if call.is_cancelled:  # An actor's call is not interrupted, but it can stop here.
            raise KeyboardInterrupt
        if self._count == _MAX_ITEMS:
            raise ValueError(
                f"{call.name}() has yielded {_MAX_ITEMS} values, the most that one task "
                "can. Go on in another call, or yield the values in batches."
            )
        if self._mode != "results" or call.callee.result_count:
            self._worker.executor.yield_value(call, self._count, value)
            self._count += 1
        return bool(self._mode == "results" and self._count == call.callee.result_count)

    def ask_permit(self) -> ObjectRef[int] | None:
        """If the reader is too far behind, return a ref that is ready once it has caught up."""
        wanted = self._count - self._lead + 1
        if not self._lead or wanted <= self._read_count:
            return None
        permit = self.client.refs.fresh()
        self.client.tell(requests.PauseGenerator(self._call.binary(), wanted, permit.binary()))
        return permit

    def permitted(self, read_count: int) -> None:
        if read_count < 0:
            self._call.is_cancelled = True
            raise KeyboardInterrupt
        self._read_count = read_count
        is_stream_dropped.set(read_count == _NO_READER)

    def fail(self, error: Exception) -> None:
        """A dynamic generator keeps its items, and its error becomes the last of them."""
        if self._mode != "dynamic" or self._call.callee.retries(error):
            raise error
        packed, refs = self._worker.pack_error(self._call, error)
        self._worker.executor.yield_error(self._call, self._count, packed, refs)
        self._count += 1

    def result(self) -> Any:
        callee = self._call.callee
        if self._mode == "dynamic":
            return DynamicItems(self._call.binary(), self._count)
        if self._mode == "results" and self._count < callee.result_count:
            raise ValueError(
                f"{self._call.name}() has num_returns={callee.result_count}, but it yielded only "
                f"{self._count} values."
            )
        # Results that have been yielded keep their values.
        return None if callee.result_count == 1 else [None] * callee.result_count
