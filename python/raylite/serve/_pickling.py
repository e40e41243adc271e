"""How a deployment's code and arguments travel to its replicas."""

from __future__ import annotations

import io
import linecache
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import decode_source, find_spec, module_from_spec
from pathlib import Path
from pickle import PicklingError
from types import CodeType
from typing import Any, NamedTuple

import raylite
from raylite._base import installed
from raylite.serve._ingress import is_ingress, resolve_annotations
from raylite.serve.deployment import Application, Deployment
from raylite.serve.handle import DeploymentHandle
from raylite.util import pickling

_LOCKS = _LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())

is_importing = False


class Payload(NamedTuple):
    definition: bytes | str  # A pickle, or the import path of an ingress class that has none.
    arguments: bytes
    refs: list[raylite.ObjectRef[Any]]
    module: str
    source: bytes | None  # Of that module, whose file may be edited for the next version.


class _Pickler(pickling.Pickler):
    def __init__(
        self, file: io.BytesIO, refs: list[Any], name: Callable[[Application], str]
    ) -> None:
        super().__init__(file)
        self._refs, self._name = refs, name

    def persistent_id(self, value: Any) -> int | str | None:
        if isinstance(value, raylite.ObjectRef):  # Kept beside the pickle, it keeps its object.
            self._refs.append(value)
            return len(self._refs) - 1
        return self._name(value) if isinstance(value, Application) else None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:  # cloudpickle drops the file's name, which tracebacks need.
            rebuild, parts = self.dispatch_table[CodeType](value)
            return rebuild, tuple(value.co_filename if p == "<dynamic-code>" else p for p in parts)
        # FastAPI's applications cannot be pickled as they are.
        if kind.__module__ == "starlette.datastructures" and kind.__name__ == "State":
            return kind, (value._state,)
        fields = getattr(value, "__dict__", {}) if kind.__module__ == "fastapi.routing" else {}
        if locks := {
            k: _NewLock(type(v) is _RLOCK) for k, v in fields.items() if type(v) in _LOCKS
        }:
            return object.__new__, (kind,), {**fields, **locks}
        return super().reducer_override(value)


class _NewLock(NamedTuple):
    is_reentrant: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_lock, (self.is_reentrant,)


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def dump(application: Application, name: Callable[[Application], str]) -> Payload:
    """`name` gives the deployment of each application among the arguments."""
    deployment, refs = application._deployment, list[Any]()

    def dumps(value: Any, what: str, remedy: str) -> bytes:
        try:
            _Pickler(file := io.BytesIO(), refs, name).dump(value)
        except (TypeError, AttributeError, RuntimeError, ValueError, PicklingError) as error:
            problem = f"{what} of {deployment.name!r} cannot be pickled: {error}."
            raise TypeError(f"{problem} {remedy}") from error
        return file.getvalue()

    definition, import_path = deployment.func_or_class, None
    remedy = "Make locks, files and connections in __init__"
    if is_ingress(definition):
        import_path = _import_path_of(definition)
        resolve_annotations(definition)
        remedy += ", or define the class and its ASGI application in a module that can be imported"
    try:  # A pickle comes first, since it has the values that the program gave its globals.
        data: bytes | str = dumps(definition, "The code", f"{remedy}.")
    except TypeError:
        if import_path is None:
            raise
        data = import_path
    args, kwargs = application._arguments
    for unbound in (each for each in (*args, *kwargs.values()) if isinstance(each, Deployment)):
        raise TypeError(f"To give {deployment.name!r} a handle, pass {unbound.name}.bind().")
    arguments = dumps(application._arguments, "The arguments", "Make such values in __init__.")
    spec = installed.spec_of(module := str(definition.__module__))
    is_own = spec is not None and module != "__main__" and not installed.is_installed(spec)
    return Payload(data, arguments, refs, module, _source_of(spec) if is_own else None)


def _source_of(spec: Any) -> bytes | None:
    is_file = str(getattr(spec, "origin", "")).endswith(".py") and os.path.isfile(spec.origin)
    return Path(spec.origin).read_bytes() if is_file else None


def _import_as_deployed(name: str, source: bytes | None) -> None:
    if source is None or name in sys.modules:
        return
    spec: Any = find_spec(name)
    if _source_of(spec) not in (source, None):
        lines = decode_source(source).splitlines(keepends=True)
        linecache.cache[spec.origin] = len(source), None, lines, spec.origin  # For tracebacks.
        module = sys.modules[name] = module_from_spec(spec)
        exec(compile(source, spec.origin, "exec", dont_inherit=True), vars(module))


@contextmanager
def importing() -> Iterator[None]:
    """While Serve imports the user's module, an `init()` at its top level does nothing."""
    global is_importing
    init, is_importing = raylite.init, True
    raylite.init = partial(init, ignore_reinit_error=True)
    try:
        yield
    finally:
        raylite.init, is_importing = init, False


@importing()
def load(payload: Payload, app_name: str, code: str) -> tuple[Any, Any, dict[str, Any]]:
    def loads(data: bytes) -> Any:
        class Unpickler(pickling.Unpickler):
            def persistent_load(self, key: Any) -> Any:
                if isinstance(key, int):
                    return payload.refs[key]
                return DeploymentHandle(key, app_name, code)

            def find_class(self, module: str, name: str) -> Any:
                if module == payload.module:
                    _import_as_deployed(module, payload.source)
                return super().find_class(module, name)

        return Unpickler(io.BytesIO(data)).load()

    if isinstance(payload.definition, str):
        _import_as_deployed(payload.module, payload.source)
        definition = _unwrap(pkgutil.resolve_name(payload.definition))
    else:
        definition = loads(payload.definition)
    return definition, *loads(payload.arguments)


def _unwrap(value: Any) -> Any:
    return value.func_or_class if isinstance(value, Deployment) else value


def _import_path_of(cls: type) -> str | None:
    """Return a name under which the class's own module has it, as it is or as a deployment."""
    module = sys.modules.get(cls.__module__)
    spec = getattr(module, "__spec__", None)
    # A module that deploys as it is imported would do so again in each replica.
    if spec is None or cls.__module__ == "__main__" or getattr(spec, "_initializing", False):
        return None
    names = [name for name, value in vars(module).items() if _unwrap(value) is cls]
    return f"{cls.__module__}:{names[0]}" if names else None
