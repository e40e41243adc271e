"""Drivers and workers. They make the calls that their frames would cause in a real daemon.

What a process does is a generator. It yields seconds to sleep, or a function that is given another
to resume it with.
"""

import struct
from collections import deque
from functools import partial

from raylite._client.generators import item_id
from raylite._core.cluster.cluster import HEAD_KEY
from raylite._core.scheduler.objects import error_value
from raylite._core.scheduler.records import Kind, Process
from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain
from raylite._protocol import messages
from simulation.ledger import Origin, value_of
from simulation.programs import Program
from support.specs import description, job_settings


class Interrupted(Exception):
    pass


class Client:
    def __init__(self, node, process):
        self.node = node
        self.world = node.world
        self.ledger = node.world.ledger
        self.process = process
        self.task = None
        self.has_blocked = False
        self.held = []
        self._serial = 0
        self._definitions = {}
        self._activity = None
        self._wait_number = 0
        self._awaited = None
        process.peer = node.clients[process] = self

    def __str__(self):
        return f"{self.node}.{self.process.number}"

    @property
    def job_id(self):
        return self.process.job.settings["job_id"]

    def fresh_id(self, count=1, is_detached=False):
        self._serial += count
        if is_detached:
            number = self.node.key * 1000 + self.process.number
            return struct.pack("<IIQ", HEAD_KEY, number, self._serial)
        return struct.pack("<IIQ", self.node.key, self.process.number, self._serial - count + 1)

    def hold(self, object_id, container):
        """Take a ref out of a value or a task's arguments."""
        self.ledger.unpacked(self, object_id, container)
        self.node.objects.add_reference(self.process, self.node.objects.obtain(object_id))
        self.held.append(object_id)

    def drop(self, object_id):
        self.ledger.check_exists(self, object_id)
        self.held.remove(object_id)
        self.node.objects.remove_reference(self.process, self.node.objects.lookup(object_id))

    def drop_all(self):
        while self.held:
            self.drop(self.held[-1])
        self._definitions.clear()

    def put(self, nested, size):
        object_id = self.fresh_id()
        self.ledger.origins[object_id] = Origin("put", self, is_simple=True)
        self._store(self.node.objects.add(self.process, object_id), nested, size)
        self.held.append(object_id)
        return object_id

    def submit(self, origin, dependencies, nested, actor=None):
        node, count = self.node, origin.options["result_count"]
        ids = [self.fresh_id() for _ in range(max(count, 1))]
        origin.id, origin.nested = ids[0], nested
        if "yields" in origin.options:
            items = [self.fresh_id() for _ in range(origin.item_count + 2)]  # The tail, and a gap.
            self.ledger.origins.update(dict.fromkeys(items, origin))
        self.ledger.origins.update(dict.fromkeys(ids, origin))
        self.world.note(self, "submits", ids[0], origin.kind, actor, dependencies, nested)
        node.scheduler.submit_by_id(
            self.process,
            ids[0],
            self._define(origin.options),
            actor and node.scheduler.actors.at(node.objects.obtain(actor)),
            self.task,
            self._records(dependencies),
            self._records(nested),
            b"arguments",
        )
        self.held += ids[:count]
        return ids[:count]

    def create_actor(self, origin, name, dependencies, nested):
        node, definition = self.node, self._define(origin.options)
        object_id = self.fresh_id(is_detached=origin.options["is_detached"])
        self.ledger.origins[object_id] = origin
        record = node.objects.add(self.process, object_id)
        self.held.append(object_id)
        if origin.options["is_detached"]:
            node.scheduler.actors.expect_constructor(self.process, record)
            details = definition.description, definition.job.settings
            yield from self.find(messages.DeclareDetached(object_id, name, b"", *details))
        else:
            node.scheduler.actors.declare(self.process, record, definition, name, b"")
            if name is not None:
                yield from self.find(messages.ClaimName(object_id, name, b""))
        self.submit(origin, dependencies, nested, object_id)
        origin.id = object_id
        return object_id

    def find(self, request):
        self.node.scheduler.collect_garbage()
        found = yield from self.ask_head(request)
        if found is not None:
            self.hold(found[0], None)
        return found and found[0]

    def ask_head(self, request):
        return (yield lambda resume: self.node.agent.head.ask(request, resume))

    def get(self, object_id):
        """Wait for an object, have it judged, and hold the refs in it."""
        node, record = self.node, self.node.objects.lookup(object_id)
        self.world.note(self, "gets", object_id)
        if not record.is_ready:
            yield from self._block(record, False, partial(self._watch, record))
        if not record.is_here:
            yield from self._block(record, True, partial(node.cluster.fetch, record))
        self.read(record)

    def read_stream(self, task_id, limit):
        streams, index = self.node.scheduler.tasks.streams, 0
        try:
            for index in range(limit):
                record = self.node.objects.lookup(item_id(task_id, index))
                if not record.is_ready:
                    yield from self._block(record, False, partial(self._watch, record))
                if record.is_error and b"EndOfStreamError" in (record.data or b""):
                    result = self.node.objects.lookup(task_id)
                    assert result.is_error or index == self.ledger.origins[task_id].item_count
                    break
                self.held.append(record.binary())
                if (task := self.node.objects.lookup(task_id).task) is not None:
                    streams.has_read(task, index + 1)
            else:
                index = limit
        except Interrupted:
            streams.drop(self.process, task_id, index)
            raise
        streams.drop(self.process, task_id, index)

    def read(self, record):
        assert not record.stored or record.stored in self.node.blobs, "a held blob was discarded"
        value = decode_plain(value_of(record))
        self.ledger.check_value(self, record.binary(), value, record.is_error)
        for object_id in () if record.is_error else value[1]:
            self.hold(object_id, record.binary())

    def deliver(self, record):
        if self._awaited is not None and self._awaited[0] is record:
            self._awaited[1]()

    def _watch(self, record, resume):
        self._awaited = record, resume
        self.node.objects.watch(self.process, record)

    def _block(self, record, is_fetching, wait):
        if self.task is not None:
            self.has_blocked = True
            self.node.scheduler.blocked(self.task, record, True, is_fetching)
        try:
            yield wait
        except Interrupted:
            self.node.scheduler.resumed(self.task)
            raise
        self._awaited = None
        if self.task is not None:
            self.node.scheduler.resumed(self.task)

    def _define(self, options):
        key = repr(options)
        if key not in self._definitions:
            record = self.node.objects.add(self.process, self.fresh_id())
            self.held.append(record.binary())
            self._definitions[key] = self.node.scheduler.define(
                self.process.job, record, description(options), None
            )
        return self._definitions[key]

    def _records(self, object_ids):
        return [self.node.objects.obtain(object_id) for object_id in object_ids] or None

    def _store(self, record, nested, size):
        data = encode_plain((record.binary(), nested, bytes(size if size < 100_000 else 0)))
        data, blob = (data, None) if size < 100_000 else (None, self.node.new_blob(data, size))
        self.node.objects.complete(record, data, blob, self._records(nested), False)

    def _begin(self, activity):
        self._activity = activity
        self._step(self._wait_number)

    def _step(self, wait_number, value=None, error=None):
        if wait_number != self._wait_number or self._activity is None:
            return
        self._wait_number += 1
        try:
            wait = self._activity.send(value) if error is None else self._activity.throw(error)
        except StopIteration:
            self._activity = None
            return
        if callable(wait):
            wait(partial(self.node.later, self.world.delay(0.0002), self._step, self._wait_number))
        else:
            self.node.later(wait, self._step, self._wait_number)


