"""Other work may take or free resources at any time. Trials wait for them, and that is no stall."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import raylite
from raylite import exceptions, tune
from raylite.tune.schedulers import PopulationBasedTraining, ResourceChangingScheduler
from raylite.util import documents, placement_group, remove_placement_group
from support import PATIENCE_S, wait_until
from support.tuning import Climber, column, fit, history, tuner

STALL_TIMEOUT_S = 0.5
IN_A_GROUP = tune.PlacementGroupFactory([{"CPU": 0.5}, {"CPU": 0.5}])


class Watcher(tune.Callback):
    """Keeps the trials' latest statuses."""

    statuses = ()
    most_running = 0

    def on_step_end(self, trials, **info):
        self.statuses = [trial.status for trial in trials]
        self.most_running = max(self.most_running, self.statuses.count("RUNNING"))

    def wait_for(self, *statuses):
        wait_until(lambda: tuple(self.statuses) == statuses)


@raylite.remote(num_cpus=1)
class Holder:
    def ping(self):
        pass


@raylite.remote
def work():
    time.sleep(0.05)


def hold_with_actor(cpus):
    """Take CPUs, and return a function that frees them."""
    actor = Holder.options(num_cpus=cpus).remote()
    raylite.get(actor.ping.remote())
    return lambda: raylite.kill(actor)


def hold_with_group(cpus):
    group = placement_group([{"CPU": cpus}])
    assert group.wait(PATIENCE_S)
    return lambda: remove_placement_group(group)


def outlast_stalls():
    """Return once work that stalled has timed out, several times over."""
    for _ in range(4):
        with pytest.raises(exceptions.TaskUnschedulableError):
            raylite.get(raylite.remote(resources={"absent": 1})(lambda: None).remote())


@pytest.fixture
def begin(start, gate):
    """`begin(trainable, ...)` returns the future of an experiment's results, and its `Watcher`."""
    start(stall_timeout=STALL_TIMEOUT_S)

    def begin(trainable, **options):
        watcher = Watcher()
        options = {"time_budget_s": PATIENCE_S, "callbacks": [watcher], **options}
        return threads.submit(tuner(trainable, **options).fit), watcher

    with ThreadPoolExecutor() as threads:
        yield begin
        gate.open()


@pytest.mark.parametrize(
    ("hold", "needs", "reuse_actors"),
    [
        (hold_with_actor, {"cpu": 1}, False),
        (hold_with_group, {"cpu": 1}, True),
        (hold_with_actor, IN_A_GROUP, False),
    ],
)
def test_trials_take_turns_on_what_is_left(begin, gate, printed, hold, needs, reuse_actors):
    free = hold(1)
    trainable = tune.with_resources(lambda config: gate.hold(1), needs)
    results, watcher = begin(trainable, num_samples=4, reuse_actors=reuse_actors)
    watcher.wait_for("RUNNING", "PENDING")
    outlast_stalls()
    gate.open()
    assert column(results.result(), "_metric") == [1] * 4
    assert watcher.most_running == 1
    assert "actor" not in printed.err
    free()


def test_a_waiting_trial_starts_when_other_work_ends(begin, gate):
    free = hold_with_actor(1)
    results, watcher = begin(lambda config: gate.hold(), num_samples=2)
    watcher.wait_for("RUNNING", "PENDING")
    free()
    watcher.wait_for("RUNNING", "RUNNING")
    gate.open()
    assert not results.result().errors


def test_a_trial_waits_for_resources_that_were_taken_after_the_search_began(begin, gate, tmp_path):
    def train(config):
        if tune.get_context().get_trial_id().endswith("00000"):
            wait_until((tmp_path / "is_wanted").exists)
        else:
            gate.hold()

    results, watcher = begin(train, num_samples=3)
    watcher.wait_for("RUNNING", "RUNNING")
    newcomer = Holder.options(reports_stall=False).remote()
    has_started = newcomer.ping.remote()
    assert "needs 1 CPU" in raylite.explain(has_started)
    (tmp_path / "is_wanted").touch()
    raylite.get(has_started)
    outlast_stalls()
    watcher.wait_for("TERMINATED", "RUNNING", "PENDING")
    gate.open()
    assert results.result().num_terminated == 3


def test_waiting_for_another_experiments_trials_is_no_stall(begin, gate):
    first, watcher = begin(lambda config: gate.hold(), num_samples=2, name="first")
    watcher.wait_for("RUNNING", "RUNNING")
    wait_until(lambda: any(b'"RUNNING":2' in each.summary for each in documents.read("tune")))
    second, watcher = begin(lambda config: 1, name="second")
    outlast_stalls()
    watcher.wait_for("PENDING")
    gate.open()
    assert (first.result().num_terminated, second.result().num_terminated) == (2, 1)


