"""Between plain Python and ASGI: results as responses, requests as values, and lifespans."""

from __future__ import annotations

import asyncio
import concurrent.futures
import dataclasses
import inspect
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

Message = MutableMapping[str, Any]
Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
ASGIApp = Callable[[Scope, Receive, Send], Awaitable[None]]

LOOP_KEY = "raylite.loop"  # In a scope: the event loop that reads the request's body.
_COPY_KEY = "raylite.copy"
_PLAIN_KEYS = """
    type asgi http_version method scheme path raw_path query_string root_path headers client server
    subprotocols path_params
""".split()  # noqa: SIM905


async def send_value(value: Any, scope: Scope, receive: Receive, send: Send) -> None:
    """Answer with what a deployment's `__call__` has returned."""
    if isinstance(value, str):
        await send_body(send, 200, value.encode())
    elif value is None or isinstance(value, bytes):
        await send_body(send, 200, value or b"", b"text/plain")
    else:
        from starlette.responses import Response, StreamingResponse

        if isinstance(value, (Iterator, AsyncIterator)):
            value = StreamingResponse(value)
        if isinstance(value, Response):
            await value(scope, receive, send)
        else:
            await send_body(send, 200, _to_json(value).encode(), b"application/json")


async def send_body(
    send: Send, status: int, body: bytes, kind: bytes = b"text/plain; charset=utf-8"
) -> None:
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def _to_json(value: Any) -> str:
    try:
        return _ENCODER.encode(value)
    except TypeError:  # The encoder asks `default` about values, but never about keys.
        return _ENCODER.encode(_with_plain_keys(value))


def _with_plain_keys(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_with_plain_keys, value))
    if not isinstance(value, Mapping):
        return value
    plain = (str, int, float, type(None))
    keys = (key if isinstance(key, plain) else _as_json(key) for key in value)
    return dict(zip(keys, map(_with_plain_keys, value.values()), strict=True))


def _as_json(value: Any) -> Any:
    if inspect.isawaitable(value):
        raise TypeError(f"A {type(value).__name__} cannot be sent as JSON. Await it first.")
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "columns") and hasattr(value, "to_dict"):
        return value.to_dict(orient="records")
    for method in ("tolist", "isoformat"):  # Arrays, tensors and their scalars; dates and times.
        if hasattr(value, method):
            return getattr(value, method)()
    for kinds, convert in _CONVERSIONS:
        if isinstance(value, kinds):
            return convert(value)
    raise TypeError(
        f"A {type(value).__name__} cannot be sent as JSON. Convert it to dicts, lists, strings "
        "and numbers, or return a starlette Response."
    )


_CONVERSIONS: list[tuple[Any, Callable[[Any], Any]]] = [
    (Enum, lambda value: value.value),
    ((set, frozenset), list),
    (Mapping, dict),
    (bytes, bytes.decode),
    (Decimal, float),
    ((UUID, PurePath), str),
]
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_as_json)


def plain_scope(scope: Scope) -> Scope:
    """Return the part of a scope that can go to another process."""
    return {key: scope[key] for key in _PLAIN_KEYS if key in scope}


def replay(body: bytes) -> Receive:
    """Return a `receive` that gives the whole body. A client's leaving comes as a cancellation."""
    messages: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive() -> Message:
        return messages.pop() if messages else await asyncio.Future[Message]()

    return receive


@dataclasses.dataclass
class _PortableRequest:
    """Unpickles as a starlette `Request`."""

    scope: Scope
    body: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_request, (self.scope, self.body)


def _rebuild_request(scope: Scope, body: bytes) -> Any:
    from starlette.requests import Request

    request = Request(scope, replay(body))
    scope[_COPY_KEY] = future = concurrent.futures.Future[Any]()
    future.set_result(_PortableRequest(plain_scope(scope), body))
    return request


def make_portable(request: Any) -> concurrent.futures.Future[Any] | None:
    """Return a future for a copy of a request, with its body, that a handle can pass on."""
    scope = request.scope

    async def read() -> _PortableRequest:
        return _PortableRequest(plain_scope(scope), await request.body())

    if _COPY_KEY not in scope and LOOP_KEY in scope:
        scope[_COPY_KEY] = asyncio.run_coroutine_threadsafe(read(), scope[LOOP_KEY])
    return scope.get(_COPY_KEY)  # type: ignore[no-any-return]


class Lifespan:
    """Runs an application's lifespan, if it has one."""

    def __init__(self, app: ASGIApp) -> None:
        self.state: dict[str, Any] = {}
        self._events: asyncio.Queue[Message] = asyncio.Queue()
        self._answers: asyncio.Queue[Message] = asyncio.Queue()
        self._task = asyncio.create_task(self._run(app))

    async def signal(self, event: str) -> None:
        """Send "startup" or "shutdown", and wait until the application has dealt with it."""
        if self._task.done() and self._answers.empty():
            return
        self._events.put_nowait({"type": f"lifespan.{event}"})
        answer = await self._answers.get()
        if answer["type"].endswith(".failed"):
            raise RuntimeError(f"The application's {event} failed.\n{answer.get('message', '')}")

    async def _run(self, app: ASGIApp) -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": self.state}
        # By ASGI's rules, an application that knows no lifespans raises, and runs anyway.
        with suppress(Exception):
            await app(scope, self._events.get, self._answers.put)
        self._answers.put_nowait({"type": "ended"})
