"""`import ray` means raylite in a program that asks for it, all that it starts, and no other."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import raylite
from raylite.cluster_utils import Cluster

LIBRARY = """
def version():
    import ray
    return ray.__version__
"""


@pytest.fixture(autouse=True)
def library(write):
    write(LIBRARY, "library.py")


def test_in_tasks_actors_and_subprocesses(run_unchanged):
    run_unchanged("""
        import multiprocessing, subprocess, sys
        import ray
        from library import version

        def in_subprocess():
            command = [sys.executable, "-c", "import ray.util; print(ray.__version__, end='')"]
            return subprocess.check_output(command, text=True, cwd="/")

        @ray.remote
        class Actor:
            def ask(self):
                return version(), ray.get(ray.remote(version).remote())

        if __name__ == "__main__":
            ray.init(num_cpus=1)
            own_path = {"env_vars": {"PYTHONPATH": sys.argv[1]}}
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seen = [pool.apply(version), in_subprocess(), *ray.get(Actor.remote().ask.remote())]
            seen.append(ray.get(ray.remote(in_subprocess).options(runtime_env=own_path).remote()))
            assert seen == ["2.61.0"] * 5, seen
    """, os.environ["PYTHONPATH"])  # fmt: skip


def test_on_nodes_that_were_running_already_and_for_this_job_alone(
    run_unchanged, start_python, write, other_ray
):
    cluster = Cluster(initialize_head=True)
    try:
        cluster.add_node(resources={"far": 1})
        program = write(f"""
            import sys
            import raylite
            from library import version

            # As on a machine where raylite is installed elsewhere, and Ray first in the path.
            sys.path[:] = [{str(other_ray)!r}] + [p for p in sys.path if "/compat/_path" not in p]

            @raylite.remote(resources={{"far": 1}}, max_restarts=1, lifetime="detached")
            class Actor:
                def ask(self):
                    return version()

            raylite.init(address={cluster.address!r})
            task = raylite.remote(version).options(resources={{"far": 1}})
            print(raylite.get(task.remote()))
            actor = Actor.remote()
            print(raylite.get(actor.ask.remote()))
            raylite.kill(actor, no_restart=False)
            print(raylite.get(actor.ask.options(max_task_retries=-1).remote()))
            raylite.kill(actor)
        """)
        assert run_unchanged(program.read_text()).stdout.split() == ["2.61.0"] * 3
        assert start_python(program).finish().stdout.split() == ["other"] * 3
    finally:
        cluster.shutdown()


def test_install_reaches_workers_and_functions_that_were_in_use(run_script):
    run_script("""
        import os, sys
        from library import version

        @ray.remote
        def look(imports):
            return os.getpid(), version() if imports else "raylite.compat" in sys.modules

        ray.init(num_cpus=1)
        pid, has_loaded_compat = ray.get(look.remote(False))
        other = look.options(name="other")  # This keeps the function loaded in the worker.
        ray.get(other.remote(False))
        assert not has_loaded_compat and "raylite.compat" not in sys.modules
        assert not ray.compat.is_installed()
        ray.compat.install()
        state = list(sys.meta_path), list(sys.path), dict(os.environ)
        ray.compat.install()
        assert state == (sys.meta_path, sys.path, os.environ) and ray.compat.is_installed()
        assert ray.get(look.remote(True)) == (pid, "2.61.0")
    """)


def test_install_comes_too_late_once_ray_is_imported(start_python, other_ray):
    script = start_python("-c", "import ray, raylite; raylite.compat.install()").finish(1)
    assert f"`ray` was imported already, from {other_ray}/ray/__init__.py. Call" in script.stderr


def test_a_python_without_raylite_says_what_to_do(tmp_path):
    folder = Path(raylite.__file__).parent / "compat/_path"
    command = [sys.executable, "-S", "-c", "import ray"]
    result = subprocess.run(
        command, env={"PYTHONPATH": str(folder)}, cwd=tmp_path, capture_output=True, text=True
    )
    assert f"Install raylite there. Or, to use Ray itself, take {folder} out" in result.stderr
