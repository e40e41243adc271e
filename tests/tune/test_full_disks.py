"""A write that finds no room names its folder, the cause and the remedy."""

import errno
import os
import re
import sys
import textwrap

import pytest

from raylite import tune
from support.mounts import start_with_mounts
from support.tuning import climb, fit

START = """
    import errno, os, subprocess, tempfile
    from contextlib import contextmanager, suppress
    from pathlib import Path
    from raylite import tune
    from support import tuning

    def fill():
        with suppress(OSError), open(f"{disk}/filler", "ab", 0) as file:
            while True:
                file.write(bytes(1 << 16))

    @contextmanager
    def case(name):
        try:
            yield
        except OSError as error:
            assert error.errno == errno.ENOSPC
            print(name, "|", str(error).rpartition("Could not")[2].splitlines()[0])
        os.unlink(f"{disk}/filler")
"""


@pytest.fixture
def errors_of(start_python, tmp_path):
    """Runs a driver with a small `disk`, and returns the folder and the remedy of each `case`."""

    def errors_of(source):
        (disk := tmp_path / "disk").mkdir()
        source = f"disk = {str(disk)!r}\n{textwrap.dedent(START)}{textwrap.dedent(source)}"
        mount = f"mount -t tmpfs -o size=4m disk {disk}"
        script = start_with_mounts(start_python, mount, [sys.executable], source).finish()
        found = re.findall(
            rf"^(\w+) \|  write in {disk}/?(\S*): No space left on device\. The file "
            r"system of \S+ has .* free of 4.* Free some space, .*? file system\. ?(.*)$",
            script.stdout,
            re.MULTILINE,
        )
        assert len(found) == script.stdout.count(" | "), script.stdout
        return {name: (folder, then) for name, folder, then in found}

    return errors_of


def test_an_experiment_names_its_folder_and_goes_on_once_there_is_room(errors_of):
    errors = errors_of("""
        from raylite.tune.search.optuna import OptunaSearch

        class Filler(tune.Callback):
            def __init__(self, hook):
                setattr(self, hook, lambda **info: fill())

            def __reduce__(self):
                return tune.Callback, ()

        class Stateful(Filler):
            def get_state(self):
                fill()
                return {"a": 1}

        def plain(config):
            tune.report({"score": 1, "weights": [1.0, 2.0]})

        def run(name, trainable, hook, *callbacks, kind=Filler, **options):
            space = {"rate": tune.uniform(0, 1), "steps": 2}
            options.update(metric="score", mode="max", num_samples=2, storage_path=disk, name=name)
            options.update(callbacks=[kind(hook), *callbacks], trial_dirname_creator=lambda _: "t")
            with case(name):
                tuning.fit(trainable, space, **options)
            assert tune.Tuner.restore(f"{disk}/{name}", trainable).fit().num_terminated == 2

        ray.init("local", num_cpus=1)
        with case("settings"):
            fill()
            tuning.fit(plain, storage_path=disk, name="settings")
        run("params", plain, "setup")
        run("searcher", plain, "setup", search_alg=OptunaSearch())
        run("result", plain, "on_trial_start")
        run("histogram", plain, "on_trial_start", tune.logger.TBXLoggerCallback())
        run("checkpoint", tuning.climb, "on_trial_start")
        run("callbacks", plain, "nothing", kind=Stateful)
        with case("journal"):
            space = {"x": tune.sample_from(lambda _: "x" * 9000)}
            tuning.fit(plain, space, storage_path=disk, name="journal", callbacks=[Filler("setup")])
    """)
    assert {name: folder for name, (folder, _) in errors.items()} == {
        **{name: name for name in ("settings", "searcher", "callbacks", "journal")},
        **{name: f"{name}/t" for name in ("params", "result", "histogram", "checkpoint")},
    }
    assert [name for name, (_, then) in errors.items() if "restore()" not in then] == ["settings"]


def test_a_trial_names_the_folder_of_its_working_copy_or_its_output(errors_of):
    errors = errors_of("""
        class Large(tuning.Climber):
            def save_checkpoint(self, folder):
                Path(f"{disk}/filler").touch()
                return {"weights": bytes(5 << 20)}

        def loud(config):
            fill()
            try:
                print("x" * 9000)
            finally:
                os.truncate(f"{disk}/filler", 0)

        ray.init("local", num_cpus=1, _temp_dir=f"{disk}/node")
        with case("save"):
            raise tuning.tuner(Large, {"rate": 1, "steps": 1}).fit().errors[0]
        with case("output"):
            options = dict(storage_path=disk, name="it", trial_dirname_creator=lambda _: "t")
            raise tuning.tuner(loud, log_to_file=True, **options).fit().errors[0]
    """)
    assert errors["save"][0].startswith("node/") and "RAYLITE_TMPDIR" in errors["save"][1]
    assert errors["output"][0] == "it/t"


def test_saving_without_tune_names_the_folder_and_keeps_the_earlier_checkpoint(errors_of):
    errors = errors_of("""
        from raylite.rllib.algorithms.ppo import PPO
        from raylite.tune.search.optuna import OptunaSearch

        class Plain(tune.Trainable):
            def save_checkpoint(self, folder):
                return {"a": 1}

            def load_checkpoint(self, state):
                assert state == {"a": 1}

        algorithm = PPO({"num_env_runners": 0}, "CartPole-v1")
        checkpoint = Plain().save(f"{disk}/dict").checkpoint
        algorithm.save(f"{disk}/rllib")
        for name, write in {
            "files": tuning.Climber({}).save,
            "dict": Plain().save,
            "rllib": algorithm.save,
            "export": algorithm.export_policy_model,
            "copy": checkpoint.to_directory,
            "label": lambda folder: tune.Checkpoint(folder).set_metadata({}),
            "searcher": lambda folder: OptunaSearch().save(f"{folder}/state"),
        }.items():
            os.makedirs(f"{disk}/{name}", exist_ok=True)
            with case(name):
                fill()
                write(f"{disk}/{name}")
        Plain().restore(checkpoint)
        algorithm.restore(f"{disk}/rllib")
        assert not list(Path(disk).rglob("*.new"))
    """)
    names = "files", "dict", "rllib", "export", "copy", "label", "searcher"
    assert errors == {name: (name, "") for name in names}


@pytest.mark.usefixtures("session")
@pytest.mark.parametrize("name", ["journal.jsonl", "result.json", "state.json"])
def test_a_sync_that_fails_ends_the_experiment_and_deletes_no_checkpoint(
    name, monkeypatch, storage
):
    def failing(fd, fsync=os.fsync):
        is_due = name == "state.json" or any(storage.glob("it/*/checkpoint_*"))
        if is_due and os.readlink(f"/proc/self/fd/{fd}").endswith(name):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(OSError, match=f"write in {storage}/it: Input/output error.*dmesg"):
        fit(climb, {"rate": 1}, name="it", checkpoint_config=tune.CheckpointConfig(1))
    kept = [path.name for path in storage.glob("it/*/checkpoint_*")]
    assert {"journal.jsonl": "checkpoint_000000" in kept, "state.json": not kept}.get(name, kept)
