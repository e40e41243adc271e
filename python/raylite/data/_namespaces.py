"""The methods of an expression's `.str`, `.list`, `.arr`, `.map`, `.struct` and `.dt`.

A string names a function of `pyarrow.compute`, which gets the method's arguments as they are.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from raylite.data import _kernels

_Expr = TypeVar("_Expr")

_CLASSES = "alnum alpha decimal digit lower numeric printable space title upper"
_METHODS: dict[str, dict[str, str | _kernels.Kernel]] = {
    "str": {
        **{f"is_{name}": f"utf8_is_{name}" for name in _CLASSES.split()},
        **{name: f"utf8_{name}" for name in ("capitalize", "lower", "swapcase", "title", "upper")},
        **{name: f"utf8_{name}" for name in ("center", "lpad", "rpad", "reverse")},
        "byte_len": "binary_length",
        "contains": "match_substring",
        "count": "count_substring",
        "count_regex": "count_substring_regex",
        "ends_with": "ends_with",
        "extract": "extract_regex",
        "find": "find_substring",
        "find_regex": "find_substring_regex",
        "is_ascii": "string_is_ascii",
        "len": "utf8_length",
        "lstrip": _kernels.trim("utf8_ltrim"),
        "match": "match_like",
        "match_regex": "match_substring_regex",
        "pad": _kernels.pad,
        "repeat": "binary_repeat",
        "replace": "replace_substring",
        "replace_regex": "replace_substring_regex",
        "replace_slice": "utf8_replace_slice",
        "rstrip": _kernels.trim("utf8_rtrim"),
        "slice": "utf8_slice_codeunits",
        "split": "split_pattern",
        "split_regex": "split_pattern_regex",
        "split_whitespace": "utf8_split_whitespace",
        "starts_with": "starts_with",
        "strip": _kernels.trim("utf8_trim"),
    },
    "list": {
        "flatten": _kernels.list_flatten,
        "get": _kernels.list_get,
        "len": "list_value_length",
        "slice": _kernels.list_slice,
        "sort": _kernels.list_sort,
    },
    "arr": {"to_list": _kernels.to_list},
    "map": {"keys": _kernels.map_part(0), "values": _kernels.map_part(1)},
    "struct": {"field": "struct_field", "field_by_index": "struct_field"},
    "dt": {
        **{name: name for name in ("year", "month", "day", "hour", "minute", "second")},
        **{name: _kernels.to_unit(f"{name}_temporal") for name in ("ceil", "floor", "round")},
        "strftime": _kernels.strftime,
    },
}


class Namespace(Generic[_Expr]):
    """`apply(label, kernel, *options)` makes the expression for a method's call."""

    __iter__ = None  # With `__getitem__` alone, a loop over this would never end.

    def __init__(self, name: str, apply: Callable[..., _Expr]) -> None:
        self._name = name
        self._apply = apply

    def __dir__(self) -> list[str]:
        return sorted(_METHODS[self._name])

    def __getattr__(self, method: str) -> Callable[..., _Expr]:
        if method.startswith("_"):
            raise AttributeError(method)
        if method not in _METHODS[self._name]:
            known = ", ".join(dir(self))
            raise AttributeError(f".{self._name} has no method {method!r}. It has: {known}.")
        return partial(self._apply, f"{self._name}.{method}", _METHODS[self._name][method])

    def __getitem__(self, key: Any) -> _Expr:
        if self._name == "struct" and isinstance(key, int | str):
            return self.field(key)
        if self._name == "list" and isinstance(key, int):
            return self.get(key)
        if self._name == "list" and isinstance(key, slice):
            return self.slice(key.start, key.stop, key.step)
        raise TypeError(
            f".{self._name}[{key!r}] means nothing. `.list` takes an index or a slice, and "
            "`.struct` the name or the index of a field."
        )
