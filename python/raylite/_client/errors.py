"""Errors on the wire, and how a remote exception becomes a local one.

A packed error is the name of a class in `raylite.exceptions` and a dict of plain data, so the
daemon can read and make one without unpickling anything.

Pickle rebuilds an exception by calling its class with `args`, which fails or garbles the
message for many constructors, and one bad member loses the whole. So an exception is taken
apart instead: its classes and members are pickled one by one, and the reader allocates an
instance without running its constructor and puts back whatever loads.
"""

from __future__ import annotations

import builtins
import os
import sys
from _thread import get_ident
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, GetSetDescriptorType, MemberDescriptorType, new_class

from raylite._client import exceptions, tracebacks
from raylite._client.exceptions import RayTaskError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Dumps = Callable[[Any], bytes]

Packed = tuple[str, dict[str, "Any"]]

MAX_MEMBER_BYTES = 64 << 20
MAX_TEXT_CHARS = 128 << 10
MAX_REPR_CHARS = 200

_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # New in Python 3.11.
# These descriptors reach an exception's state past any attribute hooks that its class defines.
_ARGS, _DICT, _CAUSE = (vars(BaseException)[name] for name in ("args", "__dict__", "__cause__"))
# Loading a pickle can import a module that calls sys.exit(). Ctrl-C must still get through.
_LOAD_FAILURES = (Exception, SystemExit)
_TASK_ATTRIBUTES = frozenset({"function_name", "proctitle", "pid", "ip", "actor_repr", "_actor_id"})


def pack_task_error(
    error: BaseException,
    function_name: str,
    node_ip: str,
    dumps: Dumps,
    note: str | None = None,
    actor_id: str | None = None,
    origin: Packed | None = None,
    actor_repr: str = "",
) -> Packed:
    """Describe the exception that a task raised in this process. Never raises.

    `origin` is the packed form of `error` if that is the error of one of the task's arguments.
    """
    pid = os.getpid()
    actor = f", actor_id={actor_id}" if actor_id else ""
    actor += f", repr={actor_repr}" if actor_repr else ""
    why = "" if origin is None else " without running, since an argument could not be computed"
    heading = f"{function_name}() failed (pid={pid}, ip={node_ip}{actor}){why}:\n"
    if origin is not None and "cause_at" in origin[1]:
        # Only the first failure of a chain of tasks is told, or each error would quote them all.
        message = heading + origin[1]["message"][origin[1]["cause_at"] :]
    else:
        message = heading + _format(error)
    if note:
        message += f"\n{note}"
    fields: dict[str, Any] = {
        "message": _clip(message, MAX_TEXT_CHARS),
        "function_name": _clip(function_name, MAX_TEXT_CHARS),
        "pid": pid,
        "ip": node_ip,
    }
    if origin is not None:
        fields["cause_at"] = len(heading)
    if actor_id:
        fields["actor_id"] = actor_id
    if actor_repr:
        fields["actor_repr"] = actor_repr
    with suppress(BaseException):
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, exceptions.TaskCancelledError):
            fields["was_cancelled"] = True
        elif isinstance(cause, KeyboardInterrupt):  # As in Ray, an interrupted task is cancelled.
            cause = exceptions.TaskCancelledError()
        fields["class_name"] = _clip(type(cause).__qualname__, MAX_REPR_CHARS)
        fields["cause"] = _Writer(cause, dumps).parts
    return "RayTaskError", fields


def unpack_error(packed: Packed) -> BaseException:
    """Return a new exception to raise for a packed error."""
    name, fields = packed
    if name == "RayTaskError":
        task_error = _unpack_task_error(fields)
        combined = combine(task_error)
        return task_error if combined is None else combined

    cls = getattr(exceptions, name, exceptions.RaySystemError)
    error: BaseException = cls(fields["message"])
    state = vars(error)
    error.args = (fields["message"],)
    if cls is exceptions.RayActorError:
        state.update(actor_id=None, error_msg=fields["message"])
    elif cls is exceptions.ObjectReconstructionFailedError:
        state["object_ref_hex"] = ""
    named = "actor_id", "task_id", "may_have_run"
    state.update((key, fields[key]) for key in named if key in fields)
    if "object_id" in fields:
        state["object_ref_hex"] = fields["object_id"]
    if cls is exceptions.ActorDiedError and fields.get("cause"):
        cause = _unpack_task_error(fields["cause"][1])
        state["cause"] = cause.as_instanceof_cause()
        state["actor_id"] = state["actor_id"] or cause._actor_id
        state["_actor_init_failed"] = True
    return error


