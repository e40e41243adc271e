"""Handles, through which Python code calls a deployment, and their responses."""

from __future__ import annotations

import asyncio
import concurrent.futures
import sys
from collections.abc import Generator
from contextlib import suppress
from typing import Any, Generic, NoReturn, TypeVar

import raylite
from raylite._base.validators import flag, ignored, nonempty_text, text
from raylite.exceptions import GetTimeoutError, RayTaskError
from raylite.serve import _link
from raylite.serve._call import Call
from raylite.serve._checks import Rule, check
from raylite.serve._router import Router, never_began
from raylite.serve.context import DeploymentID
from raylite.serve.exceptions import RayServeException, RequestCancelledError

__all__ = ["DeploymentHandle", "DeploymentResponse", "DeploymentResponseGenerator"]

_T = TypeVar("_T")
_RULES: dict[str, Rule] = {
    "method_name": nonempty_text,
    "multiplexed_model_id": text,
    "stream": flag,
    "use_new_handle_api": ignored("there is one kind of handle", True),
    "_prefer_local_routing": ignored("a call goes to the less busy of two replicas", False),
}


class DeploymentHandle(Generic[_T]):
    """Calls a deployment: `handle.remote(...)` for `__call__`, or `handle.method.remote(...)`.

    Any thread or event loop may use it, and it can be passed to tasks, actors and deployments.
    """

    def __init__(
        self,
        deployment_name: str,
        app_name: str,
        _code: str | None = None,
        _options: dict[str, Any] | None = None,
    ) -> None:
        self.deployment_name = deployment_name
        self.app_name = app_name
        self._code = _code  # The version whose replicas it prefers.
        self._options = _options or {}
        self._router: Router | None = None

    def options(self, **options: Any) -> DeploymentHandle[_T]:
        """Return a handle with another `method_name`, `multiplexed_model_id` or `stream`."""
        check("A handle", options, _RULES)
        merged = {**self._options, **options}
        return DeploymentHandle(self.deployment_name, self.app_name, self._code, merged)

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make a request. Return a `DeploymentResponse`, or with `stream=True`, a generator.

        A response or an `ObjectRef` that is a whole argument is replaced by its value.
        """
        if (router := self._router) is None or router.is_closed:
            key = DeploymentID(self.deployment_name, self.app_name)
            router = self._router = _link.current().router(key, self._code)
        options, positional, inputs = self._options, list(args), {}
        for place, value in (*enumerate(args), *kwargs.items()):
            if (future := _as_input(value)) is not None:
                inputs[place] = future
                if isinstance(place, int):
                    positional[place] = None
                else:
                    kwargs[str(place)] = None
        is_stream = options.get("stream", False)
        method, model_id = (
            options.get("method_name", "__call__"),
            options.get("multiplexed_model_id"),
        )
        call = Call(router, method, model_id or "", is_stream)
        response: Any = (DeploymentResponseGenerator if is_stream else DeploymentResponse)(call)
        call.start(positional, kwargs, inputs)
        return response

    def __getattr__(self, name: str) -> DeploymentHandle[_T]:
        if name.startswith(("__", "_ipython_", "_repr_")) and name != "__call__":
            raise AttributeError(name)
        method = self.__dict__[name] = self.options(method_name=name)
        return method

    def __reduce__(self) -> tuple[Any, ...]:
        return DeploymentHandle, (self.deployment_name, self.app_name, self._code, self._options)

    def __repr__(self) -> str:
        return f"DeploymentHandle(deployment={self.deployment_name!r}, app={self.app_name!r})"


class _Response:
    def __init__(self, call: Call) -> None:
        self._call = call

    @property
    def request_id(self) -> str:
        return self._call.id

    def cancel(self) -> None:
        """Drop the request, or cancel its coroutine and the requests that it has made."""
        self._call.cancel()

    def cancelled(self) -> bool:
        return self._call.is_cancelled

    def __reduce__(self) -> NoReturn:
        raise RayServeException(
            f"A {type(self).__name__} cannot be stored, returned or put inside another value. "
            "Get its result first. One that is no stream can also be a whole argument of a handle."
        )

    async def _wait(self, future: concurrent.futures.Future[Any]) -> None:
        if future.done():
            return
        loop = asyncio.get_running_loop()
        done = loop.create_future()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(_set_done, done)

        future.add_done_callback(wake)
        try:
            await done
        except asyncio.CancelledError:
            self.cancel()
            raise


class DeploymentResponse(_Response, Generic[_T]):
    """A result to come. Await it, call `result()`, or pass it to another handle's call."""

    def result(self, *, timeout_s: float | None = None, _skip_asyncio_check: bool = False) -> _T:
        """Wait for the result. After `timeout_s`, raise `TimeoutError`; the request goes on."""
        try:
            error = self._call.future.exception(timeout_s)
        except concurrent.futures.TimeoutError:
            raise GetTimeoutError(
                f"The request {self.request_id} has no result after {timeout_s:g} s. Wait again, "
                "or cancel it. serve.status() shows whether its deployment has replicas."
            ) from None
        self._call.is_read = True
        if error is not None:
            raise error
        return self._call.future.result()  # type: ignore[no-any-return]

    def __await__(self) -> Generator[Any, None, _T]:
        yield from self._wait(self._call.future).__await__()
        return self.result()

    async def _to_object_ref(self) -> raylite.ObjectRef[_T]:
        await self._wait(future := self._as_ref())
        return future.result()

    def _to_object_ref_sync(self, _timeout_s: float | None = None) -> raylite.ObjectRef[_T]:
        return self._as_ref().result(_timeout_s)

    def _as_ref(self) -> concurrent.futures.Future[raylite.ObjectRef[_T]]:
        call, future = self._call, concurrent.futures.Future[Any]()
        call.is_read = True

        def forward(done: concurrent.futures.Future[Any]) -> None:
            if (error := done.exception()) is None:
                future.set_result(call.ref)
            else:
                future.set_exception(error)

        call.future.add_done_callback(forward)
        return future


