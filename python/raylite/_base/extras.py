"""Imports the libraries that only some features need, and says which extra brings each."""

from __future__ import annotations

import importlib
from typing import Any


class LeftOut(AttributeError):
    """A name of Ray's that raylite leaves out on purpose. The message says what to use."""


def missing(purpose: str, *extras: str) -> ModuleNotFoundError:
    names = " and ".join(f"`{extra}`" for extra in extras)
    return ModuleNotFoundError(
        f"{purpose} needs raylite's {names} extra{'s' * (len(extras) > 1)}. "
        f"Run: pip install 'raylite[{','.join(extras)}]'"
    )


def import_extra(module: str, purpose: str, *extras: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise missing(purpose, *extras) from None
