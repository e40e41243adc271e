"""The README and docs/ stay true: their examples run, and the reference names every option."""

import re
import runpy
import textwrap
from pathlib import Path

import pytest

from raylite._client import init_options, options
from raylite._core.wire.messages import kinds_of
from raylite._protocol.messages import NodeMessage

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PYTHON_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def examples():
    for page in PAGES:
        for number, source in enumerate(PYTHON_BLOCK.findall(page.read_text("utf-8")), 1):
            yield pytest.param(textwrap.dedent(source), id=f"{page.name}-{number}")


@pytest.mark.parametrize("source", list(examples()))
def test_example_runs(source, start_python, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(source, "utf-8")
    start_python(script).finish()


def test_the_chart_shows_the_published_figures():
    drawn = runpy.run_path(str(ROOT / "benchmarks/chart.py"))["draw"]()
    assert drawn == (ROOT / "docs/speed.svg").read_text("utf-8"), "Run benchmarks/chart.py."


@pytest.mark.parametrize(
    ("heading", "rules"),
    [
        ("`init`", init_options._RULES),
        ("tasks and actors", options._TASK_RULES | options._ACTOR_RULES),
        ("methods", options._METHOD_RULES),
    ],
    ids=["init", "remote", "method"],
)
def test_reference_names_every_option(heading, rules):
    page = (ROOT / "docs/api.md").read_text("utf-8")
    section = page.split(f"\n## Options of {heading}\n")[1].split("\n## ")[0]
    assert [name for name in rules if f"`{name}`" not in section] == []


def architecture_table(heading):
    """Return the cells of each row of the table whose first column has this heading."""
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    rows = page.split(f"\n| {heading} |")[1].split("\n\n")[0].splitlines()[2:]
    return [row.split("|")[1:-1] for row in rows]


def test_the_architecture_lists_every_message_between_nodes():
    listed = [name for *_, cell in architecture_table("Topic") for name in re.findall(r"\w+", cell)]
    assert sorted(listed) == sorted(kinds_of(NodeMessage))


@pytest.mark.parametrize(("heading", "source"), [("Task", "tasks.pyx"), ("Actor", "actors.pyx")])
def test_the_architecture_shows_the_transitions_that_the_code_allows(heading, source):
    code = (ROOT / "pyx/scheduler" / source).read_text("utf-8")
    allowed = re.findall(r"^ALLOWED\[<int>(\w+)\] = (.*)", code, re.MULTILINE)
    shown = [(first.strip(" `"), last) for first, _, last in architecture_table(heading)]
    assert [(state, re.findall("[A-Z]+", targets)) for state, targets in shown] == [
        (state, re.findall("[A-Z]+", targets)) for state, targets in allowed
    ]
