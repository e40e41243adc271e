"""Ranks that raise, die, hang, or fall out of step."""

import os
import pickle
import signal
import sys
import threading

import pytest

import raylite
from raylite import train
from raylite.train import collective
from support import has_exited, wait_until
from support.training import count_to, fit, rank, report_files, steps_in

pytestmark = pytest.mark.usefixtures("session")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_an_exception_ends_the_others_and_is_the_error(tmp_path, gate, printed):
    def loop():
        (tmp_path / f"pid{rank()}").write_text(str(os.getpid()))
        collective.barrier()
        if rank() == 2:
            raise ZeroDivisionError("in the loss")
        threading.Event().wait()

    with pytest.raises(train.WorkerGroupError) as raised:
        fit(loop, 3, name="run")
    text = str(raised.value)
    assert text.startswith("Rank 2 (pid ")
    assert 'raise ZeroDivisionError("in the loss")' in text
    assert "_rank.py" not in text
    wait_until(lambda: all(has_exited(int(path.read_text())) for path in tmp_path.glob("pid*")))
    wait_until(lambda: raylite.available_resources().get("CPU") == 3)
    assert str(pickle.loads(pickle.dumps(raised.value))) == text
    assert "in the loss" in str(train.Result.from_path(tmp_path / "results/run").error)
    assert "nobody" not in printed.err


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_costs_only_the_steps_since_the_checkpoint(victim, attempts, printed):
    def before_report(step):
        if rank() == victim and attempts.add() % 2 == 0:
            die()

    result = fit(count_to(6, before_report))
    assert steps_in(result) == list(range(6))
    assert result.metrics_dataframe["step"].tolist() == list(range(6))
    assert attempts.count == 11
    assert printed.err.count(f"Rank {victim} (pid") == 5
    assert "SIGKILL" in printed.err


@pytest.mark.parametrize("resumes", [True, False])
def test_deaths_that_gain_nothing_end_the_run(resumes, attempts):
    def loop():
        attempts.add()
        if not (resumes and train.get_checkpoint()):
            report_files({}, {"state.json": 1})
        die()

    with pytest.raises(train.WorkerGroupError, match=r"(?s)was lost.*4 times with no checkpoint"):
        fit(loop, 1)
    assert attempts.count == 4


def test_a_crash_that_recurs_after_each_checkpoint_ends_the_run(attempts):
    def loop():
        attempts.add()
        train.get_checkpoint()
        report_files({}, {"state.json": 1})
        die()

    with pytest.raises(train.WorkerGroupError, match="died 11 times") as raised:
        fit(loop, 1)
    assert (attempts.count, "max_restarts" in str(raised.value)) == (11, False)


@pytest.mark.parametrize("most", [0, 2])
def test_a_given_limit_counts_deaths(most, attempts):
    def loop():
        attempts.add()
        die()

    with pytest.raises(train.WorkerGroupError, match=f"max_failures is {most}"):
        fit(loop, 1, failure_config=train.FailureConfig(max_failures=most))
    assert attempts.count == most + 1


def test_the_death_of_a_ranks_own_actor_is_an_exception(attempts):
    def loop():
        attempts.add()
        actor = raylite.remote(type("Helper", (), {"die": lambda _: die()})).remote()
        raylite.get(actor.die.remote())

    with pytest.raises(train.WorkerGroupError, match="raised an exception"):
        fit(loop, 1)
    assert attempts.count == 1


def test_exits_are_returns_or_errors():
    assert fit(lambda: sys.exit(0)).error is None
    with pytest.raises(train.WorkerGroupError, match=r"SystemExit\(3\)"):
        fit(lambda: sys.exit(3))


def test_a_rank_that_skips_a_report_is_named():
    def loop():
        for step in range(3):
            if rank() == 0 or step != 1:
                train.report({"step": step})

    with pytest.raises(train.WorkerGroupError) as raised:
        fit(loop)
    for part in ("after 2 reports", "Rank 1 has returned", "Rank 0 waits in report()", "as often"):
        assert part in str(raised.value)
    assert 'train.report({"step": step})' in str(raised.value)
    assert list(raised.value.worker_failures) == [1]


