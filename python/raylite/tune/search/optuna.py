"""Model-based search with Optuna."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from raylite._base.validators import require, show
from raylite._training.values import flatten_dict, merge_dicts, number, unflatten_dict
from raylite.tune.result import TRAINING_ITERATION
from raylite.tune.search import _space, _studies
from raylite.tune.search._digests import digest
from raylite.tune.search.sample import Categorical, Domain, Float, Integer
from raylite.tune.search.searcher import Searcher
from raylite.tune.utils import _optional

__all__ = ["OptunaSearch"]

_PLAIN = (type(None), bool, int, float, str)


class OptunaSearch(Searcher):
    """Asks an Optuna study for each config. Its default sampler is TPE.

    Args:
        space: By default the experiment's `param_space`. It may also be a dict of Optuna's
            distributions, or a function that calls `trial.suggest_...` and may return constants.
        metric: With a list of metrics and of modes, it searches for several objectives.
        points_to_evaluate: Configs to try first, or with `evaluated_rewards`, to take as tried.
        study_name: A study of that name in `storage` is continued, and is an error if it has other
            metrics, modes or parameters. With no name, such a study is left alone for a new one.
        seed: For the default sampler.
    """

    _has_own_sampler = False

    def __init__(
        self,
        space: dict[str, Any] | Callable[[Any], dict[str, Any] | None] | None = None,
        metric: str | list[str] | None = None,
        mode: str | list[str] | None = None,
        points_to_evaluate: list[dict[str, Any]] | None = None,
        sampler: Any = None,
        study_name: str | None = None,
        storage: Any = None,
        seed: int | None = None,
        evaluated_rewards: list[Any] | None = None,
    ) -> None:
        optuna = _optional("optuna", "OptunaSearch")
        super().__init__(metric, mode)
        kinds = optuna.samplers.BaseSampler, type(None)
        require("sampler", sampler, kinds, "a sampler from optuna.samplers")
        if sampler is not None and seed is not None:
            raise ValueError("seed is for the default sampler. Give it to your sampler instead.")
        self._points = list(points_to_evaluate or ())
        self._rewards = evaluated_rewards
        if evaluated_rewards and len(evaluated_rewards) != len(self._points):
            raise ValueError("Give one of evaluated_rewards for each of points_to_evaluate.")
        # Without a seed, Optuna would draw one at first use, perhaps after the state was saved.
        seed = int.from_bytes(os.urandom(4), "little") if seed is None else seed
        self._sampler = sampler or optuna.samplers.TPESampler(seed=seed)
        self._has_own_sampler = sampler is None
        self._study_name, self._storage = study_name, storage
        self._study: Any = None
        self._asked: dict[str, Any] = {}
        self._define: Any = space if callable(space) else None
        self._distributions: dict[str, Any] = {}
        self._domains: dict[str, Domain] = {}
        self._constants: dict[str, Any] = {}
        if space is not None and not callable(space):
            require("space", space, (dict,), "a dict or a function")
            self._take_space(space)
            for name, value in flatten_dict(space).items():
                if isinstance(value, optuna.distributions.BaseDistribution):
                    self._distributions[name] = value
                elif not any(_space.variables(value)):
                    self._constants[name] = value

    @property
    def study(self) -> Any:
        """The `optuna.Study`, for Optuna's plots and analyses."""
        if self._study is None:
            self._begin_study()
        return self._study

    @property
    def _ot_study(self) -> Any:
        return self.study

    @property
    def _is_repeatable(self) -> bool:
        is_built_in = type(self).__module__.startswith(f"{__package__}.")
        return is_built_in and self._has_own_sampler and not (self._storage or self._define)

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        self._check_goal()
        if self._define is not None or self._distributions:
            return _space.serves_again(type(self).__name__, self._domains, config)
        self._take_space(config)
        if not self._distributions:
            raise ValueError("OptunaSearch has nothing to search. Put ranges in param_space.")
        return True

    def suggest(self, trial_id: str) -> dict[str, Any]:
        asked = self._asked[trial_id] = self.study.ask(self._distributions)
        constants = None if self._define is None else self._define(asked)
        if constants is not None and not isinstance(constants, dict):
            raise TypeError(
                f"The space function must return a dict or None, not {show(constants)}."
            )
        values = {name: self._value(name, value) for name, value in asked.params.items()}
        return merge_dicts(unflatten_dict({**self._constants, **values}), constants or {})

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if isinstance(self.metric, str) and not math.isnan(value := number(result, self.metric)):
            asked, step = self._asked[trial_id], int(result[TRAINING_ITERATION])
            if asked.user_attrs.get("step", 0) < step:
                try:
                    asked.set_user_attr("step", step)
                    asked.report(value, step)
                except RuntimeError:
                    if not self._has_ended(asked):  # Asking first would read the whole study.
                        raise

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        from optuna.trial import TrialState

        metrics = self.metric if isinstance(self.metric, list) else [self.metric]
        values = [number(result or {}, metric) for metric in metrics]
        tell = partial(self.study.tell, self._asked.pop(trial_id).number, skip_if_finished=True)
        if error or not result:
            tell(state=TrialState.FAIL)
        else:  # A sampler ignores failed trials, and would go on trying where training diverges.
            worst = [
                math.inf if way.name == "MINIMIZE" else -math.inf for way in self.study.directions
            ]
            tell(
                [w if math.isnan(value) else value for value, w in zip(values, worst, strict=True)]
            )

    def add_evaluated_point(
        self,
        parameters: dict[str, Any],
        value: Any,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        from optuna.trial import TrialState, create_trial

        if not self._distributions:
            raise TypeError("To take evaluated points, OptunaSearch needs a dict as its space.")
        state = TrialState.FAIL if error else TrialState.PRUNED if pruned else TrialState.COMPLETE
        trial = create_trial(
            state=state,
            values=None if error else list(value) if isinstance(value, (list, tuple)) else [value],
            params=self._params(parameters),
            distributions=self._distributions,
            intermediate_values=dict(enumerate(intermediate_values or ())),
        )
        self.study.add_trial(trial)

    def _begin_study(self) -> None:
        self._check_goal()
        metrics, modes = (x if isinstance(x, list) else [x] for x in (self.metric, self.mode))
        digests = {
            name: list(map(digest, domain.categories))
            for name, domain in self._domains.items()
            if self._storage is not None and isinstance(domain, Categorical) and _is_indexed(domain)
        }
        search = _studies.Search(metrics, modes, self._distributions, digests)
        self._study = _studies.open_study(search, self._storage, self._study_name, self._sampler)
        for place, point in enumerate(self._points):
            if self._rewards:
                self.add_evaluated_point(point, self._rewards[place])
            else:
                self._study.enqueue_trial(self._params(point))

    def _has_ended(self, asked: Any) -> bool:
        """After a restore, a database may be ahead of this searcher's saved state."""
        return bool(self.study.get_trials(deepcopy=False)[asked.number].state.is_finished())

    def _check_goal(self) -> None:
        if not self.mode:
            raise ValueError("OptunaSearch needs a metric and a mode. Give them to TuneConfig.")

    def _split(self, space: dict[str, Any]) -> dict[str, Domain]:
        return _space.split(space, "OptunaSearch")

    def _take_space(self, space: dict[str, Any]) -> None:
        self._domains = self._split(space)
        self._distributions = {name: _distribution(name, d) for name, d in self._domains.items()}

    def _value(self, name: str, param: Any) -> Any:
        domain = self._domains.get(name)
        if isinstance(domain, Categorical) and _is_indexed(domain):
            return domain.categories[param]
        return domain._snap(param) if isinstance(domain, (Float, Integer)) else param

    def _params(self, config: dict[str, Any]) -> dict[str, Any]:
        params = flatten_dict(config)
        for name, domain in self._domains.items():
            if name in params and isinstance(domain, Categorical) and _is_indexed(domain):
                params[name] = domain.categories.index(params[name])
        return {k: v for k, v in params.items() if self._define or k in self._distributions}


def _is_indexed(domain: Categorical) -> bool:
    """Return whether Optuna is given these choices as indexes. It stores only plain values."""
    return not all(isinstance(value, _PLAIN) for value in domain.categories)


def _distribution(name: str, domain: Domain) -> Any:
    from optuna import distributions

    if isinstance(domain, Float):
        step = None if domain.log else domain.q
        return distributions.FloatDistribution(domain.lower, domain.upper, domain.log, step)
    if isinstance(domain, Integer):
        values = domain._values()
        return distributions.IntDistribution(
            values[0], values[-1], domain.log, 1 if domain.log else domain.q
        )
    if isinstance(domain, Categorical):
        choices = range(len(domain.categories)) if _is_indexed(domain) else domain.categories
        return distributions.CategoricalDistribution(list(choices))
    raise ValueError(f"Optuna needs bounds, and {name} is {domain}. Use tune.uniform().")