def test_trials_get_turns_beside_a_backlog_of_tasks(begin, gate):
    backlog = [work.remote() for _ in range(4)]
    results, watcher = begin(lambda config: gate.hold(), num_samples=2)

    def keep_backlog():
        backlog[:] = raylite.wait(backlog, timeout=0)[1]
        backlog.extend(work.remote() for _ in range(4 - len(backlog)))
        return watcher.most_running == 2

    wait_until(keep_backlog)
    gate.open()
    assert not results.result().errors
    raylite.get(backlog)


@pytest.mark.parametrize("needs", [{"cpu": 1}, IN_A_GROUP])
def test_trials_that_can_never_start_obey_stall_timeout_and_never_run(begin, needs):
    free = hold_with_actor(2)
    results, watcher = begin(tune.with_resources(lambda config: 1, needs), num_samples=2)
    errors = results.result().errors
    assert [type(error) for error in errors] == [exceptions.ActorUnschedulableError] * 2
    assert watcher.most_running == 0
    free()


def test_a_slow_start_is_neither_a_stall_nor_repeated(start, gate):
    start(stall_timeout=STALL_TIMEOUT_S, runtime_env={"worker_process_setup_hook": gate.hold})
    free = hold_with_group(1)
    with ThreadPoolExecutor() as threads:
        results = threads.submit(fit, lambda config: 1, num_samples=2)
        try:
            gate.wait_for_arrivals()
            outlast_stalls()
            assert gate.arrivals.count == 1
        finally:
            gate.open()
    assert results.result().num_terminated == 2
    free()


def test_a_waiting_trial_can_be_stopped(start):
    start()
    free = hold_with_actor(2)
    watcher, stopper = Watcher(), tune.Stopper()
    stopper.stop_all = lambda: bool(watcher.statuses)
    assert fit(lambda config: 1, callbacks=[watcher], stop=stopper).num_terminated == 1
    assert watcher.most_running == 0
    free()
    wait_until(lambda: raylite.available_resources().get("CPU") == 2)


def test_ctrl_c_leaves_a_waiting_trial_for_a_restore(start):
    class Interrupter(tune.Callback):
        def on_step_end(self, iteration, **info):
            if iteration == 1:
                signal.raise_signal(signal.SIGINT)

        def __reduce__(self):
            return tune.Callback, ()

    start()
    free = hold_with_actor(2)
    results = fit(Climber, {"rate": 1, "steps": 1}, callbacks=[Interrupter()])
    assert [trial.status for trial in results.trials] == ["PENDING"]
    free()
    assert tune.Tuner.restore(results.experiment_path, Climber).fit().num_terminated == 1


def test_few_configs_are_drawn_ahead_of_the_resources(start, gate):
    start(num_cpus=8)
    free, watcher = hold_with_actor(6), Watcher()
    with ThreadPoolExecutor() as threads:
        results = threads.submit(fit, lambda _: gate.hold(), num_samples=8, callbacks=[watcher])
        try:
            watcher.wait_for("RUNNING", "RUNNING", "PENDING")
        finally:
            gate.open()
    assert results.result().num_terminated == 8
    free()


def test_a_population_takes_turns_on_what_is_left(start):
    start()
    free = hold_with_actor(1)
    scheduler = PopulationBasedTraining("step", "score", "max", 1, 0, {"rate": [1, 2]}, 0)

    class Stopper(tune.Stopper):
        def __init__(self):
            self.reporters = []

        def __call__(self, trial_id, result):
            self.reporters += [trial_id] * (self.reporters[-1:] != [trial_id])

        def stop_all(self):
            return len(self.reporters) == 3

    stopper = Stopper()
    fit(Climber, num_samples=2, scheduler=scheduler, stop=stopper, time_budget_s=PATIENCE_S)
    assert len(stopper.reporters) == 3
    free()


def test_a_trial_grows_only_into_the_cpus_that_are_left(start):
    class Counting(Climber):
        def step(self):
            return {**super().step(), "cpus": self.trial_resources.head_cpus}

    start(num_cpus=3, stall_timeout=STALL_TIMEOUT_S)
    free = hold_with_actor(1)
    (result,) = fit(Counting, {"rate": 1, "steps": 3}, scheduler=ResourceChangingScheduler())
    assert history(result, "cpus") == [1, 2, 2]
    free()
