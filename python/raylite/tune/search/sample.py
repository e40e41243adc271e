"""The ranges and sets from which a search draws values."""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from raylite._base.signatures import signature
from raylite._base.validators import ignored, require, show

_GRID_KEY = "grid_search"
_ignore_base = ignored("the base makes no difference to a log-uniform distribution", 10)


class Domain:
    """A set of values, and a way to draw from it."""

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        """Return a value, or a list of `size` values."""
        source = random_state
        if not isinstance(source, random.Random):
            source = random.Random(_seed_from(random_state))
        values = [self._draw(source, config) for _ in range(size)]
        return values[0] if size == 1 else values

    def is_valid(self, value: Any) -> bool:
        return True

    def _draw(self, source: random.Random, config: Any) -> Any:
        raise NotImplementedError


@dataclass(eq=False)
class Float(Domain):
    """Numbers from `lower` to `upper`: multiples of `q`, if that is given."""

    lower: float
    upper: float
    log: bool = False
    q: float | None = None

    def __post_init__(self) -> None:
        _check_range(self.lower, self.upper, self.log, self.q)
        for bound in (self.lower, self.upper):
            if self.q and not math.isclose(bound / self.q, round(bound / self.q), abs_tol=1e-9):
                raise ValueError(f"The bound {bound} must be a multiple of q, which is {self.q}.")

    def is_valid(self, value: Any) -> bool:
        return bool(self.lower <= value <= self.upper)

    def _draw(self, source: random.Random, config: Any) -> float:
        return self._snap(_between(source, self.lower, self.upper, self.log))

    def _snap(self, value: float) -> float:
        return float(min(max(_multiple(value, self.q), self.lower), self.upper))


