"""Programs that say `import ray`, on a machine where another `ray` is installed."""

import os
import textwrap

import pytest


@pytest.fixture(autouse=True)
def other_ray(tmp_path, monkeypatch):
    """A package `ray` ahead of all others, so that a test shows whose turn it was."""
    folder = tmp_path / "installed"
    (folder / "ray").mkdir(parents=True)
    (folder / "ray/__init__.py").write_text("__version__ = 'other'\n")
    (folder / "ray/data.py").write_text("")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


@pytest.fixture
def write(tmp_path):
    def write(source, name="program.py"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    return write


@pytest.fixture
def raylite_run(start_python, tmp_path):
    """`raylite_run(*arguments, code=0)` runs that command to its end, in `tmp_path`."""

    def raylite_run(*arguments, code=0):
        return start_python("-m", "raylite", "run", *arguments, cwd=tmp_path).finish(code)

    return raylite_run


@pytest.fixture
def run_unchanged(raylite_run, write):
    return lambda source, *arguments: raylite_run(write(source), *arguments)
