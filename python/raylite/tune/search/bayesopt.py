"""Search with the Gaussian process of the bayesian-optimization package."""

from __future__ import annotations

import random
from typing import Any

from raylite._base.validators import refused, suggest
from raylite.tune.search._library import LibrarySearcher
from raylite.tune.search.sample import Domain
from raylite.tune.utils import _optional

__all__ = ["BayesOptSearch"]


class BayesOptSearch(LibrarySearcher):
    """Searches ranges of numbers. `space` may be a dict of (lower, upper).

    Args:
        utility_kwargs: The acquisition function's "kind" ("ucb", "ei" or "poi"), "kappa" and "xi".
        random_search_steps: How many results it gathers at random first.
    """

    def __init__(
        self,
        space: dict[str, Any] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: None = None,
        utility_kwargs: dict[str, Any] | None = None,
        random_state: int = 42,
        random_search_steps: int = 10,
    ) -> None:
        module = _optional("bayes_opt.acquisition", "BayesOptSearch", "'bayesian-optimization>=2'")
        refused("Use OptunaSearch.", [])("points_to_evaluate", points_to_evaluate)
        super().__init__(space, metric, mode)
        utility = {"kind": "ucb", "kappa": 2.576, "xi": 0.0, **(utility_kwargs or {})}
        kinds = {
            "ucb": (module.UpperConfidenceBound, "kappa"),
            "ei": (module.ExpectedImprovement, "xi"),
            "poi": (module.ProbabilityOfImprovement, "xi"),
        }
        if (kind := utility["kind"]) not in kinds:
            raise ValueError(f"The utility's kind cannot be {kind!r}. {suggest(kind, kinds)}")
        self._acquisition = kinds[kind][0](utility[kinds[kind][1]])
        self._seed, self._random = random_state, random.Random(random_state)
        self._random_steps = max(random_search_steps, 1)
        self._optimizer: Any = None

    def _convert(self, name: str, domain: Domain) -> Any:
        return self._bounds(name, domain)

    def _ask(self) -> tuple[Any, dict[str, Any]]:
        from bayes_opt import BayesianOptimization

        if self._optimizer is None:
            self._optimizer = BayesianOptimization(
                None,
                self._space,
                acquisition_function=self._acquisition,
                random_state=self._seed,
                verbose=0,
                allow_duplicate_points=True,
            )
        is_random = len(self._optimizer.space) < self._random_steps
        point = None if is_random else self._optimizer.suggest()
        if point is None or point in self._asked.values():
            point = {name: self._random.uniform(*bounds) for name, bounds in self._space.items()}
        return point, {name: float(value) for name, value in point.items()}

    def _tell(self, asked: Any, loss: float | None) -> None:
        if loss is not None:
            self._optimizer.register(asked, -loss)
