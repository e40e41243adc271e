"""What one node remembers: bounded history, holders, problems, and the timeline."""

import asyncio
import json
import os
import time
from itertools import pairwise

import numpy
import pytest

import raylite as ray
from raylite.util import state
from support import wait_until


@ray.remote
def nothing():
    pass


@ray.remote(max_retries=0)
def fail(text):
    raise ValueError(text)


def counts(name):
    return state.summarize_tasks()["cluster"]["summary"][name]["state_counts"]


def problems(kind):
    return state.list_problems(filters=[("kind", "=", kind)])


def test_the_history_is_bounded_but_keeps_failures_and_counts_all(start, monkeypatch):
    monkeypatch.setenv("RAYLITE_TASK_HISTORY", "300")
    start()
    ray.wait([fail.remote("start" + "." * 100_000 + "end")])
    refs = [nothing.remote() for _ in range(1000)]
    ray.get(refs)
    rows = state.list_tasks(limit=5000, detail=True)
    assert [row.name for row in rows] == ["nothing"] * 300 + ["fail"]
    assert {row.task_id for row in rows[:-1]} < {ref.hex() for ref in refs}
    assert "ValueError: start" in rows[-1].error_message
    assert len(rows[-1].error_message) < 10_000
    assert counts("nothing") == {"FINISHED": 1000}
    assert state.list_tasks(search="VALUEerror") == [
        state.list_tasks(filters=[("state", "!=", "FINISHED")])[0]
    ]
    assert state.list_tasks(search=rows[5].task_id.upper()) == [rows[5]]
    assert len(state.list_tasks(limit=7, search="othin")) == 7

    ray.get([nothing.options(name=f"name{i}").remote() for i in range(1100)])
    assert len(state.summarize_tasks()["cluster"]["summary"]) == 1001
    assert counts("(other names)") == {"FINISHED": 102}
    assert state.list_tasks(filters=[("name", "=", "name1099")])
    (stats,) = state.list_node_stats()
    assert (stats.tasks_finished, stats.tasks_failed, stats.tasks_pending) == (2100, 1, 0)
    assert 0 < stats.cpu_busy_seconds <= stats.cpu_total_seconds
    del refs


def test_waiting_tasks_say_why_and_a_stall_is_active_until_it_ends(start, gate):
    start(num_cpus=1)
    child = ray.remote(lambda: gate.hold()).options(name="child")
    parent = ray.remote(lambda: ray.get(child.remote())).options(name="parent").remote()
    gate.wait_for_arrivals()
    misfit = nothing.options(num_gpus=3).remote()
    wait_until(lambda: counts("parent") == {"RUNNING_IN_RAY_GET": 1})
    rows = {row.name: row for row in state.list_tasks(detail=True)}
    assert rows["child"].parent_task_id == parent.hex()
    assert "blocked on the result of child()" in rows["parent"].waiting_for
    assert "GPU" in rows["nothing"].waiting_for
    assert counts("nothing") == {"PENDING_NODE_ASSIGNMENT": 1}
    (stall,) = wait_until(lambda: problems("stall"))
    assert stall.is_active and "GPU" in stall.message

    ray.cancel(misfit)
    ray.cancel(parent)
    wait_until(lambda: len(state.list_tasks(filters=[("error_type", "=", "TASK_CANCELLED")])) == 3)
    wait_until(lambda: not problems("stall")[0].is_active)
    assert problems("failure") == []
    del parent, misfit


def test_deaths_and_idle_actors_are_problems_with_causes(start, gate):
    @ray.remote(max_restarts=1)
    class Door:
        def slam(self):
            os._exit(3)

        def stick(self):
            gate.arrivals.add()
            os.close(os.open(f"{gate.opened}-pipe", os.O_RDONLY))

    start()
    os.mkfifo(f"{gate.opened}-pipe")
    door = Door.remote()
    ray.wait([door.slam.remote()])
    calls = [door.stick.remote(), door.slam.remote()]
    gate.wait_for_arrivals()
    (row,) = state.list_actors(detail=True)
    assert (row.state, row.num_restarts, row.pending_calls) == ("ALIVE", 1, 1)
    assert "Door.stick() of the actor" in row.waiting_for
    (death,) = problems("death")
    assert "code 3" in death.message and death.actor_id == row.actor_id
    assert state.get_worker(death.worker_id).exit_type == "SYSTEM_ERROR"
    (stall,) = wait_until(lambda: problems("stall"))
    assert "using no CPU, and 1 call waits behind it" in stall.message
    assert state.list_problems()[0].kind == "stall"

    os.close(os.open(f"{gate.opened}-pipe", os.O_WRONLY))
    ray.wait(calls, num_returns=2)
    dead = state.get_actor(row.actor_id)
    assert (dead.state, dead.pid) == ("DEAD", row.pid)
    assert "no restarts left" in dead.death_cause["error_message"]
    del door, calls


