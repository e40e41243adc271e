"""One stay of a trial in an actor: from a start or a checkpoint, to a pause, an end or a failure.

It has one call in flight at a time. All that a reply causes is journalled together, and before
the next call, so `report` returns only once its result is safe. A reply that has a checkpoint takes
effect once that is on the disk, and meanwhile the driver serves the other trials.
"""

from __future__ import annotations

import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import raylite
from raylite import exceptions
from raylite.tune import _disk, _parcels
from raylite.tune import result as keys
from raylite.tune._host import Reply
from raylite.tune._logs import Logs
from raylite.tune._pool import Seat
from raylite.tune._progress import counters_in
from raylite.tune._record import publish_checkpoint, stage_checkpoint
from raylite.tune._session import TrialInfo
from raylite.tune.trial import Trial

if TYPE_CHECKING:
    from raylite.tune._controller import Controller

_STEP_GRACE_S = 2.0  # For a step that is under way when its trial is told to stop.
_CLEANUP_GRACE_S = 600.0
_FIRMNESS = None, Trial.PENDING, Trial.PAUSED, Trial.TERMINATED
_LOSSES = (
    exceptions.RayActorError,
    exceptions.ObjectLostError,
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
)


class Attempt:
    def __init__(self, controller: Controller, trial: Trial, seat: Seat) -> None:
        self.trial = trial
        self.seat = seat
        self.started = time.monotonic()
        self.must_save = False
        self.may_save = seat.plan.can_save
        self._controller = controller
        self._plan = seat.plan
        self._record = seat.plan.record
        self._logs = Logs(trial)
        self._nodes = controller.pool.ledger.totals
        self._ref: raylite.ObjectRef[Any] | None = None
        self._on_reply: Callable[[Any], None] = self._on_begun
        self._unsynced: Reply | None = None
        self._wanted: str | None = None
        self._deadline: float | None = None
        self._is_saved = True
        self._is_settled = False
        self._hook: str | None = None
        self._will_reuse = bool(seat.plan.request.tune.reuse_actors)

    def begin(self) -> None:
        trial, plan, needs = self.trial, self._plan, self.seat.needs
        self._logs.write_params()
        info = TrialInfo(
            trial.trial_id, str(trial), plan.name, trial.path, needs._bundles, needs.strategy
        )
        source = trial.checkpoint.path if trial.checkpoint else plan.request.first_checkpoint
        counters = counters_in(trial._saved[-1].metrics) if trial._saved else None
        try:
            parcel = None if source is None else _parcels.pack(source)
            ref = self.seat.actor.begin.remote(plan.program, info, trial.config, parcel, counters)
        except (OSError, TypeError) as error:  # A checkpoint is gone, or the config is unpicklable.
            self._fail(error)
        else:
            self._await(ref, self._on_begun)

    def end(self, status: str) -> None:
        """Leave the actor with this status, at the next chance."""
        self._wanted = max(self._wanted, status, key=_FIRMNESS.index)
        # A pause can wait for the step, however long that is.
        if status != Trial.PAUSED and self._deadline is None:
            self._deadline = time.monotonic() + _STEP_GRACE_S

    def check_deadline(self, now: float) -> None:
        if self._deadline is not None and now > self._deadline and self._unsynced is None:
            if self._on_reply not in (self._on_begun, self._on_step):
                self._controller.warn(
                    f"The trial {self.trial} was killed, since it did not save or clean up within "
                    f"{_CLEANUP_GRACE_S:g} s."
                )
            self.abandon(self._wanted or Trial.PENDING)

    def abandon(self, status: str) -> None:
        self._settle(status)
        self._leave(None)

    def take_reply(self) -> None:
        ref, self._ref = self._ref, None
        assert ref is not None
        try:
            reply = raylite.get(ref)
            if reply is not None:
                self._receive_files(reply)
        except exceptions.RayError as error:
            self._fail(error)
        else:
            if self._unsynced is None:
                self._on_reply(reply)

    def take_synced(self, sync: Future[None]) -> None:
        reply, self._unsynced = self._unsynced, None
        sync.result()
        self._on_reply(reply)

    def _receive_files(self, reply: Reply) -> None:
        trial, syncer = self.trial, self._plan.syncer
        if reply.files:
            with _disk.writing(trial.path, _disk.TO_RESTORE):
                _parcels.unpack(reply.files, trial.path)
            syncer.logs.add_own_files(trial.path)
        if reply.checkpoint is not None:
            with _disk.writing(trial.path, _disk.TO_RESTORE):
                _parcels.unpack(reply.checkpoint, staged := stage_checkpoint(trial))
            self._arrived = self._record.next_checkpoint(trial)
            self._unsynced = reply._replace(checkpoint=[], files=None)  # Frees their objects.
            self._controller.await_sync(
                syncer.submit(publish_checkpoint, staged, self._arrived), self
            )

    def _await(self, ref: raylite.ObjectRef[Any], on_reply: Callable[[Any], None]) -> None:
        self._ref, self._on_reply = ref, on_reply
        self._controller.replies[ref] = self
        if on_reply not in (self._on_begun, self._on_step):
            self._deadline = time.monotonic() + _CLEANUP_GRACE_S
        elif self._wanted is None:
            self._deadline = None

    def _on_begun(self, _: None) -> None:
        self._controller.call("on_trial_start", trial=self.trial)
        if self.trial.has_checkpoint():
            self._controller.call("on_trial_restore", trial=self.trial)
        self._go_on()

    def _on_step(self, reply: Reply) -> None:
        trial, result = self.trial, reply.result
        if result is None:  # The function has returned, and the actor has finished by itself.
            self._settle(Trial.TERMINATED)
            self._leave(reply)
            return
        result[keys.CONFIG_PREFIX] = trial.config
        result[keys.EXPERIMENT_TAG] = trial.experiment_tag
        result[keys.CHECKPOINT_DIR_NAME] = None
        event = self._record.add_result(trial, result)
        self._is_saved = reply.checkpoint is not None
        if self._is_saved:
            result[keys.CHECKPOINT_DIR_NAME] = os.path.basename(self._arrived)
            self._record.add_checkpoint(trial, self._arrived, result, self._plan.checkpoints)
        self._controller.judge(trial, result, event)
        if self._wanted == Trial.TERMINATED:
            result[keys.DONE] = True
        self._controller.call("on_trial_result", trial=trial, result=result)
        frequency = self._plan.checkpoints.checkpoint_frequency
        is_due = frequency and result[keys.TRAINING_ITERATION] % frequency == 0
        self.must_save |= bool(is_due or result.get(keys.SHOULD_CHECKPOINT))
        if self._will_save():
            result[keys.CHECKPOINT_DIR_NAME] = os.path.basename(self._record.next_checkpoint(trial))
        self._logs.add_result(result)
        self._go_on(has_new_checkpoint=self._is_saved)

    def _on_saved(self, _: Reply) -> None:
        self._is_saved, self.must_save = True, False
        if self.may_save:  # Otherwise it has been given another trial's meanwhile.
            metrics, keep = self.trial.last_result, self._plan.checkpoints
            self._record.add_checkpoint(self.trial, self._arrived, metrics, keep)
        self._go_on(has_new_checkpoint=self.may_save)

    def _will_save(self) -> bool:
        if self._is_saved or not self.may_save:
            return False
        if self._wanted == Trial.TERMINATED:
            return bool(self.must_save or self._plan.saves_at_end)
        return self.must_save or self._wanted is not None

    def _go_on(self, has_new_checkpoint: bool = False) -> None:
        will_save = self._will_save()
        if self._wanted is not None and not will_save:
            self._settle(self._wanted)
        self._controller.commit()
        if has_new_checkpoint:
            self._controller.call("on_trial_save", trial=self.trial)
            self._controller.call(
                "on_checkpoint", trial=self.trial, checkpoint=self.trial.checkpoint
            )
        if will_save:
            self._await(self.seat.actor.save.remote(), self._on_saved)
        elif self._is_settled:
            self._await(self.seat.actor.finish.remote(self._will_reuse), self._leave)
        else:
            self._await(self.seat.actor.step.remote(self._will_reuse), self._on_step)

    def _settle(self, status: str, error: BaseException | None = None) -> None:
        if not self._is_settled:
            self._is_settled = True
            self._controller.set_status(self.trial, status, error)
            self._controller.commit()
            if status == Trial.TERMINATED:
                self._hook = "on_trial_complete"
            elif status == Trial.PAUSED and not self.trial.has_checkpoint():
                self._controller.warn_once(
                    f"{self._plan.trainable_name} was paused with no checkpoint, so it will start "
                    "over. Report checkpoints, or in a class, define save_checkpoint()."
                )

    def _leave(self, reply: Reply | None) -> None:
        """With no reply, the actor is dead or is not to be trusted."""
        if self._ref is not None:
            del self._controller.replies[self._ref]
            self._ref = None
        if reply is None:
            self._controller.pool.kill(self.seat)
        else:
            self._controller.pool.release(self.seat, reply.is_reusable)
        self._plan.syncer.logs.add_own_files(self.trial.path)
        del self._on_reply  # It refers to this.
        self._controller.forget(self)
        if self._hook is not None:
            self._controller.call(self._hook, trial=self.trial)

    def _fail(self, error: BaseException) -> None:
        trial, controller = self.trial, self._controller
        error.__traceback__ = None  # Its frames would keep refs alive.
        is_remote = isinstance(error, exceptions.RayTaskError)
        text = str(error) if is_remote else "".join(traceback.format_exception(error)).rstrip()
        is_lost = self._is_lost(error)
        if self._is_settled:
            if not is_lost:
                path = self._logs.add_error(text)
                controller.warn(f"The trial {trial} failed while it cleaned up. See {path}")
            self._leave(None)
            return
        trial.num_failures += not is_lost
        limit = self._plan.failures.max_failures
        will_retry = is_lost or limit < 0 or trial.num_failures <= limit
        controller.report_failure(
            trial, error, text, self._logs.add_error(text), is_lost, will_retry
        )
        self._hook = "on_trial_recover" if will_retry else "on_trial_error"
        if will_retry and self._plan.is_stopped:
            self._settle(Trial.TERMINATED)
        else:
            self._settle(Trial.PENDING if will_retry else Trial.ERROR, error)
        if is_remote:  # The actor lives, so it can clean up and send its files.
            self._await(self.seat.actor.finish.remote(False), self._leave)
        else:
            self._leave(None)

    def _is_lost(self, error: BaseException) -> bool:
        """Return whether it failed because a node was lost, which is not the trial's fault."""
        if not isinstance(error, _LOSSES) and not isinstance(getattr(error, "cause", 0), _LOSSES):
            return False
        with suppress(exceptions.RaySystemError):
            self._controller.pool.refresh()
        return not self._nodes.keys() <= self._controller.pool.ledger.totals.keys()
