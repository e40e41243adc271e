"""Serve's YAML, and deploying the applications that it names by their import paths."""

from __future__ import annotations

import hashlib
import importlib
import inspect
import json
import os
import sys
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import raylite
from raylite._base import installed, yaml_files
from raylite._base.validators import ignored, nonempty_text, optional, refused, require, show
from raylite.exceptions import RayError
from raylite.serve import _pickling, api
from raylite.serve._build import Built, build
from raylite.serve._checks import Rule, as_instance, check, no_grpc
from raylite.serve._servable import describe
from raylite.serve.config import HTTPOptions, ProxyLocation
from raylite.serve.deployment import Application, Deployment
from raylite.serve.exceptions import RayServeException
from raylite.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@dataclass
class AppSpec:
    import_path: str
    name: str = "default"
    route_prefix: str | None = "/"
    runtime_env: dict[str, Any] = field(default_factory=dict)
    args: dict[str, Any] = field(default_factory=dict)
    deployments: dict[str, dict[str, Any]] = field(default_factory=dict)  # Options, by name.
    logging_config: Any = None


@dataclass
class Config:
    applications: list[AppSpec]
    http_options: HTTPOptions | None = None
    is_whole: bool = False  # It replaces the applications of earlier files.


def read(path: str) -> Config:
    documents = yaml_files.load(yaml_files.read(path, "Serve config"), path, "serve")
    if (
        len(documents) != 1
        or not isinstance(top := documents[0], dict)
        or "applications" not in top
    ):
        raise ValueError(f"{path} must be one YAML document, with a list named `applications`.")
    try:
        check("The file", top, _TOP_RULES)
        apps = [_read_app(each, top.get("logging_config")) for each in top["applications"]]
        api._check_names([(app.name, app.route_prefix) for app in apps])
        options = None
        if top.get("http_options") or "proxy_location" in top:
            options = as_instance(HTTPOptions, "http_options", top.get("http_options") or {})
            options.location = ProxyLocation(
                top.get("proxy_location") or options.location or "EveryNode"
            )
    except (TypeError, ValueError) as error:
        raise ValueError(f"In {path}: {error}") from None
    return Config(apps, options, is_whole=True)


def deploy(config: Config, replaces_code: bool, waits: bool = True) -> None:
    """Import every application, and only then change anything.

    Unless `replaces_code`, an application whose source, arguments, runtime_env and actor options
    are as before keeps its replicas.
    """
    built = [_import(spec, replaces_code) for spec in config.applications]
    controller = api._start(config.http_options)
    if config.is_whole:
        declared = raylite.get(controller.declared_apps.remote())
        api._delete([*{*declared} - {spec.name for spec in config.applications}], False)
    launchers = {
        spec.name: api._propose(
            controller, spec.name, spec.route_prefix, each, runtime_env, config.is_whole
        )
        for spec, (each, runtime_env) in zip(config.applications, built, strict=True)
    }
    if waits:
        api._await_outcomes(controller, launchers)


def _read_app(given: Any, logging_config: Any) -> AppSpec:
    require("Each of applications", given, (dict,), "a mapping")
    check("An application", given, _APP_RULES)
    if "import_path" not in given:
        raise ValueError("Each application needs an import_path, such as `module:app`.")
    kept = {k: v for k, v in given.items() if k in AppSpec.__annotations__ and v is not None}
    overrides: dict[str, dict[str, Any]] = {}
    for each in kept.pop("deployments", []):
        require("Each of deployments", each, (dict,), "a mapping")
        nonempty_text("A deployment's name", name := each.get("name"))
        if name in overrides:
            raise ValueError(f"The deployment {name!r} is listed twice. Merge the two.")
        overrides[name] = {key: value for key, value in each.items() if key != "name"}
        Deployment(object, overrides[name])  # Checks them.
    defaults = {"logging_config": logging_config, "route_prefix": given.get("route_prefix", "/")}
    return AppSpec(**{**defaults, **kept}, deployments=overrides)


def _import(spec: AppSpec, replaces_code: bool) -> tuple[Built, Any]:
    """A new process imports the application, in its runtime_env, on this machine if it can."""
    here = NodeAffinitySchedulingStrategy(raylite.get_runtime_context().get_node_id(), soft=True)
    options = {"runtime_env": spec.runtime_env or None, "scheduling_strategy": here}
    importer = raylite.remote(**options)(ServeImporter).remote()
    try:
        answer = raylite.get(importer.build.remote(spec, replaces_code))
    except RayError as error:
        answer = str(error)
    finally:
        raylite.kill(importer)
    if isinstance(answer, str):
        raise RayServeException(f"{spec.import_path} cannot be loaded:\n{answer}")
    return answer  # type: ignore[no-any-return]


