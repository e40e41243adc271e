"""Files, packages and hooks, given to a job through `runtime_env`."""

import os
import shutil
import subprocess
import sys

import pytest

from api.engine import ray
from api.support import PATIENCE_S, Counter, call
from support.projects import (
    build_wheel,
    from_folder,
    list_tree,
    read_text,
    value_of,
    write_tree,
)

PROJECT = {
    "data/input.txt": "hello",
    "local_module.py": "VALUE = 'local'",
    ".gitignore": "*.log\n",
    ".rayignore": "/secrets/\n",
    "run.log": "",
    "secrets/key": "",
    "data/secrets/kept": "",
    "data/.gitignore": "raw\n",
    "data/raw": "",
    "raw": "",
    "weights.bin": "",
    ".git/HEAD": "",
    ".venv/pyvenv.cfg": "",
}


def run(function, *args, **runtime_env):
    target = call.options(runtime_env=runtime_env) if runtime_env else call
    return ray.get(target.remote(function, *args), timeout=2 * PATIENCE_S)


def note_hook():
    os.environ["HOOK_COUNT"] = str(int(os.environ.get("HOOK_COUNT", 0)) + 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write_tree(folder / "project", PROJECT)
    write_tree(folder, {"shapes/__init__.py": "VALUE = 'package'", "lone.py": "VALUE = 'file'"})
    write_tree(folder, {"rl_object/__init__.py": "VALUE = 'object'"})
    build_wheel(folder / "wheels", "rl_leaf")
    build_wheel(folder / "wheels", "rl_tool", "1.0", ["rl_leaf"])
    build_wheel(folder / "wheels", "rl_tool", "2.0")
    module = type(sys)("rl_object")
    module.__path__ = [str(folder / "rl_object")]
    ray.init(
        num_cpus=2,
        object_store_memory=256 * 2**20,
        include_dashboard=False,
        runtime_env={
            "working_dir": str(folder / "project"),
            "excludes": ["*.bin"],
            "py_modules": [str(folder / "shapes"), str(folder / "lone.py"), module],
            "env_vars": {"COLOUR": "red"},
            "worker_process_setup_hook": note_hook,
        },
    )
    for name in ("project", "shapes", "rl_object"):
        shutil.rmtree(folder / name)
    yield folder
    ray.shutdown()


pytestmark = pytest.mark.usefixtures("folder")


def test_tasks_and_actors_run_in_a_copy_of_the_working_dir():
    assert run(read_text, "data/input.txt") == "hello"
    assert ray.get(Counter.remote().call.remote(value_of, "local_module")) == "local"


def test_excluded_and_ignored_files_are_left_out():
    assert run(list_tree) == [
        ".gitignore",
        ".rayignore",
        "data/.gitignore",
        "data/input.txt",
        "data/secrets/kept",
        "local_module.py",
        "raw",
    ]


def test_py_modules_can_be_imported():
    values = run(lambda: [value_of(name) for name in ("shapes", "lone", "rl_object")])
    assert values == ["package", "file", "object"]


def test_subprocesses_can_import_them_too():
    command = [sys.executable, "-c", "import local_module, lone; print(lone.VALUE)"]
    assert run(lambda: subprocess.check_output(command, cwd="/")) == b"file\n"


def test_hook_runs_once_in_each_worker():
    assert [run(os.getenv, "HOOK_COUNT") for _ in range(3)] == ["1"] * 3


def test_variables_are_filled_in():
    variables = {"PATH": "/extra:${PATH}", "BARE": "$HOME", "GONE": "a${RL_UNSET}b$RL_UNSET"}
    found = run(lambda: [os.environ[name] for name in variables], env_vars=variables)
    assert found[0].startswith("/extra:") and os.environ["PATH"] in found[0]
    assert found[1:] == [os.environ["HOME"], "ab$RL_UNSET"]


def test_context_gives_an_environment_whose_uris_can_be_passed_on():
    given = run(lambda: ray.get_runtime_context().runtime_env)
    assert isinstance(given, ray.runtime_env.RuntimeEnv)
    assert given.env_vars()["COLOUR"] == "red"
    assert given.working_dir() == ray.get_runtime_context().runtime_env["working_dir"]
    assert run(list_tree, working_dir=given.py_modules()[0]) == ["shapes/__init__.py"]


def test_folder_that_every_node_has_is_used_in_place(folder):
    assert run(os.getcwd, working_dir=f"local://{folder}/wheels") == f"{folder}/wheels"


def test_packages_are_installed_and_inherited_unless_replaced(folder):
    def look():
        return value_of("rl_tool"), value_of("rl_leaf"), value_of("local_module")

    def parent():
        newer = from_folder(folder / "wheels", "rl_tool==2.0")
        program = subprocess.check_output(["rl_tool"])
        return program, look(), run(look, env_vars={"COLOUR": "blue"}), run(look, pip=newer)

    path = folder / "requirements.txt"
    path.write_text("\n".join(from_folder(folder / "wheels", "# A comment", "rl_tool<2")))
    first, second = ("1.0", "1.0", "local"), ("2.0", None, "local")
    assert run(parent, pip=str(path)) == (b"1.0\n", first, first, second)
    assert run(look) == (None, None, "local")


@pytest.mark.timeout(10 * PATIENCE_S)  # Ray tries several times, and is slow each time.
def test_failed_install_fails_tasks_and_actors_with_the_installers_output(folder):
    runtime_env = {"pip": from_folder(folder / "wheels", "rl_absent")}
    actor = Counter.options(runtime_env=runtime_env).remote()
    for ref in (call.options(runtime_env=runtime_env).remote(int), actor.add.remote()):
        with pytest.raises(ray.exceptions.RuntimeEnvSetupError, match="No matching distribution"):
            ray.get(ref, timeout=8 * PATIENCE_S)


def test_py_executable_is_a_command():
    assert run(lambda: sys.flags.bytes_warning, py_executable=f"{sys.executable} -b") == 1


def test_runtime_env_class_checks_and_completes_its_fields():
    RuntimeEnv, RuntimeEnvConfig = ray.runtime_env.RuntimeEnv, ray.runtime_env.RuntimeEnvConfig
    made = RuntimeEnv(pip=["a", "b", "a"], env_vars={}, config={"setup_timeout_seconds": 5})
    assert made.pip_config() == {"packages": ["a", "b"], "pip_check": False}
    assert made["config"] == RuntimeEnvConfig(setup_timeout_seconds=5, eager_install=True)
    assert made.has_pip() and not (made.has_uv() or made.has_working_dir() or "env_vars" in made)
    assert RuntimeEnv.deserialize(made.serialize()) == made
    assert type(made.to_dict()["config"]) is dict
    with pytest.raises(ValueError, match="uv"):
        RuntimeEnv(pip=["a"], uv=["b"])
    with pytest.raises(ValueError, match="setup_timeout_seconds"):
        RuntimeEnvConfig(setup_timeout_seconds=0)
    ref = call.options(runtime_env=RuntimeEnv(env_vars={"A": "b"})).remote(os.getenv, "A")
    assert ray.get(ref) == "b"
