"""Tells the daemon what a function, actor class or method is, once, so that calls can be short."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from raylite._base import signatures
from raylite._base.validators import warn_ignored
from raylite._client import ray_alias, serialization
from raylite._client.constraints import check_fits_group, constraint
from raylite._client.environment import (
    GENERATION_VARIABLE,
    check_env_vars,
    import_path,
    is_plain_env,
    own_variables,
)
from raylite._client.generators import ObjectRefGenerator
from raylite._client.runtime import Runtime, current_runtime, require_runtime
from raylite._core.client.client import Client
from raylite._core.client.refs import ObjectRef
from raylite._core.client.results import get
from raylite._core.client.submission import Target, escape_name, expire_definitions
from raylite._protocol import requests
from raylite._protocol.runtime_env import SPEC_VARIABLE
from raylite._protocol.specs import Description

_TARGET_CACHE_LIMIT = 64
_BACKPRESSURE = "_generator_backpressure_num_objects"

_module_specs: dict[str, object] = {}
_reload_count = 0


class Code:
    """A function or class. It is pickled at its first call, and identified by the pickle's hash."""

    def __init__(self, value: Callable[..., Any]) -> None:
        self.value = value
        self._exported_for: tuple[Client, int] | None = None  # And the count of reloads by then.
        self._export: tuple[ObjectRef[Any], bytes, list[str]] | None = None

    @cached_property
    def name(self) -> str:
        return str(self.value.__name__)

    def describe(
        self, runtime: Runtime, options: dict[str, Any], resources: dict[str, float]
    ) -> Description:
        """Return the part of a description that says which code runs, and where."""
        unused_count = check_fits_group(options, resources)
        where = constraint(options)
        if where and where[2] is None and isinstance(self.value, type):
            where = where[0], where[1], unused_count
        if self._export is None or self._exported_for != (runtime.client, _reload_count):
            self._export = self._put(runtime.client)
            self._exported_for = runtime.client, _reload_count
        ref, digest, imports = self._export
        code: Description = {"code": ref.binary(), "refs": [ref.binary()]}
        if options.get("lifetime") == "detached":
            # The head journals this, and must be able to restart the actor with nothing else.
            data, refs = get(runtime.client, ref, None)
            code = {"code_data": data, "refs": [each.binary() for each in refs]}
        env_vars, sys_path = _environment(runtime, options.get("runtime_env") or {})
        if _reload_count and runtime.worker is None:
            # Workers keep the modules that they have imported, so a reload needs new workers.
            env_vars[GENERATION_VARIABLE] = str(_reload_count)
        return {
            **code,
            "resources": resources,
            "constraint": where,
            "priority": None if options.get("priority") is None else int(options["priority"]),
            "may_be_captured": where is None,
            "digest": digest,
            "function_name": f"{self.value.__module__}.{self.value.__qualname__}",
            "env_vars": env_vars,
            "sys_path": sys_path,
            "uses_numpy": "numpy" in sys.modules,
            "imports": imports,
            "stands_for_ray": ray_alias.is_installed,
        }

    def _put(self, client: Client) -> tuple[ObjectRef[Any], bytes, list[str]]:
        from _blake2 import blake2b  # As in hashlib, which would also load OpenSSL.

        from raylite._base.used_modules import used_modules

        refs: list[ObjectRef[Any]] = []
        try:
            data = serialization.dumps(self.value, refs)
        except Exception as error:
            kind = "class" if isinstance(self.value, type) else "function"
            raise serialization.unpicklable(self.value, f"the {kind} {self.name}", error) from error
        _count_reloads()
        digest = blake2b(data, digest_size=16).digest()
        return client.put((data, refs)), digest, used_modules(self.value)


class Source:
    """What a `Target` needs from Python: its signature, and a way to define it."""

    def __init__(
        self,
        name: str,
        parameters: Callable[[], signatures.Outline],
        describe: Callable[[Runtime], Description],
        function: Callable[[], Callable[..., Any] | None] = lambda: None,
    ) -> None:
        self._name = name
        self._function = function
        self._parameters = parameters
        self._describe = describe

    def define(self) -> tuple[Client, ObjectRef[Any]]:
        runtime = require_runtime()
        description = self._describe(runtime)
        definition = runtime.client.refs.fresh()
        runtime.client.tell(requests.Define(definition.binary(), description))
        return runtime.client, definition

    def check_call(self, count: int, keywords: tuple[str, ...]) -> None:
        signatures.check_call(self._name, self._parameters(), count, keywords)

    def shown(self) -> tuple[str, object, str | None]:
        """Return the name, signature and docstring for `help`, as far as this process has them."""
        if (function := self._function()) is None:
            return self._name, signatures.from_outline(self._parameters()), None
        return self._name, signatures.signature(function), function.__doc__

    def unpicklable(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
    ) -> BaseException:
        parameters = self._parameters()
        named = [(signatures.positional_name(parameters, i), arg) for i, arg in enumerate(args)]
        for position, (name, value) in enumerate([*named, *kwargs.items()], 1):
            try:
                serialization.dumps(value)
            except Exception as own_error:
                label = f"argument {position if name is None else repr(name)} of {self._name}()"
                return serialization.unpicklable(value, label, own_error, name)
        return serialization.unpicklable((args, kwargs), f"the arguments of {self._name}()", error)


