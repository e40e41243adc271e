"""What a handle knows of its actor's class: the methods, their signatures and their options."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, NamedTuple

from raylite import _definitions, _runtime, _signatures
from raylite._core.client.submission import Target
from raylite._definitions import setting
from raylite._options import check_method_options

METHOD_OPTIONS = "__raylite_method_options__"


class Method(NamedTuple):
    parameters: _signatures.Outline
    options: dict[str, Any]
    is_async: bool
    is_generator: bool


class Interface:
    def __init__(self, data: bytes) -> None:
        from pickle import loads

        self.data = data
        self.class_name: str
        self.methods: dict[str, Method]
        self.class_name, self.methods, self._max_task_retries = loads(data)
        self._targets = {name: _definitions.TargetCache() for name in self.methods}

    def target(self, name: str, options: dict[str, Any]) -> Target:
        return self._targets[name].get(options, partial(self._make_target, name, options))

    def _make_target(self, name: str, given: dict[str, Any]) -> Target:
        check_method_options(given)
        method, full_name = self.methods[name], f"{self.class_name}.{name}"
        options = {**method.options, **given}
        count = _definitions.result_count(options, full_name, method.is_generator)
        description = {
            "kind": "method",
            "name": str(options.get("name") or full_name),
            "method": name,
            "result_count": count,
            "max_retries": setting(options, "max_task_retries", self._max_task_retries),
            "retry_exceptions": _definitions.describe_retries(options.get("retry_exceptions")),
        }
        source = _definitions.Source(full_name, lambda: method.parameters, lambda _: description)
        return Target(source, count)


@lru_cache(maxsize=256)
def load_interface(data: bytes) -> Interface:
    return Interface(data)


def make_interface(cls: type, methods: dict[str, Method], max_task_retries: int) -> Interface:
    return load_interface(_runtime.dumps((cls.__name__, methods, max_task_retries)))


def find_methods(cls: type) -> dict[str, Method]:
    import inspect

    methods = {}
    for name in dir(cls):
        static = inspect.getattr_static(cls, name, None)
        is_static = isinstance(static, staticmethod)
        member: Any = static.__func__ if is_static or isinstance(static, classmethod) else static
        if name != "__init__" and _is_method(member):
            methods[name] = Method(
                _signatures.outline(member, skip_first=not is_static),
                getattr(static, METHOD_OPTIONS, None) or getattr(member, METHOD_OPTIONS, {}),
                inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member),
                inspect.isgeneratorfunction(member) or inspect.isasyncgenfunction(member),
            )
    return methods


def constructor_outline(cls: Any) -> _signatures.Outline:
    constructor = cls.__init__
    if constructor is object.__init__:
        return () if cls.__new__ is object.__new__ else None
    return _signatures.outline(constructor, skip_first=True)


def _is_method(member: object) -> bool:
    """Functions count, and so do compiled functions and wrappers such as `lru_cache`'s."""
    is_bindable = callable(member) and hasattr(type(member), "__get__")
    return is_bindable and (hasattr(member, "__code__") or hasattr(member, "__wrapped__"))