def _unpack_task_error(fields: dict[str, Any]) -> RayTaskError:
    cause = _read(fields["cause"]) if "cause" in fields else None
    if not isinstance(cause, BaseException):
        cause = exceptions.UnserializableException(fields["message"])
    return RayTaskError(
        fields.get("function_name", ""),
        fields["message"],
        cause,
        pid=fields.get("pid"),
        ip=fields.get("ip"),
        actor_repr=fields.get("actor_repr"),
        actor_id=fields.get("actor_id"),
    )


# Text


def _clip(text: str, limit_chars: int) -> str:
    """Cut out the middle of a long text, and escape what UTF-8 cannot encode."""
    if len(text) > limit_chars:
        half = limit_chars // 2
        text = f"{text[:half]} [... text omitted ...] {text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def _short_repr(value: Any) -> str:
    with suppress(BaseException):
        import reprlib

        if type(value) in (bytes, bytearray) and len(value) > MAX_REPR_CHARS:
            return f"<{len(value)} bytes: {value[:32]!r}...>"
        shortener = reprlib.Repr()
        shortener.maxlevel = 2
        shortener.maxstring = shortener.maxother = MAX_REPR_CHARS
        return _clip(shortener.repr(value), MAX_REPR_CHARS)
    return object.__repr__(value)


def _format(error: BaseException) -> str:
    """Return the traceback without raylite's frames, or as much as can be had."""
    frames, detail = "", ""
    with suppress(BaseException):
        import traceback

        with suppress(BaseException):  # Formatting runs the class's __getattr__ and __bool__.
            return tracebacks.format_error(error)
        entry = tracebacks.trimmed(error)
        frames = "".join(["Traceback (most recent call last):\n", *traceback.format_tb(entry)])
    with suppress(BaseException):
        detail = f": {error!s}"
    return f"{frames}{type(error).__qualname__}{detail}"


# An exception's state


def _descriptors(cls: type) -> dict[str, Any]:
    """Find the state kept outside `args` and `__dict__`: slots, and C fields such as errno."""
    return {
        name: descriptor
        for base in reversed(cls.__mro__)
        if base not in (object, BaseException, _GROUP)
        for name, descriptor in vars(base).items()
        if type(descriptor) in (MemberDescriptorType, GetSetDescriptorType)
        and name not in ("__dict__", "__weakref__")
        # AttributeError.obj is whatever lacked the attribute, which may be a whole actor.
        and (base, name) != (AttributeError, "obj")
    }


def _slots(error: BaseException) -> dict[str, Any]:
    values = {}
    for name, descriptor in _descriptors(type(error)).items():
        with suppress(Exception):
            value = descriptor.__get__(error)
            # An unset C field reads as None, but OSError prints one that was set to None.
            if value is not None or descriptor.__objclass__.__module__ != "builtins":
                values[name] = value
    return values


def _set_slots(error: BaseException, cls: type, values: dict[str, Any]) -> None:
    descriptors = _descriptors(cls)
    for name, value in values.items():
        if name in descriptors:
            with suppress(Exception):  # Some C fields are read-only.
                descriptors[name].__set__(error, value)
        else:
            _DICT.__get__(error)[name] = value


def _group_arguments(error: BaseException) -> tuple[Any, ...]:
    if not isinstance(error, _GROUP):
        return ()
    return _GROUP.message.__get__(error), _GROUP.exceptions.__get__(error)


def _allocate(cls: type[BaseException], group_arguments: tuple[Any, ...]) -> BaseException:
    """Make an instance without running any constructor written in Python."""
    for base in cls.__mro__:
        new = vars(base).get("__new__")
        if isinstance(new, BuiltinFunctionType) and issubclass(base, BaseException):
            with suppress(TypeError):  # CPython accepts only the one that matches the layout.
                error: BaseException = new(cls, *group_arguments)
                return error
    raise TypeError(f"cannot allocate a {cls.__qualname__}")


def _has_own_reducer(cls: type) -> bool:
    return any(
        "__reduce__" in vars(base) or "__reduce_ex__" in vars(base)
        for base in cls.__mro__
        if base.__module__ not in ("builtins", exceptions.PUBLIC_MODULE)
    )


