"""What a cluster keeps, and what an event costs, follow neither its past nor its tables' sizes."""

import sys

import pytest

from raylite._core.serialization.encoder import encode_plain
from raylite._protocol import messages, requests
from simulation.node import Node
from simulation.processes import Driver
from simulation.scenario import remembering
from simulation.world import World
from support.specs import group_spec


class Site:
    def __init__(self):
        self.world = World(0)
        self.world.latency_s, self.world.stall_chance = 0.0002, 0
        self.head, self.member = self.join("head"), self.join("node")

    def join(self, role):
        node = Node(self.world, role, {"CPU": 1, "memory": 1000}, "a", 1 << 20)
        while not node.has_joined:
            self.world.run_for(0.05)
        self.world.run_for(0.1)
        return node

    def visit(self, role):
        """A node joins and runs a job, and then crashes."""
        node = self.join(role)
        Driver(node, lambda client: (delay_s for delay_s in [0.01]))
        self.world.run_for(0.1)
        node.crash()
        self.head.later(0, self.head.head.declare_dead, node.key, "it crashed")
        self.world.run_for(0.2)

    def ask(self, *asked):
        for request in asked:
            self.member.later(0, self.member.agent.head.ask, request)
        self.world.run_for(0.2)


def test_past_nodes_add_nothing_to_tables_or_joins(monkeypatch):
    def measure():
        for role in ("node", "driver") * 10:
            site.visit(role)
        members = [len(node.bus.members) for node in site.world.running()]
        return members, len(site.world.disk), len(site.head.head.roster.rows), welcomes[-1]

    def send(world, source, key, batch, send=World.send):
        welcomes.extend(len(encode_plain(each)) for each in batch if each[0] == "Registered")
        send(world, source, key, batch)

    welcomes = []
    monkeypatch.setattr(World, "send", send)
    with remembering(3):
        site = Site()
        early, late = measure(), measure()
    assert early == late and late[0] == [8, 8]


def test_a_restarted_head_keeps_the_latest_deaths():
    site = Site()
    for _ in range(6):
        site.visit("node")
    keys = list(site.world.nodes)
    site.head.crash()
    with remembering(3):
        site.join("head")
        site.world.run_for(1)
    stored = {int(key) for table, key in site.world.disk if table == "nodes"}
    assert stored == {site.world.head.key, site.member.key, site.head.key, *keys[-2:]}


def group(number, job_id="lasting"):
    spec = group_spec([{"memory": 1}], name=f"group {number}")
    return messages.AddGroup(b"%d" % number, spec, job_id)


def name(number):
    return messages.ClaimName(b"\3\0\0\0%012d" % number, ("", str(number)), b"")


def count_lines(event):
    """Count the lines that the head's tables run, which unlike time is the same on every run."""
    count = 0

    def trace(frame, kind, _):
        nonlocal count
        count += kind == "line"
        return trace if "/_daemon/head/" in frame.f_code.co_filename else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        event()
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize(
    "add_row", [group, name, lambda number: requests.KvPut(b"", b"old %d" % number, b"", True)]
)
def test_events_at_the_head_do_not_look_at_other_rows(add_row):
    def events():
        site.ask(messages.AddJob("brief"), group(-1, "brief"), requests.FindGroup("", "none"))
        site.ask(requests.KvPut(b"", b"new", b"", True), requests.KvDelete(b"", b"ne", True))
        site.ask(requests.KvList(b"", b"a"), messages.RemoveJob("brief"))
        site.visit("node")

    site = Site()
    with_none = count_lines(events)
    site.ask(*map(add_row, range(900)))
    while site.head.head.groups.has_unplaced():
        site.world.run_for(1)
    assert count_lines(events) < with_none + 900
