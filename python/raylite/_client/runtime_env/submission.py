"""The submitter's side: merges a `runtime_env` into the inherited one, and uploads its files."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
import tempfile
from contextlib import ExitStack
from typing import IO, Any
from weakref import WeakKeyDictionary

from raylite._base.memory import format_bytes
from raylite._client import environment, ray_alias, serialization
from raylite._client.exceptions import RuntimeEnvSetupError
from raylite._client.runtime import Runtime, current_runtime
from raylite._client.runtime_env import archives, fields, ignoring
from raylite._client.runtime_env.archives import Entry
from raylite._client.runtime_env.fields import HOOK
from raylite._protocol.requests import KeepPackage, PutPackage
from raylite._protocol.runtime_env import EMPTY_CONTEXT, INSTALLERS, SPEC_VARIABLE

SPEC_VERSION = 1
_CHUNK_BYTES = 1 << 20
_QUIET_BYTES = 32 << 20
_INTERPRETERS_OWN = re.compile(r"/lib(64)?/python3|/(site|dist)-packages$")
_DEFAULT_EXCLUDES = ".git,.venv,venv,__pycache__"

# By a fingerprint of the files' sizes and times, the digests that a runtime's job has uploaded.
_uploaded: WeakKeyDictionary[Runtime, dict[bytes, str]] = WeakKeyDictionary()


class Submission(ExitStack):
    """`merge` packs the files, which needs no node. `upload` then sends what the head lacks."""

    def __init__(self, runtime: Runtime | None = None) -> None:
        super().__init__()
        self._known = {} if runtime is None else _uploaded.setdefault(runtime, {})
        self._packed: dict[bytes, tuple[str, IO[bytes]]] = {}
        self._named: list[str] = []

    def merge(self, inherited: dict[str, str], runtime_env: dict[str, Any]) -> dict[str, str]:
        """Return the variables that describe the new environment."""
        given = fields.normalize(runtime_env)
        variables = {**inherited, **given.pop("env_vars", {})}
        spec = read_spec(inherited)
        excludes = given.get("excludes", spec.get("excludes", []))
        if "working_dir" in given:
            given["working_dir"] = self._add("working_dir", given["working_dir"], excludes)
        if "py_modules" in given:
            given["py_modules"] = [
                self._add("py_modules", p, excludes) for p in given["py_modules"]
            ]
        if HOOK in given:
            given[HOOK] = {
                **_describe_hook(given[HOOK], spec.get(HOOK)),
                "sys_path": _import_path({**spec, **given}),
                "stands_for_ray": ray_alias.is_installed,
            }
        if any(name in given for name in INSTALLERS):
            spec = {key: value for key, value in spec.items() if key not in INSTALLERS}
        if spec or given:
            spec = {**spec, **given, "version": SPEC_VERSION}
            variables[SPEC_VARIABLE] = json.dumps(spec, sort_keys=True)
        return variables

    def upload(self, runtime: Runtime, holder: str | None = None) -> None:
        """The head keeps the files for `holder`, which is by default the runtime's job."""
        request, job_id = runtime.client.request, holder or runtime.job["job_id"]
        for digest in self._named:
            request(KeepPackage(job_id, digest))  # The set-up reports a package that has gone.
        for fingerprint, (digest, file) in self._packed.items():
            if not request(KeepPackage(job_id, digest)):
                size = file.seek(0, os.SEEK_END)
                if size > _QUIET_BYTES:
                    runtime.service.handlers["report"](
                        f"Sending {format_bytes(size)} of runtime_env files to the head. To send "
                        "less, name what is not needed in 'excludes' or in a .rayignore."
                    )
                starts = range(0, size, _CHUNK_BYTES)
                for index, start in enumerate(starts):
                    file.seek(start)
                    chunk = file.read(_CHUNK_BYTES)
                    request(PutPackage(job_id, digest, len(starts), index, chunk))
            if holder is None:
                _uploaded.setdefault(runtime, {})[fingerprint] = digest

    def _add(self, key: str, path: str, excludes: list[str]) -> str:
        if match := fields.PACKAGE_URI.fullmatch(path):
            self._named.append(match[1])
        if match or path.startswith(fields.NODE_FOLDER):
            return path
        try:
            digest = self._pack(self._list(key, path, excludes))
        except Exception as error:  # Each archive format raises its own exceptions.
            hint = " Make it readable, or name it in 'excludes'." * (type(error) is PermissionError)
            cause = error if isinstance(error, archives.PackageError) else f"{error}.{hint}"
            raise RuntimeEnvSetupError(f"Cannot send {path}, of {key}: {cause}") from None
        name = os.path.basename(path)
        is_wheel = name.endswith(".whl") and os.path.isfile(path)
        return f"raylite://{digest}/{name if is_wheel else 'files.zip'}"

    def _list(self, key: str, path: str, excludes: list[str]) -> list[Entry]:
        patterns = ignoring.parse(_relative(pattern, path) for pattern in excludes)
        name = os.path.basename(path)
        if os.path.isdir(path):
            defaults = os.environ.get(
                "RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES", _DEFAULT_EXCLUDES
            )
            if key == "py_modules":
                defaults = ".git,__pycache__"  # A package may well have a part named venv.
            patterns[:0] = ignoring.parse(each.strip() for each in defaults.split(","))
            return archives.list_folder(path, f"{name}/" if key == "py_modules" else "", patterns)
        if path.endswith(fields.ARCHIVE_SUFFIXES):
            return archives.list_archive(path, patterns, self)
        return [archives.list_file(path, name)]

    def _pack(self, entries: list[Entry]) -> str:
        archives.check_size(entries)
        facts = [(entry.name, entry.size, entry.stamp) for entry in entries]
        fingerprint = hashlib.sha256(ascii(facts).encode()).digest()
        if fingerprint in self._known:
            return self._known[fingerprint]
        file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        archives.pack(entries, file)
        self._packed[fingerprint] = archives.digest_of(file), file
        return self._packed[fingerprint][0]