class Driver(Client):
    def __init__(self, node, activity):
        super().__init__(node, Process(node.scheduler.local.next_number()))
        node.agent.jobs.drivers.append(self.process)
        node.agent.jobs.start(self.process, job_settings(str(self), node.key))
        self.ledger.drivers.append(self)
        node.later(0, self._begin, activity(self))

    @property
    def is_busy(self):
        return self._activity is not None and self.node.is_up

    def exit(self):
        if self.node.clients.pop(self.process, None) is None:
            return
        self.world.note(self, "exits")
        self._activity = None
        self.ledger.ended_jobs.add(self.job_id)
        self.node.agent.jobs.drivers.remove(self.process)
        self.node.agent.jobs.end(self.process)
        if self.node.role == "driver":
            self.node.agent.drain.request(self.node.bus.me, True, lambda _: None)


class WorkerProcess(Client):
    def __init__(self, node, worker):
        super().__init__(node, worker)
        self._inbox = deque()
        self._unclaimed = 0
        self._is_leaving = False
        node.later(self.world.delay(0.01), self._start)

    def receive(self, task):
        self._inbox.append(task)
        self._nudge()

    def revoke(self, next_ticket):
        first, self._unclaimed = self._unclaimed, next_ticket
        self._inbox.clear()
        return first

    def interrupt(self, task):
        if task is self.task:
            task.cancels_children = False
            self._step(self._wait_number, error=Interrupted())

    def stop(self, at_once):
        self._is_leaving = True
        self._nudge()
        if at_once:
            self.node.later(self.world.delay(0.002), self.die, False)

    def die(self, is_fault):
        if self.node.clients.pop(self.process, None) is not None:
            self.world.note(self, "crashes" if is_fault else "exits")
            self._activity = None
            self.ledger.worker_died(self, is_fault)
            self.node.scheduler.worker_died(self.process, "It was simulated.", False)

    def _start(self):
        if self.process.is_alive:
            self.node.scheduler.worker_started(self.process)
            self._nudge()

    def _nudge(self):
        self.node.later(self.world.delay(0.0002), self._claim)

    def _claim(self):
        if self._activity is not None or not (self.process.has_started and self.process.is_alive):
            return
        if self._inbox:
            self.task = self._inbox.popleft()
            self._unclaimed = self.task.ticket + 1
            self._begin(self._execute(self.task))
        elif self._is_leaving:
            self.die(False)

    def _yield_items(self, task, origin, program):
        streams = self.node.scheduler.tasks.streams
        for index in range(origin.item_count):
            record = streams.item(task, index)
            self._store(
                record, program.some_refs(), (0, 200_000, 200_000)[(origin.number + index) % 3]
            )
            self.node.scheduler.yielded(task, index, record)
            yield self.world.delay(0.005)
            if origin.lead and index + 2 > origin.lead:
                permit = self.node.objects.add(self.process, self.fresh_id())
                self.held.append(permit.binary())
                streams.await_reader(task, index + 2 - origin.lead, permit)
                if not permit.is_ready:
                    yield from self._block(permit, False, partial(self._watch, permit))

    def _execute(self, task):
        scheduler = self.node.scheduler
        is_constructor = task.definition.kind == Kind.CONSTRUCTOR
        origin = self.ledger.origins[
            (task.actor.record if is_constructor else task.result).binary()
        ]
        self.world.note(self, "runs", origin.id)
        self.ledger.task_began(self, origin)
        if is_constructor:
            self.ledger.construction_began(self, origin, task.actor.restart_count)
        program = Program(self, origin)
        try:
            for object_id in origin.nested:
                self.hold(object_id, origin.id)
            for record in task.dependencies or ():
                self.read(record)
            yield from program.run_task()
            yield from self._yield_items(task, origin, program)
            error = "RayTaskError" if origin.raises else None
        except Interrupted:
            error = "TaskCancelledError"
        self.world.note(self, "ends", origin.id, error or "")
        origin.has_finished = True
        if error is not None:
            scheduler.failed(task, error_value(error, "raised"), None, error == "RayTaskError")
        else:
            for index in range(0 if task.is_cancelled else task.definition.result_count):
                node, client, serial = struct.unpack("<IIQ", origin.id)
                record = self.node.objects.lookup(struct.pack("<IIQ", node, client, serial + index))
                self._store(record, program.some_refs(), 0 if task.stream else program.size())
            scheduler.succeeded(task)
        self.task = None
        self.drop_all()
        self._nudge()
