"""CPU time for each event, in one daemon with many workers and in a cluster of many nodes.

The scheduler, the cluster code, the agent and the head are the real ones, with the simulation's
fakes around them. Nodes take turns in one thread, and only the turns of the head and of one member
are timed, with the encoding and decoding of their messages. Each turn has one event, which is the
worst case: a daemon that falls behind handles many in a turn. It prints the tables of
docs/limits.md.
"""

import argparse
import gc
import socket
import statistics
import struct
import sys
import time
from collections import deque
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from raylite._core.cluster.cluster import HEAD_KEY
from raylite._core.scheduler.records import Kind, Process
from raylite._core.scheduler.scheduler import TICK_S
from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain
from raylite._daemon.head.head import Head
from raylite._daemon.head.journal import Journal
from raylite._daemon.member.agent import Agent
from raylite._daemon.net.network import Network
from raylite._protocol.messages import DeclareDetached
from simulation.node import FakeEffects
from support.specs import description, job_settings, node_facts

SAMPLES = 7
CPUS = 4  # Of each node in a cluster.
HEAD, MEMBER = 2, 3  # Their keys.
TICKS_PER_S = round(1 / TICK_S)
BUSY = "A second in which every view changes at every tick"
RESULT = encode_plain(None)
TASK = {
    "kind": "function",
    "name": "task",
    "result_count": 1,
    "max_retries": 3,
    "max_calls": 0,
    "env_vars": {},
    "refs": [],
    "resources": {"CPU": 1},
    "constraint": None,
}
SPREAD = None, (), "spread"
METHOD = {"kind": "method", "name": "call", "result_count": 1, "max_retries": 0}
ACTOR = {
    **TASK,
    "kind": "constructor",
    "result_count": 0,
    "max_retries": 0,
    "max_restarts": 0,
    "is_detached": False,
    "is_ordered": True,
    "concurrency": 1,
    "resources": {},
    "constraint": SPREAD,
}


class Cost(NamedTuple):
    head_s: float
    member_s: float
    head_frames: float  # Sent and received.
    head_bytes: float  # Sent.


class Workers(FakeEffects):
    """Workers that start at once, and finish a task when they are told to."""

    def __init__(self, node):
        super().__init__(node)
        self.starting = []
        self.constructing = []
        self.busy = deque()  # In the order in which they will finish a task.

    def start_worker(self, worker):
        self.starting.append(worker)
        return 0

    def stop_worker(self, worker, at_once):
        return 0

    def send_task(self, worker, task):
        if task.definition.kind == Kind.CONSTRUCTOR:
            self.constructing.append(task)
        elif worker.sent.count == 1:
            self.busy.append(worker)
        return 0

    def revoke(self, worker, next_ticket):
        return worker.sent.first().ticket + 1

    def deliver(self, process, record):
        self._node.objects.remove_reference(process, record)
        return 0


class Daemon:
    def __init__(self, cluster, role, cpu_count):
        self.cluster = cluster
        self.key = HEAD + len(cluster.daemons)
        self.spent_s = 0.0
        self.frame_count = self.sent_bytes = 0
        resources = {"CPU": cpu_count, "memory": 1 << 34, "object_store_memory": 1 << 32}
        facts = node_facts(f"{self.key:056x}", role, resources)
        self.workers = Workers(self)
        self.agent = Agent(self.key, facts, 1 << 28, self.workers)
        self.agent.bus.transport = self.send
        self.scheduler = self.agent.cluster.scheduler
        self.objects = self.scheduler.objects
        self.head = Head(self.agent, Journal(), 8.0) if role == "head" else None
        self.driver = Process(self.scheduler.local.next_number())
        self._serials = count(1)
        cluster.daemons[self.key] = self
        self.turn(self.agent.head_found, HEAD)

    def turn(self, event, *arguments):
        started_s = time.thread_time()
        event(*arguments)
        while self.settle():
            pass
        self.spent_s += time.thread_time() - started_s

    def settle(self):
        has_more, workers = self.agent.cluster.settle(0), self.workers
        if not (workers.starting or workers.constructing):
            return has_more
        while workers.starting:
            self.scheduler.worker_started(workers.starting.pop())
        while workers.constructing:
            self.scheduler.succeeded(workers.constructing.pop())
        return True

    def tick(self):
        self.agent.tick()
        self.agent.cluster.tick(0)
        if self.head is not None:
            self.head.tick(TICK_S)

    def receive(self, key, payload):
        messages = decode_plain(payload)
        self.agent.bus.check(messages)
        self.agent.bus.receive(key, messages)

    def start_job(self):
        self.turn(self.agent.jobs.start, self.driver, job_settings(str(self.key), self.key))

    def define(self, options):
        record = self.objects.add(self.driver, self._fresh_id(self.key))
        return self.scheduler.define(self.driver.job, record, description(options), None)

    def submit(self, definition, actor=None):
        object_id = self._fresh_id(self.key)
        self.scheduler.submit_by_id(
            self.driver, object_id, definition, actor, None, None, None, b""
        )

    def create_actor(self, definition):
        is_detached = definition.description["is_detached"]
        record = self.objects.add(
            self.driver, self._fresh_id(HEAD_KEY if is_detached else self.key)
        )
        if is_detached:
            details = record.binary(), None, b"", definition.description, definition.job.settings
            self.agent.head.ask(DeclareDetached(*details))
        else:
            self.scheduler.actors.declare(self.driver, record, definition, None, b"")
        actor = self.scheduler.actors.at(record)
        self.submit(definition, actor)
        return actor

    def finish_task(self):
        worker = self.workers.busy.popleft()
        task = worker.sent.first()
        self.objects.complete(task.result, RESULT, None, None, False)
        self.scheduler.succeeded(task)
        if worker.sent.count:
            self.workers.busy.append(worker)
        return worker

    def _fresh_id(self, key):
        return struct.pack("<IIQ", key, self.driver.number, next(self._serials))

    def send(self, key, messages):
        payload = encode_plain(messages)
        self.frame_count += 1
        self.sent_bytes += len(payload)
        self.cluster.frames.append((self.key, key, messages, payload if key <= MEMBER else None))


