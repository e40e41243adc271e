"""Setting up runtime environments on one node: installs, the cache, failures and slowness."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import venv
from importlib.util import find_spec
from pathlib import Path

import cloudpickle
import psutil
import pytest

import raylite as ray
from raylite.exceptions import ActorDiedError, RuntimeEnvSetupError, TaskCancelledError
from support import PATIENCE_S, has_exited, wait_until
from support.projects import (
    build_wheel,
    from_folder,
    list_tree,
    read_text,
    value_of,
    write_text,
    write_tree,
)

UV = shutil.which("uv", path=os.path.dirname(sys.executable)) or shutil.which("uv")
needs_uv = pytest.mark.skipif(UV is None, reason="needs uv")


@pytest.fixture(scope="module", autouse=True)
def workers_do_not_import_this_module(request):
    """A worker with a `working_dir` does not search the driver's own folder, which may be this."""
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Caller:
    def call(self, function, *args):
        return function(*args)


def submit(function, *args, **runtime_env):
    return call.options(runtime_env=runtime_env).remote(function, *args)


def run(function, *args, **runtime_env):
    return ray.get(submit(function, *args, **runtime_env), timeout=PATIENCE_S)


def entries(root):
    return sorted(path.name for path in Path(root).glob("runtime-envs-*/*") if path.is_dir())


class SlowPython:
    """A `py_executable` that says "warming up", and waits until it is let go."""

    def __init__(self, folder):
        self._pid, self._go = folder / "pid", folder / "go"
        script = folder / "slow-python"
        script.write_text(
            f"#!/bin/sh\necho $$ > {self._pid}\necho warming up\n"
            f'while [ ! -e {self._go} ]; do sleep 0.05; done\n{sys.executable} "$@"\n'
        )
        script.chmod(0o755)
        self.env = {"py_executable": str(script)}

    def pid(self):
        return int(wait_until(lambda: self._pid.exists() and self._pid.read_text()))

    def let_go(self):
        self._go.touch()


@pytest.fixture
def slow(tmp_path):
    return SlowPython(tmp_path)


@pytest.fixture
def root(tmp_path_factory):
    return str(tmp_path_factory.mktemp("root"))


def test_task_and_actor_take_local_paths_and_children_inherit_them(start, tmp_path):
    start()
    for name in ("one", "two"):
        write_tree(tmp_path / name, {"name.txt": name, f"{name}.py": "VALUE = 1"})

    def parent():
        other = run(lambda: (read_text("name.txt"), value_of("one")), working_dir=tmp_path / "two")
        return run(read_text, "name.txt"), other

    assert run(parent, working_dir=tmp_path / "one") == ("one", ("two", None))
    actor = Caller.options(runtime_env={"py_modules": [tmp_path / "two/two.py"]}).remote()
    assert ray.get(actor.call.remote(run, value_of, "two")) == 1
    assert run(value_of, "two") is None


def test_module_named_like_one_of_pythons_does_not_break_the_start(start, tmp_path):
    broken = {f"{name}.py": "raise SystemExit" for name in ("socket", "struct", "signal")}
    start(runtime_env={"working_dir": write_tree(tmp_path, broken)})
    assert run(list_tree, py_executable=sys.executable) == sorted(broken)


def test_excluded_module_is_missing_although_the_driver_sees_it(run_script, tmp_path):
    write_tree(tmp_path, {"kept.py": "VALUE = 1", "left.py": "VALUE = 2"})
    script = run_script(
        """
        import os, sys
        from support.projects import value_of
        os.chdir(sys.path[0])
        ray.init("local", runtime_env={"working_dir": ".", "excludes": ["./left.py"]})
        print(ray.get([ray.remote(value_of).remote(name) for name in ("kept", "left")]))
        """
    )
    assert script.stdout == "[1, None]\n"


def test_each_job_has_its_own_copy_and_sees_changed_files(start, root, tmp_path):
    project = write_tree(tmp_path, {"input": "first"})
    start(_temp_dir=root, runtime_env={"working_dir": project})
    run(write_text, "output", "")
    assert run(list_tree, env_vars={"OTHER": "worker"}) == ["input", "output"]
    ray.shutdown()
    start(_temp_dir=root, runtime_env={"working_dir": project})
    assert run(list_tree) == ["input"]
    write_tree(tmp_path, {"input": "other"})
    assert run(read_text, "input", working_dir=project) == "other"
    assert run(read_text, "input") == "first"
    assert [path.stat().st_mode & 0o777 for path in Path(root).glob("runtime-envs-*")] == [0o700]


