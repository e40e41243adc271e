"""docs/ray-compatibility.md is true of raylite, and names all of Ray's core.

Ray's names are read from its source: an installed Ray's, or the one in the folder $RAY_SOURCE.
"""

import json
import re
from pathlib import Path

import pytest

from raylite.compat._version import RAY_VERSION
from support import ray_source

PAGE = Path(__file__).parents[2] / "docs/ray-compatibility.md"
RAY = ray_source.find()
LOOK_UP = """
    import inspect, json, pkgutil, sys

    def look_up(name):
        try:
            value = pkgutil.resolve_name(f"ray.{name}")
        except (ImportError, AttributeError):
            parent, _, last = name.rpartition(".")
            if parent and look_up(parent) is not None:
                # An attribute that instances get is only declared in their class.
                if last in getattr(pkgutil.resolve_name(f"ray.{parent}"), "__annotations__", ()):
                    return ["**"]
            return None
        try:
            parameters = inspect.signature(value).parameters.values()
        except (TypeError, ValueError):
            return ["**"]
        return ["**" if str(each).startswith("*") else each.name for each in parameters]

    print(json.dumps({name: look_up(name) for name in sys.argv[1:]}))
"""


@pytest.fixture(scope="module")
def table():
    """Map each name to its verdict and note. In "`a`: `b`, `c`" the names are `a.b` and `a.c`."""
    rows = {}
    for line in PAGE.read_text("utf-8").split("\n## Names\n")[1].splitlines():
        if line.startswith("| `"):
            names, verdict, note = (cell.strip() for cell in line.split("|")[1:-1])
            assert verdict in ("Yes", "Partly", "No"), line
            parent, _, names = names.rpartition(": ")
            for name in re.findall(r"`(.+?)`", names):
                name = f"{parent.strip('`')}.{name}" if parent else name
                assert name not in rows, f"{name} has two rows."
                rows[name] = verdict, note
    return rows


@pytest.fixture
def look_up(run_unchanged):
    """Map names to their parameters under `raylite run`, or to None if they are missing."""
    return lambda names: json.loads(run_unchanged(LOOK_UP, *names).stdout)


def row_for(name, table):
    """A row speaks for the members of its name too, unless they have their own."""
    while name and name not in table:
        name = name.rpartition(".")[0]
    return table.get(name)


def test_the_verdicts_are_true_of_raylite(table, look_up):
    found = look_up(table)
    assert [name for name in table if (table[name][0] == "No") != (found[name] is None)] == []


@pytest.mark.skipif(RAY is None, reason="Ray is not installed, and RAY_SOURCE is not set")
def test_the_table_is_true_of_every_public_name_of_ray(table, look_up):
    assert ray_source.version(RAY).split(".")[:2] == RAY_VERSION.split(".")[:2]
    names = ray_source.public_names(RAY)
    assert {"get", "util.queue.Queue.put", "exceptions.RayError", "ObjectRef.future"} < set(names)
    mistakes = []
    for name, ours in look_up(names).items():
        verdict, note = row_for(name, table) or (None, "")
        if verdict is None:
            mistakes.append(f"{name} has no row.")
        elif verdict != "Partly" and (verdict == "No") != (ours is None):
            mistakes.append(f"{name} is {'missing' if ours is None else 'there'}, not {verdict}.")
        elif ours is not None and "**" not in ours:
            lacking = [each for each in names[name] or () if each not in ours]
            mistakes += [f"{name} lacks {each}." for each in lacking if f"`{each}`" not in note]
    assert mistakes == []
