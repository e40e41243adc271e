"""What is synced, seen in copies of a loop-mounted file system, and restoring from the rest."""

import csv
import json
import os
import shutil
import sys
import textwrap
import threading
from pathlib import Path

import pytest

from raylite import tune
from raylite.tune.search.optuna import OptunaSearch
from support.disks import make_disk
from support.mounts import start_with_mounts
from support.tuning import Climber, climb, column, fit, history, state_in, tuner

pytestmark = pytest.mark.usefixtures("session")


@pytest.fixture
def cuts_of(start_python, tmp_path):
    """Runs a driver that has `disk` and `power`, and returns what each of its cuts has left."""

    def cuts_of(source):
        image, disk = tmp_path / "image", tmp_path / "disk"
        if (mount := make_disk(image, disk)) is None:
            pytest.skip("cannot mount a loop device")
        start = f"""
            import os, threading
            from pathlib import Path
            from raylite import tune
            from support import disks, tuning

            disk = {str(disk)!r}
            power = disks.PowerCuts({str(image)!r}, disk)
            here = dict(storage_path=f"{{disk}}/new/results", name="it")
            journal = f"{{disk}}/new/results/it/journal.jsonl"
        """
        source = textwrap.dedent(start) + textwrap.dedent(source)
        start_with_mounts(start_python, mount, [sys.executable], source).finish()
        return sorted(tmp_path.glob("image-???"))

    return cuts_of


def experiments_in(cuts):
    """Once an experiment can be restored, it must stay so."""
    folders = [cut / "new/results/it" for cut in cuts]
    usable = [tune.Tuner.can_restore(folder) for folder in folders]
    assert usable == sorted(usable) and usable[-1]
    return folders[usable.index(True) :]