class _Writer:
    """Takes a value apart into `parts`, a list of plain dicts that refer to each other by index.

    The value is part 0. Every part has a "repr", which stands in for it if the rest is missing
    or does not load. The rest is a "pickle", an exception's "classes" and members, or the
    "task_error" behind a combined exception.
    """

    def __init__(self, value: Any, dumps: Dumps) -> None:
        self.parts: list[dict[str, Any]] = []
        self._dumps = dumps
        self._seen: dict[int, tuple[int, Any]] = {}  # Holds each value, so that ids stay unique.
        self._add(value)

    def _add(self, value: Any) -> int:
        if id(value) not in self._seen:
            part: dict[str, Any] = {"repr": _short_repr(value)}
            self._seen[id(value)] = len(self.parts), value
            self.parts.append(part)
            with suppress(BaseException):
                if issubclass(type(value), _Combined):
                    part["task_error"] = self._add(value._task_error)
                elif issubclass(type(value), BaseException):
                    part.update(self._take_apart(value))
                else:
                    part["pickle"] = self._pickle(value)
        return self._seen[id(value)][0]

    def _pickle(self, value: Any) -> bytes | None:
        with suppress(BaseException):
            data = self._dumps(value)
            if len(data) <= MAX_MEMBER_BYTES:
                return bytes(data)
        return None

    def _take_apart(self, error: BaseException) -> dict[str, Any]:
        cls, add = type(error), self._add
        attributes = list(_DICT.__get__(error).items())
        part: dict[str, Any] = {
            "classes": [add(base) for base in cls.__mro__ if issubclass(base, BaseException)],
            "args": [add(value) for value in _ARGS.__get__(error)],
            "dict": {name: add(value) for name, value in attributes if type(name) is str},
            "slots": {name: add(value) for name, value in _slots(error).items()},
        }
        if group := _group_arguments(error):
            part["group"] = add(group[0]), [add(member) for member in group[1]]
        if _has_own_reducer(cls) and not issubclass(cls, RayTaskError):
            # The class's reducer may save state that Python cannot see, as in extension types.
            part["whole"] = self._pickle(error)
        return part


class _Reader:
    """Puts a `_Writer`'s parts together again."""

    def __init__(self, parts: list[dict[str, Any]]) -> None:
        from raylite._core.serialization.numpy_versions import loads

        self._loads = loads
        self._parts = parts
        self._values: dict[int, Any] = {}
        self._lost: set[int] = set()

    def get(self, index: int) -> Any:
        if index not in self._values:
            part = self._parts[index]
            try:
                if "classes" in part:
                    self._rebuild(index, part)
                elif "task_error" in part:
                    self._values[index] = self.get(part["task_error"]).as_instanceof_cause()
                else:
                    self._values[index] = self._loads(part["pickle"])
            except _LOAD_FAILURES:
                self._values[index] = part["repr"]
                self._lost.add(index)
        return self._values[index]

    def _rebuild(self, index: int, part: dict[str, Any]) -> None:
        # The instance is registered before it is filled, since members may refer back to it.
        error = self._values.setdefault(index, self._instantiate(part))
        _ARGS.__set__(error, tuple(map(self.get, part["args"])))
        state = _DICT.__get__(error)
        state.update(self._members(part["dict"], state))
        _set_slots(error, type(error), self._members(part["slots"], _slots(error)))

    def _members(self, indexes: dict[str, int], present: dict[str, Any]) -> dict[str, Any]:
        """Load members by name. What the class's own reducer restored beats a placeholder."""
        values = {name: self.get(index) for name, index in indexes.items()}
        return {n: v for n, v in values.items() if n not in present or indexes[n] not in self._lost}

    def _instantiate(self, part: dict[str, Any]) -> BaseException:
        if part.get("whole"):
            with suppress(*_LOAD_FAILURES):
                whole: BaseException = self._loads(part["whole"])
                if type(whole) is self.get(part["classes"][0]):
                    return whole
        group: tuple[Any, ...] = ()
        if "group" in part:
            message, members = part["group"]
            group = self.get(message), [self.get(member) for member in members]
        for index in part["classes"]:
            cls = self.get(index)
            if isinstance(cls, type) and issubclass(cls, BaseException):
                with suppress(Exception):
                    return _allocate(cls, group)
        raise TypeError("no class of this exception can be loaded")


def _read(parts: list[dict[str, Any]]) -> Any:
    return _Reader(parts).get(0)


_reducing: set[tuple[int, int]] = set()