def test_wheel_replaces_the_nodes_package_of_the_same_version(start, tmp_path):
    start()
    wheel = build_wheel(tmp_path, "psutil", psutil.__version__, source="VALUE = 'mine'")
    assert run(value_of, "psutil", py_modules=[wheel]) == "mine"
    assert run(value_of, "psutil", "__version__") == psutil.__version__


def test_pinned_install_is_shared_by_variables_and_sessions(start, root, tmp_path):
    wheel = build_wheel(tmp_path, "rl_tool")
    pip = from_folder(tmp_path, "rl_tool==1.0", f"psutil=={psutil.__version__}")
    start(_temp_dir=root)
    refs = [submit(value_of, "rl_tool", pip=pip, env_vars={"RANK": rank}) for rank in "01"]
    assert ray.get(refs, timeout=PATIENCE_S) == ["1.0", "1.0"]
    assert len(entries(root)) == 1
    ray.shutdown()
    os.unlink(wheel)
    start(_temp_dir=root, runtime_env={"pip": pip})
    python = run(lambda: sys.executable)
    assert subprocess.check_output([python, "-c", "import rl_tool, psutil; print(1)"]) == b"1\n"


@needs_uv
def test_unpinned_install_is_redone_by_a_new_session(start, root, tmp_path):
    for version in ("1.0", "2.0"):
        build_wheel(tmp_path, "rl_tool", version)
        start(_temp_dir=root)
        assert run(value_of, "rl_tool", uv=from_folder(tmp_path, "rl_tool")) == version
        ray.shutdown()


@needs_uv
def test_requirements_may_name_the_working_dir_variables_and_constraints(start, tmp_path):
    for version in ("1.0", "2.0", "3.0"):
        build_wheel(tmp_path / "wheels", "rl_tool", version)
    files = {"sub/base.txt": "rl_tool\n-c pins.txt", "sub/pins.txt": "rl_tool<3"}
    wheels = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/${WHEELS}"
    start(runtime_env={"working_dir": write_tree(tmp_path, files), "excludes": ["sub"]})
    uv = {"packages": from_folder(wheels, f"-r {tmp_path}/sub/base.txt"), "uv_check": True}
    assert run(value_of, "rl_tool", uv=uv, env_vars={"WHEELS": "wheels"}) == "2.0"


@needs_uv
def test_given_version_of_the_installer_is_used(start, tmp_path):
    start()
    build_wheel(tmp_path, "uv", "99.0", source="def main(): raise SystemExit('I am uv 99')")
    uv = {"packages": from_folder(tmp_path, "rl_tool"), "uv_version": "==99.0"}
    with pytest.raises(RuntimeEnvSetupError, match="I am uv 99"):
        run(int, uv=uv)


def test_names_arrive_unchanged_in_an_ascii_locale(run_script, tmp_path):
    write_tree(tmp_path / "project", {"café": "", "né/x": "", "né/.gitignore": "*"})
    source = """
        import os, sys
        ray.init("local", runtime_env={"working_dir": sys.argv[1]})
        print(ray.get(ray.remote(lambda: [x for _, _, x in os.walk(b".")]).remote()))
    """
    variables = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    script = run_script(source, tmp_path / "project", env=variables)
    assert script.stdout == f"{[['café'.encode()], []]}\n"


def test_options_reach_pip_and_its_check_reports_conflicts(start, tmp_path):
    start()
    build_wheel(tmp_path, "rl_tool", requires=["rl_absent"])
    options = ["--no-index", "--find-links", str(tmp_path), "--no-deps"]
    pip = {"packages": ["rl_tool"], "pip_install_options": options, "pip_check": True}
    with pytest.raises(RuntimeEnvSetupError, match=r"(?s)`pip check` exited.*rl.absent"):
        run(int, pip=pip)


