"""Lets a decorator serve both functions and methods."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


def split_self(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Return the instance, or None if `function` is not a method of `args[0]`, and the rest."""
    for cls in type(args[0]).__mro__ if args else ():
        member = vars(cls).get(function.__name__)
        if inspect.isfunction(member) and inspect.unwrap(member) is inspect.unwrap(function):
            return args[0], args[1:]
    code = getattr(inspect.unwrap(function), "__code__", None)
    if args and code is not None and code.co_argcount and code.co_varnames[0] == "self":
        return args[0], args[1:]  # Under another name, or another decorator.
    return None, args
