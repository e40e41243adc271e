"""Actors: their names, lives and restarts, and the order of their calls.

Calls are ordered for each calling process. One that lacks an argument opens a lane, in which
that caller's later calls wait behind it; other callers are not delayed.
"""

cimport cython

from raylite._core.scheduler.objects cimport error_value
from raylite._core.scheduler.placement cimport Placer
from raylite._core.scheduler.records cimport (
    ALIVE, DEAD, PARKED, QUEUED, SENT, STARTING, Actor, Definition, Process, Record, Task,
    TaskList, Worker,
)
from raylite._core.scheduler.tasks cimport TaskBook, may_retry
from raylite._core.serialization.decoder cimport decode_plain

cdef enum:
    SENT_AHEAD = 256  # calls beyond those that can run at once


def describe_actor(Actor actor not None):
    name = "" if actor.name is None else f" '{actor.name[1]}'"
    return f"{actor.definition.name}{name} (id {actor.record.hex()})"


@cython.final
cdef class ActorTable:
    def __cinit__(self, TaskBook book not None, Placer placer not None):
        self.book = book
        self.placer = placer
        self.living = set()
        self.names = {}
        self.listed = []

    cpdef Actor declare(
        self, Process creator, Record record, Definition definition, tuple name, bytes interface
    ):
        """Makes `record` name a new actor. Its constructor is submitted next."""
        cdef Actor actor = Actor()
        actor.record = record
        actor.definition = definition
        actor.name = name
        actor.interface = interface
        actor.is_ordered = definition.description["is_ordered"]
        actor.concurrency = definition.description["concurrency"]
        actor.max_restarts = definition.description["max_restarts"]
        actor.ready = TaskList(actor)
        actor.lanes = {}
        actor.owner = creator
        creator.actors.add(actor)
        record.attachment = actor
        self.living.add(actor)
        if name is not None:
            self.names[name] = actor
        return actor

    cdef int add_constructor(self, Actor actor, Task constructor) except -1:
        actor.constructor = constructor
        if actor.state == DEAD:
            return self._drop_constructor(actor)
        actor.outlives_job = constructor.outlives_job
        if actor.definition.description["is_detached"]:
            actor.outlives_job = True
            actor.owner.actors.remove(actor)
            actor.owner = None
            actor.record.holds += 1
        return 0

    cdef int constructed(self, Actor actor, bytes error) except -1:
        if error is None and actor.state != DEAD and actor.max_restarts != actor.restart_count:
            self.book.move(actor.constructor, PARKED)
        else:
            self._drop_constructor(actor)
        if error is not None:
            cause = decode_plain(error)
            reason = f"its constructor raised an error.\n{cause[1]['message']}"
            return self.end(actor, reason, False, {"cause": cause})
        if actor.state == STARTING:
            actor.state = ALIVE
            self.list_for_sending(actor)
        return 0

    cdef int add_call(self, Task task) except -1:
        cdef Actor actor = task.actor
        cdef TaskList lane
        if actor.state == DEAD:
            return self.book.fail(task, actor.death)
        if task.missing_count == 0 and not actor.lanes:
            self.book.move(task, QUEUED)
            actor.ready.push(task)
            return self.list_for_sending(actor)
        key = task.caller if actor.is_ordered else task  # a lane of its own delays nothing
        lane = actor.lanes.get(key)
        if lane is None:
            lane = actor.lanes[key] = TaskList(key)
        lane.push(task)
        return self._advance(actor, lane)

    cdef int unblock(self, Task task) except -1:
        return self._advance(task.actor, task.line)

    cdef int _advance(self, Actor actor, TaskList lane) except -1:
        cdef Task task = lane.first()
        while task is not None and task.missing_count == 0:
            self.book.move(task, QUEUED)
            actor.ready.push(task)
            task = lane.first()
        if task is None:
            del actor.lanes[lane.owner]
            lane.owner = None
        return self.list_for_sending(actor)

    cdef int requeue(self, Task task) except -1:
        """Takes a call that has left its worker and is to be sent again."""
        if task.actor.state == DEAD:
            return self.book.fail(task, task.actor.death)
        task.actor.ready.insert_in_order(task)
        return self.list_for_sending(task.actor)

    cdef int withdraw(self, Task task, bytes error) except -1:
        """Fails a call that has not been sent. It gives up its place."""
        cdef TaskList line = task.line
        self.book.fail(task, error)
        return 0 if line is task.actor.ready else self._advance(task.actor, line)

    cdef int take_back(self, Actor actor) except -1:
        cdef Task task
        for task in self.book.revoke(actor.worker):
            if task is not actor.constructor:
                self.requeue(task)
            elif actor.state == DEAD:
                self._drop_constructor(actor)
            else:
                self.placer.enqueue(task, True)
        return 0

    cdef int list_for_sending(self, Actor actor) except -1:
        if not actor.is_listed and actor.ready.count:
            actor.is_listed = True
            self.listed.append(actor)
        return 0

    cdef int send_calls(self) except -1:
        cdef Actor actor
        while self.listed:
            actor = self.listed.pop()
            actor.is_listed = False
            if actor.state != ALIVE or actor.worker.is_leaving:
                continue
            while actor.ready.count and actor.worker.sent.count < actor.concurrency + SENT_AHEAD:
                self.book.send(actor.ready.first(), actor.worker)
        return 0

    cpdef int end(
        self, Actor actor, str reason, bint at_once, dict fields=None, str kind="ActorDiedError"
    ) except -1:
        """Ends an actor for good. Calls that are running finish, or fail when its worker exits."""
        if actor.state != DEAD:
            actor.state = DEAD
            actor.death = error_value(
                kind,
                f"The actor {describe_actor(actor)} is dead: {reason}",
                {"actor_id": actor.record.hex(), **(fields or {})},
            )
            self.living.remove(actor)
            if actor.name is not None:
                del self.names[actor.name]
            if actor.owner is not None:
                actor.owner.actors.remove(actor)
            elif actor.definition.description["is_detached"]:
                self.book.objects.release(actor.record)
            actor.owner = None
            self._fail_all(actor.ready, actor.death)
            for lane in actor.lanes.values():
                self._fail_all(lane, actor.death)
                (<TaskList>lane).owner = None
            actor.lanes.clear()
            actor.ready.owner = None
            if actor.constructor is not None and actor.constructor.state != SENT:
                self._drop_constructor(actor)
        if actor.worker is not None:
            self.take_back(actor)
            self.placer.dismiss(actor.worker, at_once)
        return 0

    cdef int worker_died(self, Worker worker, str report) except -1:
        cdef Actor actor = worker.actor
        cdef Task task
        self.take_back(actor)
        actor.worker = None
        if actor.state == STARTING and worker.sent.count == 0:
            return 0  # the constructor had not begun, and is back in its queue
        if actor.state != DEAD and actor.restart_count == actor.max_restarts:
            running = ", ".join({t.definition.name + "()" for t in worker.sent.tasks()})
            self.end(
                actor,
                f"its worker died{' while running ' + running if running else ''}, and it has no "
                f"restarts left (max_restarts={actor.max_restarts}).\n{report}",
                True,
            )
        if actor.state == DEAD:
            if actor.constructor is not None:
                self._drop_constructor(actor)
            return self._fail_all(worker.sent, actor.death)

        actor.state = STARTING
        actor.restart_count += 1
        self.book.move(actor.constructor, QUEUED)
        self.placer.enqueue(actor.constructor, True)
        for task in worker.sent.tasks():
            if may_retry(task):
                task.retries_used += 1
                self.book.move(task, QUEUED)
                self.requeue(task)
                continue
            message = (
                f"The actor {describe_actor(actor)} is restarting: its worker died while running "
                f"{task.definition.name}(), which may have had some effect. Call it again, or "
                f"set max_task_retries to have that done for you.\n{report}"
            )
            fields = {"actor_id": actor.record.hex()}
            self.book.fail(task, error_value("ActorUnavailableError", message, fields))
        return 0

    cdef int _fail_all(self, TaskList tasks, bytes error) except -1:
        while tasks.count:
            self.book.fail(tasks.first(), error)
        return 0

    cdef int _drop_constructor(self, Actor actor) except -1:
        self.book.close(actor.constructor)
        actor.constructor = None
        self.placer.has_news = True
        return 0
