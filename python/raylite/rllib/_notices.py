"""What the user is told: notices that are given once, and extras that are missing."""

from __future__ import annotations

import importlib
import sys
from typing import Any

_given: set[str] = set()


def notice(text: str) -> None:
    if text not in _given:
        _given.add(text)
        print(f"rllib: {text}", file=sys.stderr, flush=True)


def missing(purpose: str, *extras: str) -> ModuleNotFoundError:
    names = " and ".join(f"`{extra}`" for extra in extras)
    return ModuleNotFoundError(
        f"{purpose} needs raylite's {names} extra{'s' * (len(extras) > 1)}. In raylite's folder, "
        f"run: pip install '.[{','.join(extras)}]'"
    )


def import_extra(module: str, purpose: str, *extras: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise missing(purpose, *extras) from None
