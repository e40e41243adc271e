"""Starting Serve, and deploying, finding and deleting applications."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import raylite
from raylite._base.extras import import_extra
from raylite._base.notices import say
from raylite._base.validators import ignored, nonempty_text, refused, show, suggest, text
from raylite.exceptions import ActorDiedError
from raylite.serve import _checkpoint, _link, _pickling, context
from raylite.serve._build import Built, build
from raylite.serve._checks import Rule, as_instance, check, no_grpc
from raylite.serve._controller import ServeController
from raylite.serve._launcher import ServeLauncher
from raylite.serve._state import CONTROLLER_NAME, DETACHED, NAMESPACE, ON_HEAD, UNLIMITED, Version
from raylite.serve._views import UNPLACED
from raylite.serve.config import HTTPOptions, ProxyLocation
from raylite.serve.context import DeploymentID
from raylite.serve.deployment import Application
from raylite.serve.exceptions import RayServeException
from raylite.serve.handle import DeploymentHandle
from raylite.serve.schema import ServeStatus

__all__ = [
    "RunTarget",
    "delete",
    "get_app_handle",
    "get_deployment_handle",
    "run",
    "run_many",
    "shutdown",
    "shutdown_async",
    "start",
    "status",
]

_PATIENCE_S = 3.0
_no_controller_options = refused("The controller has the runtime_env of the job that starts it.")
_START_RULES: dict[str, Rule] = {
    "grpc_options": no_grpc,
    "controller_options": _no_controller_options,
    "tracing_config": refused("Add tracing middleware to the ingress's application."),
    "logging_config": ignored("give it to serve.run or to a deployment"),
    "detached": ignored("Serve runs until serve.shutdown(), or the end of its cluster", True),
}
_RUN_RULES: dict[str, Rule] = {
    "controller_options": _no_controller_options,
    "external_scaler_enabled": refused("Deploy again with another num_replicas.", False),
    "_local_testing_mode": ignored("real replicas start in a moment", False),
    "host": refused("Give it to serve.start(http_options=...)."),
    "port": refused("Give it to serve.start(http_options=...)."),
}


@dataclass(frozen=True)
class RunTarget:
    """One application for `run_many`."""

    target: Application
    name: str = "default"
    route_prefix: str | None = "/"
    logging_config: Any = None


def start(
    proxy_location: ProxyLocation | str | None = None,
    http_options: HTTPOptions | dict[str, Any] | None = None,
    grpc_options: Any = None,
    **other_options: Any,
) -> None:
    """Start Serve on the cluster, unless it runs. `run` does that too, with the defaults.

    Args:
        proxy_location: The nodes that listen: "EveryNode", "HeadOnly" or "Disabled".
        http_options: By default, Serve listens on 127.0.0.1:8000.
    """
    check("serve.start", {"grpc_options": grpc_options, **other_options}, _START_RULES)
    options = None
    if http_options is not None or proxy_location is not None:
        options = as_instance(HTTPOptions, "http_options", http_options or {})
        options.location = ProxyLocation(proxy_location or options.location or "EveryNode")
    _start(options)


def run(
    target: Application,
    blocking: bool = False,
    name: str = "default",
    route_prefix: str | None = "/",
    logging_config: Any = None,
    **other_options: Any,
) -> DeploymentHandle[Any]:
    """Deploy an application, or a new version of it, and return a handle once it runs.

    Args:
        blocking: Then waits for Ctrl-C, and deletes the application.
        route_prefix: The HTTP paths that it gets. With None, only handles reach it.

    Raises:
        RuntimeError: If it cannot start. An earlier version then goes on serving.
    """
    targets = [RunTarget(target, name, route_prefix, logging_config)]
    return run_many(targets, blocking, **other_options)[0]


def run_many(
    targets: list[RunTarget],
    blocking: bool = False,
    wait_for_ingress_deployment_creation: bool = True,
    wait_for_applications_running: bool = True,
    **other_options: Any,
) -> list[DeploymentHandle[Any]]:
    """Deploy several applications at once, and return their handles."""
    check("serve.run", other_options, _RUN_RULES)
    ignored("a handle works before its deployment exists", True)(
        "wait_for_ingress_deployment_creation", wait_for_ingress_deployment_creation
    )
    _check_names([(each.name, each.route_prefix) for each in targets])
    if _pickling.is_importing:  # Serve is about to run the application, or is running it.
        return [DeploymentHandle(each.target._deployment.name, each.name) for each in targets]
    builts = [build(each.target, None, each.logging_config) for each in targets]
    controller = _start(None)
    launchers = {
        each.name: _propose(controller, each.name, each.route_prefix, built)
        for each, built in zip(targets, builts, strict=True)
    }
    if wait_for_applications_running:
        _await_outcomes(controller, launchers)
    if blocking:
        say(f"Serving {', '.join(launchers)} at {status().url or 'no port'}. Ctrl-C ends that.")
        with suppress(KeyboardInterrupt):
            threading.Event().wait()
        _delete(list(launchers), True)
    return [DeploymentHandle(b.ingress, t.name) for t, b in zip(targets, builts, strict=True)]


def status() -> ServeStatus:
    """Describe the proxies, the applications and their deployments."""
    controller = _link.find_controller()
    return ServeStatus() if controller is None else raylite.get(controller.status.remote())


def delete(name: str, _blocking: bool = True) -> None:
    """Remove an application, once its replicas have finished their requests."""
    text("name", name)
    _delete([name], _blocking)


def shutdown() -> None:
    """Delete all applications, and end Serve's own actors."""
    if (controller := _link.find_controller()) is not None:
        link = _link.link_to(controller)
        with suppress(ActorDiedError):  # It ends itself, so that it needs no caller to finish.
            raylite.get(controller.shutdown.remote())
        link.close()
    if _checkpoint.exists() and _link.find_controller() is None:  # It was killed, or cannot start.
        for actor in raylite.util.list_named_actors(all_namespaces=True):
            if actor["namespace"] == NAMESPACE and actor["name"].startswith("SERVE_"):
                with suppress(ValueError):
                    raylite.kill(raylite.get_actor(actor["name"], NAMESPACE))
        _checkpoint.erase()


