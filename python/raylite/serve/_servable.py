"""A deployment's own code in its replica: making it, calling it, and ending it."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from raylite._base.validators import suggest
from raylite.serve._asgi import LOOP_KEY, ASGIApp, Lifespan, Receive, Scope, Send, send_value
from raylite.serve._gate import Gate
from raylite.serve._ingress import build_asgi_app
from raylite.serve._state import UNLIMITED

_DONE = object()
_OWN_MODULES = "raylite.", "asyncio.", "concurrent.futures.", "importlib"
_MAX_CHARACTERS = 20_000


class Servable:
    def __init__(self, name: str, gate: Gate) -> None:
        self.object: Any = None
        self._gate = gate
        self._name = name
        self._loop = asyncio.get_running_loop()
        # The replica's gate bounds the threads, since each has a slot until its call ends.
        self._threads = ThreadPoolExecutor(UNLIMITED, "raylite-serve")
        self._methods: dict[str, tuple[Callable[..., Any], bool]] = {}
        self._is_function = False
        self._app: ASGIApp | None = None
        self._lifespan: Lifespan | None = None
        self._takes_request: bool | None = None

    async def construct(self, definition: Any, args: Any, kwargs: dict[str, Any]) -> None:
        from starlette.requests import Request

        self._request_class = Request
        self._is_function = not inspect.isclass(definition)
        if self._is_function:
            self.object = definition
        elif inspect.iscoroutinefunction(definition.__init__):
            self.object = definition.__new__(definition)
            await self.object.__init__(*args, **kwargs)
        else:
            self.object = definition(*args, **kwargs)

    async def start_app(self) -> None:
        if not self._is_function and (app := await build_asgi_app(self.object)) is not None:
            self._app, self._lifespan = app, Lifespan(app)
            await self._lifespan.signal("startup")

    async def end(self) -> None:
        try:
            if self._lifespan is not None:
                await self._lifespan.signal("shutdown")
        finally:
            if self.has("__del__"):
                await self.call("__del__")

    def has(self, method: str) -> bool:
        return not self._is_function and hasattr(self.object, method)

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        method, is_async = self._methods.get(name) or self._find(name)
        if is_async:
            result = method(*args, **kwargs)
        else:
            result = await self._in_thread(partial(method, *args, **kwargs))
        return await result if inspect.iscoroutine(result) else result

    async def items(self, generator: Any) -> AsyncIterator[Any]:
        if inspect.isasyncgen(generator):
            try:
                async for item in generator:
                    yield item
            finally:
                await generator.aclose()
            return
        lock = threading.Lock()  # After a cancellation, `close` must wait for the last `next`.

        def locked(function: Callable[..., Any], *args: Any) -> Awaitable[Any]:
            def run() -> Any:
                with lock:
                    return function(*args)

            return self._in_thread(run)

        try:
            while (item := await locked(next, generator, _DONE)) is not _DONE:
                yield item
        finally:
            await locked(generator.close)

    def respond(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        scope[LOOP_KEY] = self._loop
        if self._app is not None and self._lifespan is not None:
            scope["state"] = self._lifespan.state.copy()
            return self._app(scope, receive, send)
        if scope["type"] != "http":
            return send({"type": "websocket.close"})  # Only an ASGI application has WebSockets.
        return self._call_with_request(scope, receive, send)

    async def _call_with_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._takes_request is None:
            self._takes_request = bool(inspect.signature(self._find("__call__")[0]).parameters)
        args = (self._request_class(scope, receive, send),) if self._takes_request else ()
        await send_value(await self.call("__call__", *args), scope, receive, send)

    def _find(self, name: str) -> tuple[Callable[..., Any], bool]:
        method = self.object if self._is_function else getattr(self.object, name, None)
        if not callable(method):
            kind = type(self.object)
            known = [each for each in dir(kind) if callable(getattr(kind, each, None))]
            hint = "Add one, or @serve.ingress." if name == "__call__" else suggest(name, known)
            raise AttributeError(f"The deployment {self._name!r} has no method {name!r}. {hint}")
        is_async = inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
        self._methods[name] = method, is_async
        return method, is_async

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        """A thread cannot be interrupted, so it outlives a cancellation, in a slot of its own."""
        future = self._loop.run_in_executor(
            self._threads, contextvars.copy_context().run, _without_stop_iteration, function
        )
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            self._gate.occupy_until(future)
            raise


def _without_stop_iteration(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except StopIteration as error:  # A future cannot hold one, and would never be done.
        raise RuntimeError("The deployment raised StopIteration.") from error


def is_stream(value: object) -> bool:
    return inspect.isgenerator(value) or inspect.isasyncgen(value)


def describe(error: BaseException) -> str:
    """Return the traceback from the user's first frame on."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        entry = entry.tb_next
    text = "".join(traceback.format_exception(type(error), error, entry)).rstrip()
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
