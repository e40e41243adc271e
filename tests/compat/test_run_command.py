"""`raylite run` runs a program as `python` would."""

import signal
import zipfile

import pytest

SHOW = """
import atexit, sys
print(sys.argv, sys.path[0], __name__, globals().get("__file__"), __spec__ and __spec__.name)
print(sys.modules["__main__"].__dict__ is globals(), __doc__)
kept = "globals last until the exit"
atexit.register(lambda: print(kept, sys.modules["__main__"].kept))
"""
ARGUMENTS = ["--help", "-m", "--", "a b", "", "--version"]


@pytest.fixture
def both(raylite_run, start_python, tmp_path):
    def both(*arguments, code=0):
        ours = raylite_run(*arguments, code=code)
        theirs = start_python(*arguments, cwd=tmp_path).finish(code)
        assert (ours.stdout, ours.stderr) == (theirs.stdout, theirs.stderr)
        return ours

    return both


@pytest.mark.parametrize(
    "program",
    [
        ["app/tool.py"],
        ["link.py"],
        ["-m", "app.tool"],
        ["-mapp"],
        ["-c", SHOW],
        ["app"],
        ["app.zip"],
    ],
    ids=["script", "link", "module", "package", "code", "folder", "zip"],
)
def test_a_program_sees_what_it_would_under_python(both, write, tmp_path, program):
    (tmp_path / "link.py").symlink_to(write(SHOW, "app/tool.py"))
    write(SHOW, "app/__main__.py")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", SHOW)
    assert "globals last until the exit" in both(*program, *ARGUMENTS).stdout


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('why')", 1),
        ("def f():\n    raise ValueError('its own')\nf()", 1),
        ("def f(:", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_exit_codes_and_tracebacks_are_the_programs_own(both, write, source, code):
    assert "raylite/" not in both(write(source), code=code).stderr


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ([], 2, "Give a script, or -m and a module"),
        (["-m"], 2, "-m needs a module"),
        (["--num-cpus=2", "program.py"], 2, "--num-cpus=2 is no flag"),
        (["pytest"], 2, "pytest: No such file or directory. For a module, use -m."),
        (["-m", "no_such_module"], 1, "No module named no_such_module"),
        (["--help"], 0, "usage: raylite run (SCRIPT"),
    ],
)
def test_a_mistake_in_the_command_is_explained(raylite_run, arguments, code, said):
    result = raylite_run(*arguments, code=code)
    assert said in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