class MethodSource(Source):
    def define(self) -> tuple[Client, ObjectRef[Any]]:
        if current_runtime() is None:  # A new session would not have the actor.
            raise ValueError(
                f"{self._name}() was called on a handle that belongs to a session that has been "
                "shut down, and its actor ended with it. Create it again after init()."
            )
        return super().define()


class TargetCache:
    """Spares `.options(...)` in a loop from checking and defining the same thing each time."""

    def __init__(self) -> None:
        self._targets: dict[Any, Target] = {}

    def get(self, options: dict[str, Any], make: Callable[[dict[str, Any]], Target]) -> Target:
        key = (*options.items(), *map(type, options.values()))  # With types, since 1 == True.
        try:
            try:
                target = self._targets.get(key)
            except TypeError:
                target = self._targets.get(key := _frozen(options))
        except TypeError:
            return make(options)
        if target is None:
            target = make(options)
            if len(self._targets) >= _TARGET_CACHE_LIMIT:
                self._targets = dict(list(self._targets.items())[_TARGET_CACHE_LIMIT // 2 :])
            self._targets[key] = target
        return target


def snapshot(options: dict[str, Any]) -> dict[str, Any]:
    """Copy options, so that changing them before the first call has no effect."""
    runtime_env = options.get("runtime_env")
    if isinstance(runtime_env, dict) and not is_plain_env(runtime_env):
        from raylite._client.runtime_env.fields import normalize

        options = {**options, "runtime_env": normalize(runtime_env)}
    return _copy(options)


def _copy(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _copy(value) if isinstance(value, dict) else value for name, value in options.items()
    }


def _environment(runtime: Runtime, runtime_env: dict[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Return the variables of a definition, and the folders that its workers import from."""
    inherited = own_variables(runtime)
    if is_plain_env(runtime_env) and SPEC_VARIABLE not in inherited:
        return {**inherited, **check_env_vars(runtime_env.get("env_vars"))}, import_path()
    from raylite._client.runtime_env import submission

    return submission.describe(runtime, inherited, runtime_env)


def describe_retries(retry_exceptions: Any) -> bool | bytes:
    if isinstance(retry_exceptions, (list, tuple)):
        return serialization.dumps(tuple(retry_exceptions))
    return bool(retry_exceptions)


def setting(options: dict[str, Any], name: str, default: int) -> int:
    value = options.get(name)
    return default if value is None else min(int(value), 1 << 62)


def task_name(options: dict[str, Any], default: str) -> str:
    return escape_name(str.__str__(options.get("name") or default)).decode()


def split_name(options: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Return the name that a call is to carry itself, if any, and the options of its Target."""
    if type(name := options.get("name")) is not str or not name:
        return None, options
    others = options.copy()
    del others["name"]
    return name, others


def describe_results(options: dict[str, Any], name: str, is_generator: bool) -> Description:
    """Return the part of a description that says how many results there are, and how they come."""
    given, lead = options.get("num_returns"), setting(options, _BACKPRESSURE, -1)
    if given is None:
        given = "streaming" if is_generator else 1
    given = str.__str__(given) if isinstance(given, str) else int(given)
    if isinstance(given, str) and not is_generator:
        raise ValueError(
            f"num_returns={given!r} is for generators, and {name}() is not one. Make it yield its "
            "values, or give a number."
        )
    if lead > 0 and given != "streaming":
        warn_ignored(_BACKPRESSURE, "it applies only to generators that stream their results")
    if isinstance(given, int):
        counted: Description = {"result_count": given}
        return {**counted, "yields": "results", "backpressure": 0} if is_generator else counted
    if given == "dynamic":
        return {"result_count": 1, "yields": "dynamic", "backpressure": 0}
    return {"result_count": 1, "yields": "streaming", "backpressure": max(lead, 0)}


def make_target(source: Source, results: Description) -> Target:
    yields = results.get("yields")
    target = Target(source, results["result_count"], has_items=yields in ("streaming", "dynamic"))
    if yields == "streaming":
        target.after_call = partial(ObjectRefGenerator, results["backpressure"] > 0)
    return target


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return dict, *((key, _frozen(item)) for key, item in value.items())
    return type(value), tuple(value) if isinstance(value, list) else value


class _ReloadWatch:
    """A finder that finds nothing. Only `importlib.reload` gives finders a target."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> None:
        if target is not None:
            _module_specs.pop(name, None)
            note_reload()


def note_reload() -> None:
    """Have later tasks and new actors pickled anew, and run by new workers."""
    global _reload_count
    _reload_count += 1
    expire_definitions()


def _count_reloads() -> None:
    """Watch for reloads, and find modules that were dropped and imported again with a new spec."""
    if _ReloadWatch not in sys.meta_path:
        sys.meta_path.insert(0, _ReloadWatch)
    has_changed = False
    for name, module in list(sys.modules.items()):
        # Not getattr, which makes a lazy module load itself.
        spec = vars(module).get("__spec__") if type(module) is type(sys) else None
        if spec is not None and _module_specs.setdefault(name, spec) is not spec:
            _module_specs[name] = spec
            has_changed = True
    if has_changed:
        note_reload()
