"""Actors: what `@remote` makes of a class, and the handles to its instances."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, TypeAlias, overload

from raylite import exceptions
from raylite._base import signatures
from raylite._base.validators import nonempty_text, suggest
from raylite._client import actor_interface, definitions
from raylite._client.actor_interface import Interface
from raylite._client.definitions import setting
from raylite._client.options import (
    actor_resources,
    check_actor_options,
    check_method_options,
    options_signature,
)
from raylite._client.runtime import Runtime, current_runtime, require_runtime
from raylite._core.client.refs import ObjectRef
from raylite._core.client.submission import Invoker, Target
from raylite._protocol import requests
from raylite._protocol.specs import Description
from raylite.remote_function import _Configured

if TYPE_CHECKING:
    from typing_extensions import ParamSpec, TypeVar

    from raylite._client import call_types

    _ClassLike = call_types.ClassLike
    _T = TypeVar("_T", covariant=True, default=Any)
    _Fn = TypeVar("_Fn", default=Any)
    _P = ParamSpec("_P")
    # With `Any`, pyright keeps a variable's declared `ActorProxy` when it is given a new handle.
    _Created: TypeAlias = "_NewHandle[_T] | Any"
else:
    from typing import TypeVar

    _ClassLike = object
    _T = TypeVar("_T", covariant=True)
    _Fn = TypeVar("_Fn")

__all__ = [
    "ActorClass",
    "ActorClassInheritanceException",
    "ActorHandle",
    "ActorMethod",
    "ActorProxy",
    "exit_actor",
    "method",
]

_DEFAULT_ASYNC_CONCURRENCY = 1000
_UNLIMITED = 1 << 30
_HEAD_PREFIX = b"\1\0\0\0"  # RL_HEAD_KEY, with which the ids of detached actors begin.
_PER_ACTOR_OPTIONS = ("name", "namespace", "get_if_exists")


class ActorClassInheritanceException(TypeError):
    """A class tried to inherit from an actor class."""


class ActorClass(Generic[_T], _ClassLike):
    """A class whose instances live in workers. `remote(...)` creates one."""

    remote: ClassVar[call_types.RemoteReturning[type[_T], _Created[_T]]]

    def __init__(self, cls: type, options: dict[str, Any]) -> None:
        check_actor_options(options)
        self.__setstate__((cls, definitions.snapshot(options)))
        self.__doc__ = cls.__doc__

    def __getstate__(self) -> tuple[type, dict[str, Any]]:
        return self._class, self._options

    def __setstate__(self, state: tuple[type, dict[str, Any]]) -> None:
        # A class that refers to itself is not whole yet, so nothing here may look into it.
        self._class, self._options = state
        self._code = definitions.Code(self._class)
        self._variants = definitions.TargetCache()
        self._interfaces: dict[actor_interface.Settings, Interface] = {}

    def __getattr__(self, name: str) -> Any:
        if name == "remote":
            return _Creator(self, self._options)
        if name == "__signature__":
            return actor_interface.constructor_signature(self._class)
        if name == "_class" or (name.startswith("__") and name != "__name__"):
            raise AttributeError(name)
        return getattr(self._class, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._methods, "remote"})

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._code.name
        raise TypeError(f"An actor class cannot be called directly. Use {name}.remote(...).")

    def __mro_entries__(self, bases: tuple[Any, ...]) -> NoReturn:
        raise ActorClassInheritanceException(
            f"Cannot inherit from the actor class {self._code.name}. Put the shared code in a "
            "plain class, and apply @remote to its subclasses."
        )

    def __repr__(self) -> str:
        return f"ActorClass({self._code.name})"

    @signatures.shown_as(options_signature("$self", "actors"))
    def options(self, **options: Any) -> call_types.ConfiguredReturning[type[_T], _Created[_T]]:
        """Return this class with other options, for one or more calls of `.remote`."""
        merged = {**self._options, **definitions.snapshot(options)}
        check_actor_options(merged)
        return _Configured(self, options, _Creator(self, merged))  # type: ignore[return-value]

    @cached_property
    def _methods(self) -> dict[str, actor_interface.Method]:
        return actor_interface.find_methods(self._class)

    def _create(
        self, options: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> ActorHandle:
        shared = {key: value for key, value in options.items() if key not in _PER_ACTOR_OPTIONS}
        target = self._variants.get(shared, self._target)
        try:
            target.source.check_call(len(args), tuple(kwargs))
        except TypeError:
            if options.get("get_if_exists"):  # An actor that exists needs no arguments.
                with suppress(ValueError):
                    return get_actor(options["name"], options.get("namespace"))
            raise
        settings = actor_interface.Settings(
            setting(options, "max_task_retries", 0),
            setting(options, "max_pending_calls", -1),
            tuple(options.get("concurrency_groups") or ()),
        )
        if settings not in self._interfaces:
            made = actor_interface.make_interface(self._class, self._methods, settings)
            self._interfaces[settings] = made
        interface = self._interfaces[settings]

        definition = target.defined()
        runtime = require_runtime()
        name = options.get("name")
        full_name = None if name is None else _full_name(runtime, name, options.get("namespace"))
        refs = runtime.client.refs
        is_detached = options.get("lifetime") == "detached"
        ref = refs.fresh(_HEAD_PREFIX + os.urandom(12) if is_detached else None)
        fields = ref.binary(), definition.binary(), full_name, interface.data
        try:
            if full_name is None and not is_detached:
                runtime.client.tell(requests.DeclareActor(*fields, None))
            else:
                reply_ref = refs.fresh()
                existing = runtime.client.request(
                    requests.DeclareActor(*fields, reply_ref.binary())
                )
                if existing is not None and options.get("get_if_exists"):
                    return _granted_handle(runtime, *existing)
                del reply_ref
                if existing is not None and full_name is not None:
                    raise exceptions.ActorAlreadyExistsError(
                        f"An actor named {name!r} exists already in the namespace "
                        f"{full_name[0]!r}. Use get_actor(), pass get_if_exists=True, or choose "
                        "another name."
                    )
            Invoker(target, ref)(*args, **kwargs)
        except BaseException:
            if not runtime.client.closed:
                runtime.client.tell(requests.KillActor(ref.binary(), True))  # Frees the name.
            raise
        return ActorHandle(ref, interface.data)

    def _target(self, options: dict[str, Any]) -> Target:
        is_async = any(method.is_async for method in self._methods.values())
        concurrency = setting(options, "max_concurrency", 0)
        concurrency = concurrency or (_DEFAULT_ASYNC_CONCURRENCY if is_async else 1)
        is_concurrent = is_async or concurrency > 1
        out_of_order = options.get("allow_out_of_order_execution")
        if is_concurrent and out_of_order is False:
            raise ValueError(
                f"{self._code.name} runs several calls at once, so it cannot have "
                "allow_out_of_order_execution=False. Leave that out."
            )
        if is_concurrent and options.get("lends_cpus"):
            raise ValueError(
                f"{self._code.name} runs several calls at once, so it cannot have lends_cpus=True: "
                "one call that waits does not leave its CPUs idle. Leave that out."
            )
        settings: Description = {
            "kind": "constructor",
            "lends_cpus": bool(options.get("lends_cpus")),
            "lends_idle_cpus": bool(options.get("lends_idle_cpus")),
            "reports_stall": options.get("reports_stall") is not False,
            "name": self._code.name,
            "result_count": 0,
            "max_retries": 0,
            "max_calls": 0,
            "retry_exceptions": False,
            "max_restarts": setting(options, "max_restarts", 0),
            "is_detached": options.get("lifetime") == "detached",
            "is_async": is_async,
            "is_ordered": not (is_concurrent or out_of_order),
            "concurrency": min(concurrency, _UNLIMITED),
        }
        if groups := options.get("concurrency_groups"):
            settings["groups"] = {"": settings["concurrency"], **groups}
            settings["concurrency"] = _UNLIMITED
        code, resources = self._code, actor_resources(options)

        def describe(runtime: Runtime) -> Description:
            description: Description = {**code.describe(runtime, options, resources), **settings}
            if description["constraint"] is None and not resources:
                # An actor with no resources fits anywhere, so all would crowd onto one node.
                description["constraint"] = None, (), "spread"
            return description

        source = definitions.Source(
            code.name,
            partial(actor_interface.constructor_outline, self._class),
            describe,
        )
        return Target(source, 0, keeps_inline=bool(settings["is_detached"]))


class _Creator(signatures.Routine):
    """The `.remote` of an actor class, which `help` shows as the constructor."""

    def __init__(self, actor_class: ActorClass, options: dict[str, Any]) -> None:
        self._actor_class = actor_class
        self._options = options
        self.__doc__ = actor_class._class.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> ActorHandle:
        return self._actor_class._create(self._options, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__signature__"):
            raise AttributeError(f"An actor class's remote has no attribute {name!r}.")
        return getattr(self._actor_class, name)


class ActorHandle(Generic[_T]):
    """Names an actor. `handle.method.remote(...)` calls it. Handles can be passed anywhere.

    An actor that is not detached ends when its last handle has gone and its calls are done.
    """

    def __init__(self, ref: ObjectRef[Any], interface: bytes) -> None:
        self.__ref = ref
        self.__interface = actor_interface.load_interface(interface)

    def __getattr__(self, name: str) -> ActorMethod:
        if name.startswith("_ActorHandle__"):
            raise AttributeError(name)
        interface = self.__interface
        if name.startswith("__ray_"):
            from raylite._client.builtin_methods import with_ray_methods

            interface = with_ray_methods(interface.data)
        if name not in interface.methods:
            hint = "" if name.startswith("_") else f" {suggest(name, interface.methods)}"
            raise AttributeError(f"The actor {interface.class_name} has no method {name!r}.{hint}")
        self.__dict__[name] = method = ActorMethod(self.__ref, interface.data, name)
        return method

    def __dir__(self) -> list[str]:
        return list(self.__interface.methods)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and self.__ref == other.__ref

    def __hash__(self) -> int:
        return hash(self.__ref)

    def __repr__(self) -> str:
        return f"Actor({self.__interface.class_name}, {self.__ref.hex()})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self.__ref, self.__interface.data)


if TYPE_CHECKING:

    class _NewHandle(ActorHandle[Any], Generic[_T]):
        """Fits any annotation: to pyright, a decorated class's name means its `ActorClass`."""