def reduce_task_error(error: RayTaskError) -> tuple[Any, ...]:
    """Pickle a `RayTaskError`, combined or not, by parts, since its cause may be anything."""
    from raylite._core.serialization import cloudpickling

    key = get_ident(), id(error)
    if key in _reducing:  # Each member has a pickler of its own, so none would see the cycle.
        raise TypeError("this exception is held by one of its own members")
    _reducing.add(key)
    try:
        return _read, (_Writer(error, cloudpickling.dumps).parts,)
    finally:
        _reducing.discard(key)


# Being two classes at once


class _Combined:
    """Comes first among the bases of a class that is both `RayTaskError` and a cause's class.

    An instance shares its cause's `__dict__`, so notes and attributes added to it travel on
    when it is raised again. The plain `RayTaskError` sits in a slot, out of their way.
    """

    __slots__ = ()
    _cause_class: type[BaseException]
    _task_error: RayTaskError

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        # `type(error)("more detail")` is a common way to raise again.
        return cls._cause_class(*args, **kwargs)

    @property
    def cause(self) -> BaseException:
        return self._task_error.cause

    @property
    def traceback_str(self) -> str:
        return self._task_error.traceback_str

    def __getattr__(self, name: str) -> Any:
        # Only reached if the cause lacks the name, so a cause's own `pid` wins, as in Ray.
        if name in _TASK_ATTRIBUTES:
            return getattr(self._task_error, name)
        inherited = getattr(super(), "__getattr__", None)
        if inherited is None or name.startswith("__"):  # Tracebacks probe for `__notes__`.
            return object.__getattribute__(self, name)
        return inherited(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("cause", "traceback_str"):
            setattr(self._task_error, name, value)
        elif name.startswith("__"):  # contextlib sets `__traceback__`, even on a frozen class.
            BaseException.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)


@lru_cache(maxsize=256)
def _combined_class(cls: type[BaseException]) -> type[RayTaskError]:
    namespace = {
        "__module__": exceptions.PUBLIC_MODULE,
        "__slots__": ("_task_error",),
        "_cause_class": cls,
    }
    name = f"RayTaskError({cls.__name__})"
    return new_class(name, (_Combined, RayTaskError, cls), None, lambda ns: ns.update(namespace))


def _stops_reader(cls: type) -> bool:
    """Tell whether Python would take an instance of `cls` as an order to stop, not a failure."""
    cancelled = getattr(sys.modules.get("asyncio.exceptions"), "CancelledError", SystemExit)
    return issubclass(cls, (KeyboardInterrupt, SystemExit, GeneratorExit, cancelled))


def combine(error: RayTaskError) -> RayTaskError | None:
    """Return `error` as an instance of its cause's class too, or None if it cannot be one."""
    cause = error.cause
    cls: type = type(cause)
    if isinstance(error, _Combined) or isinstance(cause, RayTaskError):
        return error
    if _stops_reader(cls):
        return None
    try:
        combined: Any = _allocate(_combined_class(cls), _group_arguments(cause))
        vars(type(combined))["_task_error"].__set__(combined, error)
        _ARGS.__set__(combined, _ARGS.__get__(cause))
        _DICT.__set__(combined, _DICT.__get__(cause))
        _set_slots(combined, cls, _slots(cause))
    except Exception:
        return None
    if issubclass(cls, SyntaxError):  # Python prints these from their fields, not with str().
        _CAUSE.__set__(combined, error)
    return combined  # type: ignore[no-any-return]


def unreadable(error: Exception) -> Exception:
    """Return the error for a value that did not unpickle: Ray's class, and `error`'s own too."""
    message = (
        f"A value could not be unpickled here. {type(error).__name__}: {error}\nThis process "
        "needs the modules and classes that the value was made with."
    )
    with suppress(TypeError):  # The two classes cannot be combined.
        cls = _unreadable_class(error.__class__)  # type: ignore[arg-type]
        both = cls.__new__(cls)
        both.args = (message,)
        vars(both).update(vars(error), client_exc=error, traceback_str=None)
        return both
    return exceptions.RaySystemError(message)


@lru_cache(maxsize=64)
def _unreadable_class(cause: type[Exception]) -> type[Exception]:
    members = {
        "__module__": exceptions.RaySystemError.__module__,
        "__str__": BaseException.__str__,
        "__reduce__": lambda self: (exceptions.RaySystemError, self.args),
    }
    return type(f"RaySystemError({cause.__name__})", (exceptions.RaySystemError, cause), members)
