"""Trials take what they ask for, may start work of their own, and are told if they cannot fit."""

import os

import pytest

import raylite
from raylite import tune
from support.tuning import column, fit, tuner

pytestmark = pytest.mark.usefixtures("session")


class Census(tune.Callback):
    most = 0

    def on_trial_start(self, trials, **info):
        self.most = max(self.most, sum(trial.status == "RUNNING" for trial in trials))


@raylite.remote
def double(x):
    return 2 * x


@raylite.remote(num_cpus=1)
class Helper:
    def group(self):
        return raylite.get_runtime_context().get_placement_group_id()


@pytest.mark.parametrize(
    ("needs", "at_once"),
    [
        ({"cpu": 1}, 2),
        ({"cpu": 0.5}, 4),
        ({"CPU": 0.5, "GPU": 0.5}, 2),
        ({"cpu": 0.5, "licence": 1}, 1),
        ({"cpu": 0.5, "custom_resources": {"licence": 0.5}}, 2),
        (tune.trial.Resources(cpu=1, gpu=0, extra_cpu=1), 1),
        (tune.PlacementGroupFactory([{"CPU": 0.5}, {"CPU": 0.5}]), 2),
        (lambda config: {"cpu": config["cpus"]}, 1),
    ],
)
def test_as_many_run_at_once_as_fit(needs, at_once, gate):
    def meet(config):
        gate.arrivals.add()
        gate.wait_for_arrivals(at_once)

    census = Census()
    fit(tune.with_resources(meet, needs), {"cpus": 2}, num_samples=5, callbacks=[census])
    assert census.most == at_once


def test_a_trial_sees_its_gpu():
    look = tune.with_resources(
        lambda config: {"gpu": os.environ["CUDA_VISIBLE_DEVICES"]}, {"gpu": 1}
    )
    assert column(fit(look), "gpu") == ["0"]


def test_trials_that_hold_every_cpu_can_run_tasks_and_actors(gate):
    def parent(config):
        gate.arrivals.add()
        gate.wait_for_arrivals(2)
        doubled = raylite.get([double.remote(x) for x in range(4)])
        return {"sum": sum(doubled), "group": raylite.get(Helper.remote().group.remote())}

    census = Census()
    results = fit(parent, num_samples=4, callbacks=[census])
    assert column(results, "sum") == [12] * 4
    assert census.most == 2  # The CPUs that they lend go to no more trials.


@pytest.mark.parametrize("head", [{"CPU": 1}, {}])
def test_a_trials_actors_run_in_its_placement_group(head):
    def parent(config):
        helper = Helper.remote()
        own = raylite.get_runtime_context().get_placement_group_id()
        is_same = own is not None and own == raylite.get(helper.group.remote())
        return {"is_same": is_same, "doubled": raylite.get(double.remote(1)) if head else 2}

    results = fit(
        tune.with_resources(parent, tune.PlacementGroupFactory([head, {"CPU": 1}])), num_samples=3
    )
    assert (column(results, "is_same"), column(results, "doubled")) == ([True] * 3, [2] * 3)


def test_an_experiment_that_cannot_fit_is_refused_at_once(storage):
    with pytest.raises(tune.TuneError, match=r"needs 1 CPU and 2 GPU.*1 node has 2 CPU and 1 GPU"):
        fit(tune.with_resources(lambda config: 1, {"cpu": 1, "gpu": 2}))
    assert not storage.exists()


def test_a_trial_that_cannot_fit_fails_and_the_others_run():
    class Greedy(tune.Trainable):
        @classmethod
        def default_resource_request(cls, config):
            return tune.trial.Resources(cpu=1, gpu=0, extra_cpu=config["workers"])

        @classmethod
        def resource_help(cls, config):
            return "Lower 'workers'."

        def step(self):
            return {"done": True}

    results = tuner(Greedy, {"workers": tune.grid_search([8, 1])}).fit()
    assert "needs 9 CPU, of which 1 CPU for itself" in str(results[0].error)
    assert "Lower 'workers'." in str(results[0].error)
    assert results[1].error is None


def test_a_trial_that_waits_for_other_work_is_explained(printed):
    helpers = [Helper.remote() for _ in range(2)]
    raylite.get([helper.group.remote() for helper in helpers])

    class Releaser(tune.Callback):
        def on_step_end(self, **info):
            if "actor Helper holds 1 CPU" in printed.err:
                helpers.clear()

    assert fit(lambda config: 1, callbacks=[Releaser()]).num_terminated == 1


def test_only_an_actor_that_runs_one_call_at_a_time_can_lend_its_cpus():
    with pytest.raises(ValueError, match="cannot have lends_cpus=True"):
        Helper.options(lends_cpus=True, max_concurrency=2).remote()