class Cluster:
    """The head and the member know every node. The others are told only of those two, and of
    deaths, since a thousand full copies of the tables would take gigabytes."""

    def __init__(self, node_count):
        self.daemons = {}
        self.frames = deque()
        self.head = Daemon(self, "head", 0)
        self.member = Daemon(self, "node", 0)
        self.others = deque()  # Only these have CPUs.
        self.deliver()
        for _ in range(node_count - 2):
            self.join()
        self.member.start_job()
        self.deliver()
        assert len(self.member.agent.bus.living()) == node_count

    def deliver(self):
        while self.frames:
            source, key, messages, payload = self.frames.popleft()
            target = self.daemons[key]
            if target is None:
                continue
            if payload is not None:
                target.frame_count += 1
                target.turn(target.receive, source, payload)
            elif messages := [each for each in map(_narrowed, messages) if each]:
                target.turn(target.agent.bus.receive, source, messages)

    def join(self):
        self.others.append(Daemon(self, "node", CPUS))
        self.deliver()

    def kill(self):
        victim = self.others.pop()
        self.daemons[victim.key] = None
        self.head.turn(self.head.head.declare_dead, victim.key, "it was simulated")
        self.deliver()
        assert self.head.head.roster.rows[victim.key]["is_forgotten"]

    def hear_from_all(self):
        for daemon in self.others:
            self.head.head.heard(daemon.key)
        self.head.head.heard(self.member.key)

    def run_second(self, changing=()):
        """The views of the nodes in `changing` change at every tick."""
        for number in range(TICKS_PER_S):
            if number % (TICKS_PER_S // 2) == 0:
                self.head.turn(self.hear_from_all)
            self.change_views(changing)
            self.member.turn(self.member.tick)
        self.deliver()

    def change_views(self, daemons):
        for daemon in daemons:
            daemon.agent.bus.me.store_bytes += 1
            daemon.turn(daemon.agent.views.publish)
        self.deliver()
        self.head.turn(self.head.tick)
        self.deliver()

    def create_actor(self, definition):
        self.member.turn(self.member.create_actor, definition)
        self.deliver()

    def replace_task(self, definition):
        """One task ends on some node, and the member submits another."""
        executor = self.others[0]
        self.others.rotate(-1)
        executor.turn(executor.finish_task)
        self.deliver()
        self.member.turn(self.member.submit, definition)
        self.deliver()

    def fill(self, definition):
        """Has the member keep every CPU busy, with as many tasks again in its queue."""
        for _ in range(2 * CPUS * len(self.others)):
            self.member.submit(definition)
        self.member.turn(self.member.tick)
        self.deliver()
        assert all(len(each.workers.busy) == CPUS for each in self.others)

    def cost(self, event, *arguments, repeats=1):
        samples = []
        for _ in range(SAMPLES):
            head, member = self.head, self.member
            head.spent_s = member.spent_s = head.frame_count = head.sent_bytes = 0
            for _ in range(repeats):
                event(*arguments)
            samples.append((head.spent_s, member.spent_s, head.frame_count, head.sent_bytes))
        return Cost(*(statistics.median(column) / repeats for column in zip(*samples, strict=True)))


def _narrowed(message):
    kind = message[0]
    if kind == "Registered":
        return kind, {key: message[1][key] for key in (HEAD, MEMBER)}, {}, *message[3:]
    is_news_of_others = kind == "Views" or (kind == "NodeChanged" and message[2]["reason"] is None)
    return None if is_news_of_others else message


def measure_daemon(worker_count, uses_actors, repeats=20_000):
    """Seconds from submission to release, while every worker has a full window of work."""
    daemon = Daemon(SimpleNamespace(daemons={}), "head", worker_count)
    daemon.start_job()
    definition, actors = daemon.define(METHOD if uses_actors else TASK), [None] * worker_count
    if uses_actors:
        constructor = daemon.define(ACTOR)
        actors = [daemon.create_actor(constructor) for _ in range(worker_count)]
    for actor in actors * 100:
        daemon.submit(definition, actor)
    daemon.turn(daemon.tick)
    assert len(daemon.workers.busy) == worker_count

    def run():
        for _ in range(repeats):
            daemon.submit(definition, daemon.finish_task().actor)
            daemon.settle()

    samples = []
    for _ in range(SAMPLES):
        daemon.spent_s = 0
        daemon.turn(run)
        samples.append(daemon.spent_s / repeats)
    return statistics.median(samples)


def measure_cluster(node_count):
    cluster = Cluster(node_count)
    member, costs = cluster.member, {}
    costs["A quiet second: heartbeats and ticks"] = cluster.cost(cluster.run_second)
    for name, is_detached in ("Creating an actor", False), ("Creating a detached actor", True):
        definition = member.define({**ACTOR, "is_detached": is_detached})
        costs[name] = cluster.cost(cluster.create_actor, definition, repeats=20)
    # A task without retries is not sent ahead, so each is placed when a CPU comes free.
    definition = member.define({**TASK, "max_retries": 0})
    cluster.fill(definition)
    costs["Placing a task"] = cluster.cost(cluster.replace_task, definition, repeats=200)
    costs["One change of view"] = cluster.cost(cluster.change_views, [cluster.others[-1]])
    costs[BUSY] = cluster.cost(cluster.run_second, cluster.others)
    costs["A join"] = cluster.cost(cluster.join)
    costs["A death"] = cluster.cost(cluster.kill)
    spread = member.define({**TASK, "max_retries": 0, "constraint": SPREAD})
    cluster.fill(spread)
    name = "Placing a task while `SPREAD` tasks wait for every node"
    costs[name] = cluster.cost(cluster.replace_task, definition, repeats=5)
    return costs


def measure_frame(repeats=2000):
    """Seconds to send or to receive a small frame: the real links, over loopback TCP."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        ends = socket.create_connection(server.getsockname()), server.accept()[0]
    readers, networks = [], []
    for key, end in enumerate(ends):
        loop = SimpleNamespace(watch=lambda _, read: readers.append(read), unwatch=lambda _: 0)
        peers = SimpleNamespace(
            is_dead=lambda _: False, check=lambda _: None, receive=lambda *_: None
        )
        networks.append(Network(loop, key, peers))
        networks[key].adopt(1 - key, end)
    samples = []
    for _ in range(SAMPLES):
        started_s = time.thread_time()
        for key in (0, 1) * repeats:
            networks[key].send(1 - key, [("Echo",)])
            readers[1 - key]()
        samples.append((time.thread_time() - started_s) / (4 * repeats))
    for network in networks:
        network.close()
    return statistics.median(samples)


def figure(value):
    return f"{float(f'{value:.2g}'):,g}"


def duration(seconds):
    return f"{figure(seconds * 1e6)} µs" if seconds < 995e-6 else f"{figure(seconds * 1e3)} ms"


def with_frames(cost):
    frames = f", {figure(cost.head_frames)} frames" if cost.head_frames else ""
    return duration(cost.head_s) + frames


def print_table(corner, columns, rows):
    print(f"| {corner} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 16, 160])
    parser.add_argument("--nodes", nargs="+", type=int, default=[10, 100, 1000])
    options = parser.parse_args()
    if min(options.nodes) < 3 or min(options.workers) < 1:
        parser.error("Give at least 3 nodes and 1 worker.")
    gc.disable()  # A collection would charge one node for the objects of all.
    rows = {
        name: [duration(measure_daemon(each, uses_actors)) for each in options.workers]
        for name, uses_actors in (("A task", False), ("An actor call", True))
    }
    print_table("One daemon", [f"{each:,} workers" for each in options.workers], rows)

    frame_s, costs = measure_frame(), []
    for node_count in options.nodes:
        costs.append(measure_cluster(node_count))
        gc.collect()
    columns = [f"{each:,} nodes" for each in options.nodes]
    rows = {name: [with_frames(each[name]) for each in costs] for name in costs[0]}
    rows = {name: cells for name, cells in rows.items() if any(each[name].head_s for each in costs)}
    print_table("The head", columns, rows)
    rows = {name: [duration(each[name].member_s) for each in costs] for name in costs[0]}
    print_table("A member", columns, rows)
    megabytes = ", ".join(figure(each[BUSY].head_bytes / 1e6) for each in costs)
    print(f"Sending or receiving a frame over loopback TCP adds {duration(frame_s)}.")
    print(f"In the second in which every view changes, the head sends {megabytes} MB.")


if __name__ == "__main__":
    main()