@dataclass(eq=False)
class Integer(Domain):
    """Integers from `lower`, and below `upper`. With `q` above 1: its multiples, up to `upper`."""

    lower: int
    upper: int
    log: bool = False
    q: int = 1

    def __post_init__(self) -> None:
        _check_range(self.lower, self.upper, self.log, self.q)
        for name in ("lower", "upper", "q"):
            if (value := getattr(self, name)) % 1:
                raise ValueError(f"{name} must be a whole number, not {value}. Or use quniform().")
            setattr(self, name, int(value))
        if not self._values():
            raise ValueError(f"{self} has no values. Raise its upper bound.")

    def is_valid(self, value: Any) -> bool:
        return value in self._values()

    def _values(self) -> range:
        return range(-(-self.lower // self.q) * self.q, self.upper + (self.q > 1), self.q)

    def _draw(self, source: random.Random, config: Any) -> int:
        values = self._values()
        if not self.log:
            return source.randrange(values.start, values.stop, values.step)
        return self._snap(int(_between(source, self.lower, self.upper, True)))

    def _snap(self, value: int) -> int:
        values = self._values()
        return min(max(round(value / self.q) * self.q, values[0]), values[-1])


@dataclass(eq=False)
class Normal(Domain):
    mean: float
    sd: float
    q: float | None = None

    def __post_init__(self) -> None:
        _check_range(self.mean, self.mean, False, self.q)
        require("sd", self.sd, (Real,), "a number")
        if not 0 < self.sd < math.inf:
            raise ValueError(f"sd must be above 0, not {self.sd}.")

    def _draw(self, source: random.Random, config: Any) -> float:
        return _multiple(source.normalvariate(self.mean, self.sd), self.q)


@dataclass(eq=False)
class Categorical(Domain):
    categories: list[Any]

    def __post_init__(self) -> None:
        self.categories = _listed("choice", self.categories)

    def is_valid(self, value: Any) -> bool:
        return value in self.categories

    def _draw(self, source: random.Random, config: Any) -> Any:
        return source.choice(self.categories)


@dataclass(eq=False)
class Function(Domain):
    func: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.func):
            raise TypeError(f"sample_from() takes a function of the config, not {show(self.func)}.")
        try:
            signature(self.func).bind(None)
        except (TypeError, ValueError):
            self._takes_config = False
        else:
            self._takes_config = True

    def _draw(self, source: random.Random, config: Any) -> Any:
        return self.func(config) if self._takes_config else self.func()


def grid_search(values: Iterable[Any]) -> dict[str, list[Any]]:
    """Try each of the values, with every combination of the other grids."""
    return {_GRID_KEY: _listed("grid_search", values)}


def sample_from(func: Callable[..., Any]) -> Function:
    """Call a function for each trial. It may read other values: `lambda config: config["a"]`."""
    return Function(func)


def choice(categories: Iterable[Any]) -> Categorical:
    return Categorical(categories)  # type: ignore[arg-type]


def uniform(lower: float, upper: float) -> Float:
    return Float(lower, upper)


def quniform(lower: float, upper: float, q: float) -> Float:
    return Float(lower, upper, q=q)


def loguniform(lower: float, upper: float, base: float | None = None) -> Float:
    _ignore_base("base", base)
    return Float(lower, upper, log=True)


def qloguniform(lower: float, upper: float, q: float, base: float | None = None) -> Float:
    _ignore_base("base", base)
    return Float(lower, upper, log=True, q=q)


def randint(lower: int, upper: int) -> Integer:
    """Draw an integer. `upper` is left out."""
    return Integer(lower, upper)


def qrandint(lower: int, upper: int, q: int = 1) -> Integer:
    """Draw a multiple of `q`. `upper` is included, unless `q` is 1."""
    return Integer(lower, upper, q=q)


def lograndint(lower: int, upper: int, base: float | None = None) -> Integer:
    _ignore_base("base", base)
    return Integer(lower, upper, log=True)


def qlograndint(lower: int, upper: int, q: int, base: float | None = None) -> Integer:
    _ignore_base("base", base)
    return Integer(lower, upper, log=True, q=q)


def randn(mean: float = 0.0, sd: float = 1.0) -> Normal:
    return Normal(mean, sd)


def qrandn(mean: float, sd: float, q: float) -> Normal:
    return Normal(mean, sd, q)


def _seed_from(state: Any) -> int:
    """Draw a seed. With no state, `np.random.seed` decides if it is in use, else `random.seed`."""
    if isinstance(state, Integral):
        return int(state)
    if state is None:
        state = sys.modules.get("numpy.random", random)
    if hasattr(state, "getrandbits"):
        return int(state.getrandbits(64))
    if not hasattr(state, "bytes"):
        raise TypeError(f"random_state must be an integer or a generator, not {show(state)}.")
    return int.from_bytes(state.bytes(8), "little")


def _listed(function: str, values: Any) -> list[Any]:
    if isinstance(values, (str, bytes, dict)) or not isinstance(values, Iterable):
        raise TypeError(f"{function}() takes a list of values, not {show(values)}.")
    if not (listed := list(values)):
        raise ValueError(f"{function}() got an empty list. Give it at least one value.")
    return listed


def _check_range(lower: Any, upper: Any, log: bool, q: Any) -> None:
    for name, value in (("A bound", lower), ("A bound", upper), ("q", 1 if q is None else q)):
        require(name, value, (Real,), "a number")
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, not {value}.")
    if lower > upper:
        raise ValueError(f"The lower bound {lower} is above the upper one, {upper}. Swap them.")
    if log and lower <= 0:
        raise ValueError(f"A logarithmic range must begin above 0, not at {lower}.")
    if q is not None and q <= 0:
        raise ValueError(f"q must be above 0, not {q}.")


def _between(source: random.Random, lower: float, upper: float, log: bool) -> float:
    if log:
        return math.exp(source.uniform(math.log(lower), math.log(upper)))
    return source.uniform(lower, upper)


def _multiple(value: float, q: float | None) -> float:
    # Printing to 15 digits makes three times 0.1 into 0.3.
    return value if q is None else float(f"{round(value / q) * q:.15g}")
