"""Environment variables set through `runtime_env`."""

import os

import pytest

from api.engine import ray
from api.support import call
from support.projects import value_of, write_tree

pytestmark = pytest.mark.usefixtures("cluster")


def with_variables(target, **variables):
    return target.options(runtime_env={"env_vars": variables})


def test_variables_reach_their_task_and_no_other():
    for colour in ("red", "blue"):
        assert ray.get(with_variables(call, COLOUR=colour).remote(os.getenv, "COLOUR")) == colour
    assert ray.get([call.remote(os.getenv, "COLOUR") for _ in range(8)]) == [None] * 8
    assert "COLOUR" not in os.environ


def test_variables_reach_an_actor_from_its_constructor_on():
    @ray.remote(runtime_env={"env_vars": {"COLOUR": "red"}})
    class Painter:
        def __init__(self):
            self.initial = os.getenv("COLOUR")

        def colours(self):
            return self.initial, os.getenv("COLOUR")

    painter = Painter.remote()
    assert ray.get(painter.colours.remote()) == ("red", "red")


def test_child_tasks_inherit_and_override_variables():
    def read():
        return os.getenv("COLOUR"), os.getenv("SHAPE")

    def parent():
        overriding = call.options(runtime_env={"env_vars": {"SHAPE": "square"}})
        return ray.get([call.remote(read), overriding.remote(read)])

    ref = with_variables(call, COLOUR="red", SHAPE="round").remote(parent)
    assert ray.get(ref) == [("red", "round"), ("red", "square")]


def test_context_reports_the_variables():
    ref = with_variables(call, COLOUR="red").remote(
        lambda: ray.get_runtime_context().runtime_env["env_vars"]
    )
    assert ray.get(ref) == {"COLOUR": "red"}


def test_pythonpath_adds_folders_to_import_from(tmp_path):
    write_tree(tmp_path, {"on_the_path.py": "VALUE = 1"})
    task = with_variables(call, PYTHONPATH=f"{tmp_path}:${{PYTHONPATH}}")
    assert ray.get(task.remote(value_of, "on_the_path")) == 1
