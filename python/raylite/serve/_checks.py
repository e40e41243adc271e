"""Rules for the values of Serve's options. A rule takes the option's name and its value."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from raylite._base.validators import refused, require, show, suggest

Rule = Callable[[str, Any], object]
_T = TypeVar("_T")

no_grpc = refused("Serve speaks HTTP and WebSockets, and no gRPC. Leave it out.")


def whole(least: int, most: float = math.inf) -> Rule:
    def rule(name: str, value: Any) -> None:
        require(name, value, (int,), "a whole number")
        if not least <= value <= most:
            limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"{name} must be {limits}, not {value}.")

    return rule


def not_negative(name: str, value: Any) -> None:
    require(name, value, (int, float), "a number")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number of 0 or more, not {value}.")


def positive(name: str, value: Any) -> None:
    require(name, value, (int, float), "a number")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value}.")


def limit(name: str, value: Any) -> None:
    require(name, value, (int,), "a whole number")
    if value < 1 and value != -1:
        raise ValueError(f"{name} must be at least 1, or -1 for no limit, not {value}.")


def check(owner: str, values: Mapping[str, Any], rules: Mapping[str, Rule]) -> None:
    for name, value in values.items():
        if name not in rules:
            raise ValueError(f"{owner} has no option {show(name)}. {suggest(name, rules)}")
        rules[name](name, value)


def as_instance(cls: type[_T], name: str, value: Any) -> _T:
    """Return a dataclass's instance, for which a dict may stand."""
    require(name, value, (cls, dict), f"a dict or {cls.__name__}")
    if isinstance(value, cls):
        return dataclasses.replace(value)  # type: ignore[type-var]
    check(name, value, dict.fromkeys(cls.__annotations__, lambda *_: None))
    return cls(**value)
