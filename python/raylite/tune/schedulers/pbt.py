"""Population-based training."""

from __future__ import annotations

import json
import math
import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raylite._base.validators import require, show
from raylite._training.checks import check_function, check_number
from raylite._training.values import as_plain, copy_containers, flatten_dict
from raylite.tune import _logs
from raylite.tune.result import TRAINING_ITERATION
from raylite.tune.schedulers.trial_scheduler import TuneController, _RankingScheduler
from raylite.tune.search.sample import Categorical, Domain, Float, Function, Integer
from raylite.tune.trial import Trial

__all__ = ["PopulationBasedTraining"]


@dataclass
class _Member:
    score: float | None = None  # At the end of the trial's latest interval.
    ranked_at: float = 0.0  # The trial's `time_attr` when it got that score.
    rounds: int = 0


class PopulationBasedTraining(_RankingScheduler):
    """After each interval, a trial among the worst takes the checkpoint of one among the best, and
    a mutation of its config. If the population does not fit at once, its trials take turns.

    Args:
        hyperparam_mutations: For each key of the config, at any depth: a range, a list of values,
            or a function that draws one. A trial whose config lacks the key starts with a draw.
        quantile_fraction: The share of the population that counts as best, and as worst.
        resample_probability: The chance of a fresh draw. Otherwise a number is multiplied by one
            of `perturbation_factors`, and a value of a list moves to a neighbour.
        custom_explore_fn: Takes the mutated config, and returns the one to use.
        log_config: Whether each change is added to pbt_policy_<trial id>.txt.
        require_attrs: Whether a result without `time_attr` is an error.
        synch: Whether all trials wait for one another at each interval.
    """

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float = 60.0,
        burn_in_period: float = 0.0,
        hyperparam_mutations: dict[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        resample_probability: float = 0.25,
        perturbation_factors: tuple[float, float] = (1.2, 0.8),
        custom_explore_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        log_config: bool = True,
        require_attrs: bool = True,
        synch: bool = False,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_number("perturbation_interval", perturbation_interval, 1e-9)
        check_number("burn_in_period", burn_in_period, 0)
        check_number("quantile_fraction", quantile_fraction, 0, 0.5)
        check_number("resample_probability", resample_probability, 0, 1)
        check_function("custom_explore_fn", custom_explore_fn, "a config")
        if not hyperparam_mutations and custom_explore_fn is None:
            raise ValueError("Say what may change, with hyperparam_mutations or custom_explore_fn.")
        self._mutations = _domains(hyperparam_mutations or {}, "hyperparam_mutations")
        self._interval, self._burn_in = perturbation_interval, burn_in_period
        self._fraction, self._resample_probability = quantile_fraction, resample_probability
        self._factors, self._explore = tuple(perturbation_factors), custom_explore_fn
        self._logs_config, self._requires_time, self._is_synch = log_config, require_attrs, synch
        self._lookahead = math.inf
        self._members: dict[Trial, _Member] = {}
        self._settled_rounds = 0
        self._num_perturbations = 0

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        self._members[trial] = _Member()
        config = copy_containers(trial.config)
        if not tune_controller.is_replaying and (drawn := _fill(config, self._mutations)):
            trial.evaluated_params.update(flatten_dict(drawn))
            tune_controller.set_config(trial, config)

    def on_trial_result(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> str:
        if self._requires_time and self._time_attr not in result:
            raise RuntimeError(
                f"A result of {trial} lacks the time_attr {self._time_attr!r}. Report it, or pass "
                "require_attrs=False."
            )
        member, time = self._members[trial], self._time(result)
        if not time >= max(member.ranked_at + self._interval, self._burn_in):
            return self.CONTINUE
        member.score, member.ranked_at = self._score(result), time
        member.rounds += 1
        if self._is_synch:
            return self.PAUSE
        worst, best = self._extremes()
        if trial in best:
            tune_controller.request_checkpoint(trial)
        elif trial in worst and self._replace(tune_controller, trial, best):
            return self.NOOP
        elif member.score == -math.inf:
            return self.STOP
        others_wait = tune_controller.trials.count_of(Trial.PENDING, Trial.PAUSED)
        return self.PAUSE if others_wait else self.CONTINUE

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        del self._members[trial]

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        del self._members[trial]

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        del self._members[trial]

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        members = self._members
        if self._is_synch and members:
            self._end_round(tune_controller)
        waiting = [
            trial
            for trial, member in members.items()
            if trial.status != Trial.RUNNING
            and (not self._is_synch or member.rounds <= self._settled_rounds)
        ]
        return min(waiting, key=lambda trial: members[trial].rounds, default=None)

    def debug_string(self) -> str:
        return f"{type(self).__name__} has replaced {self._num_perturbations} trials"

    def _end_round(self, controller: TuneController) -> None:
        rounds = min(member.rounds for member in self._members.values())
        if rounds <= self._settled_rounds or controller.trials.count_of(Trial.RUNNING):
            return
        self._settled_rounds = rounds
        worst, best = self._extremes()
        for trial in worst:
            if (
                not self._replace(controller, trial, best)
                and self._members[trial].score == -math.inf
            ):
                controller.stop_trial(trial)
        controller.commit()

    def _extremes(self) -> tuple[list[Trial], list[Trial]]:
        """Return the worst trials and the best. A trial with a NaN metric is among the worst."""
        scores = {
            t: member.score for t, member in self._members.items() if member.score is not None
        }
        ranked = sorted(scores, key=scores.__getitem__)
        count = min(math.ceil(len(ranked) * self._fraction), len(ranked) // 2)
        worst = ranked[: max(count, sum(score == -math.inf for score in scores.values()))]
        return worst, ranked[max(len(ranked) - count, len(worst)) :]

    def _replace(self, controller: TuneController, trial: Trial, best: list[Trial]) -> bool:
        sources = [each for each in best if each.has_checkpoint()]
        if controller.is_replaying or not sources:
            if best and not controller.can_save(trial) and not controller.is_replaying:
                controller.warn_once(
                    f"{type(self).__name__} cannot copy the best trials, since they have no "
                    "checkpoints. Report checkpoints, or in a class, define save_checkpoint()."
                )
            return False
        source = random.choice(sources)
        config = self._new_config(trial, source)
        if self._explore is not None:
            config = self._explore(config)
            require("What custom_explore_fn returns", config, (dict,), "the config")
        if self._logs_config:
            _log(trial, source, config)
        member, metrics = self._members[trial], source._saved[-1].metrics
        member.score, member.ranked_at = self._members[source].score, self._time(metrics)
        controller.clone(trial, source, config)
        self._num_perturbations += 1
        return True

    def _new_config(self, trial: Trial, source: Trial) -> dict[str, Any]:
        config: dict[str, Any] = copy_containers(source.config)
        self._mutate(config, self._mutations)
        return config

    def _mutate(self, config: dict[str, Any], domains: dict[str, Any]) -> None:
        for key, domain in domains.items():
            value = config[key]
            if isinstance(domain, dict):
                self._mutate(value, domain)
            elif random.random() < self._resample_probability:
                config[key] = domain.sample(config)
            elif isinstance(domain, Categorical) and value in domain.categories:
                index = domain.categories.index(value) + random.choice((-1, 1))
                config[key] = domain.categories[min(max(index, 0), len(domain.categories) - 1)]
            elif isinstance(domain, Categorical) or not isinstance(value, (int, float)):
                config[key] = domain.sample(config)
            else:
                scaled = value * random.choice(self._factors)
                scaled = round(scaled) if isinstance(value, int) else scaled
                is_bounded = isinstance(domain, (Float, Integer))
                config[key] = domain._snap(scaled) if is_bounded else scaled


def _domains(given: Any, name: str) -> dict[str, Any]:
    require(name, given, (dict,), "a dict")
    domains: dict[str, Any] = {}
    for key, value in given.items():
        if isinstance(value, dict):
            domains[key] = _domains(value, f"{name}[{key!r}]")
        elif isinstance(value, (list, tuple)):
            domains[key] = Categorical(list(value))
        elif isinstance(value, Domain) or callable(value):
            domains[key] = value if isinstance(value, Domain) else Function(value)
        else:
            raise TypeError(
                f"{name}[{key!r}] must be a range, a list, a function or a dict, not {show(value)}."
            )
    return domains


def _fill(config: dict[str, Any], domains: dict[str, Any]) -> dict[str, Any]:
    """Draw the values that the config lacks, add them to it, and return them."""
    drawn = {}
    for key, domain in domains.items():
        if isinstance(domain, dict):
            if inner := _fill(config.setdefault(key, {}), domain):
                drawn[key] = inner
        elif key not in config:
            drawn[key] = config[key] = domain.sample(config)
    return drawn


def _log(trial: Trial, source: Trial, config: dict[str, Any]) -> None:
    steps = [each.last_result.get(TRAINING_ITERATION, 0) for each in (source, trial)]
    change = [source.experiment_tag, trial.experiment_tag, *steps, source.config, config]
    path = os.path.join(os.path.dirname(trial.path), f"pbt_policy_{trial.trial_id}.txt")
    _logs.write(trial, path, f"{json.dumps(as_plain(change))}\n".encode())
