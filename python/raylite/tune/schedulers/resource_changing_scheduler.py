"""Changes the resources of trials while they run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from raylite.tune.resources import PlacementGroupFactory, _as_factory
from raylite.tune.schedulers.trial_scheduler import FIFOScheduler, TrialScheduler, TuneController
from raylite.tune.trial import Trial

__all__ = ["ResourceChangingScheduler"]


def _share_cpus(
    controller: TuneController, trial: Trial, result: dict[str, Any], scheduler: Any
) -> PlacementGroupFactory | None:
    """Once no trial waits, give each an even share of the CPUs that other work leaves free.

    A trial gets no more than one node has, and never less than it had.
    """
    trials, base = controller.trials, scheduler.base_trial_resources
    if trials.count_of(Trial.PENDING) or trials.starting or not controller.is_exhausted:
        return None
    usable, (head, *others) = controller._resource_updater.usable_cpus.values(), base._bundles
    live_count = trials.count_of(Trial.RUNNING, Trial.PAUSED)
    share = round(sum(usable), 4) // live_count - sum(b.get("CPU", 0) for b in others)
    largest = round(max(usable, default=0), 4)
    cpus = max(min(share, largest), controller.needs_of(trial).head_cpus)
    return PlacementGroupFactory([{**head, "CPU": cpus}, *others], base.strategy)


class ResourceChangingScheduler(TrialScheduler):
    """Wraps a scheduler. At each result it asks a function what the trial should have, and if that
    is something new, pauses the trial, which then goes on from its checkpoint.

    The function takes the controller, the trial, the result and this scheduler, and returns
    resources or None. The default shares out the CPUs that are left towards the end.
    """

    def __init__(
        self,
        base_scheduler: TrialScheduler | None = None,
        resources_allocation_function: Callable[..., Any] | None = _share_cpus,
    ) -> None:
        self._base = base_scheduler or FIFOScheduler()
        self._allocate = resources_allocation_function
        self._base_trial_resources: PlacementGroupFactory | None = None
        self._lookahead = self._base._lookahead
        self._resized: set[Trial] = set()

    @property
    def base_trial_resources(self) -> PlacementGroupFactory | None:
        """The resources with which the first trial started."""
        return self._base_trial_resources

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        agrees = self._base.set_search_properties(metric, mode, **spec)
        self._metric, self._mode = self._base.metric, getattr(self._base, "_mode", None)
        return agrees

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        if self._base_trial_resources is None:
            self._base_trial_resources = tune_controller.needs_of(trial)
        self._base.on_trial_add(tune_controller, trial)

    def on_trial_result(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> str:
        self._resized.discard(trial)
        decision = self._base.on_trial_result(tune_controller, trial, result)
        if decision == self.STOP or self._allocate is None or tune_controller.is_replaying:
            return decision
        wanted = self._allocate(tune_controller, trial, result, self)
        if wanted is None or _as_factory(wanted) == trial.placement_group_factory:
            return decision
        trial.update_resources(wanted)
        if decision == self.CONTINUE:
            self._resized.add(trial)
        return self.PAUSE

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        self._base.on_trial_complete(tune_controller, trial, result)

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        self._base.on_trial_error(tune_controller, trial)

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        self._base.on_trial_remove(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        self._resized = {trial for trial in self._resized if not trial.is_finished()}
        paused = next((trial for trial in self._resized if trial.status == Trial.PAUSED), None)
        return paused or self._base.choose_trial_to_run(tune_controller)

    def debug_string(self) -> str:
        return self._base.debug_string()

    def _check(self) -> None:
        self._base._check()