class ServeImporter:
    def build(self, spec: AppSpec, replaces_code: bool) -> tuple[Built, Any] | str:
        """Return the application, with the runtime_env as it was uploaded, or else a traceback."""
        try:
            built = build(_load(spec), spec.deployments, spec.logging_config)
        except (Exception, SystemExit) as error:
            return describe(error)
        runtime_env = dict(raylite.get_runtime_context().runtime_env)
        if not replaces_code:
            actor_options = {name: recipe.actor_options for name, recipe in built.recipes.items()}
            given = [spec.import_path, spec.args, runtime_env, actor_options]
            built = built._replace(code=_digest(given))
        return built, runtime_env or None


def _load(spec: AppSpec) -> Any:
    module, _, name = spec.import_path.rpartition(":" if ":" in spec.import_path else ".")
    with _pickling.importing():
        target: Any = importlib.import_module(module)
    for part in name.split("."):
        target = getattr(target, part)
    if not inspect.isfunction(target):
        if spec.args and isinstance(target, Application):
            raise ValueError("Arguments are for a function that builds the application.")
        return target
    if len(parameters := list(inspect.signature(target).parameters)) != 1:
        raise TypeError(f"{name}() must take one argument: the application's args, as a dict.")
    annotations = target.__annotations__
    kind: Any = annotations.get(parameters[0])
    if isinstance(kind, str):
        kind = typing.get_type_hints(target)[parameters[0]]
    return target(kind.model_validate(spec.args) if hasattr(kind, "model_validate") else spec.args)


def _digest(given: Any) -> str:
    """Hash these values, and the user's source that this process has imported or could."""
    specs = [spec for name in list(sys.modules) if (spec := installed.spec_of(name))]
    own = [Path(spec.origin or "") for spec in specs if not installed.is_installed(spec)]
    files = {path for path in own if path.is_file()}
    folders = list({path.parent for path in files})
    for folder in folders:
        files.update(path for path in folder.glob("*.py") if path.is_file())
        packages = (path.parent for path in folder.glob("*/__init__.py"))
        folders += [each for each in packages if not each.is_symlink() and each not in folders]
    digest = hashlib.sha256(json.dumps(given, sort_keys=True, default=repr).encode())
    for path in sorted(files):
        digest.update(os.fsencode(path.name) + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


def check_import_path(name: str, value: Any) -> None:
    nonempty_text(name, value)
    parts = value.replace(":", ".", 1).split(".")
    if len(parts) < 2 or not all(parts) or {*"/:"} & {*"".join(parts)} or parts[-1] == "py":
        raise ValueError(f"{name} must be like `module:app`, or a YAML file, not {show(value)}.")


def _no_servicers(name: str, value: Any) -> None:
    """The files that Ray's `serve build` writes have this section even without gRPC."""
    no_grpc(
        name, value.get("grpc_servicer_functions") or None if isinstance(value, dict) else value
    )


def _kind(cls: type, expected: str) -> Rule:
    return optional(lambda name, value: require(name, value, (cls,), expected))


_TOP_RULES: dict[str, Rule] = {
    "applications": lambda name, value: require(name, value, (list,), "a list"),
    "proxy_location": optional(lambda _, value: ProxyLocation(value)),
    "http_options": _kind(dict, "a mapping"),
    "logging_config": _kind(dict, "a mapping"),
    "grpc_options": _no_servicers,
    "target_capacity": refused("Change num_replicas, or the limits of autoscaling."),
    "controller_options": refused("Leave it out."),
    "tracing_config": refused("Add tracing middleware to the ingress's application."),
    "config_id": ignored("nothing uses it"),
}
_APP_RULES: dict[str, Rule] = {
    "import_path": check_import_path,
    "name": nonempty_text,
    "route_prefix": _kind(str, "a string"),
    "runtime_env": _kind(dict, "a mapping"),
    "args": _kind(dict, "a mapping"),
    "deployments": _kind(list, "a list"),
    "logging_config": _kind(dict, "a mapping"),
    "autoscaling_policy": refused("Give each deployment an autoscaling_config."),
    "external_scaler_enabled": refused("Deploy again with another num_replicas.", False),
    "host": refused("Put it under http_options."),
    "port": refused("Put it under http_options."),
}