def test_ranks_in_different_calls_are_named():
    with pytest.raises(train.WorkerGroupError, match=r"Rank 1 waits in barrier\(\)"):
        fit(lambda: collective.barrier() if rank() else train.report({}))


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_stuck_rank_is_named_with_its_stack(is_busy, impatient, gate, printed):
    def load_batch():
        while is_busy and not gate.opened.exists():
            pass
        gate.hold()

    def loop():
        if rank() == 1:
            load_batch()
        train.report({"done": True})

    def release():
        wait_until(lambda: "in load_batch" in printed.err)
        gate.open()

    (thread := threading.Thread(target=release)).start()
    assert fit(loop).metrics == {"done": True}
    thread.join()
    assert "s for rank 1. Rank 0 waits in report().\nRank 1 (pid" in printed.err


def test_a_stopped_rank_is_named(impatient, printed, tmp_path):
    def loop():
        if rank() == 1:
            (tmp_path / "pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        train.report({})

    def release():
        wait_until(lambda: "s for rank 1" in printed.err and (tmp_path / "pid").exists())
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)

    (thread := threading.Thread(target=release)).start()
    assert fit(loop).error is None
    thread.join()


def test_mistakes_in_a_report_are_raised_at_its_line(tmp_path):
    def loop():
        lock, absent = threading.Lock(), train.Checkpoint(tmp_path / "absent")
        for arguments, error, words in [
            (([1],), TypeError, "metrics must be a dict"),
            (({"lock": lock},), TypeError, "pickle"),
            (({}, str(tmp_path)), TypeError, "from_directory"),
            (({}, absent), FileNotFoundError, "not a folder"),
            (({}, train.Checkpoint(tmp_path), "../up"), ValueError, "checkpoint_dir_name"),
            (({}, None, None, train.CheckpointUploadMode.NO_UPLOAD), ValueError, "upload_mode"),
        ]:
            with pytest.raises(error, match=words):
                train.report(*arguments)
        train.report({"fine": 1})
        return lock

    result = fit(loop, 1)
    assert (result.metrics, result.return_value) == ({"fine": 1}, None)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"workers": 4}, r"num_workers=4 with \{'CPU': 1\} each .* has \{'CPU': 3.0\}"),
        ({"scaling": {"placement_strategy": "STRICT_SPREAD"}}, "STRICT_SPREAD"),
        ({"stop": {"step": 3}}, "stop"),
        ({"checkpoint_config": train.CheckpointConfig(checkpoint_frequency=2)}, "frequency"),
        ({"callbacks": [print]}, "UserCallback"),
        ({"datasets": {"train": [1, 2]}}, r"datasets\['train'\] must be a Dataset"),
        ({"dataset_config": train.DataConfig(["trian"])}, "no dataset 'trian'"),
        ({"storage_path": "/dev/null/runs"}, "cannot be made"),
    ],
)
def test_what_cannot_run_is_refused(settings, words):
    with pytest.raises((ValueError, TypeError, train.TrainingFailedError), match=words):
        fit(lambda: None, **settings)


def test_worker_calls_say_where_they_belong():
    for call in (train.get_context().get_world_rank, train.get_dataset_shard, collective.barrier):
        with pytest.raises(RuntimeError, match="only in a training worker"):
            call()


def test_ranks_of_a_node_see_each_others_gpus():
    class Shared(train.BackendConfig):
        backend_cls = type("B", (train.backend.Backend,), {"share_cuda_visible_devices": True})

    def loop():
        seen = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        own = [int(seen[index]) for index in train._session.current.gpus]
        assert (own, len(seen)) == (raylite.get_gpu_ids(), 4)
        assert train._session.current.gpus == [2 * rank(), 2 * rank() + 1]

    two_each = {"use_gpu": True, "resources_per_worker": {"GPU": 2}}
    assert fit(loop, scaling=two_each, backend_config=Shared()).error is None