def describe(
    runtime: Runtime, inherited: dict[str, str], runtime_env: dict[str, Any]
) -> tuple[dict[str, str], list[str]]:
    """Return the variables of a definition, and the folders that its workers import from."""
    with Submission(runtime) as submission:
        variables = submission.merge(inherited, runtime_env)
        submission.upload(runtime)
    return variables, _import_path(read_spec(variables))


def _import_path(spec: dict[str, Any]) -> list[str]:
    if "working_dir" in spec:
        # A module that was left out of working_dir must be missing on this machine too.
        return _folders_in_working_dir()
    runtime = current_runtime()
    context = (runtime and runtime.node["context"]) or EMPTY_CONTEXT
    own = context["modules"] + context["packages"]  # Of this worker's environment, on this node.
    folders = [each for each in environment.import_path() if each not in own]
    if "py_executable" in spec:
        return [each for each in folders if not _INTERPRETERS_OWN.search(each)]
    return folders


def _folders_in_working_dir() -> list[str]:
    """A submitted script imports from its own folder. Return such folders, relative to the copy."""
    runtime = current_runtime()
    if runtime is None or "submission" not in runtime.job:
        return []
    root = (runtime.node["context"] or {}).get("folder") or runtime.job["submission"]["folder"]
    start = f"{os.path.realpath(root)}/"
    folders = map(os.path.realpath, environment.import_path())
    return [each.removeprefix(start) for each in folders if each.startswith(start)]


def read_spec(variables: dict[str, str]) -> dict[str, Any]:
    spec: dict[str, Any] = json.loads(variables.get(SPEC_VARIABLE, "{}"))
    return spec


def public_fields(runtime: Runtime) -> dict[str, Any]:
    """Return this process's `runtime_env`, as a user would write it."""
    variables = environment.own_variables(runtime)
    spec = read_spec(variables)
    spec.pop("version", None)
    for name in (SPEC_VARIABLE, environment.GENERATION_VARIABLE):
        variables.pop(name, None)
    if variables:
        spec["env_vars"] = variables
    if HOOK in spec:
        spec[HOOK] = spec[HOOK]["name"]
    return spec


def _relative(pattern: str, root: str) -> str:
    """Turn an absolute or `./` path among `excludes` into the pattern that matches that path."""
    sign, rest = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
    for start in (f"{root}/", "./"):
        if rest.startswith(start):
            return f"{sign}/{rest.removeprefix(start)}"
    return pattern


def _describe_hook(hook: Any, inherited: dict[str, Any] | None) -> dict[str, Any]:
    if not isinstance(hook, str):
        name = str(getattr(hook, "__name__", type(hook).__name__))
        try:
            return {"name": name, "pickle": base64.b64encode(serialization.dumps(hook)).decode()}
        except Exception as error:
            raise serialization.unpicklable(hook, f"the {HOOK} {name}", error) from error
    if inherited is not None and hook == inherited["name"]:
        return inherited
    if not re.fullmatch(r"\w+(\.\w+)+", hook):
        raise ValueError(f"{HOOK} must be a function or 'module.function', not {hook!r}.")
    return {"name": hook}
