"""A daemon in this process: the real server, scheduler, store and head, with no other process."""

import os

from fuzzing.frames import KEY
from raylite._base.syscalls import memfd_create
from raylite._core.node.outbox import Outbox
from raylite._core.store.store import Store
from raylite._daemon.head.head import restore_head
from raylite._daemon.member.agent import Agent
from support.specs import node_facts

STORE_BYTES = 1 << 20


def ignore(*_, **__):
    pass


def memory_file(size):
    fd = memfd_create("fuzzing")
    os.ftruncate(fd, size)
    return fd


class FullDisk:
    """Refuses every job, when `finish` is called."""

    def __init__(self):
        self._jobs = []

    def create(self, *arguments):
        self._jobs.append(lambda: arguments[-1](None, OSError("full")))

    spill = create

    def later(self, _, callback):
        self._jobs.append(callback)

    def finish(self):
        while self._jobs:
            self._jobs.pop(0)()


class Scene:
    def __init__(self, workers, journal):
        self.disk = FullDisk()
        self.store = Store(STORE_BYTES, self.disk)
        self.outbox = Outbox(self.store, -1)
        self.outbox.workers, self.outbox.on_unread_error = workers, ignore
        facts = node_facts("node", "head", {"CPU": 3.0})
        self.agent = Agent(KEY, facts, STORE_BYTES, self.outbox)
        self.scheduler = self.agent.cluster.scheduler
        self.scheduler.tasks.history.reserve(16)
        self.head = restore_head(self.agent, journal, float("inf"))
        self.agent.head_found(KEY)
