"""The controller's decisions, with no processes: updates, room, drains and autoscaling."""

import pytest

from raylite.serve._autoscaling import Autoscaler
from raylite.serve._plan import RUNNING, STARTING, Abandon, Node, Promote, Start, Stop, plan
from raylite.serve._state import App, Replica, Settings, Trouble, Version
from raylite.serve.config import AutoscalingConfig

NOW = 1000.0
ROOMY, FULL = {"a": Node({"CPU": 9})}, {"a": Node({})}


def version(code, count=1, **resources):
    settings = Settings(num_replicas=count, resources=resources or {"CPU": 1})
    return Version(code, code, "model", "/", {"model": settings}, 0)


def add(app, version, count=1, state=RUNNING, node_id="a", **fields):
    for _ in range(count):
        name, settings = str(len(app.replicas)), version.deployments["model"]
        fields = {"heard_at": NOW, "changed_at": NOW, "node_id": node_id, **fields}
        app.replicas[name] = Replica(name, "model", version.code, "", settings, state, **fields)
    return app.replicas[name]


def updating(old, new):
    app = App("app", current=old, candidate=new)
    add(app, old, old.deployments["model"].num_replicas)
    return app


def test_old_replicas_stay_until_new_ones_run_and_only_a_fifth_are_extra():
    app = updating(version("old", 10), new := version("new", 10))
    for _ in range(2):
        assert plan(app, ROOMY, NOW) == [Start(new, "model")]
        last = add(app, new, state=STARTING, is_on_trial=True)
    assert plan(app, ROOMY, NOW) == []
    last.state = RUNNING
    assert [type(action) for action in plan(app, ROOMY, NOW)] == [Promote]
    app.current, app.candidate = new, None
    (stop,) = plan(app, ROOMY, NOW)
    assert isinstance(stop, Stop) and stop.replica.code == "old"


def test_an_old_replica_is_evicted_only_if_that_makes_room():
    app = updating(version("old"), version("new"))
    assert plan(app, FULL, NOW) == [Stop(app.replicas["0"], is_eviction=True)]
    for impossible in (version("new", GPU=1), version("new", CPU=2)):
        app.candidate = impossible
        assert plan(app, FULL, NOW) == [Start(impossible, "model")]


def test_a_candidate_is_abandoned_after_three_failures_or_if_evicting_was_in_vain():
    app = updating(version("old"), new := version("new"))
    app.troubles["new", "model"] = Trouble("why", 2, NOW)
    assert plan(app, ROOMY, NOW) == [Start(new, "model")]
    app.troubles["new", "model"] = Trouble("why", 3, NOW)
    assert plan(app, ROOMY, NOW) == [Abandon("model", "why")]
    app.troubles.clear()
    add(app, new, state=STARTING, node_id=None, is_on_trial=True)
    app.evicted_at = NOW - 301
    assert "No node took" in plan(app, FULL, NOW)[0].reason


def test_the_current_version_is_repaired_while_a_candidate_waits():
    app = App("app", current=(old := version("old")), candidate=(new := version("new", GPU=1)))
    add(app, new, state=STARTING, node_id=None, is_on_trial=True)
    assert plan(app, ROOMY, NOW) == [Start(old, "model")]


def test_starts_that_keep_failing_are_spaced_out():
    app = App("app", current=(only := version("only")))
    app.troubles["only", "model"] = Trouble("why", 50, NOW)
    assert plan(app, ROOMY, NOW + 29) == []
    assert plan(app, ROOMY, NOW + 30) == [Start(only, "model")]


@pytest.mark.parametrize("count", [1, 2])
def test_a_drain_with_no_room_elsewhere_keeps_only_a_last_replica(count):
    app = App("app", current=(only := version("only", count)))
    nodes = {"a": Node({}), "leaving": Node({}, is_draining=True)}
    leaving = add(app, only, node_id="leaving")
    if count == 2:
        add(app, only)
    assert plan(app, nodes, NOW) == [Start(only, "model")]
    add(app, only, state=STARTING, node_id=None)
    assert plan(app, nodes, NOW + 1) == []
    assert plan(app, nodes, NOW + 10) == [Stop(leaving)] * (count - 1)


def follow(loads, count, **options):
    """Return the count after each second of these loads."""
    config = AutoscalingConfig(min_replicas=0, max_replicas=8, look_back_period_s=0.5, **options)
    scaler = Autoscaler()
    return [count := scaler.decide(config, count, load, now) for now, load in enumerate(loads)]


def test_autoscaling_waits_out_its_delays_except_from_zero():
    delays = {"upscale_delay_s": 2, "downscale_delay_s": 1, "downscale_to_zero_delay_s": 2}
    assert follow([0, 1, 9, 1, 9, 9, 9], 0, **delays) == [0, 1, 1, 1, 1, 1, 5]
    assert follow([0] * 5, 5, **delays) == [5, 1, 1, 1, 0]
    assert follow([0.001] * 5, 1, **delays) == [1] * 5


def test_autoscaling_keeps_its_bounds_and_factors():
    assert follow([100], 1, upscale_delay_s=0) == [8]
    assert follow([16] * 4, 2, upscale_delay_s=0, upscaling_factor=0.5) == [5, 7, 8, 8]
    assert follow([2] * 3, 3, downscale_delay_s=0, downscaling_factor=0.1) == [2, 1, 1]
