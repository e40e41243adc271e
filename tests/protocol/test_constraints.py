"""Strategies, selectors and the older placement group options become plain constraints."""

import pickle
import re
import subprocess
import sys

import pytest

from raylite._client.constraints import check_fits_group, constraint
from raylite._client.options import check_actor_options, check_task_options
from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain
from raylite._protocol.constraints import matches
from raylite.util.placement_group import PlacementGroup, _handle, placement_group
from raylite.util.scheduling_strategies import DoesNotExist, Exists, In, NotIn
from raylite.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode
from raylite.util.scheduling_strategies import NodeLabelSchedulingStrategy as ByLabel
from raylite.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup

ID = bytes(range(16))
GROUP = _handle(ID, [{"CPU": 1.0}, {"CPU": 0.3, "GPU": 1.0}])
NODE = "ab" * 28
THAT_NODE = (("ray.io/node-id", False, (NODE,)),)
OPT_OUT = (None, (), None)


def using(strategy, **options):
    return {"scheduling_strategy": strategy, **options}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        (using(None, label_selector={}, placement_group="default"), None),
        (using("DEFAULT"), OPT_OUT),
        (using(InGroup(None)), OPT_OUT),
        ({"placement_group": None}, OPT_OUT),
        ({"placement_group": PlacementGroup.empty()}, OPT_OUT),
        ({"placement_group_capture_child_tasks": False}, OPT_OUT),
        (using("SPREAD", placement_group=None), (None, (), "spread")),
        (using(InGroup(GROUP)), ((ID, -1, False), (), None)),
        (using(InGroup(GROUP, 1, True)), ((ID, 1, True), (), None)),
        ({"placement_group": GROUP, "placement_group_bundle_index": 0}, ((ID, 0, False), (), None)),
        (using(OnNode(NODE.upper(), soft=False)), (None, THAT_NODE, None)),
        (using(OnNode(NODE, soft=True)), (None, (), THAT_NODE)),
        (
            using(ByLabel({"b": NotIn("y", "x"), "a": Exists()}, soft={"c": DoesNotExist()})),
            (None, (("a", False, None), ("b", True, ("x", "y"))), (("c", True, None),)),
        ),
        (
            using(ByLabel({"a": Exists()}), label_selector={"a": "!in(y, x)"}),
            (None, (("a", False, None), ("a", True, ("x", "y"))), None),
        ),
    ],
)
def test_constraint(options, expected):
    check_task_options(options)
    check_actor_options(options)
    assert constraint(options) == expected == decode_plain(encode_plain(constraint(options)))


@pytest.mark.parametrize(
    ("wanted", "accepted"),
    [
        ("a", ["a"]),
        ("", [""]),
        ("!a", ["b", "", None]),
        ("in(a,b)", ["a", "b"]),
        ("!in(a, b)", ["", None]),
        (In("b"), ["b"]),
        (NotIn("b"), ["a", "", None]),
        (Exists(), ["a", "b", ""]),
        (DoesNotExist(), [None]),
    ],
)
def test_matching(wanted, accepted):
    terms = {"example.com/k": wanted}
    options = {"label_selector": terms} if isinstance(wanted, str) else using(ByLabel(terms))
    selector = constraint(options)[1]
    for value in ("a", "b", "", None):
        labels = {} if value is None else {"example.com/k": value}
        assert matches(selector, labels) == (value in accepted)


def test_every_term_must_hold():
    selector = constraint({"label_selector": {"a": "1", "b": "2"}})[1]
    assert matches(selector, {"a": "1", "b": "2", "c": "3"}) and matches((), {})
    assert not matches(selector, {"a": "1", "b": "1"})


def test_strategies_are_values():
    strategies = [
        InGroup(GROUP),
        InGroup(GROUP, 0),
        InGroup(_handle(bytes(16))),
        OnNode(NODE, True),
        OnNode(NODE, False),
        ByLabel({"a": In("x")}),
        ByLabel({"a": NotIn("x")}),
        ByLabel({}, soft={"a": In("x")}),
    ]
    copies = pickle.loads(pickle.dumps(strategies))
    assert copies == strategies and len({*copies, *strategies}) == len(strategies)


@pytest.mark.parametrize(
    ("index", "resources", "text"),
    [
        (-1, {}, None),
        (-1, {"CPU": 0.1 + 0.2, "GPU": 1.0}, None),
        (0, {"CPU": 1.0}, None),
        (1, {"CPU": 1.0}, "bundle 1"),
        (-1, {"CPU": 1.0, "GPU": 1.0}, "any bundles"),
        (-1, {"CPU": 1.0001}, "any bundles"),
        (2, {}, "0 to 1"),
        (-2, {}, "0 to 1"),
    ],
)
def test_fitting_a_group(index, resources, text):
    check_fits_group({}, resources)
    if text is None:
        check_fits_group(using(InGroup(GROUP, index)), resources)
    else:
        with pytest.raises(ValueError, match=text):
            check_fits_group(using(InGroup(GROUP, index)), resources)


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda: constraint(using("SPREAD", placement_group=GROUP)), ValueError, "combined"),
        (lambda: constraint({"placement_group_bundle_index": 0}), ValueError, "needs a"),
        (lambda: constraint({"placement_group_capture_child_tasks": True}), ValueError, "needs a"),
        (lambda: constraint(using(InGroup(None, 0))), ValueError, "needs a"),
        (lambda: InGroup("name"), TypeError, "'name'"),
        (lambda: InGroup(GROUP, 0.0), TypeError, "0.0"),
        (lambda: OnNode("abcd", False), ValueError, "'abcd'"),
        (lambda: OnNode("a" * 27 + "zz" + "a" * 27, False), ValueError, "hexadecimal"),
        (lambda: OnNode(NODE, False, _spill_on_unavailable=True), ValueError, "soft=True"),
        (lambda: OnNode(NODE, False, _fail_on_unavailable=True), ValueError, "does not support"),
        (lambda: ByLabel({}), ValueError, "empty"),
        (lambda: ByLabel({"a": "b"}), ValueError, "In('a')"),
        (lambda: In(), ValueError, "one or more"),
        (lambda: NotIn(["a"]), ValueError, "['a']"),
        (lambda: placement_group([{"CPU": -1}]), ValueError, "-1"),
        (lambda: placement_group([{"CPU": 1, "bundle": 1}]), ValueError, "reserved"),
        (
            lambda: placement_group([{"CPU": 1}], topology_strategy={"a": "b"}),
            ValueError,
            "support",
        ),
    ],
)
def test_mistakes(mistake, error, text):
    with pytest.raises(error, match=re.escape(text)):
        mistake()


def test_cluster_modules_are_imported_on_demand():
    source = """if True:
        import sys, raylite, raylite._client.constraints
        names = "cluster_utils", "experimental", "global_state", "util"
        assert not {"numpy", *(f"raylite.{name}" for name in names)} & set(sys.modules)
        assert all(getattr(raylite, name) is sys.modules[f"raylite.{name}"] for name in names)
        assert callable(raylite.util.placement_group) and not hasattr(raylite, "absent")
    """
    subprocess.run([sys.executable, "-c", source], check=True)
