"""raylite on Pythons that lack functions, that evaluate annotations late, or that are patched."""

import os
import sys

import pytest

SPARSE_BUILD = """
import os, signal, sys

for name in ("copy_file_range", "getrandom", "memfd_create", "pidfd_open", "posix_spawn"):
    vars(os).pop(name, None)
vars(signal).pop("pidfd_send_signal", None)
sys.modules["_ctypes"] = None
"""
PATCHES = {
    "gevent": "import gevent.monkey; gevent.monkey.patch_all",
    "eventlet": "import eventlet; eventlet.monkey_patch",
}
WORK = """
import raylite as ray

ray.init("local", num_cpus=1, local_mode={local_mode})
say = ray.remote(lambda: print("hello") or 42)
assert ray.get(say.remote()) == say.remote().future().result() == 42
"""


@pytest.mark.parametrize("local_mode", [False, True])
def test_a_build_that_leaves_functions_out(run_script, tmp_path, local_mode):
    (tmp_path / "sitecustomize.py").write_text(SPARSE_BUILD)
    source = "import os\nassert not hasattr(os, 'posix_spawn')" + WORK.format(local_mode=local_mode)
    source += "from raylite.util.metrics import Counter; Counter('calls').inc()"
    assert "hello" in run_script(source, env={**os.environ, "PYTHONPATH": str(tmp_path)}).stdout


@pytest.mark.parametrize("library", PATCHES)
def test_green_threads_are_refused_with_a_remedy_that_works(start_python, library):
    pytest.importorskip("greenlet")

    def run(arguments, local_mode, code):
        source = f"{PATCHES[library]}({arguments})\n{WORK.format(local_mode=local_mode)}"
        return start_python("-c", source).finish(code)

    refusal = run("", False, 1).stderr.splitlines()[-1]
    assert refusal.startswith(f"RuntimeError: {library} has") and "(thread=False)" in refusal
    assert "hello" in run("thread=False", False, 0).stdout
    assert f"cannot work once {library}" in run("thread=False", True, 1).stderr


@pytest.mark.parametrize("library", PATCHES)
def test_a_worker_that_patches_its_threads_works_or_says_why_not(run_script, gate, library):
    pytest.importorskip("greenlet")
    run_script(f"""
        import pathlib, pytest, support

        gate = support.Gate(pathlib.Path({str(gate.opened.parent)!r}))

        @ray.remote
        def patch_and_hold():
            {PATCHES[library]}()
            gate.hold()

        @ray.remote(max_concurrency=2)
        class Threaded:
            def __init__(self):
                {PATCHES[library]}()

        held = patch_and_hold.remote()
        gate.wait_for_arrivals()
        ray.cancel(held)
        with pytest.raises(ray.exceptions.TaskCancelledError, match="while it ran"):
            ray.get(held)
        with pytest.raises(RuntimeError, match="{library} has replaced"):
            ray.get(Threaded.remote().__ray_ready__.remote())
    """)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Python itself evaluates annotations")
def test_annotations_may_name_what_only_a_type_checker_imports(run_script):
    run_script("""
        import annotationlib, dataclasses, functools, threading
        from typing import TYPE_CHECKING

        import pytest

        from raylite import tune

        if TYPE_CHECKING:
            import pandas as pd
            from pandas import DataFrame

        lock = threading.Lock()

        @dataclasses.dataclass
        class Batch:
            frame: DataFrame | None = None

        def logged(function):
            return functools.wraps(function)(lambda *args: function(*args))

        @logged
        def count(frames: list[DataFrame], depth: int = 1, *, more: pd.Series = 0) -> DataFrame:
            return count(frames, depth - 1) if depth else len(frames) + more

        @ray.remote
        def hints(frame: DataFrame, size: int):
            return annotationlib.get_annotations(count.__wrapped__)["depth"]

        @ray.remote
        class Table:
            frame: DataFrame

            def __init__(self, frame: DataFrame):
                self.frame = frame

            async def batch(self, other: DataFrame = None) -> Batch:
                return Batch(self.frame)

        assert ray.get(ray.remote(count).remote([1, 2])) == 2
        assert ray.get(hints.remote(None, 0)) is int
        assert ray.get(Table.remote(3).batch.remote()) == Batch(3)
        with pytest.raises(TypeError, match="missing a required argument: 'size'"):
            hints.remote(None)

        @ray.remote
        def locked(frame: DataFrame):
            return lock.locked()

        with pytest.raises(TypeError, match="lock"):
            locked.remote(None)

        def train(config: DataFrame, data: DataFrame):
            tune.report({"score": config["x"] + data})

        class Trainer(tune.Trainable):
            def setup(self, config: DataFrame, data: DataFrame):
                self.score = config["x"] + data

            def step(self) -> DataFrame:
                return {"score": self.score}

        def draw(config: DataFrame):
            return 2

        def is_over(trial_id: str, result: DataFrame):
            return True

        for trainable in (train, Trainer):
            results = tune.Tuner(
                tune.with_parameters(trainable, data=3),
                param_space={"x": tune.sample_from(draw)},
                run_config=tune.RunConfig(stop=is_over, verbose=0),
            ).fit()
            assert results[0].metrics["score"] == 5
    """)