async def shutdown_async() -> None:
    await asyncio.to_thread(shutdown)


def get_app_handle(name: str) -> DeploymentHandle[Any]:
    """Return a handle to an application's ingress deployment."""
    ingresses = _refresh()
    if name not in ingresses:
        known = suggest(name, ingresses) if ingresses else "None is deployed."
        raise RayServeException(f"The application {show(name)} does not exist. {known}")
    return DeploymentHandle(ingresses[name], name)


def get_deployment_handle(
    deployment_name: str, app_name: str | None = None, _check_exists: bool = True
) -> DeploymentHandle[Any]:
    """Return a handle to any deployment. In a replica, `app_name` defaults to its own."""
    if app_name is None and context._replica is None:
        raise RayServeException("Outside a replica, get_deployment_handle() needs an app_name.")
    key = DeploymentID(deployment_name, app_name or context.get_replica_context().app_name)
    if _check_exists and key not in _link.current().table.rows:
        _refresh()
        if key not in _link.current().table.rows:
            raise KeyError(
                f"The deployment {key} does not exist. serve.status() lists those that do."
            )
    return DeploymentHandle(*key)


def _start(options: HTTPOptions | None) -> Any:
    """Return the controller, which is made if there is none."""
    for module in ("uvicorn", "starlette"):
        import_extra(module, "Serve", "serve")
    controller = _link.find_controller()
    if raylite.get_runtime_context().is_local_mode():
        raise RayServeException("Serve needs a process for each replica. Leave out local_mode.")
    is_new = controller is None
    if is_new:
        controller = raylite.remote(
            max_task_retries=-1, max_concurrency=UNLIMITED, **ON_HEAD, **DETACHED
        )(ServeController)
        controller = controller.options(name=CONTROLLER_NAME, get_if_exists=True).remote(
            options or HTTPOptions(location=ProxyLocation.EveryNode)
        )
    present, problem = raylite.get(controller.listening.remote())
    if problem and is_new:
        shutdown()
        raise RuntimeError(problem)
    if problem:
        say(problem)
    if options is not None and options != present:
        changed = {
            k: getattr(present, k) for k, v in vars(options).items() if v != getattr(present, k)
        }
        raise RayServeException(
            f"Serve runs already, with other HTTP options: {changed}. To change them, call "
            "serve.shutdown() first."
        )
    _link.link_to(controller)
    return controller


