"""`@serve.ingress`: an ASGI application as a deployment's HTTP interface."""

from __future__ import annotations

import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import MethodType
from typing import Any

from raylite._base.validators import show, warn_ignored
from raylite.serve._asgi import ASGIApp
from raylite.serve.exceptions import BackPressureError, DeploymentUnavailableError

_APP = "__serve_asgi_app__"  # A class's attribute: a tuple, so that a function stays unbound.
_BUILDER = "__serve_build_asgi_app__"


def ingress(app: Any = None) -> Callable[..., Any]:
    """Have an ASGI application answer a deployment class's HTTP requests and WebSockets.

    Args:
        app: The application, or a function of no arguments that makes it in each replica. Methods
            of the class can be FastAPI's endpoints. With None, the class's method
            `__serve_build_asgi_app__` makes it.
    """
    if app is not None and (inspect.isclass(app) or not callable(app)):
        raise TypeError(f"serve.ingress() takes an ASGI application, not {show(app)}.")

    def decorate(cls: Any = _ASGIIngressDeployment) -> Any:
        if not inspect.isclass(cls):
            raise ValueError(
                f"@serve.ingress goes on a class, below @serve.deployment, not on {show(cls)}."
            )
        if any("__call__" in vars(base) for base in cls.__mro__):
            raise ValueError(
                f"{cls.__name__} has a __call__ method, but its ASGI application answers its "
                "requests. Give the method another name."
            )
        if app is None and not hasattr(cls, _BUILDER):
            raise ValueError(f"Give serve.ingress() an application, or {cls.__name__} {_BUILDER}.")
        names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
        return type(cls)(cls.__name__, (cls,), {**names, _APP: (app,)})  # type: ignore[misc]

    return decorate


class _ASGIIngressDeployment:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Arguments only make other deployments part of the application."""


_ASGIIngressDeployment.__name__ = "ASGIIngressDeployment"


def is_ingress(definition: Any) -> bool:
    return hasattr(definition, _APP)


def resolve_annotations(cls: type) -> None:
    """A pickled endpoint lacks the globals that only its annotations name."""
    for _, route in _api_routes(getattr(cls, _APP)[0]):
        with suppress(NameError, AttributeError, TypeError):
            hints = typing.get_type_hints(route.endpoint, include_extras=True)
            if any(isinstance(each, str) for each in route.endpoint.__annotations__.values()):
                plain = {k: None if v is type(None) else v for k, v in hints.items()}
                route.endpoint.__annotations__ = plain


async def build_asgi_app(instance: Any) -> ASGIApp | None:
    """Return the application of a deployment's instance, if it has one."""
    if not is_ingress(instance):
        return None
    (app,) = getattr(instance, _APP)
    if app is None:
        app = getattr(instance, _BUILDER)()
    elif inspect.isfunction(app) and not _needs_arguments(app):
        app = app()
    if inspect.iscoroutine(app):
        app = await app
    if not callable(app):
        raise TypeError(f"The ingress's builder returned {show(app)}, not an ASGI application.")
    for router, route in list(_api_routes(app)):
        _bind(router, route, instance)
    _turn_debug_off(app)
    if isinstance(handlers := getattr(app, "exception_handlers", None), dict):
        for kind in (BackPressureError, DeploymentUnavailableError):
            handlers.setdefault(kind, _answer_unavailable)
    return app  # type: ignore[no-any-return]


def _turn_debug_off(app: Any) -> None:
    """Also in the applications that it wraps or mounts."""
    parts, seen = [app], set()
    for part in parts:
        if part is not None and id(part) not in seen:
            seen.add(id(part))
            if getattr(part, "debug", None) is True:
                warn_ignored("an ASGI application's debug=True", "it would send tracebacks")
                part.debug = False
            parts += [getattr(part, name, None) for name in ("app", "original_router")]
            parts += routes if isinstance(routes := getattr(part, "routes", None), list) else []


def _needs_arguments(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.default is each.empty for each in parameters)


async def _answer_unavailable(request: Any, error: Exception) -> Any:
    from starlette.responses import JSONResponse

    detail = "A deployment that this request needs is overloaded or unavailable."
    return JSONResponse({"detail": detail}, 503)


def _api_routes(app: Any) -> Iterator[tuple[Any, Any]]:
    """Yield FastAPI's routes, each with its router. From 0.137 on, routers stay nested."""
    if (routing := sys.modules.get("fastapi.routing")) is None:
        return
    router = getattr(app, "router", app)
    for route in getattr(router, "routes", ()):
        if isinstance(route, (routing.APIRoute, routing.APIWebSocketRoute)):
            yield router, route
        elif (inner := getattr(route, "original_router", getattr(route, "app", None))) is not None:
            yield from _api_routes(inner)


def _bind(router: Any, route: Any, instance: Any) -> None:
    """Set a route up again around the bound method, if its endpoint is a method of the instance."""
    from fastapi.routing import APIRoute, APIWebSocketRoute

    endpoint = route.endpoint
    if not inspect.isfunction(endpoint):
        return
    owner_name, _, name = endpoint.__qualname__.rpartition(".")
    owner_name = owner_name.rpartition(".")[2]  # A pickled class keeps only its plain name.
    owners = [base for base in type(instance).__mro__ if base.__name__ == owner_name]
    members = [vars(base)[name] for base in owners if name in vars(base)]
    if not owners:
        if next(iter(inspect.signature(endpoint).parameters), None) == "self":
            router.routes.remove(route)  # Another deployment's class shares the application.
        return
    if any(isinstance(member, staticmethod) for member in members):
        return
    is_of_class = any(isinstance(member, classmethod) for member in members)
    kind = APIRoute if isinstance(route, APIRoute) else APIWebSocketRoute
    names = inspect.signature(kind.__init__).parameters
    options = {each: vars(route)[each] for each in names if each in vars(route)}
    if "dependency_overrides_provider" not in options:
        options["dependency_overrides_provider"] = router.dependency_overrides_provider
    if getattr(route, "stream_item_type", None) is not None:
        del options["response_model"]  # Or FastAPI would not read the annotation again.
    options["endpoint"] = MethodType(endpoint, type(instance) if is_of_class else instance)
    kind.__init__(route, **options)
