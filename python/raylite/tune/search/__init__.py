"""Search algorithms: what to try next."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from raylite._base.validators import suggest
from raylite.tune.search.basic_variant import BasicVariantGenerator
from raylite.tune.search.sample import grid_search
from raylite.tune.search.searcher import ConcurrencyLimiter, Repeater, Searcher

__all__ = [
    "BasicVariantGenerator",
    "ConcurrencyLimiter",
    "Repeater",
    "Searcher",
    "create_searcher",
    "grid_search",
]

_BY_NAME = {
    "bayesopt": ("bayesopt", "BayesOptSearch"),
    "bohb": ("bohb", "TuneBOHB"),
    "hyperopt": ("hyperopt", "HyperOptSearch"),
    "nevergrad": ("nevergrad", "NevergradSearch"),
    "optuna": ("optuna", "OptunaSearch"),
    "random": ("basic_variant", "BasicVariantGenerator"),
    "variant_generator": ("basic_variant", "BasicVariantGenerator"),
}


def create_searcher(search_alg: str, **kwargs: Any) -> Any:
    """Make a searcher by name. Arguments that it does not take are left out."""
    from raylite.tune.utils import _construct

    if search_alg.lower() not in _BY_NAME:
        raise ValueError(f"No searcher is named {search_alg!r}. {suggest(search_alg, _BY_NAME)}")
    module, name = _BY_NAME[search_alg.lower()]
    return _construct(getattr(import_module(f"{__name__}.{module}"), name), kwargs)