# To a type checker, a handle that also has the methods that `@method` declares in its class.
ActorProxy: TypeAlias = ActorHandle[_T] | type[_T]


class ActorMethod(Generic[_Fn]):
    """One method of one actor. `remote(...)` submits a call and returns its ref."""

    remote: ClassVar[call_types.RemoteOf[_Fn]]

    def __init__(self, ref: ObjectRef[Any], interface: bytes, name: str) -> None:
        self._ref = ref
        self._interface = actor_interface.load_interface(interface)
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name == "remote":
            invoker = Invoker(self._interface.target(self._name, {}), self._ref)
            self.__dict__[name] = invoker
            return invoker
        raise AttributeError(f"An actor method has no attribute {name!r}.")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"An actor method cannot be called directly. Use handle.{self._name}.remote(...)."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMethod, (self._ref, self._interface.data, self._name)

    @overload
    def options(
        self, *, num_returns: int | str | None, **options: Any
    ) -> call_types.ConfiguredReturning[_Fn, Any]: ...
    @overload
    def options(self, **options: Any) -> call_types.Configured[_Fn]: ...
    @signatures.shown_as(options_signature("$self", "actor methods"))
    def options(self, **options: Any) -> Any:
        """Return this method with other options, for one or more calls of `.remote`."""
        name, shared = definitions.split_name(options)
        invoker = Invoker(self._interface.target(self._name, shared), self._ref, name)
        return _Configured(self, options, invoker)