@needs_uv
def test_failure_reaches_every_task_and_is_not_kept(start, root, tmp_path):
    start(_temp_dir=root)
    uv = from_folder(tmp_path, "rl_tool")
    refs = [submit(value_of, "rl_tool", uv=uv) for _ in range(300)]
    while refs:
        with pytest.raises(RuntimeEnvSetupError, match=r"(?s)call\(\).*`uv install`.*rl.tool"):
            ray.get(refs.pop(), timeout=PATIENCE_S)
    assert entries(root) == []
    build_wheel(tmp_path, "rl_tool")

    def works():
        try:
            return run(value_of, "rl_tool", uv=uv)
        except RuntimeEnvSetupError:
            return None

    assert wait_until(works) == "1.0"


@pytest.mark.parametrize("how", ["fork", "exec"])
def test_interpreter_needs_no_raylite_and_keeps_to_its_own_packages(start, tmp_path, how):
    venv.create(tmp_path / "bare env", symlinks=True)
    write_tree(next(tmp_path.glob("*/lib/*/site-packages")), {"cloudpickle.py": "# Too old."})
    start()
    python = tmp_path / "bare env/bin/python"
    look = ray.remote(lambda: (sys.executable, find_spec("psutil")))
    runtime_env = {"py_executable": python, "env_vars": {"RAYLITE_WORKER_START": how}}
    ref = look.options(runtime_env=runtime_env).remote()
    assert ray.get(ref, timeout=PATIENCE_S) == (str(python), None)


@needs_uv
def test_uv_run_uses_the_project_in_the_working_dir(start, tmp_path):
    build_wheel(tmp_path / "wheels", "rl_tool")
    project = """
        project = {name = "p", version = "0", requires-python = ">=3", dependencies = ["rl_tool"]}
        tool.uv = {no-index = true, find-links = ["wheels"]}
    """
    write_tree(tmp_path, {"pyproject.toml": project})
    start(runtime_env={"working_dir": tmp_path})
    look = ray.remote(lambda: __import__("rl_tool").VALUE)
    command = f"{UV} run --offline --no-cache --python {sys.executable}"
    ref = look.options(runtime_env={"py_executable": command}).remote()
    assert ray.get(ref, timeout=PATIENCE_S) == "1.0"


def test_bad_interpreters_folders_and_hooks_name_their_cause(start, tmp_path):
    def hook():
        raise KeyError("no licence")

    start()
    pretend = "import runpy, sys; sys.version_info = 3, 1; del sys.argv[0]; "
    pretend += "runpy.run_path(sys.argv[0], run_name='__main__')"
    for runtime_env, cause in [
        ({"py_executable": "/absent/python"}, "/absent/python.*(not found|No such file)"),
        ({"py_executable": f'{sys.executable} -c "{pretend}"'}, "is Python 3.1, and"),
        ({"working_dir": "local:///absent"}, "no folder /absent"),
        ({"working_dir": f"raylite://{'0' * 32}/files.zip"}, "no longer has its package"),
        ({"worker_process_setup_hook": hook}, "KeyError: 'no licence'"),
        ({"worker_process_setup_hook": "absent.hook"}, "No module named 'absent'"),
    ]:
        with pytest.raises(RuntimeEnvSetupError, match=cause):
            run(int, **runtime_env)
        with pytest.raises(RuntimeEnvSetupError, match=cause):
            ray.get(
                Caller.options(runtime_env=runtime_env, max_restarts=-1).remote().call.remote(0)
            )


def test_hook_may_be_named_and_may_use_the_cluster(start, tmp_path):
    source = "import raylite\ndef prepare():\n global VALUE; VALUE = raylite.get(raylite.put(7))"
    start()
    runtime_env = {"working_dir": write_tree(tmp_path, {"hooks.py": source})}
    assert run(value_of, "hooks", worker_process_setup_hook="hooks.prepare", **runtime_env) == 7


def test_slow_setup_is_reported_and_is_no_stall(start, slow, printed):
    start(num_cpus=1, stall_timeout=1)
    refs = [submit(int, **slow.env), submit(int, **slow.env), call.remote(int)]
    wait_until(lambda: "still being set up" in printed.err and "warming up" in printed.err)
    assert "waits for its runtime_env" in ray.explain(refs[0])
    slow.let_go()
    assert ray.get(refs, timeout=PATIENCE_S) == [0, 0, 0]
    assert "could not start" not in printed.err