def _check_names(applications: list[tuple[str, str | None]]) -> None:
    for name, prefix in applications:
        nonempty_text("An application's name", name)
        if prefix is not None:
            text("route_prefix", prefix)
            if prefix != "/" and (prefix[:1] != "/" or prefix[-1] == "/" or {*"{}"} & {*prefix}):
                raise ValueError(
                    f"route_prefix must start with /, not end so, and have no wildcards, unlike "
                    f"{show(prefix)}."
                )
    for values, what in zip(
        zip(*applications, strict=True), ("name", "route_prefix"), strict=False
    ):
        for value in values:
            if value is not None and values.count(value) > 1:
                raise ValueError(f"Two applications have the {what} {value!r}. Change one.")


def _propose(
    controller: Any,
    name: str,
    route_prefix: str | None,
    built: Built,
    runtime_env: Any = None,
    is_declared: bool = False,
) -> str:
    """Begin to deploy a version, and return its launcher's name."""
    launcher = f"SERVE_LAUNCHER::{name}#{os.urandom(4).hex()}"
    options = {"runtime_env": runtime_env, "max_task_retries": -1, **ON_HEAD, **DETACHED}
    launcher_class = raylite.remote(**options)(ServeLauncher)
    launcher_class.options(name=launcher).remote(name, built.code, built.recipes)
    version = Version(
        launcher, built.code, built.ingress, route_prefix, built.settings, time.time(), is_declared
    )
    if refusal := raylite.get(controller.deploy.remote(name, version)):
        raise RayServeException(refusal)
    return launcher


def _await_outcomes(controller: Any, launchers: dict[str, str]) -> None:
    refs = [controller.outcome.remote(*each) for each in launchers.items()]
    while raylite.wait(refs, num_returns=len(refs), timeout=_PATIENCE_S)[1]:
        if _tell_of_unplaced_replicas(list(launchers)):
            break
    outcomes = raylite.get(refs)
    for _, table in outcomes:
        _link.current().apply(table)
    if errors := [error for error, _ in outcomes if error]:
        raise RuntimeError("\n".join(errors))


def _tell_of_unplaced_replicas(names: list[str]) -> bool:
    applications = status().applications
    waiting = [
        f"{DeploymentID(name, app)}: {deployment.message}"
        for app in applications.keys() & names
        for name, deployment in applications[app].deployments.items()
        if deployment.message.startswith(UNPLACED)
    ]
    if waiting:
        others = sorted(applications.keys() - names)
        say(
            f"{' '.join(waiting)} Each replica takes one CPU by default. Lower num_replicas, give "
            "a light deployment ray_actor_options={'num_cpus': 0}, or add a node."
            + f" Or delete one of the other applications: {others}."
            * bool(others)
        )
    return bool(waiting)


def _delete(names: list[str], waits: bool) -> None:
    if (controller := _link.find_controller()) is not None:
        _link.link_to(controller).apply(raylite.get(controller.delete.remote(names, waits)))


def _refresh() -> dict[str, str]:
    """Bring this process's table up to date, and return each application's ingress."""
    if (controller := _link.find_controller()) is None:
        return {}
    ingresses, table = raylite.get(controller.ingresses.remote())
    _link.link_to(controller).apply(table)
    return dict(ingresses)
