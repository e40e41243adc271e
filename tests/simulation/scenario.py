"""One run: start a cluster and its drivers, inject faults, stop injecting, demand completion."""

import gc
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

from raylite._protocol import messages, requests
from simulation.node import NODE_TIMEOUT_S, Node
from simulation.processes import Driver, WorkerProcess
from simulation.programs import Program
from simulation.world import World
from support.specs import group_spec

_PATIENCE_S = 60
_MEMORIES = (
    "raylite._daemon.member.recent_deaths._REMEMBERED_NODES",
    "raylite._daemon.member.recent_deaths._REMEMBERED_DRIVERS",
    "raylite._daemon.member.bundles._REMEMBERED_REMOVALS",
    "raylite._daemon.head.groups._REMEMBERED_REMOVALS",
)


def simulate(seed, node_count=None, log=None):
    """Raise if a check fails. Otherwise return a digest of all that happened."""
    # The scheduler caches queues weakly, so the moment of a collection would change its choices.
    gc.disable()
    is_forgetful = seed % 3 == 1
    try:
        with remembering(1) if is_forgetful else ExitStack():
            return Scenario(seed, node_count, log, is_forgetful).run()
    finally:
        gc.enable()


def remembering(count):
    """Return a context in which nodes remember only this many past nodes and removed groups."""
    patches = ExitStack()
    for name in _MEMORIES:
        patches.enter_context(patch(name, count))
    return patches


