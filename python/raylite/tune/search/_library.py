"""What the searchers that are built on other libraries share."""

from __future__ import annotations

import math
from typing import Any

from raylite._training.values import number, unflatten_dict
from raylite.tune.search import _space
from raylite.tune.search.sample import Domain, Float, Integer
from raylite.tune.search.searcher import Searcher


class LibrarySearcher(Searcher):
    """Searches a space of the library's own kind, or else the experiment's, converted."""

    def __init__(self, space: Any, metric: str | None, mode: str | None) -> None:
        super().__init__(metric, mode)
        self._space = space
        self._domains: dict[str, Domain] = {}
        self._asked: dict[str, Any] = {}
        if isinstance(space, dict) and any(_space.variables(space)):
            self._take(space)

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        name = type(self).__name__
        if not self.mode:
            raise ValueError(f"{name} needs a metric and a mode. Give them to TuneConfig.")
        if self._space is None:
            self._take(config)
            if not self._domains:
                raise ValueError(f"{name} has nothing to search. Put ranges in param_space.")
        return _space.serves_again(name, self._domains, config)

    def suggest(self, trial_id: str) -> dict[str, Any]:
        self._asked[trial_id], values = self._ask()
        for name, domain in self._domains.items():
            values[name] = self._from_library(domain, values[name])
        return unflatten_dict(values)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        value = number(result or {}, self.metric)
        loss = value if self.mode == "min" else -value
        self._tell(self._asked.pop(trial_id), loss if math.isfinite(loss) and not error else None)

    def _take(self, space: dict[str, Any]) -> None:
        self._domains = _space.split(space, type(self).__name__)
        self._space = {name: self._convert(name, each) for name, each in self._domains.items()}

    def _bounds(self, name: str, domain: Domain) -> tuple[float, float]:
        """Return the bounds that the library sees. For a logarithmic range, they are logarithms."""
        if not isinstance(domain, (Float, Integer)):
            raise ValueError(
                f"{type(self).__name__} cannot search {name}, which is {domain}. Use a range with "
                "bounds, or OptunaSearch."
            )
        scale = math.log if domain.log else float
        return scale(domain.lower), scale(domain.upper)

    def _from_library(self, domain: Any, value: Any) -> Any:
        if not isinstance(domain, (Float, Integer)):
            return domain.categories[value]
        value = math.exp(value) if domain.log else float(value)
        return domain._snap(math.floor(value) if isinstance(domain, Integer) else value)

    def _convert(self, name: str, domain: Domain) -> Any:
        """Return the library's form of `_bounds`, or of a choice among places in the list."""
        raise NotImplementedError

    def _ask(self) -> tuple[Any, dict[str, Any]]:
        """Return what `_tell` needs to know of a suggestion, and its values."""
        raise NotImplementedError

    def _tell(self, asked: Any, loss: float | None) -> None:
        raise NotImplementedError