def test_timeout_ends_the_setup_and_shows_its_output(start, slow):
    start()
    for seconds in (1, 4, 30):  # On a busy machine, the first may end before it has printed.
        with pytest.raises(RuntimeEnvSetupError, match="setup_timeout_seconds") as raised:
            run(int, config={"setup_timeout_seconds": seconds}, **slow.env)
        if has_output := "warming up" in str(raised.value):
            break
    assert has_output
    wait_until(lambda: has_exited(slow.pid()))


def test_work_that_waits_for_a_setup_can_be_ended(start, slow):
    start()
    ref, actor = submit(int, **slow.env), Caller.options(runtime_env=slow.env).remote()
    pid = slow.pid()
    ray.cancel(ref)
    ray.kill(actor)
    with pytest.raises(TaskCancelledError):
        ray.get(ref, timeout=PATIENCE_S)
    with pytest.raises(ActorDiedError):
        ray.get(actor.call.remote(int), timeout=PATIENCE_S)
    waiting = submit(int, **slow.env)
    assert run(int) == 0
    ray.shutdown()
    wait_until(lambda: has_exited(pid))
    del waiting


def test_setup_that_is_killed_fails_its_tasks(start, slow):
    start()
    ref = submit(int, **slow.env)
    psutil.Process(slow.pid()).parent().kill()
    with pytest.raises(RuntimeEnvSetupError, match="SIGKILL"):
        ray.get(ref, timeout=PATIENCE_S)
    wait_until(lambda: has_exited(slow.pid()))


def test_setup_begins_at_init_and_dies_with_its_daemon(start, slow):
    start(runtime_env=slow.env)
    pid = slow.pid()
    os.kill(psutil.Process(pid).parent().ppid(), signal.SIGKILL)
    wait_until(lambda: has_exited(pid) and not ray.is_initialized())


def test_failure_that_no_task_waits_for_is_reported(start, printed):
    start(runtime_env={"py_executable": "false"})
    wait_until(lambda: "could not be set up" in printed.err)


def test_cache_bound_spares_what_another_session_uses(start, start_script, root, tmp_path):
    for name in ("theirs", "ours"):
        write_tree(tmp_path / name, {"name": name})
    source = """
        import sys
        ray.init("local", _temp_dir=sys.argv[1], runtime_env={"working_dir": sys.argv[2]})
        read = ray.remote(lambda: open("name").read())
        print("first", ray.get(read.remote()))
        input()
        print("second", ray.get(read.remote()))
    """
    other = start_script(source, root, tmp_path / "theirs")
    other.wait_for("first")
    theirs = entries(root)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYLITE_ENV_CACHE_MIB", "0")
        start(_temp_dir=root)
    assert run(read_text, "name", working_dir=tmp_path / "ours") == "ours"
    other.resume()
    assert other.wait_for("second") == "theirs"
    other.finish()
    run(int, py_modules=[tmp_path / "ours"])
    assert theirs and set(theirs).isdisjoint(entries(root))


def test_large_upload_is_announced_and_made_once(start, tmp_path, printed):
    start(runtime_env={"working_dir": write_tree(tmp_path, {"data": bytes(33 << 20)})})
    os.utime(tmp_path / "data", (0, 0))
    assert run(os.path.getsize, "data", working_dir=tmp_path) == 33 << 20
    assert printed.err.count("(raylite) Sending 33") == 1


def test_refused_input_starts_nothing(start, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYLITE_PACKAGE_LIMIT_MIB", "1")
    project = write_tree(tmp_path, {"data/huge.bin": bytes(2 << 20)})
    with pytest.raises(RuntimeEnvSetupError, match=r"data/huge\.bin"):
        start(runtime_env={"working_dir": project})
    with pytest.raises(TypeError, match="worker_process_setup_hook"):
        start(runtime_env={"worker_process_setup_hook": threading.Lock().acquire})
    assert not ray.is_initialized()


def test_program_with_only_variables_loads_none_of_this(run_script):
    script = run_script(
        """
        import sys
        loaded = lambda: [name for name in sys.modules if "runtime_env" in name
                          and not name.startswith("raylite._protocol.")]
        ray.init("local", runtime_env={"env_vars": {"A": "b"}})
        print(ray.get(ray.remote(loaded).remote()), loaded())
        """
    )
    assert script.stdout == "[] []\n"