class Scenario:
    def __init__(self, seed, node_count, log, is_forgetful):
        self.is_forgetful = is_forgetful
        self.world = world = World(seed, log)
        self.random = world.random
        self.ledger = world.ledger
        usual_count = self.random.choice((1, 2, 2, 3, 3, 3, 4, 4, 5, 8))
        self.ledger.node_count = node_count or usual_count
        self.ledger.is_destructive = world.chance(0.5)
        self.lineage_bytes = self.random.choice((2000, 1 << 30, 1 << 30))
        gentle = [self._drain, self._cut_briefly, self._pause_head, self._join, self._fill_disk]
        rough = [self._crash_worker, self._crash_node, self._cut_off, self._crash_head]
        rough += [self._crash_node, self._crash_worker, self._kill_driver]
        # Each run has only some kinds, so that one does not mask the effects of another.
        kinds = ([], gentle, gentle + rough, gentle + rough)[seed % 4]
        self.faults = self.random.sample(kinds, min(len(kinds), self.random.randint(1, 4)))

    def run(self):
        world, count = self.world, self.ledger.node_count
        for index in range(count):
            self._add_node("node" if index else "head")
        self._wait(lambda: [str(node) for node in world.running() if not node.has_joined])
        for number in range(self.random.randint(1, 2) + count // 20):
            self._add_driver(number)
        for number in range(12 * self.is_forgetful):
            world.later(world.delay(0.7), self._churn, number)
        for _ in range(self.random.randint(1, 6) + count // 20 if self.faults else 0):
            world.run_for(world.delay(self.random.choice((0.02, 0.3))))
            self.random.choice(self.faults)()
        self._wait(lambda: [f"{each} is busy" for each in self.ledger.drivers if each.is_busy])
        self._wait(lambda: [] if world.head.is_up and world.head.has_joined else ["no head"])
        Driver(world.head, lambda client: Program(client).run_janitor())
        self._wait(self.ledger.leftovers)
        if self.is_forgetful:
            self._wait(lambda: self.ledger.long_memories(2))
        return world.digest

    def _wait(self, find_problems):
        deadline = self.world.now + _PATIENCE_S
        while True:
            self.world.run_for(0.25)
            self._replace_nodes()
            if not (problems := find_problems()):
                return
            if self.world.now > deadline:
                self._note_records()
                raise AssertionError(f"it did not end: {problems}")

    def _note_records(self):
        for node in self.world.running():
            for record in node.objects.walk():
                task, attachment = record.task, record.attachment
                facts = {
                    "references": record.ref_count,
                    "ready": record.is_ready,
                    "kept": record.is_kept,
                }
                if task is not None:
                    facts.update(
                        task=task.state.name,
                        executing_node=task.executing_node and task.executing_node.key,
                    )
                if hasattr(attachment, "restart_count"):
                    facts.update(actor=attachment.state.name, restarts=attachment.restart_count)
                self.world.note(node, "still has", record.binary(), facts)

    def _add_node(self, role):
        resources = {"CPU": self.random.choice((2, 2, 3)), "GPU": 1, "disk": 1, "memory": 1000}
        resources.update(slot0=2, slot1=2)
        zone = self.random.choice("ab")
        return Node(self.world, role, resources, zone, self.lineage_bytes)

    def _add_driver(self, number):
        world = self.world
        node = self.random.choice([each for each in world.running() if each.role != "driver"])
        if world.chance(0.15):
            node = Node(world, "driver", {}, "", self.lineage_bytes)
            self._wait(lambda: [] if node.has_joined else [str(node)])
        steps, lingers = self.random.randint(10, 60), world.chance(0.5)
        Driver(node, lambda client: Program(client).run_driver(number, steps, lingers))

    def _replace_nodes(self):
        """Whatever could run on a node that has gone can run on its replacement."""
        for node in list(self.world.nodes.values()):
            if not (node.is_up or node.is_replaced) and node.role == "node":
                node.is_replaced = True
                Node(self.world, *node.settings)

    def _with_victim(self, fault):
        nodes = [node for node in self.world.running() if node.head is None and node.has_joined]
        if nodes:
            fault(max(self.random.choices(nodes, k=2), key=lambda node: len(node.objects)))

    # Faults that must cause no error.

    def _join(self):
        self._add_node("node")

    def _drain(self):
        def drain(node):
            head = self.world.head
            if head.is_up and node.key in head.bus.members and node.role == "node":
                self.ledger.drained.add(node.key)
                member = head.bus.members[node.key]
                outcome = partial(self.world.note, node, "drained:")
                head.later(0, head.agent.drain.request, member, False, outcome)

        self._with_victim(drain)

    def _churn(self, number):
        """A group and a node come and go, and so displace earlier ones from every memory."""
        head, group_id = self.world.head, b"churn %d" % number
        spec = group_spec([{"nowhere": 1}])
        for request in (messages.AddGroup(group_id, spec, ""), requests.RemoveGroup(group_id)):
            head.later(0, head.agent.head.ask, request)
        if number % 3 == 0:
            self._drain()

    def _cut_briefly(self):
        node = self.random.choice(self.world.running() or [self.world.head])
        if all(each.cut_until < self.world.now - 0.2 for each in (node, self.world.head)) and (
            node.head is None
            or all(n.cut_until < self.world.now - 0.2 for n in self.world.running())
        ):
            self._cut(node, self.random.uniform(0.05, NODE_TIMEOUT_S / 3))

    def _pause_head(self):
        head = self.world.head
        if head.paused_until < self.world.now - NODE_TIMEOUT_S:
            head.paused_until = self.world.now + self.random.uniform(0.1, 2 * NODE_TIMEOUT_S)
            self.world.note(head, "is paused until", head.paused_until)

    def _fill_disk(self):
        self.world.disk_full_until = self.world.now + self.random.uniform(0.1, 3 * NODE_TIMEOUT_S)
        self.world.note("the journal's disk is full until", self.world.disk_full_until)

    # Faults that may.

    def _crash_worker(self):
        clients = [client for node in self.world.running() for client in node.clients.values()]
        workers = [each for each in clients if isinstance(each, WorkerProcess)]
        busy = [each for each in workers if each.process.lease is not None] or workers
        for worker in self.random.sample(busy, min(len(busy), 2)):
            worker.node.later(0, worker.die, True)

    def _crash_node(self):
        def crash(node):
            node.crash()
            head = self.world.head
            if self.world.chance(0.7):
                head.later(self.world.delay(0.01), head.head.declare_dead, node.key, "it crashed")

        self._with_victim(crash)

    def _cut_off(self):
        self._with_victim(lambda node: self._cut(node, self.random.uniform(1, 2) * NODE_TIMEOUT_S))

    def _crash_head(self):
        head = self.world.head
        if head.is_up:
            head.crash()
            self.world.later(self.world.delay(0.3), Node, self.world, *head.settings)

    def _kill_driver(self):
        driver = self.random.choice(self.ledger.drivers)
        driver.node.later(0, driver.exit)

    def _cut(self, node, duration_s):
        node.cut_until = max(node.cut_until, self.world.now + duration_s)
        self.world.note(node, "is cut off until", node.cut_until)
