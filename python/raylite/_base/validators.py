"""Rules that check the value of an option, and the wording of their errors.

A rule is a function of the option's name and value. It raises if the value is wrong.
"""

from __future__ import annotations

import os
import sys
import warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    Rule = Callable[[str, Any], object]

STEPS_PER_UNIT = 10_000
RESOURCE_STEP = 1 / STEPS_PER_UNIT
MAX_QUANTITY = 9e14  # Resources are counted in steps, which must fit in 64 bits.

_PACKAGE_DIR = os.path.dirname(os.path.dirname(__file__)) + os.sep
_warned: set[str] = set()


class OptionTypeError(TypeError, AssertionError):
    """A `TypeError` in a place where Ray may fail an assertion instead."""


def warn_ignored(name: str, reason: str) -> None:
    """Warn that an option has no effect, once per process, pointing at the user's line."""
    if name in _warned:
        return
    _warned.add(name)
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE_DIR):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"raylite ignores {name}: {reason.rstrip('.')}.", stacklevel=level)


def show(value: Any) -> str:
    """Return a repr that is short enough for a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or else all the public ones."""
    import difflib

    names = sorted(known)
    if nearest := difflib.get_close_matches(str(name), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"The options are: {', '.join(name for name in names if not name.startswith('_'))}."


def require(name: str, value: Any, kinds: tuple[type, ...], expected: str) -> None:
    """Raise `TypeError` unless the value is one of `kinds`. A bool is not a number."""
    if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
        raise TypeError(f"{name} must be {expected}, not {show(value)} ({type(value).__name__}).")


def optional(rule: Rule) -> Rule:
    """Extend a rule to accept None, which stands for the default."""
    return lambda name, value: value is None or rule(name, value)


def _is_default(value: Any, defaults: tuple[Any, ...]) -> bool:
    return value is None or any(isinstance(value, type(d)) and value == d for d in defaults)


def refused(remedy: str, *defaults: Any, error: type[Exception] = ValueError) -> Rule:
    """Make the rule for an unsupported option: only None and `defaults` pass."""

    def rule(name: str, value: Any) -> None:
        if not _is_default(value, defaults):
            raise error(f"raylite does not support {name}={show(value)}. {remedy}")

    return rule


def ignored(reason: str, *defaults: Any) -> Rule:
    """Make the rule for a harmless option: anything but None and `defaults` warns."""

    def rule(name: str, value: Any) -> None:
        if not _is_default(value, defaults):
            warn_ignored(name, reason)

    return rule


def flag(name: str, value: Any) -> None:
    require(name, value, (bool,), "True or False")


def text(name: str, value: Any) -> None:
    require(name, value, (str,), "a string")


def nonempty_text(name: str, value: Any) -> None:
    text(name, value)
    if not value:
        raise ValueError(f"{name} cannot be an empty string. Give it a value, or leave it out.")


def quantity(name: str, value: Any) -> None:
    require(name, value, (int, float), "a number")
    if not 0 <= value <= MAX_QUANTITY:  # NaN fails every comparison.
        raise ValueError(f"{name} must be between 0 and {MAX_QUANTITY:g}, not {show(value)}.")
    if 0 < value < RESOURCE_STEP:
        raise ValueError(f"{name} must be 0 or at least {RESOURCE_STEP}, not {value}.")


def gpus(name: str, value: Any) -> None:
    quantity(name, value)
    if value > 1 and value % 1:
        raise ValueError(
            f"{name} must be a whole number when above 1, not {value}. "
            "Ask for part of one GPU, or for whole GPUs."
        )


def to_steps(amount: float) -> int:
    """Count an amount as the scheduler does: rounded down, so that n times 1/n always fit in 1."""
    return int(amount * STEPS_PER_UNIT + 0.01)
