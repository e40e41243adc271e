"""Turns a search space into configs.

The points of a grid are numbered, so that any point can be made without the earlier ones.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator
from typing import Any

from raylite.tune.search._digests import digest
from raylite.tune.search.sample import _GRID_KEY, Categorical, Domain, Function, _listed

Path = tuple[Any, ...]


def is_grid(node: Any) -> bool:
    return isinstance(node, dict) and len(node) == 1 and _GRID_KEY in node


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if type(node) in (list, tuple) else ()


def variables(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the outermost domains and grids."""
    if isinstance(node, Domain) or is_grid(node):
        yield path, node
    else:
        for key, child in children(node):
            yield from variables(child, (*path, key))


def constants(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield every object that a config may share with the space."""
    if isinstance(node, Categorical):
        node = node.categories
    if isinstance(node, dict) or type(node) in (list, tuple):
        for key, child in children(node):
            yield from constants(child, (*path, key))
    elif not isinstance(node, Domain):
        yield path, node


def replaced(node: Any, values: dict[Path, Any], path: Path = ()) -> Any:
    """Copy the containers, with other values at some paths."""
    if path in values:
        return replaced(values[path], {})
    if isinstance(node, dict):
        copy = node.copy()
        copy.update({key: replaced(item, values, (*path, key)) for key, item in node.items()})
        return copy
    if type(node) in (list, tuple):
        return type(node)(replaced(item, values, (*path, key)) for key, item in enumerate(node))
    return node


class Grid:
    """The combinations of the grids in a space. The first by name varies fastest."""

    def __init__(self, space: Any) -> None:
        self._space = space
        self._axes: list[tuple[Path, list[Grid], list[int]]] = []
        for path, node in sorted(variables(space), key=lambda found: name_of(found[0])):
            if is_grid(node):
                options = [Grid(option) for option in _listed(_GRID_KEY, node[_GRID_KEY])]
                ends = [0]
                for option in options:
                    ends.append(ends[-1] + option.size)
                self._axes.append((path, options, ends))
        self.size: int = math.prod(ends[-1] for _, _, ends in self._axes)

    def point(self, number: int) -> Any:
        """Return the space with one value in the place of each grid."""
        from bisect import bisect_right

        chosen = {}
        for path, options, ends in self._axes:
            number, place = divmod(number, ends[-1])
            index = bisect_right(ends, place) - 1
            chosen[path] = options[index].point(place - ends[index])
        return replaced(self._space, chosen)


def draw(space: Any, seed: str) -> Any:
    """Return the space with a value in the place of each domain.

    Each domain has its own random stream, so a new setting does not change the others' values.
    """
    found = list(variables(space))
    while found:
        drawn = {}
        for path, node in found:
            if is_grid(node):
                raise ValueError(
                    f"{name_of(path)} is a grid_search() inside choice() or sample_from(), so the "
                    "trials cannot be counted. Make the outer one a grid_search() too."
                )
            if not isinstance(node, Function):
                drawn[path] = node._draw(random.Random(f"{seed} {name_of(path)}"), None)
        space = replaced(space, drawn or _call_functions(space, found))
        found, seed = list(variables(space)), f"{seed}+"
    return space


class _NotReady(BaseException):
    """A function has read a value that another has yet to give."""


class _View(dict[Any, Any]):
    """A config as `sample_from` sees it: `config["a"]`, or the older `spec.config.a`."""

    def __getitem__(self, key: Any) -> Any:
        return _viewed(super().__getitem__(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The config has no {name!r}. It has {list(self)}.")
        return self[name]


class _RootView(_View):
    def __missing__(self, key: Any) -> Any:
        if key != "config":
            raise KeyError(key)
        return self

    def __getattr__(self, name: str) -> Any:
        return self[name] if name == "config" else super().__getattr__(name)


def _viewed(value: Any) -> Any:
    if isinstance(value, dict):
        return _View(value)
    if any(variables(value)):
        raise _NotReady
    return value


def _unviewed(value: Any) -> Any:
    if isinstance(value, _View):
        return {key: _unviewed(value[key]) for key in value}
    return value


def _call_functions(space: Any, found: list[tuple[Path, Any]]) -> dict[Path, Any]:
    values = {}
    for path, function in found:
        try:
            values[path] = _unviewed(function._draw(None, _RootView(space)))
        except _NotReady:
            continue
    if not values:
        names = ", ".join(name_of(path) for path, _ in found)
        raise ValueError(f"The sample_from() functions of {names} each need another's value.")
    return values


def split(space: dict[str, Any], searcher: str) -> dict[str, Domain]:
    """Return the domains by name, for a searcher that knows neither grids nor functions."""
    domains = {}
    for path, node in variables(space):
        nested = isinstance(node, Categorical) and any(variables(node.categories))
        if nested or is_grid(node):
            what = "a choice() among other spaces" if nested else "a grid_search()"
            raise ValueError(
                f"{searcher} cannot search {name_of(path)}, which is {what}. Use a choice() of "
                "plain values, or the default search."
            )
        if not isinstance(node, Function):
            domains[name_of(path)] = node
    return domains


def serves_again(searcher: str, domains: dict[str, Domain], space: dict[str, Any]) -> bool:
    """Return whether a searcher with these domains uses a space. Other ranges are an error."""
    if not (domains and (wanted := split(space, searcher))):
        return False
    for name in {**domains, **wanted}:
        if not _is_same(had := domains.get(name), now := wanted.get(name)):
            raise ValueError(
                f"This {searcher} already has {had or 'no range'} for {name}, and param_space has "
                f"{now or 'no range'}. Make a new searcher, with no space, for other ranges."
            )
    return True


def _is_same(one: Domain | None, other: Domain | None) -> bool:
    if isinstance(one, Categorical):
        return one is other or digest(one) == digest(other)
    return type(one) is type(other) and vars(one) == vars(other)
