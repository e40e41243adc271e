"""Grid and random search."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate
from typing import Any

from raylite._base.validators import require, show
from raylite._training.checks import check_count
from raylite._training.values import flatten_dict
from raylite.tune.search import _space
from raylite.tune.search.sample import _seed_from

__all__ = ["BasicVariantGenerator"]


class BasicVariantGenerator:
    """The default search: each sample goes through the whole grid, and draws the rest at random.

    Args:
        points_to_evaluate: Partial configs to try first. Each is one of the samples.
        max_concurrent: The most trials that run at once, or 0 for no limit.
        constant_grid_search: Whether all points of a sample's grid share their random values.
        random_state: An integer or a generator, which makes the search repeatable.
    """

    def __init__(
        self,
        points_to_evaluate: list[dict[str, Any]] | None = None,
        max_concurrent: int = 0,
        constant_grid_search: bool = False,
        random_state: Any = None,
    ) -> None:
        require("points_to_evaluate", points_to_evaluate or [], (list,), "a list of dicts")
        for point in points_to_evaluate or ():
            require("Each of points_to_evaluate", point, (dict,), "a dict")
        check_count("max_concurrent", max_concurrent, 0)
        self.points_to_evaluate = list(points_to_evaluate or ())
        self.max_concurrent = max_concurrent
        self.constant_grid_search = constant_grid_search
        self._seed = None if random_state is None else _seed_from(random_state)


class _Variants:
    """The configs of one experiment. Each depends only on the seed and its number."""

    def __init__(
        self, options: BasicVariantGenerator, space: dict[str, Any], samples: int, seed: int
    ) -> None:
        points = options.points_to_evaluate[: None if samples < 0 else samples]
        self._presets = [_space.Grid(_with_point(space, point)) for point in points]
        self._starts = [0, *accumulate(grid.size for grid in self._presets)]
        self._grid = _space.Grid(space)
        self._is_constant = options.constant_grid_search
        self._seed = seed
        self.total: int | None = None
        if samples >= 0:
            self.total = self._starts[-1] + (samples - len(points)) * self._grid.size

    def config(self, number: int) -> dict[str, Any]:
        index = bisect_right(self._starts, number) - 1
        grid = self._presets[index] if index < len(self._presets) else self._grid
        place = (number - self._starts[index]) % grid.size
        seed = f"{self._seed} {number - place if self._is_constant else number}"
        config: dict[str, Any] = _space.draw(grid.point(place), seed)
        return config


def _with_point(space: dict[str, Any], point: dict[str, Any]) -> Any:
    known = {_space.name_of(path): path for path, _ in _space.variables(space)}
    known.update(
        {name: tuple(name.split("/")) for name in flatten_dict(space) if name not in known}
    )
    values = {}

    def take(node: Any, name: str) -> None:
        if name in known:
            values[known[name]] = node
        elif not list(_space.children(node)):
            raise ValueError(
                f"points_to_evaluate sets {name} to {show(node)}, but the search space has no "
                f"such key. It has {sorted(known)}."
            )
        else:
            for key, child in _space.children(node):
                take(child, f"{name}/{key}")

    for key, value in point.items():
        take(value, str(key))
    return _space.replaced(space, values)
