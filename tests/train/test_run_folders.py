"""What a run keeps, and how a later driver goes on with it."""

import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from raylite import train
from raylite.train import collective
from support.training import count_to, files_in, fit, rank, report_files, steps_in

pytestmark = pytest.mark.usefixtures("session")
FIXTURE = Path(__file__).resolve().parents[1] / "fixtures" / "train-run-v1"
DRIVER = """
    import os, signal, sys
    from support.training import fit, rank, report_files, train

    name, left = sys.argv[1] or None, [int(sys.argv[2])]

    def count(event, arguments):
        if event in ("os.rename", "shutil.rmtree") and "results" in str(arguments[0]):
            left[0] -= 1
            if left[0] == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    def loop():
        for step in range(3):
            report_files({"step": step}, {f"{rank()}.json": step}, checkpoint_dir_name=name)

    ray.init("local", num_cpus=2)
    sys.addaudithook(count)
    fit(loop, name="run", checkpoint_config=train.CheckpointConfig(num_to_keep=1))
"""


def folders_in(path):
    return sorted(each.name for each in Path(path).iterdir() if each.is_dir())


@pytest.mark.parametrize("name", ["", "latest"])
def test_a_driver_killed_at_any_write_loses_no_checkpoint(name, start_script, storage):
    """The kills come ever later, so they fall on each step of storing a checkpoint."""
    steps = []
    for moment in itertools.count(3):
        shutil.rmtree(storage, ignore_errors=True)
        script = start_script(DRIVER, name, moment)
        if script.process.wait() == 0:
            break
        script.finish(-signal.SIGKILL)
        found = train.Result.from_path(storage / "run")
        steps.append(step := found.metrics["step"] if found.checkpoint else -1)
        if found.checkpoint:
            assert files_in(found.checkpoint) == {"0.json": step, "1.json": step}

        def finish(config):
            had = train.get_checkpoint()
            assert (files_in(had)["1.json"] if had else -1) == config["step"]
            report_files({"step": 9}, {"last.json": 9}, checkpoint_dir_name=name or None)

        keep = train.CheckpointConfig(num_to_keep=1)
        result = fit(finish, name="run", checkpoint_config=keep, train_loop_config={"step": step})
        assert folders_in(result.path) == [Path(result.checkpoint.path).name]
        assert result.metrics_dataframe["step"].tolist() == [*range(step + 1), 9]
        if step == 2:
            break
    assert steps == sorted(steps)
    assert {-1, 0, 1, 2} == set(steps)


def test_an_interrupt_keeps_the_run_and_says_how_to_go_on(start_script, storage):
    script = start_script("""
        import threading
        from support.training import count_to, fit

        def hang(step):
            if step == 2:
                print("hanging")
                threading.Event().wait()

        ray.init("local", num_cpus=2)
        fit(count_to(4, hang), 1)
    """)
    script.wait_for("(loop rank 0")
    os.kill(script.pid, signal.SIGINT)
    (name,) = os.listdir(storage)
    assert f"RunConfig(name={name!r})" in script.finish(-signal.SIGINT).stderr
    assert steps_in(fit(count_to(4), name=name)) == [0, 1, 2, 3]


def test_each_rank_gets_its_own_version_of_a_file_back():
    def first():
        report_files({}, {"state/random.json": rank() % 2, "weights.json": 7})

    def second():
        checkpoint = train.get_checkpoint()
        files = files_in(checkpoint)
        assert (files["state/random.json"], files["weights.json"]) == (rank() % 2, 7)
        train.report({}, checkpoint)

    stored = {"state/random.json": 0, "weights.json": 7, ".rank_1/state/random.json": 1}
    for loop in (first, second, second):
        assert files_in(fit(loop, 3, name="run").checkpoint) == stored


def test_a_shared_folder_is_read_when_all_have_written(tmp_path, gate):
    def loop():
        (folder := tmp_path / "shared").mkdir(exist_ok=True)
        with (folder / f"{rank()}.json").open("w") as file:
            if rank() == 0:
                file.write("0")
            else:
                file.write("[1,")
                file.flush()
                collective.barrier()
                gate.wait_for_arrivals()
                file.write("2]")
        if rank() == 0:
            collective.barrier()
            gate.arrivals.add()
        train.report({}, train.Checkpoint(folder), delete_local_checkpoint_after_upload=True)

    assert files_in(fit(loop).checkpoint) == {"0.json": 0, "1.json": [1, 2]}
    assert not (tmp_path / "shared").exists()


def test_deleting_after_a_report_takes_neither_later_files_nor_the_stored_ones(tmp_path):
    def loop():
        for step in range(30):
            (folder := tmp_path / "shared").mkdir(exist_ok=True)
            (folder / f"{rank()}.json").write_text(str(step))
            train.report({}, train.Checkpoint(folder), delete_local_checkpoint_after_upload=True)
        for _ in range(2):
            again = train.get_checkpoint(), "latest"
            train.report({}, *again, delete_local_checkpoint_after_upload=True)

    stored = [files_in(checkpoint) for checkpoint, _ in fit(loop, 3).best_checkpoints]
    assert stored == [{f"{each}.json": step for each in range(3)} for step in [*range(30), 29]]


