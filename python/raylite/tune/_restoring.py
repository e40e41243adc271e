"""Brings a run back to where its journal ends.

The scheduler and the stopper are shown the same events again, with their decisions ignored: what
they decided is in the journal too. So they need no saved state of their own.
"""

from __future__ import annotations

import math
import os
import shutil
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from raylite._base import durable
from raylite.tune import _disk, _journal
from raylite.tune import result as keys
from raylite.tune._config import ResumeConfig
from raylite.tune._logs import Logs
from raylite.tune._plan import Plan
from raylite.tune._record import replay
from raylite.tune.error import TuneError
from raylite.tune.trial import Trial

if TYPE_CHECKING:
    from raylite.tune._controller import Controller

_Way = ResumeConfig.ResumeType
_History = dict[Trial, list[tuple[float, dict[str, Any]]]]


def restore(controller: Controller, plan: Plan, resume: ResumeConfig) -> None:
    plan.check_space_is_usable()
    with _disk.writing(plan.folder, _disk.TO_RESTORE):
        # The replay deletes checkpoints, and a killed driver may have left their events unsynced.
        durable.sync([os.path.join(plan.folder, _journal.FILE_NAME)])
    controller.is_replaying = True
    histories, inexact = _replay(controller, plan)
    controller.is_replaying = False
    plan.suggestions.end_replay(len(plan.trials))

    ways = {Trial.TERMINATED: resume.finished, Trial.ERROR: resume.errored}
    chosen = {trial: _Way(ways.get(trial.status, resume.unfinished)) for trial in plan.trials}
    for trial in inexact:
        if chosen[trial] != _Way.SKIP:
            raise TuneError(
                f"The config of {trial} cannot be unpickled, since it has an object whose class "
                "or place in param_space has changed. Restore with the same code and param_space."
            )
    for trial, history in histories.items():
        Logs(trial).rewrite(history)
        if trial.status == Trial.ERROR:
            Logs(trial).repair_error()
    plan.syncer.logs.flush()  # The next restore trusts the logs from before a `resume`.
    plan.continue_journal()
    for trial, way in chosen.items():
        if way == _Way.SKIP:
            if not trial.is_finished():
                controller.set_status(trial, Trial.TERMINATED)
            continue
        if way == _Way.RESTART:
            plan.record.restart(trial)
        if trial.is_finished():
            trial.num_failures = 0
        if trial.status != Trial.PENDING and (trial.status != Trial.PAUSED or way == _Way.RESTART):
            controller.set_status(trial, Trial.PENDING)
    plan.record.commit()
    for trial, way in chosen.items():
        if way == _Way.RESTART:
            Logs(trial).rewrite([])
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(trial.path, keys.EXPR_ERROR_FILE))
    if resume.unfinished == _Way.SKIP:
        plan.is_stopped = True


def _replay(controller: Controller, plan: Plan) -> tuple[_History, set[Trial]]:
    """Return the results of each trial whose logs may be incomplete, and the trials whose configs
    are not exact."""
    histories: _History = {}
    unsynced: dict[Trial, float] = {}  # When each finished, if its logs may not be on the disk.
    inexact = set()
    previous_time = 0.0
    for event, trial in replay(plan.folder, controller.roster, plan.codec):
        kind = event["event"]
        if kind not in ("start", "resume"):
            plan.started -= max(event["time"] - previous_time, 0)  # The time budget goes on.
        previous_time = event["time"]
        if kind == "start":
            if event["trainable"] != plan.trainable_name:
                raise ValueError(
                    f"The experiment in {plan.folder} ran {event['trainable']}, not "
                    f"{plan.trainable_name}. Pass the same trainable, or start a new experiment."
                )
            plan.take_start(event)
            plan.suggestions.begin_replay()
        elif kind in ("synced", "resume", "end"):
            before = event["before"] if kind == "synced" else math.inf
            for each in [each for each, ended in unsynced.items() if ended < before]:
                del unsynced[each]
                if each.status == Trial.TERMINATED:
                    histories.pop(each, None)
        if trial is None:
            continue
        if kind in ("trial", "config") and event.get("is_inexact"):
            inexact.add(trial)
        if kind == "trial":
            plan.adopt(trial, event)
            controller.scheduler.on_trial_add(controller, trial)
            histories[trial] = []
        elif kind == "checkpoint":
            for name in event["dropped"]:  # The driver may have been killed before it deleted them.
                shutil.rmtree(os.path.join(trial.path, name), ignore_errors=True)
        elif kind == "restart":
            histories[trial] = []
        elif kind == "result":
            result = dict(trial.last_result)
            if trial in histories:
                histories[trial].append((event["time"], result))
            controller.judge(trial, {**result, keys.DONE: event.get("is_last", False)}, event)
        elif kind == "status":
            controller.spread_status(trial, event["previous"])
            if trial.is_finished():
                unsynced[trial] = event["time"]
    suspects = [trial for trial in histories if trial in unsynced or not trial.is_finished()]
    return {trial: histories[trial] for trial in suspects}, inexact
