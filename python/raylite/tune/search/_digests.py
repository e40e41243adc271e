"""Digests of values, which are equal in two runs of a program if the values' contents are.

Pickles will not do: their bytes depend on the order of sets, and on which parts are shared.
"""

from __future__ import annotations

import copyreg
import hashlib
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))


def digest(value: Any) -> str:
    seen: dict[int, tuple[Any, str]] = {}  # Keeps each value alive, so that no id is reused.

    def visit(value: Any) -> str:
        kind = type(value)
        if kind in _ATOMS:
            return repr(value)
        if id(value) not in seen:
            seen[id(value)] = value, "cycle"
            try:
                parts = [visit(part) for part in _parts(value)]
            except Exception:  # The value cannot be pickled: a lock, for example.
                parts = [re.sub(r" at 0x[0-9a-f]+", "", repr(value))]
            if kind is dict or isinstance(value, (set, frozenset)):
                parts.sort()
            seen[id(value)] = value, _hash(f"{kind.__qualname__}{parts}")
        return seen[id(value)][1]

    return _hash(visit(value))


def _parts(value: Any) -> Any:
    if type(value) in (list, tuple) or isinstance(value, (set, frozenset)):
        return value
    if type(value) is dict:
        return value.items()
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, FunctionType) and "<" in value.__code__.co_name + value.__qualname__:
        # The name of a lambda or a local function does not identify it.
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells
    if isinstance(value, (type, FunctionType)):
        # Digests are stored in Optuna's studies, and raylite's private modules may move.
        is_own = f"{value.__module__}".startswith("raylite.")
        return "raylite" if is_own else value.__module__, value.__qualname__
    if hasattr(type(value), "data_ptr"):  # The pickle of a PyTorch tensor has its address.
        return str(value.dtype), value.tolist()
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return getattr(value, "__module__", None), reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