def test_an_interrupted_write_leaves_its_name_free(monkeypatch):
    def interrupted(staged, path):
        os.rename(staged, path)
        raise KeyboardInterrupt

    def loop():
        report_files({}, {"a.json": 1}, checkpoint_dir_name="epoch=0")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("raylite._training.storage.publish_checkpoint", interrupted)
        fit(loop, name="run")
    assert folders_in(fit(loop, name="run").path) == ["epoch=0"]


def test_workers_keep_a_working_dir_of_their_own(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/note").write_text("sent")
    environment = {"working_dir": str(tmp_path / "files")}
    result = fit(lambda: Path("note").read_text(), 1, worker_runtime_env=environment)
    assert result.return_value == "sent"


def test_other_files_in_the_folder_are_never_replaced(storage):
    for name in ("checkpoint_000001", "mine"):
        (storage / "run" / name).mkdir(parents=True)
        (storage / "run" / name / "notes").write_text("keep")
    result = fit(count_to(2), name="run", checkpoint_config=train.CheckpointConfig(1))
    assert steps_in(result) == [0, 1]
    with pytest.raises(train.TrainingFailedError, match="not one of this run's checkpoints"):
        fit(lambda: report_files({}, {"a.json": 1}, checkpoint_dir_name="mine"), name="run")
    assert [path.read_text() for path in (storage / "run").glob("*/notes")] == ["keep"] * 2


def test_two_programs_cannot_write_one_run():
    class Second(train.UserCallback):
        def after_report(self, *_):
            fit(lambda: None, 1, name="run")

    with pytest.raises(train.TrainingFailedError, match="Another program is running"):
        fit(count_to(1), 1, name="run", callbacks=[Second()])


def test_a_first_checkpoint_counts_until_the_run_has_its_own():
    start = fit(count_to(2)).checkpoint
    assert len(fit(count_to(3), name="run", resume_from_checkpoint=start).best_checkpoints) == 1
    assert len(fit(count_to(4), name="run", resume_from_checkpoint=start).best_checkpoints) == 2


def test_a_run_in_a_store_goes_on(tmp_path):
    fs = pytest.importorskip("pyarrow.fs", reason="This needs the storage extra.")
    (tmp_path / "store").mkdir()
    store = fs.SubTreeFileSystem(str(tmp_path / "store"), fs.LocalFileSystem())
    where = {"name": "run", "storage_path": "runs", "storage_filesystem": store}
    for steps in (2, 4):
        result = fit(count_to(steps), checkpoint_config=train.CheckpointConfig(1), **where)
    for each in (result, train.Result.from_path("runs/run", store)):
        assert (steps_in(each), each.path) == ([0, 1, 2, 3], "runs/run")
        assert each.metrics_dataframe["step"].tolist() == [0, 1, 2, 3]
    assert folders_in(tmp_path / "store/runs/run") == ["checkpoint_000004"]


def test_version_1_opens_whole_and_goes_on(storage):
    shutil.copytree(FIXTURE, storage / "run")
    stored = train.Result.from_path(storage / "run")
    assert [metrics for _, metrics in stored.best_checkpoints] == [{"step": 1}, {"step": 2}]
    assert stored.metrics_dataframe["step"].tolist() == [0, 1, 2]
    assert (steps_in(stored), stored.error) == ([0, 1, 2], None)

    def loop():
        assert files_in(train.get_checkpoint())["own.json"] == rank()
        count_to(5)()

    assert fit(loop, name="run").metrics_dataframe["step"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "has format 2"),
        ({"discard": [".."]}, "damaged"),
        ({"checkpoints": 1}, "dam"),
    ],
)
def test_a_manifest_that_is_not_understood_changes_nothing(change, words, storage):
    shutil.copytree(FIXTURE, storage / "run")
    manifest = storage / "run/train-run.json"
    manifest.write_text(text := json.dumps({**json.loads(manifest.read_text()), **change}))
    with pytest.raises(train.TrainingFailedError, match=words):
        fit(count_to(5), name="run")
    assert (manifest.read_text(), folders_in(storage / "run")) == (text, folders_in(FIXTURE))


def test_progress_is_printed_and_written_for_tensorboard(printed):
    events = pytest.importorskip("tensorboardX.proto.event_pb2", reason="This needs tensorboardX.")
    result = fit(lambda: [train.report({"loss": 1 / n, "a": {"b": n}}) for n in (1, 2)])
    assert "Training with 2 workers on 1 node" in printed.err
    assert "Report 2, after" in printed.err and "loss=0.5 a/b=2" in printed.err
    (path,) = Path(result.path).glob("events.out.tfevents.*")
    data, points = path.read_bytes(), []
    while data:
        size = int.from_bytes(data[:8], "little")
        event, data = events.Event.FromString(data[12 : 12 + size]), data[16 + size :]
        points += [(event.step, each.tag, each.simple_value) for each in event.summary.value]
    assert points == [(1, "loss", 1), (1, "a/b", 1), (2, "loss", 0.5), (2, "a/b", 2)]