@overload
def method(function: _Fn, /) -> call_types.Method[_Fn] | Any: ...
@overload
def method(
    *, num_returns: int | str | None, **options: Any
) -> Callable[[Callable[_P, Any]], call_types.Method[Callable[_P, Any]] | Any]: ...
@overload
def method(**options: Any) -> Callable[[_Fn], call_types.Method[_Fn] | Any]: ...
@signatures.shown_as(options_signature("function=None", "actor methods"))
def method(*args: Any, **options: Any) -> Any:
    """Set the default options of an actor's method: `@method(num_returns=2)`."""
    check_method_options(options)

    def decorate(function: Any) -> Any:
        setattr(function, actor_interface.METHOD_OPTIONS, options)
        return function

    if not args:
        return decorate
    if len(args) == 1 and not options and (callable(args[0]) or isinstance(args[0], classmethod)):
        return decorate(args[0])
    raise AssertionError(f"method() got {args!r}. Give options by name: @method(num_returns=2).")


def get_actor(name: str, namespace: str | None = None) -> ActorHandle:
    """Return a handle to the actor of this name, by default in this job's namespace."""
    if not name:
        raise ValueError(f"get_actor() needs an actor's name, but got {name!r}.")
    runtime = require_runtime()
    full_name = _full_name(runtime, name, namespace)
    reply_ref = runtime.client.refs.fresh()
    found = runtime.client.request(requests.FindActor(reply_ref.binary(), full_name))
    if found is None:
        raise ValueError(
            f"There is no living actor named {name!r} in the namespace {full_name[0]!r}. If "
            "another job made it, pass its namespace here or to init(). An actor ends with its "
            "last handle unless it has lifetime='detached'."
        )
    return _granted_handle(runtime, *found)


def kill(actor: ActorProxy[Any], *, no_restart: bool = True) -> None:
    """Kill an actor at once. With `no_restart=False` it restarts, if `max_restarts` allows."""
    if not isinstance(actor, ActorHandle):
        raise ValueError(
            f"kill() takes an actor handle, but got {type(actor).__name__}: {actor!r:.80}. To stop "
            "a task, use cancel()."
        )
    ref = getattr(actor, "_ActorHandle__ref")  # noqa: B009
    require_runtime().client.tell(requests.KillActor(ref.binary(), bool(no_restart)))


def exit_actor() -> NoReturn:
    """End the actor that calls this, for good. The actor's exit handlers run."""
    runtime = current_runtime()
    if runtime is None or runtime.worker is None or runtime.worker.actor is None:
        raise TypeError("exit_actor() was called outside an actor. Call it from one's method.")
    runtime.worker.exit_actor("it called exit_actor().")
    raise SystemExit(0)


def _full_name(runtime: Runtime, name: str, namespace: str | None) -> tuple[str, str]:
    nonempty_text("name", name)
    if namespace is None:
        return runtime.job["namespace"], str(name)
    nonempty_text("namespace", namespace)
    return str(namespace), str(name)


def _granted_handle(runtime: Runtime, actor_id: bytes, interface: bytes) -> ActorHandle:
    """Make a handle to a found actor. Until then, the caller's `reply_ref` keeps it alive."""
    return ActorHandle(runtime.client.refs.from_binary(actor_id), interface)
