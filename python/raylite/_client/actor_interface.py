"""What a handle knows of its actor's class: the methods, their signatures and their options."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial, partialmethod
from types import MethodType
from typing import Any, NamedTuple

from raylite._base import signatures
from raylite._client import definitions, serialization
from raylite._client.definitions import setting
from raylite._client.options import check_method_options
from raylite._core.client.submission import Target
from raylite._protocol.specs import Description

METHOD_OPTIONS = "__raylite_method_options__"


class Method(NamedTuple):
    parameters: signatures.Outline
    options: dict[str, Any]
    is_async: bool
    is_generator: bool


class Settings(NamedTuple):
    """The options of an actor that its callers apply."""

    max_task_retries: int
    max_pending_calls: int
    groups: tuple[str, ...]


class Interface:
    def __init__(self, data: bytes) -> None:
        from raylite._core.serialization.numpy_versions import loads

        self.data = data
        self.class_name: str
        self.methods: dict[str, Method]
        self._settings: Settings
        self.class_name, self.methods, self._settings = loads(data)
        self._targets = {name: definitions.TargetCache() for name in self.methods}
        # Handles carry no annotations or docstrings, so only the actor's creator can show those.
        self.find_class: Callable[[], type | None] = lambda: None

    def function(self, name: str) -> Callable[..., Any] | None:
        """Return a method without its `self`, if this process has the class."""
        if (cls := self.find_class()) is None:
            return None
        import inspect

        member = getattr(cls, name, None)
        is_plain = not isinstance(
            inspect.getattr_static(cls, name, None), (staticmethod, classmethod)
        )
        return MethodType(member, cls) if member and is_plain else member

    def target(self, name: str, options: dict[str, Any]) -> Target:
        return self._targets[name].get(options, partial(self._make_target, name))

    def _make_target(self, name: str, given: dict[str, Any]) -> Target:
        check_method_options(given)
        method, full_name = self.methods[name], f"{self.class_name}.{name}"
        options = {**method.options, **given}
        results = definitions.describe_results(options, full_name, method.is_generator)
        settings, group = self._settings, options.get("concurrency_group") or ""
        check_group(full_name, group, settings.groups)
        description: Description = {
            "kind": "method",
            "name": definitions.task_name(options, full_name),
            "method": name,
            "group": group,
            **results,
            "max_retries": setting(options, "max_task_retries", settings.max_task_retries),
            "retry_exceptions": definitions.describe_retries(options.get("retry_exceptions")),
        }
        source = definitions.MethodSource(
            full_name,
            lambda: method.parameters,
            lambda _: description,
            partial(self.function, name),
        )
        target = definitions.make_target(source, results)
        if settings.max_pending_calls > 0:
            from raylite._client.pending_calls import admit

            target.before_call = partial(admit, full_name, settings.max_pending_calls)
        return target


def check_group(method_name: str, group: str | None, groups: tuple[str, ...]) -> None:
    if group and group not in groups:
        raise ValueError(
            f"{method_name}() asks for the concurrency group {group!r}, but the actor's groups are "
            f"{list(groups)}. Add it to the actor's concurrency_groups."
        )


@lru_cache(maxsize=256)
def load_interface(data: bytes) -> Interface:
    return Interface(data)


def make_interface(cls: type, methods: dict[str, Method], settings: Settings) -> Interface:
    import weakref

    for name, method in methods.items():
        group = method.options.get("concurrency_group")
        check_group(f"{cls.__name__}.{name}", group, settings.groups)
    interface = load_interface(serialization.dumps((cls.__name__, methods, settings)))
    interface.find_class = weakref.ref(cls)
    return interface


def find_methods(cls: type) -> dict[str, Method]:
    import inspect

    methods = {}
    for name in dir(cls):
        static = inspect.getattr_static(cls, name, None)
        if isinstance(static, partialmethod):
            is_async = inspect.iscoroutinefunction(static.func)
            methods[name] = Method(None, {}, is_async, inspect.isgeneratorfunction(static.func))
        is_static = isinstance(static, staticmethod)
        member: Any = static.__func__ if is_static or isinstance(static, classmethod) else static
        if name != "__init__" and _is_method(member):
            methods[name] = Method(
                signatures.outline(member, skip_first=not is_static),
                getattr(static, METHOD_OPTIONS, None) or getattr(member, METHOD_OPTIONS, {}),
                inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member),
                inspect.isgeneratorfunction(member) or inspect.isasyncgenfunction(member),
            )
    return methods


def constructor_outline(cls: Any) -> signatures.Outline:
    constructor = cls.__init__
    if constructor is object.__init__:
        return () if cls.__new__ is object.__new__ else None
    return signatures.outline(constructor, skip_first=True)


def constructor_signature(cls: type) -> object:
    try:
        return signatures.signature(cls)
    except ValueError:  # A compiled base class.
        return signatures.from_outline(None)


def _is_method(member: object) -> bool:
    """Functions count, and so do compiled functions and wrappers such as `lru_cache`'s."""
    is_bindable = callable(member) and hasattr(type(member), "__get__")
    return is_bindable and (hasattr(member, "__code__") or hasattr(member, "__wrapped__"))