def test_an_actor_that_exits_on_purpose_is_no_problem(start):
    @ray.remote
    class Quitter:
        def leave(self):
            ray.actor.exit_actor()

    start()
    ray.wait([Quitter.remote().leave.remote()])
    assert counts("Quitter.leave") == {"FINISHED": 1}
    assert state.list_tasks()[0].end_time_ms is not None
    assert state.list_problems() == []


def test_objects_name_their_holders(start):
    @ray.remote
    class Shelf:
        def keep(self, array):
            self.array = array
            return os.getpid()

    start(object_store_memory=100 << 20)
    shelf = Shelf.remote()
    viewed = ray.put(numpy.ones(3 << 20, "u1"))
    pid, viewed_id = ray.get(shelf.keep.remote(viewed)), viewed.hex()
    outer = ray.put([ray.put(bytes(2 << 20))])
    made = ray.remote(lambda: bytes(1 << 20)).options(name="maker").remote()
    ray.wait([made])
    del viewed
    first, second, third, fourth = state.list_objects()
    assert (first.object_id, first.reference_type) == (viewed_id, "PINNED_IN_MEMORY")
    assert first.holders == [f"pid {pid} (actor Shelf), through an array"]
    assert second.holders == ["a pending task or another object"]
    assert (third.made_by, third.location, third.pid) == ("maker", "memory", os.getpid())
    assert (fourth.object_id, fourth.location) == (outer.hex(), "inline")
    assert state.list_objects(limit=1, filters=[("pid", "=", os.getpid())]) == [third]
    assert state.summarize_objects()["cluster"]["summary"]["put"]["total_objects"] == 3

    flood = [ray.put(bytes(40 << 20)) for _ in range(4)]
    assert state.list_objects(filters=[("location", "=", "disk")])
    assert "spilled" in problems("memory")[0].message
    del shelf, outer, made, flood


def test_the_timeline_nests_spans_and_gives_overlapping_calls_lanes(start, tmp_path):
    @ray.remote
    class Hub:
        async def meet(self):
            self.count = getattr(self, "count", 0) + 1
            with ray.profile("waiting", {"place": self.count}):
                while self.count < 3:
                    await asyncio.sleep(0.001)

    start()
    before_us = time.time() * 1e6
    with ray.profile("whole"):
        hub = Hub.remote()
        ray.get([hub.meet.remote() for _ in range(3)])
        ray.wait([fail.remote("no")])
    ray.timeline(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())
    slices = [each for each in events if each["ph"] == "X"]
    assert all(before_us - 1e5 < each["ts"] < time.time() * 1e6 + 1e5 for each in slices)
    calls = {each["args"]["task_id"]: each for each in slices if each["name"] == "Hub.meet"}
    spans = [each for each in slices if each["name"] == "waiting"]
    assert len({call["tid"] for call in calls.values()}) == 3
    assert sorted(span["args"]["place"] for span in spans) == ["1", "2", "3"]
    for span in spans:
        call = calls[span["args"]["task_id"]]
        assert span["tid"] == call["tid"]
        assert call["ts"] <= span["ts"] <= span["ts"] + span["dur"] <= call["ts"] + call["dur"]
    tasks = sorted((e["tid"], e["ts"], e["dur"]) for e in slices if e["cat"] == "task")
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in pairwise(tasks))
    titles = {each["tid"]: each["args"]["name"] for each in events if each["ph"] == "M"}
    by_name = {each["name"]: each for each in slices}
    assert titles[by_name["whole"]["tid"]] == f"driver (pid {os.getpid()})"
    assert by_name["fail"]["args"]["state"] == "FAILED"
    assert sum(each.get("cat") == "task" for each in ray.timeline(limit=2)) == 2
    del hub


def test_mistakes_are_named_and_no_session_is_started(start, monkeypatch):
    with pytest.raises(ConnectionError, match="No raylite node"):
        state.list_tasks()
    with ray.profile("before init"):
        assert not ray.is_initialized()
    for arguments, text in [
        ({"filters": [("stat", "=", "FAILED")]}, "Did you mean 'state'"),
        ({"filters": ("state", "=", "FAILED")}, "A filter is a column"),
        ({"filters": [("state", "<", 1)]}, "'=' or '!='"),
        ({"limit": 0}, "from 1 to"),
    ]:
        with pytest.raises(ValueError, match=text):
            state.list_tasks(**arguments)
    monkeypatch.setenv("RAYLITE_TASK_HISTORY", "many")
    with pytest.raises(ValueError, match="RAYLITE_TASK_HISTORY='many'"):
        start()
