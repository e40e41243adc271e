"""Run, deploy, inspect and shut down Serve's applications."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import raylite
from raylite._base.addresses import format_address
from raylite._base.commands import Failure, add_ignored
from raylite._base.extras import import_extra
from raylite._base.text import safe
from raylite._cli.common import add_log_flags, json_value
from raylite._cli.job import read_runtime_env

if TYPE_CHECKING:
    from raylite.serve._config_file import Config

_WATCH_S = 0.3
_SOURCES = ".py", ".yaml", ".yml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    parsers = {}
    for action in (_run, _deploy, _start, _status, _shutdown):
        name = action.__name__[1:]
        each = parsers[name] = actions.add_parser(
            name, help=action.__doc__, description=action.__doc__
        )
        each.set_defaults(action=action, parser=each)
        each.add_argument("-a", "--address", help="the cluster's head (default: as for init)")
        add_log_flags(each)
    for each in (parsers["run"], parsers["deploy"]):
        add = each.add_argument
        add("target", metavar="MODULE:APP|FILE.yaml")
        add("arguments", metavar="KEY=VALUE", nargs="*", help="for a function that builds the app")
        add("--name", help="the application's (default: default)")
        add("--route-prefix", metavar="PATH", help="default: /")
        add("-d", "--app-dir", metavar="FOLDER", default=".", help="where to import from")
        add("--working-dir", metavar="FOLDER", help="send this folder, and import from its copy")
        one = each.add_mutually_exclusive_group().add_argument
        one(
            "--runtime-env",
            metavar="FILE",
            type=read_runtime_env,
            help="a runtime_env in YAML or JSON",
        )
        one("--runtime-env-json", dest="runtime_env", metavar="JSON", type=json_value)
    for each in (parsers["run"], parsers["start"]):
        each.add_argument("--http-host", metavar="HOST", help="default: 127.0.0.1")
        each.add_argument("--http-port", metavar="PORT", type=int, help="default: 8000")
        each.add_argument("--proxy-location", choices=["EveryNode", "HeadOnly", "Disabled"])
    one = parsers["run"].add_mutually_exclusive_group().add_argument
    one("-r", "--reload", action="store_true", help="deploy again when a .py or .yaml file changes")
    one("--non-blocking", action="store_true", help="return once it runs, and leave it running")
    parsers["run"].add_argument("--blocking", action="store_true", help=argparse.SUPPRESS)
    add_ignored(parsers["run"], "--metrics-export-port")
    parsers["deploy"].add_argument(
        "--no-wait", action="store_true", help="do not wait for replicas"
    )
    parsers["status"].add_argument("-n", "--name", help="only this application")
    parsers["status"].add_argument("--json", action="store_true", help="print JSON, not YAML")
    parsers["shutdown"].add_argument("-y", "--yes", action="store_true", help="do not ask")


def run(options: dict[str, Any]) -> None:
    from raylite.serve.exceptions import RayServeException

    try:
        options["action"](options)
    except (RayServeException, RuntimeError, ModuleNotFoundError) as error:
        raise Failure(str(error)) from None


def _run(options: dict[str, Any]) -> None:
    """Serve an application until Ctrl-C, on a running cluster or else on a node of its own."""
    from raylite import serve
    from raylite.serve._config_file import deploy

    config = _read_config(options)
    _connect(options, needs_cluster=options["non_blocking"])
    if options["non_blocking"]:
        deploy(config, replaces_code=True)
        _announce(config)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    before = serve.status()
    names = {app.name for app in config.applications}
    try:
        if options["reload"]:
            _deploy_on_changes(options, names)
        deploy(config, replaces_code=True)
        _announce(config)
        while raylite.is_initialized() and names & serve.status().applications.keys():
            time.sleep(1)
        raise Failure("The application was deleted, or its cluster has stopped.")
    except KeyboardInterrupt:
        _say("Finishing the requests that run. Ctrl-C again does not wait for them.")
        for name in names:
            serve.delete(name)
        if not (before.proxies or serve.status().applications):
            serve.shutdown()


def _deploy(options: dict[str, Any]) -> None:
    """Deploy to a running cluster. Applications of an earlier file that this one lacks go."""
    from raylite.serve._config_file import deploy

    config = _read_config(options)
    _connect(options)
    deploy(config, replaces_code=False, waits=not options["no_wait"])
    if not options["no_wait"]:
        _announce(config)


def _start(options: dict[str, Any]) -> None:
    """Start Serve on a running cluster, with no application."""
    from raylite import serve

    http_options = _http_options(options, None)
    _connect(options)
    serve.start(http_options=http_options)


def _status(options: dict[str, Any]) -> None:
    """Show the proxies, the applications and their deployments."""
    from raylite import serve

    _connect(options)
    status = json.loads(json.dumps(asdict(serve.status())))
    if (name := options["name"]) is not None:
        if name not in status["applications"]:
            known = ", ".join(status["applications"]) or "none"
            raise Failure(f"There is no application {name!r}. Those deployed are: {known}.")
        status = status["applications"][name]
    if options["json"]:
        print(json.dumps(status, indent=2))
        return
    yaml = import_extra("yaml", "Serve", "serve")

    def as_block(dumper: Any, text: str) -> Any:
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)

    yaml.SafeDumper.add_representer(str, as_block)
    print(safe(yaml.safe_dump(status, sort_keys=False, allow_unicode=True), "\n"), end="")


def _shutdown(options: dict[str, Any]) -> None:
    """Delete every application, and end Serve on the cluster."""
    from raylite import serve

    _connect(options)
    if not options["yes"] and (names := list(serve.status().applications)):
        answer = ""
        with suppress(EOFError):
            answer = input(safe(f"Delete {', '.join(names)}? [y/N] "))
        if answer.strip().lower() not in ("y", "yes"):
            raise Failure("Nothing was deleted. Answer y, or pass --yes.")
    serve.shutdown()


def _connect(options: dict[str, Any], needs_cluster: bool = True) -> None:
    from raylite import compat
    from raylite._client import state_queries
    from raylite._client.job_inheritance import means_raylite

    if "app_dir" in options:
        sys.path.insert(0, os.path.abspath(options["app_dir"]))
        if means_raylite(dict(os.environ)):
            compat.install()
    address = options["address"]
    if address and address.startswith("http"):  # Ray's commands take its dashboard's address.
        found = state_queries.find_cluster(address, None, None)
        address = format_address(*found) if isinstance(found, tuple) else found.path
    raylite.init(address or ("auto" if needs_cluster else None))


def _read_config(options: dict[str, Any]) -> Config:
    from raylite.serve import _config_file, api

    target, runtime_env = options["target"], options["runtime_env"] or {}
    if not isinstance(runtime_env, dict):
        raise ValueError(f"The runtime_env must be a mapping, not {runtime_env!r}.")
    if not os.path.isdir(options["app_dir"]):
        raise ValueError(f"--app-dir {options['app_dir']} is not a folder.")
    if options["working_dir"] is not None:
        runtime_env = {**runtime_env, "working_dir": options["working_dir"]}
    named = {key: options[key] for key in ("name", "route_prefix") if options[key] is not None}
    if target.endswith((".yaml", ".yml", ".json")):
        if named or options["arguments"]:
            raise ValueError(f"Put the name, the route prefix and the arguments in {target}.")
        config = _config_file.read(target)
    else:
        _config_file.check_import_path("The application", target)
        if wrong := [each for each in options["arguments"] if "=" not in each]:
            raise ValueError(f"An argument must be like KEY=VALUE, not {wrong[0]!r}.")
        args = dict(each.split("=", 1) for each in options["arguments"])
        config = _config_file.Config([app := _config_file.AppSpec(target, args=args, **named)])
        api._check_names([(app.name, app.route_prefix)])
    for app in config.applications:
        app.runtime_env = {**runtime_env, **app.runtime_env}
    config.http_options = _http_options(options, config.http_options)
    return config


def _http_options(options: dict[str, Any], base: Any) -> Any:
    from raylite.serve.config import HTTPOptions, ProxyLocation

    flags = {"host": "http_host", "port": "http_port", "location": "proxy_location"}
    given = {key: options[flag] for key, flag in flags.items() if options.get(flag) is not None}
    return (
        replace(base or HTTPOptions(location=ProxyLocation.EveryNode), **given) if given else base
    )


def _deploy_on_changes(options: dict[str, Any], names: set[str]) -> None:
    """Never return. A version that fails is shown, and the last good one goes on serving."""
    from raylite.serve._config_file import deploy
    from raylite.serve.exceptions import RayServeException

    folder, count = options["working_dir"] or options["app_dir"], 0
    while True:
        stamps = _stamps(folder, options["target"])
        try:
            config = _read_config(options)
            names.update(app.name for app in config.applications)
            for app in config.applications:  # Idle workers have the old modules. This gets others.
                variables = {**app.runtime_env.get("env_vars", {}), "RAYLITE_RELOADS": str(count)}
                app.runtime_env["env_vars"] = variables
            deploy(config, replaces_code=True)
            _announce(config)
        except (RayServeException, RuntimeError, ValueError) as error:
            _say(str(error))
        _say(f"Watching {os.path.abspath(folder)} for changes.")
        while _stamps(folder, options["target"]) == stamps:
            time.sleep(_WATCH_S)
        time.sleep(_WATCH_S)  # An editor may save in several steps.
        count += 1


def _stamps(folder: str, target: str) -> dict[str, tuple[int, int]]:
    paths, stamps = [target], {}
    for parent, folders, files in os.walk(folder):
        is_own = "pyvenv.cfg" not in files
        folders[:] = [name for name in folders if is_own and not name.startswith((".", "__pyc"))]
        paths += [os.path.join(parent, name) for name in files if name.endswith(_SOURCES)]
    for path in paths:
        with suppress(OSError):
            stamps[path] = (found := os.stat(path)).st_mtime_ns, found.st_size
    return stamps


def _announce(config: Config) -> None:
    from raylite import serve

    url = serve.status().url
    for app in config.applications:
        where = f" at {url}{app.route_prefix}" if url and app.route_prefix else ""
        _say(f"The application {app.name} is running{where}")


def _say(text: str) -> None:
    print(safe(text, "\n\t"), file=sys.stderr, flush=True)
