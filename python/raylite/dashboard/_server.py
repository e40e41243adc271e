"""The routes, and the server that runs them."""

from __future__ import annotations

import asyncio
import json
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from raylite import exceptions
from raylite.dashboard import _data, _prometheus, _queries, _serve, _train, _tune
from raylite.dashboard._guard import Guard
from raylite.dashboard._history import History
from raylite.util.state.exception import RayStateApiException

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_CONNECTIONS = 200


def serve(
    listener: socket.socket,
    token: str,
    names: list[str],
    identity: dict[str, Any],
    on_ready: Callable[[], None],
) -> None:
    history = History()
    queries: dict[str, Callable[[_queries.Query], Any]] = {
        "overview": _queries.overview,
        "history": lambda query: history.read(query.number("since", 0, 2**53)),
        "list/{kind}": _queries.rows,
        "item/{kind}/{id}": _queries.item,
        "logs": _queries.log_files,
        "log": _queries.log,
        "timeline": _queries.timeline,
        "datasets": _data.runs,
        "datasets/{id}": _data.run,
        "trainings": _train.runs,
        "trainings/{id}": _train.run,
        "experiments": _tune.experiments,
        "experiments/{id}": _tune.experiment,
        "serve": _serve.applications,
        "metrics": _prometheus.users_rows,
    }
    open_routes = {**_files(), "/api/node": lambda _: _json(identity)}
    routes = [
        *(Route(f"/api/{path}", _as_json(query)) for path, query in queries.items()),
        Route("/metrics", _explaining(lambda _: Response(*_prometheus.render()))),
        *(Route(path, endpoint) for path, endpoint in open_routes.items()),
    ]
    config = uvicorn.Config(
        Guard(Starlette(routes=routes), token, names, open_routes.keys()),
        loop="asyncio",
        http="h11",
        ws="none",
        interface="asgi3",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        limit_concurrency=_CONNECTIONS,
    )
    history.start()
    _Server(config, on_ready).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_ready = on_ready

    async def main_loop(self) -> None:
        """Replace uvicorn's loop, which wakes ten times a second to see whether it should end."""
        self._on_ready()
        await asyncio.Event().wait()

    def handle_exit(self, *_: Any, **__: Any) -> NoReturn:
        os._exit(0)


def _files() -> dict[str, Callable[[Request], Any]]:
    """Read the static files up front, so that no request is ever turned into a path."""

    def endpoint(path: Path) -> Callable[[Request], Any]:
        content = path.read_bytes()

        async def respond(_: Request) -> Response:
            return Response(content, media_type=_TYPES[path.suffix])

        return respond

    paths = [path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _TYPES]
    return {"/" if p.name == "index.html" else f"/static/{p.name}": endpoint(p) for p in paths}


def _as_json(query: Callable[[_queries.Query], Any]) -> Callable[[Request], Response]:
    return _explaining(
        lambda request: _json(query(_queries.Query(request.query_params, **request.path_params)))
    )


def _explaining(endpoint: Callable[[Request], Response]) -> Callable[[Request], Response]:
    """Starlette runs handlers on threads, so a wait for a silent node delays no other request."""

    def respond(request: Request) -> Response:
        try:
            return endpoint(request)
        except (TimeoutError, ConnectionError, exceptions.RayError) as error:
            return _json({"error": str(error)}, 503)
        except (_queries.Missing, RayStateApiException) as error:
            return _json({"error": str(error)}, 404)
        except ValueError as error:
            return _json({"error": str(error)}, 400)

    return respond


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value, separators=(",", ":")), status, None, "application/json")