class DeploymentResponseGenerator(_Response, Generic[_T]):
    """What a generator method yields. Read it with `for` or `async for`. Dropping it cancels it."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        assert call.attempt is not None
        self._attempt = call.attempt
        self._has_ended = False

    def __iter__(self) -> DeploymentResponseGenerator[_T]:
        return self

    def __aiter__(self) -> DeploymentResponseGenerator[_T]:
        return self

    def __next__(self) -> _T:
        self._call.is_read = True
        while not self._has_ended:
            try:
                return raylite.get(next(self._items()))  # type: ignore[no-any-return]
            except Exception as error:
                self._handle(error, StopIteration)
        raise StopIteration

    async def __anext__(self) -> _T:
        self._call.is_read = True
        while not self._has_ended:
            await self._wait(self._attempt)
            try:
                return await (await anext(self._items()))  # type: ignore[no-any-return]
            except asyncio.CancelledError:
                self.cancel()
                raise
            except Exception as error:
                self._handle(error, StopAsyncIteration)
        raise StopAsyncIteration

    def __await__(self) -> NoReturn:
        raise TypeError("A stream cannot be awaited. Read it with `async for`.")

    def __del__(self) -> None:
        if not (self._has_ended or sys.is_finalizing()):
            self.cancel()

    def _items(self) -> Any:
        if self._call.is_cancelled:
            raise RequestCancelledError(self.request_id)
        return self._attempt.result().items

    def _handle(self, error: Exception, end: type[Exception]) -> None:
        if self._call.is_cancelled:
            raise RequestCancelledError(self.request_id) from None
        if never_began(error) and self._attempt.exception() is None:
            self._attempt = self._attempt.result().following
            return
        self._has_ended = True
        if type(error) is end:
            return
        if not isinstance(error, RayTaskError):
            self.cancel()  # It still runs, if only an item could not be read.
        raise error


def _set_done(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _as_input(value: Any) -> concurrent.futures.Future[Any] | None:
    """Return a future for an argument that is not yet ready to be sent."""
    if isinstance(value, DeploymentResponse):
        return value._as_ref()
    if (requests := sys.modules.get("starlette.requests")) and isinstance(value, requests.Request):
        from raylite.serve._asgi import make_portable

        return make_portable(value)
    return None