def table(result):
    with open(Path(result.path, "progress.csv")) as file:
        return [int(row["step"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("early", ["[]", "[journal]"], ids=["late journal", "early journal"])
def test_no_cut_leaves_a_broken_checkpoint_or_takes_the_last_one(cuts_of, early):
    cuts = cuts_of(f"""
        class Cutter(tune.Callback):
            def on_checkpoint(self, **info):
                power.cut({early})

            def __reduce__(self):
                return tune.Callback, ()

        ray.init("local", num_cpus=1)
        power.after_each_call("fsync", {early})
        power.after_each_call("rmdir", {early})
        keep = tune.CheckpointConfig(num_to_keep=1)
        options = dict(checkpoint_config=keep, callbacks=[Cutter()], **here)
        tuning.fit(tuning.climb, {{"rate": 2, "steps": 3}}, **options)
    """)
    reached = {}
    for folder in experiments_in(cuts):
        for trial in tune.ExperimentAnalysis(folder).trials:
            step = trial.last_result.get("step", 0)
            assert step >= max(reached, default=0)
            assert state_in(trial.checkpoint, [0, 0]) == [step, 2 * step]
            reached.setdefault(step, folder)
        for path in folder.glob("*/checkpoint_*/state.json"):
            assert json.loads(path.read_text())
    assert max(reached) == 3
    for folder in reached.values():
        (result,) = tune.Tuner.restore(folder, climb).fit()
        assert history(result, "step") == table(result) == [1, 2, 3]
        assert state_in(result.checkpoint) == [3, 6]


def test_a_checkpoint_that_pbt_copies_is_synced_before_it_is_named(cuts_of):
    cuts = cuts_of("""
        class Cutter(tune.Callback):
            def on_trial_start(self, **info):
                power.cut([journal])

            def __reduce__(self):
                return tune.Callback, ()

        def no_link(*arguments):
            raise PermissionError

        os.link = no_link  # As on exFAT.
        ray.init("local", num_cpus=1)
        pbt = tune.schedulers.PopulationBasedTraining(
            "step", "score", "max", 1, 0, {"rate": [9]}, synch=True
        )
        space = {"rate": tune.grid_search([1, 5]), "steps": 2}
        keep = tune.CheckpointConfig(num_to_keep=1)
        options = dict(scheduler=pbt, checkpoint_config=keep, callbacks=[Cutter()], **here)
        tuning.fit(tuning.Climber, space, **options)
    """)
    states = [
        [state_in(trial.checkpoint) for trial in tune.ExperimentAnalysis(folder).trials]
        for folder in experiments_in(cuts)
    ]
    assert [[1, 5], [1, 5]] in states


def test_results_are_synced_while_nothing_more_happens_and_the_driver_is_busy(cuts_of):
    cuts = cuts_of("""
        from support import wait_until

        def is_synced():
            files = filter(Path.is_file, Path(power.cut()).rglob("*"))
            have_it = {path.name for path in files if b"123.5" in path.read_bytes()}
            return have_it >= {"journal.jsonl", "result.json", "progress.csv"}

        class Busy(tune.Callback):
            def on_step_end(self, trials, **info):
                if trials and trials[0].last_result:
                    wait_until(is_synced, 15)  # The kernel itself would take twice as long.

        ray.init("local", num_cpus=1)
        tuning.fit(lambda config: {"score": 123.5}, callbacks=[Busy()], **here)
    """)
    assert tune.ExperimentAnalysis(experiments_in(cuts)[-1]).trials[0].last_result["score"] == 123.5


@pytest.mark.parametrize(("files", "head_cpus"), [(1, 0), (1, 1), (200, 1)])
def test_all_is_synced_when_fit_returns(cuts_of, files, head_cpus):
    (cut,) = cuts_of(f"""
        from raylite.cluster_utils import Cluster

        class Counter(tune.Callback):
            def get_state(self):
                return {{"count": 1}}

            def __reduce__(self):
                return tune.Callback, ()

        def train(config):
            os.makedirs("own/deep")
            for number in range({files}):
                Path(f"own/deep/{{number}}").write_text("mine")
            tune.report({{"step": 1}}, checkpoint=tune.Checkpoint("own"))
            Path("last").write_text("mine")

        cluster = Cluster()
        cluster.add_node(num_cpus={head_cpus})
        if not {head_cpus}:
            cluster.add_node(num_cpus=1)
        cluster.connect()
        tuning.fit(train, callbacks=[Counter()], **here)
        power.cut()
        ray.shutdown()
        cluster.shutdown()
    """)
    (folder,) = experiments_in([cut])
    (result,) = tune.ResultGrid(tune.ExperimentAnalysis(folder))
    assert history(result, "step") == table(result) == [1]
    written = [*Path(result.path).glob("*/deep/*"), Path(result.path, "last")]
    assert [path.read_text() for path in written] == ["mine"] * (2 * files + 1)
    assert all(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    assert (folder / "callbacks.pkl").exists()
    assert b'"finished"' in (folder / "journal.jsonl").read_bytes().splitlines()[-1]


def test_what_is_saved_without_tune_is_synced(cuts_of):
    from raylite.rllib.algorithms.algorithm import Algorithm

    saved, labelled, trained, exported = cuts_of("""
        from raylite.rllib.algorithms.ppo import PPO

        climber = tuning.Climber({"rate": 4})
        climber.train()
        checkpoint = climber.save(f"{disk}/a/b").checkpoint
        power.cut()
        checkpoint.set_metadata({"made": "here"})
        power.cut()
        algorithm = PPO({"num_env_runners": 0}, "CartPole-v1")
        algorithm.save(f"{disk}/c/d")
        power.cut()
        algorithm.export_policy_model(f"{disk}/e/f")
        power.cut()
    """)
    climber = Climber({"rate": 4})
    climber.restore(saved / "a/b")
    assert (climber.iteration, climber.score) == (1, 4)
    assert tune.Checkpoint(labelled / "a/b").get_metadata() == {"made": "here"}
    algorithm = Algorithm.from_checkpoint(trained / "c/d")
    module = {"__file__": str(exported / "e/f/policy.py")}
    exec((exported / "e/f/policy.py").read_text(), module)
    seen = [0.1, 0.2, 0.1, 0.2]
    assert module["Policy"]()(seen) == algorithm.compute_single_action(seen, explore=False)
    algorithm.stop()


def test_the_drivers_loop_does_not_sync(monkeypatch):
    threads, fsync = [], os.fsync

    class Loop(tune.Callback):
        def on_trial_start(self, **info):
            threads.append("begin")

        def on_experiment_end(self, **info):
            threads.append("end")

    monkeypatch.setattr(os, "fsync", lambda fd: threads.append(threading.get_ident()) or fsync(fd))
    options = {"metric": "score", "mode": "max", "num_samples": 5, "callbacks": [Loop()]}
    space, keep = {"rate": tune.uniform(0, 1), "steps": 2}, tune.CheckpointConfig(num_to_keep=1)
    fit(climb, space, search_alg=OptunaSearch(), checkpoint_config=keep, **options)
    during = set(threads[threads.index("begin") : threads.index("end")]) - {"begin"}
    assert during and threading.get_ident() not in during


def as_if_cut(folder):
    """Drop the `end` and `synced` events, and return the journal's path and its lines."""
    journal = Path(folder, "journal.jsonl")
    header, *lines = journal.read_bytes().splitlines(keepends=True)
    kept = [[e for e in json.loads(line) if e["event"] not in ("synced", "end")] for line in lines]
    lines = [header, *(json.dumps(events).encode() + b"\n" for events in kept if events)]
    journal.write_bytes(b"".join(lines))
    return journal, lines


@pytest.mark.parametrize("has_later_lines", [False, True])
def test_a_journal_ends_before_its_first_zeros(has_later_lines, recwarn):
    whole = fit(climb, {"rate": 1, "steps": 4})
    journal, lines = as_if_cut(whole.experiment_path)
    hole = lines[6][:9] + bytes(len(lines[6]) - 9)
    torn = b"".join([*lines[:6], hole, *lines[7:] * has_later_lines])
    journal.write_bytes(torn)
    assert tune.ExperimentAnalysis(journal.parent).trials[0].last_result["step"] == 2

    (result,) = tune.Tuner.restore(journal.parent, climb).fit()
    assert history(result, "step") == [1, 2, 3, 4] and b"\0" not in journal.read_bytes()
    copies = [path.read_bytes() for path in journal.parent.glob("journal-*")]
    assert copies == [torn] * has_later_lines
    assert sum("has zeros" in str(each.message) for each in recwarn) == has_later_lines


@pytest.mark.parametrize("left", [b"", bytes(500), None], ids=["empty", "zeros", "gone"])
def test_a_finished_trials_logs_are_made_again_unless_they_were_synced(left):
    def train(config):
        climb({"rate": 1, "steps": 2})
        assert config["is_good"], "it is bad"

    whole = tuner(train, {"is_good": tune.grid_search([True, False])}).fit()
    for result in whole:
        for path in [path for path in Path(result.path).iterdir() if path.is_file()]:
            path.unlink() if left is None else path.write_bytes(left)
    untouched = tune.Tuner.restore(
        shutil.copytree(whole.experiment_path, f"{whole.experiment_path}2"), train
    )
    assert untouched.fit()[0].metrics_dataframe.empty

    as_if_cut(whole.experiment_path)
    good, bad = tune.Tuner.restore(whole.experiment_path, train).fit()
    for result in (good, bad):
        assert history(result, "step") == table(result) == [1, 2]
        assert "is_good" in json.loads(Path(result.path, "params.json").read_text())
    assert "it is bad" in Path(bad.path, "error.txt").read_text()


def test_a_searcher_goes_on_exactly_from_any_cut(cuts_of):
    options = {"metric": "score", "mode": "max", "num_samples": 8, "reuse_actors": True}
    cuts = cuts_of(f"""
        import optuna
        from raylite.tune.search import ConcurrencyLimiter
        from raylite.tune.search.optuna import OptunaSearch

        class Cutter(tune.Callback):
            def on_trial_start(self, trials, **info):
                if len(trials) in (1, 4, 6):
                    power.cut([journal])

            def __reduce__(self):
                return tune.Callback, ()

        ray.init("local", num_cpus=1)
        sampler = optuna.samplers.TPESampler(n_startup_trials=2, seed=1)
        searcher = ConcurrencyLimiter(OptunaSearch(sampler=sampler), 1)
        space = {{"rate": tune.uniform(0, 1), "steps": 1}}
        options = dict(search_alg=searcher, callbacks=[Cutter()], **{options}, **here)
        tuning.fit(tuning.climb, space, **options)
        power.cut()
    """)
    *earlier, last = experiments_in(cuts)
    expected = column(tune.ResultGrid(tune.ExperimentAnalysis(last)), "score")
    assert len(earlier) == 3 and len(set(expected)) == 8
    for folder in earlier:
        assert column(tune.Tuner.restore(folder, climb).fit(), "score") == expected
        assert [path.name for path in folder.glob("searcher-*")] == ["searcher-8.pkl"]


@pytest.mark.parametrize("repeats_itself", [True, False])
def test_a_searcher_with_torn_state_is_told_only_of_what_it_suggests_again(repeats_itself, storage):
    class Counting(tune.search.Searcher):
        def __init__(self, offset=0):
            super().__init__()
            self.offset, self.asked, self.told = offset, {}, []

        def suggest(self, trial_id):
            self.asked[trial_id] = len(self.asked) + self.offset
            return {"x": self.asked[trial_id]}

        def on_trial_complete(self, trial_id, result=None, error=False):
            self.told.append((self.asked[trial_id], result and result["x"]))

        def save(self, path):
            Path(path).write_text(json.dumps([self.asked, self.told]))
            shutil.copy(path, storage)

        def restore(self, path):
            self.asked, self.told = json.loads(Path(path).read_text())

    options = {"num_samples": 3, "max_concurrent_trials": 1}
    fit(lambda config: config, search_alg=Counting(), name="it", **options)
    shutil.copy(storage / "searcher-1.pkl", storage / "it")
    (storage / "it/searcher-3.pkl").write_text("[{}, []]")  # It loads, and is wrong.

    searcher = Counting(0 if repeats_itself else 10)
    config = tune.TuneConfig(search_alg=searcher, **options)
    tune.Tuner.restore(storage / "it", lambda config: config, tune_config=config).fit()
    later = [(1, 1), (2, 2)] if repeats_itself else [(11, None), (12, None)]
    assert searcher.told == [(0, 0), *later]
