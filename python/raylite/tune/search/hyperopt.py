"""Search with HyperOpt's tree-structured Parzen estimators."""

from __future__ import annotations

import random
from typing import Any

from raylite._base.validators import refused
from raylite.tune.search._library import LibrarySearcher
from raylite.tune.search.sample import Categorical, Domain
from raylite.tune.utils import _optional

__all__ = ["HyperOptSearch"]


class HyperOptSearch(LibrarySearcher):
    """`space` may be made with `hyperopt.hp`. The first `n_initial_points` are random."""

    def __init__(
        self,
        space: dict[str, Any] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: None = None,
        n_initial_points: int = 20,
        random_state_seed: int | None = None,
        gamma: float = 0.25,
    ) -> None:
        self._trials = _optional("hyperopt", "HyperOptSearch", "hyperopt").Trials()
        refused("Use OptunaSearch.", [])("points_to_evaluate", points_to_evaluate)
        super().__init__(space, metric, mode)
        self._options = {"n_startup_jobs": n_initial_points, "gamma": gamma, "verbose": False}
        self._random = random.Random(random_state_seed)

    def _convert(self, name: str, domain: Domain) -> Any:
        from hyperopt import hp

        if isinstance(domain, Categorical):
            return hp.choice(name, list(range(len(domain.categories))))
        return hp.uniform(name, *self._bounds(name, domain))

    def _ask(self) -> tuple[Any, dict[str, Any]]:
        from hyperopt import Domain, space_eval, tpe

        trials, seed = self._trials, self._random.getrandbits(31)
        domain = Domain(lambda _: None, self._space)
        trials.insert_trial_docs(
            tpe.suggest(trials.new_trial_ids(1), domain, trials, seed, **self._options)
        )
        trials.refresh()
        asked = trials.trials[-1]
        labelled = {label: drawn[0] for label, drawn in asked["misc"]["vals"].items() if drawn}
        return asked, space_eval(self._space, labelled)

    def _tell(self, asked: Any, loss: float | None) -> None:
        from hyperopt import JOB_STATE_DONE, STATUS_FAIL, STATUS_OK

        result = {"status": STATUS_FAIL} if loss is None else {"status": STATUS_OK, "loss": loss}
        asked.update(state=JOB_STATE_DONE, result=result)
        self._trials.refresh()
