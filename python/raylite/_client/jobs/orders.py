"""Checks what a client wants run, and puts it in the plain form that the head takes."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from raylite._base.validators import RESOURCE_STEP, require, show
from raylite._client.constraints import parse_selector
from raylite._client.options import actor_resources, check_actor_options, check_runtime_env
from raylite._client.runtime_env.fields import HOOK
from raylite._client.runtime_env.submission import Submission, read_spec
from raylite._core.cluster.cluster import HEAD_KEY
from raylite._protocol.jobs import REDACTED
from raylite._protocol.runtime_env import SPEC_VARIABLE, digests_in
from raylite._protocol.specs import JobOrder

_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:@+=-]{0,199}")  # The id is part of a file's name.
_LONGEST_COMMAND_BYTES = (128 << 10) - 1  # Linux's limit on one argument.
_ON_THE_HEAD = {"node:__internal_head__": RESOURCE_STEP}


def make_order(
    files: Submission,
    entrypoint: str,
    submission_id: str | None,
    runtime_env: dict[str, Any] | None,
    metadata: dict[str, str],
    **needs: Any,
) -> JobOrder:
    """`needs` are the `entrypoint_` options, without that prefix. `files` is yet to be uploaded."""
    name = f"raysubmit_{os.urandom(8).hex()}" if submission_id is None else submission_id
    require("submission_id", name, (str,), "a string")
    if not _ID.fullmatch(name):
        raise ValueError(
            f"{show(name)} cannot be a job's id, since that names its log file. Use up to 200 "
            "letters, digits and characters of _.:@+=- and begin with a letter or digit."
        )
    _check_command(entrypoint)
    resources, selector = _demand(needs)
    check_runtime_env("runtime_env", runtime_env)
    variables = files.merge({}, runtime_env or {})
    for variable, value in variables.items():
        if value == REDACTED:
            raise ValueError(
                f"runtime_env['env_vars'][{variable!r}] is {REDACTED!r}, as in another job's "
                "record, which keeps no values. Give the value itself."
            )
    waits = [f"room for {resources}"] * bool(resources)
    waits += [f"a node with the labels {needs['label_selector']}"] * bool(selector)
    waits += ["its runtime_env"] * (SPEC_VARIABLE in variables)
    why = f" It needs {' and '.join(waits)}." if waits else ""
    return {
        "submission_id": str.__str__(name),
        "entrypoint": str.__str__(entrypoint),
        "metadata": check_metadata(metadata),
        "runtime_env": _public(variables),
        "message": f"The job has not started yet.{why}",
        "actor": HEAD_KEY.to_bytes(4, "little") + os.urandom(12),
        "supervisor_job_id": os.urandom(4).hex(),
        "packages": digests_in(read_spec(variables)),
        "uploader": "",
        "env_vars": json.loads(json.dumps(variables)),
        "folder": _own_folder(),
        "resources": resources if resources or selector else _ON_THE_HEAD,
        "constraint": (None, selector, None),
    }


def check_metadata(metadata: dict[str, str] | None) -> dict[str, str]:
    if metadata is None:
        return {}
    require("metadata", metadata, (dict,), "a dict from strings to strings")
    for key, value in metadata.items():
        require("A key in metadata", key, (str,), "a string")
        require(f"metadata[{key!r}]", value, (str,), "a string")
    return dict(json.loads(json.dumps(metadata)))


def _check_command(entrypoint: str) -> None:
    require("entrypoint", entrypoint, (str,), "a shell command in one string")
    if not entrypoint.strip() or "\0" in entrypoint:
        raise ValueError(
            f"entrypoint must be a shell command, such as 'python a.py', not {show(entrypoint)}."
        )
    if (size := len(os.fsencode(entrypoint))) > _LONGEST_COMMAND_BYTES:
        raise ValueError(
            f"entrypoint has {size} bytes, and a command can have {_LONGEST_COMMAND_BYTES}. Put it "
            "in a script, and send that in a working_dir."
        )


def _demand(needs: dict[str, Any]) -> tuple[dict[str, float], tuple[Any, ...]]:
    options = {name: value for name, value in needs.items() if value is not None}
    selector = parse_selector("entrypoint_label_selector", options.pop("label_selector", {}))
    for name, value in options.items():
        try:
            check_actor_options({name: value})
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace(name, f"entrypoint_{name}", 1)) from None
    return actor_resources({"num_cpus": 0, **options}), selector


def _public(variables: dict[str, str]) -> dict[str, Any]:
    spec = read_spec(variables)
    spec.pop("version", None)
    if HOOK in spec:
        spec[HOOK] = spec[HOOK]["name"]
    names = [str.__str__(name) for name in variables if name != SPEC_VARIABLE]
    return {**spec, "env_vars": dict.fromkeys(names, REDACTED)} if names else spec


def _own_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""
