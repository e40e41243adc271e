"""Rules for settings. A rule takes the name and the value, and raises if the value is wrong."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

from raylite._base.validators import quantity, require, show, suggest

Rule = Callable[[str, Any], object]


class Converted(NamedTuple):
    """A rule returns this to have the setting stored in another form."""

    value: Any


class Implied(NamedTuple):
    """A rule returns this if its setting stands for other settings."""

    settings: dict[str, Any]
    if_unset: dict[str, Any] = {}  # For settings that are 0 or None so far.  # noqa: RUF012


def count(least: int) -> Rule:
    def rule(name: str, value: Any) -> Converted:
        value = int(value) if isinstance(value, float) and value.is_integer() else value  # 1e5
        require(name, value, (Integral,), "a whole number")
        if value < least:
            raise ValueError(f"{name} must be {least} or more, not {value}.")
        return Converted(value)

    return rule


def between(low: float, high: float = math.inf) -> Rule:
    def rule(name: str, value: Any) -> None:
        require(name, value, (Real,), "a number")
        if not (low <= value <= high and math.isfinite(value)):
            span = f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
            raise ValueError(f"{name} must be {span}, not {value}.")

    return rule


def above_zero(name: str, value: Any) -> None:
    require(name, value, (Real,), "a number")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be above 0, not {value}.")


def one_of(*choices: Any) -> Rule:
    def rule(name: str, value: Any) -> None:
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {show(value)}.")

    return rule


def unless(choices: tuple[Any, ...], rule: Rule) -> Rule:
    return lambda name, value: value in choices or rule(name, value)


def schedule(rule: Rule) -> Rule:
    def check(name: str, value: Any) -> None:
        if not isinstance(value, (list, tuple)):
            rule(name, value)
            return
        if not value or not all(isinstance(p, (list, tuple)) and len(p) == 2 for p in value):
            raise ValueError(
                f"{name} must be a number or [[step, value], ...], not {show(value)}. To try "
                "several values, use grid_search."
            )
        for step, level in value:
            between(0)(f"A step in {name}", step)
            rule(f"A value in {name}", level)
        if sorted(value, key=lambda point: point[0]) != list(value):
            raise ValueError(f"The steps in {name} must rise, unlike those in {show(value)}.")

    return check


def mapping(name: str, value: Any) -> None:
    require(name, value, (dict,), "a dict")


def name_or_maker(name: str, value: Any) -> None:
    if not (isinstance(value, str) or callable(value)):
        raise TypeError(
            f"{name} must be a name, a class or a function, not {show(value)}. Each worker makes "
            "its own."
        )


def resources(name: str, value: Any) -> None:
    mapping(name, value)
    for resource, amount in value.items():
        quantity(f"{name}[{resource!r}]", amount)


def sizes(name: str, value: Any) -> None:
    require(name, value, (list, tuple), "a list such as [64, 64]")
    for size in value:
        count(1)(f"A size in {name}", size)


def filters(name: str, value: Any) -> None:
    expected = "a list of [channels, kernel, stride]"
    require(name, value, (list, tuple), expected)
    if not all(isinstance(each, (list, tuple)) and len(each) == 3 for each in value):
        raise ValueError(f"{name} must be {expected}, not {show(value)}.")


def is_searched(value: Any) -> bool:
    """Return whether the value is a search space. Such a setting is checked in each trial."""
    sample = sys.modules.get("raylite.tune.search.sample")
    is_domain = sample is not None and isinstance(value, sample.Domain)
    return is_domain or (isinstance(value, dict) and "grid_search" in value)


def merged(old: Any, new: Any) -> Any:
    """Lay one dict over another, and likewise the dicts inside. Any other value replaces."""
    if not all(type(each) is dict and not is_searched(each) for each in (old, new)):
        return new
    return {**old, **{key: merged(old.get(key), value) for key, value in new.items()}}


def applied(rule: Rule, name: str, value: Any) -> Any:
    """Check a value, or each value of a grid. Return what to store, or else `Implied` settings."""
    if is_searched(value):
        for each in value["grid_search"] if isinstance(value, dict) else ():
            applied(rule, name, each)
        return value
    outcome = rule(name, value)
    if isinstance(outcome, Converted):
        return outcome.value
    return outcome if isinstance(outcome, Implied) else value


def parts(name: str, value: Any, table: dict[str, Rule]) -> dict[str, Any]:
    """Check a setting that is a dict by a rule for each key, and return what to store."""
    mapping(name, value)
    checked, mistakes = {}, list[Exception]()
    for key, part in value.items():
        try:
            if key not in table:
                raise ValueError(f"{name} has no setting {key!r}. {suggest(key, table)}")
            checked[key] = applied(table[key], f"{name}[{key!r}]", part)
        except (TypeError, ValueError) as error:
            mistakes.append(error)
    raise_all(mistakes)
    return checked


class _Mistakes(ValueError):
    each: list[Exception]


def raise_all(mistakes: list[Exception]) -> None:
    """Raise the one mistake, or one error that lists them all."""
    found = [one for error in mistakes for one in getattr(error, "each", [error])]
    if len(found) > 1:
        error = _Mistakes(f"There are {len(found)} mistakes:" + "".join(f"\n- {e}" for e in found))
        error.each = found
        raise error
    if found:
        raise found[0]
