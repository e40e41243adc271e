"""Actors: their lives and restarts, and the order of their calls.

A node may have any of three parts in an actor's life. The *supervisor* keeps the constructor and
decides on restarts, the *executing node* has the actor's worker, and any node with a handle queues
calls for the actor. The count of restarts tells one *incarnation* from the next.

Calls are ordered for each calling process. A call that lacks an argument opens a *caller queue*, in
which the same caller's later calls wait behind it. Other callers are not delayed.
"""

cimport cython
from libc.stdint cimport int64_t

from raylite._core.scheduler.neighbours cimport Neighbours
from raylite._core.scheduler.objects cimport error_value
from raylite._core.scheduler.placement cimport LocalScheduler
from raylite._core.scheduler.records cimport (
    ALIVE, DEAD, PARKED, QUEUED, SENT, STARTING, WAITING, Actor, ActorState, Definition, Member,
    Process, Record, Task, TaskList, Worker,
)
from raylite._core.scheduler.tasks cimport AHEAD_BYTES, TaskManager, may_retry
from raylite._core.serialization.decoder cimport decode_plain

from functools import partial
from operator import attrgetter

cdef enum:
    SENT_AHEAD = 256  # how many calls a worker may be sent, beyond those that it can run at once

# For each state, the states that may follow it, as bits. A node that only calls an actor can miss
# a restart, and so see ALIVE follow ALIVE.
cdef int[3] ALLOWED
ALLOWED[<int>STARTING] = 1 << STARTING | 1 << ALIVE | 1 << DEAD
ALLOWED[<int>ALIVE] = 1 << STARTING | 1 << ALIVE | 1 << DEAD
ALLOWED[<int>DEAD] = 0

cdef object SEQUENCE = attrgetter("sequence")


def describe_actor(Actor actor not None):
    kind = "" if actor.class_name is None else f"{actor.class_name} "
    name = "" if actor.name is None else f"'{actor.name[1]}' "
    return f"{kind}{name}(id {actor.record.hex()})"


def first_waiting(Actor actor):
    """Some call that waits in the actor's own queues, or None."""
    if actor.ready.count or not actor.caller_queues:
        return actor.ready.first()
    return next(reversed(actor.caller_queues.values())).first()


@cython.final
cdef class ActorTable:
    def __cinit__(self, Neighbours neighbours not None, TaskManager tasks, LocalScheduler local):
        self.neighbours = neighbours
        self.tasks = tasks
        self.local = local
        self.living = {}
        self.known = {}
        self.listed = []

    cpdef Actor at(self, Record record):
        """The Actor that a record names. A blank one is made if this node knows nothing of it."""
        cdef Actor actor = record.attachment
        if actor is None:
            actor = record.attachment = Actor()
            actor.record = record
            actor.is_ordered = True
            actor.ready = TaskList(None)
            actor.away = TaskList(None)
            actor.caller_queues = {}
            actor.group_queues = {}
            self.known[actor] = None
        return actor

    cpdef Actor declare(
        self, Process creator, Record record, Definition definition, tuple name, bytes interface
    ):
        """Makes this node the actor's supervisor or, if `creator` is None, its executing node.

        The actor's constructor is submitted next.
        """
        cdef Actor actor = self.at(record)
        actor.definition = definition
        actor.class_name = definition.name
        actor.name = name
        actor.interface = interface
        actor.is_ordered = definition.description["is_ordered"]
        actor.concurrency = definition.description["concurrency"]
        actor.lends_cpus = definition.description.get("lends_cpus", False)
        actor.lends_idle_cpus = definition.description.get("lends_idle_cpus", False)
        actor.group_limits = definition.description.get("groups")
        actor.max_restarts = definition.description["max_restarts"]
        if actor.state != DEAD:
            self.living[actor] = None
            if creator is None:
                record.is_kept = True
            else:
                record.is_foreign = False
                actor.is_supervised = True
                actor.owner = creator
                creator.actors[actor] = None
        return actor

    def expect_constructor(self, Process creator not None, Record record not None):
        """Notes a new detached actor, which ends if its creator never submits the constructor."""
        cdef Actor actor = self.at(record)
        actor.declarer = creator
        creator.declared[actor] = None

    cdef int stop_expecting(self, Actor actor, bint has_come) except -1:
        if actor.declarer is not None:
            del actor.declarer.declared[actor]
            actor.declarer = None
            if not has_come:
                self.end(actor, "its creator ended, or was interrupted, before it had begun.", True)
        return 0

    cdef int move(
        self, Actor actor, ActorState target, int64_t incarnation, Member executing_node
    ) except -1:
        """The one place where an actor's state, incarnation and executing node change.

        `executing_node` is None unless the actor is alive on another node.
        """
        assert ALLOWED[<int>actor.state] >> target & 1 and (
            executing_node is None or target == ALIVE
        ), (
            f"actor {describe_actor(actor)} cannot go from {ActorState(actor.state).name} "
            f"(incarnation {actor.restart_count}, on {actor.executing_node}) to "
            f"{ActorState(target).name} (incarnation {incarnation}, on {executing_node})"
        )
        actor.state = target
        actor.restart_count = incarnation
        actor.executing_node = executing_node
        return 0

    cdef int add_constructor(self, Actor actor, Task constructor) except -1:
        actor.constructor = constructor
        if actor.state == DEAD:
            return self.drop_constructor(actor)
        actor.outlives_job = constructor.outlives_job
        if actor.is_supervised and actor.definition.description["is_detached"]:
            actor.outlives_job = constructor.outlives_job = True
            del actor.owner.actors[actor]
            actor.owner = None
            actor.is_self_referencing = True
            actor.record.ref_count += 1
        return 0

    cdef int constructed(self, Actor actor, bytes error, Member executing_node=None) except -1:
        if error is None and actor.state != DEAD and actor.is_supervised and (
            actor.max_restarts != actor.restart_count
        ):
            self.tasks.move(actor.constructor, PARKED)
        else:
            self.drop_constructor(actor)
        if error is not None:
            cause = decode_plain(error)
            reason = f"its constructor raised an error.\n{cause[1]['message']}"
            return self.end(actor, reason, False, {"cause": cause, "has_failed": True})
        if actor.state == STARTING:
            self.move(actor, ALIVE, actor.restart_count, executing_node)
            self.neighbours.actor_changed(actor, False)
            self.list_for_sending(actor)
        return 0

    cdef int add_call(self, Task task) except -1:
        cdef Actor actor = task.actor
        cdef TaskList caller_queue
        actor.has_remote_calls |= task.owner_node is not None
        if not (actor.is_supervised or actor.is_located):
            actor.is_located = True
            self.neighbours.locate(actor)
        if actor.state == DEAD:
            return self.tasks.fail(task, actor.death)
        if task.missing_count == 0 and not actor.caller_queues:
            self.tasks.move(task, QUEUED)
            if task.is_rebuild:
                actor.ready.insert_in_order(task)
            else:
                actor.ready.push(task)
            return self.list_for_sending(actor)
        caller_queue = self._caller_queue(actor, task)
        caller_queue.push(task)
        return self._advance(actor, caller_queue)

    cdef TaskList _caller_queue(self, Actor actor, Task task):
        # A call of an unordered actor gets a queue of its own, and so delays no other call. So does
        # a rebuild, since other calls may be waiting for its result.
        key = task.caller_key if actor.is_ordered and not task.is_rebuild else task.sequence
        if key not in actor.caller_queues:
            actor.caller_queues[key] = TaskList(key)
        return actor.caller_queues[key]

    cdef int unblock(self, Task task) except -1:
        return self._advance(task.actor, task.task_list)

    cdef int _advance(self, Actor actor, TaskList caller_queue) except -1:
        cdef Task task = caller_queue.first()
        while task is not None and task.missing_count == 0:
            if actor.worker is not None and self.neighbours.localize(task):
                break
            self.tasks.move(task, QUEUED)
            actor.ready.push(task)
            task = caller_queue.first()
        if task is None:
            del actor.caller_queues[caller_queue.owner]
        return self.list_for_sending(actor)

    cdef int _hold_back(self, Actor actor, Task task) except -1:
        """Moves a call that must pull an argument to its caller queue, with the calls behind it."""
        cdef TaskList caller_queue = self._caller_queue(actor, task)
        cdef bint is_alone = caller_queue.owner != task.caller_key
        cdef Task other
        for other in [task] if is_alone else reversed(actor.ready.tasks()):
            if other is task or (other.caller_key == task.caller_key and not other.is_rebuild):
                self.tasks.move(other, WAITING)
                caller_queue.insert_in_order(other)
        return 0

    cdef int requeue(self, Task task) except -1:
        """Queues a call that has come back, to be sent again in its original order."""
        if task.actor.state == DEAD:
            return self.tasks.fail(task, task.actor.death)
        task.actor.ready.insert_in_order(task)
        return self.list_for_sending(task.actor)

    cdef int withdraw(self, Task task, bytes error) except -1:
        """Fails a call that has not been sent, and lets the calls behind it advance."""
        cdef TaskList calls = task.task_list
        self.tasks.fail(task, error)
        return 0 if calls.owner is None else self._advance(task.actor, calls)

    def count_calls(self, Actor actor not None, Process caller not None):
        """How many of this process's calls have yet to end."""
        cdef list task_lists = [
            actor.ready, actor.away, *actor.caller_queues.values(), *actor.group_queues.values()
        ]
        if actor.worker is not None:
            task_lists.append(actor.worker.sent)
        return sum([
            (<Task>task).caller_key is caller and task is not actor.constructor
            for calls in task_lists
            for task in calls.tasks()
        ])

    def pause(self, Actor actor not None, Task long_call):
        """Sends no more calls to an actor that runs here, so that it can move once it is idle.

        Calls are still sent for as long as `long_call` runs, since it may be waiting for one.
        """
        actor.is_paused = True
        actor.long_call = long_call
        if long_call is None:
            self.take_back(actor)
        self.list_for_sending(actor)

    def resume(self, Actor actor not None):
        actor.is_paused = False
        actor.long_call = None
        self.list_for_sending(actor)

    cdef int take_back(self, Actor actor) except -1:
        cdef Task task
        waiting = [task for calls in actor.group_queues.values() for task in calls.tasks()]
        actor.group_queues.clear()
        for task in sorted(waiting, key=SEQUENCE, reverse=True):
            task.task_list.remove(task)
            self.requeue(task)
        for task in self.tasks.revoke(actor.worker):
            if task is not actor.constructor:
                self.requeue(task)
            elif actor.state == DEAD:
                self.drop_constructor(actor)
            else:
                self.local.enqueue(task, True)
        return 0

    cdef int list_for_sending(self, Actor actor) except -1:
        if not actor.is_listed and (actor.ready.count or actor.group_queues):
            actor.is_listed = True
            self.listed.append(actor)
        return 0

    cdef int send_calls(self) except -1:
        cdef Actor actor
        cdef Task task
        cdef bint was_idle
        while self.listed:
            actor = self.listed.pop()
            actor.is_listed = False
            if actor.state != ALIVE:
                continue
            if actor.worker is None:
                self.neighbours.export_calls(actor)
                continue
            # Calls to an earlier incarnation come first, once it is known what became of them.
            if actor.worker.is_leaving or actor.away.count:
                continue
            if actor.is_paused and (actor.long_call is None or actor.long_call.state != SENT):
                continue
            was_idle = actor.worker.sent.count == 0
            while actor.ready.count and self._has_room(actor):
                task = actor.ready.first()
                if task.dependencies is not None and self.neighbours.localize(task):
                    self._hold_back(actor, task)
                elif actor.group_limits is None:
                    self.tasks.send(task, actor.worker)
                else:
                    actor.ready.remove(task)
                    if task.definition.group not in actor.group_queues:
                        actor.group_queues[task.definition.group] = TaskList(None)
                    (<TaskList>actor.group_queues[task.definition.group]).push(task)
            if actor.group_queues:
                self._fill_groups(actor)
            if actor.lends_idle_cpus and was_idle:
                self.local.set_blocked(actor.worker, actor.worker.sent.count == 0)
        return 0

    cdef inline bint _has_room(self, Actor actor) noexcept:
        cdef TaskList sent = actor.worker.sent
        return sent.count < actor.concurrency or (
            sent.count < actor.concurrency + SENT_AHEAD and sent.weight < AHEAD_BYTES
            and not actor.worker.is_stuck
        )

    cdef int _fill_groups(self, Actor actor) except -1:
        """Sends the calls for which their concurrency groups have room.

        No call is sent ahead, since a worker claims calls in order, whatever their groups.
        """
        cdef dict room = dict(actor.group_limits)
        cdef TaskList calls
        cdef Task task
        for task in actor.worker.sent.tasks():
            room[task.definition.group] -= 1
        for group, calls in list(actor.group_queues.items()):
            for _ in range(min(room[group], <Py_ssize_t>calls.count)):
                self.tasks.send(calls.first(), actor.worker)
            if calls.count == 0:
                del actor.group_queues[group]
        return 0

    cpdef int end(
        self, Actor actor, str reason, bint at_once, dict fields=None, str kind="ActorDiedError"
    ) except -1:
        """Ends an actor for good. Calls that are running finish, or fail when its worker exits.

        The error's field "reason" has the cause alone, for messages that have another subject.
        """
        death = error_value(
            kind,
            f"The actor {describe_actor(actor)} is dead: {reason}",
            {"actor_id": actor.record.hex(), "reason": reason, **(fields or {})},
        )
        return self.end_with(actor, death, at_once, True)

    cdef int end_with(self, Actor actor, bytes death, bint at_once, bint is_news) except -1:
        if actor.state != DEAD:
            self.move(actor, DEAD, actor.restart_count, None)
            actor.death = death
            self.tasks.history.actor_died(actor)
            self.living.pop(actor, None)
            if actor.owner is not None:
                del actor.owner.actors[actor]
                actor.owner = None
            if actor.is_self_referencing:
                self.tasks.objects.release(actor.record)
            self.tasks.objects.stop_keeping(actor.record)
            chores = self.tasks.objects.chores
            chores.for_each(iter(partial(first_waiting, actor), None), self._fail_with_actor)
            # A constructor that may be running keeps its arguments until its worker or executing
            # node is done with it.
            if actor.constructor is not None and (
                actor.constructor.state != SENT or actor.constructor.has_finished_remotely
            ):
                self.drop_constructor(actor)
            if is_news:
                self.neighbours.actor_changed(actor, at_once)
        if actor.worker is not None:
            self.take_back(actor)
            self.local.dismiss(actor.worker, at_once)
        return 0

    def _fail_with_actor(self, Task task):
        cdef TaskList calls = task.task_list
        self.tasks.fail(task, task.actor.death)
        if calls.count == 0 and calls.owner is not None:
            del task.actor.caller_queues[calls.owner]

    cdef int worker_died(self, Worker worker, str report, bint lacked_memory) except -1:
        cdef Actor actor = worker.actor
        self.take_back(actor)
        actor.worker = actor.long_call = None
        actor.is_paused = False
        if actor.state == STARTING and worker.sent.count == 0:
            return 0  # the constructor had not begun, and is back in its queue
        running = ", ".join(sorted({f"{task.definition.name}()" for task in worker.sent.tasks()}))
        cause = f"its worker died{' while running ' + running if running else ''}"
        kind = "OutOfMemoryError" if lacked_memory else "ActorDiedError"
        if actor.constructor is not None and actor.constructor.worker is worker:
            self.tasks.history.failed(actor.constructor, error_value(kind, report))
        self.lost(actor, cause, report, kind)
        self.fail_or_retry(actor, worker.sent, report)
        return self.stop_executing(actor)

    cdef int lost(self, Actor actor, str cause, str report, str kind="ActorDiedError") except -1:
        """Ends the actor's present incarnation. The actor restarts if it has restarts left."""
        if actor.state != DEAD and actor.restart_count == actor.max_restarts:
            reason = f"{cause}, and it has no restarts left (max_restarts={actor.max_restarts})."
            fields = {"has_failed": True, "reason": f"{cause}.\n{report}"}
            self.end(actor, f"{reason}\n{report}", True, fields, kind)
        if actor.constructor is not None and (actor.state == DEAD or not actor.is_supervised):
            self.drop_constructor(actor)
        if actor.state == DEAD:
            return 0
        self.move(actor, STARTING, actor.restart_count + 1, None)
        if actor.is_supervised:
            self.construct_again(actor)
        return self.neighbours.actor_changed(actor, False)

    cdef int construct_again(self, Actor actor) except -1:
        self.tasks.move(actor.constructor, WAITING)
        actor.constructor.wants_local = False
        self.tasks.objects.unblocked.append(actor.constructor)
        return 0

    cdef int fail_or_retry(self, Actor actor, TaskList calls, str report) except -1:
        """Retries or fails each call that may have been running when an incarnation ended."""
        cdef Task task
        if actor.state == DEAD:
            return self._fail_all(calls, actor.death)
        for task in reversed(calls.tasks()):
            if may_retry(task):
                self.tasks.retry(task, error_value("ActorUnavailableError", report))
                self.requeue(task)
                continue
            if task.is_cancelled:
                message = (
                    f"The task {task.definition.name}() was cancelled: cancel() was called, and "
                    "its actor died before it had stopped."
                )
                fields = {"task_id": task.result.hex()}
                self.tasks.fail(task, error_value("TaskCancelledError", message, fields))
                continue
            message = (
                f"The actor {describe_actor(actor)} is restarting: it died while "
                f"{task.definition.name}() was under way, which may have had some effect. Call it "
                f"again, or set max_task_retries to have that done for you.\n{report}"
            )
            fields = {"actor_id": actor.record.hex()}
            self.tasks.fail(task, error_value("ActorUnavailableError", message, fields))
        return self.list_for_sending(actor)

    cdef int stop_executing(self, Actor actor) except -1:
        """Ends this node's part as the actor's executing node.

        Other nodes' calls go back to their owner nodes, to follow the actor to where it runs next.
        """
        cdef TaskList calls
        cdef Task task
        if not actor.is_supervised:
            self.living.pop(actor, None)
            self.tasks.objects.stop_keeping(actor.record)
        for calls in [actor.ready, *actor.caller_queues.values()]:
            for task in calls.tasks() if actor.has_remote_calls else ():
                if task.owner_node is not None:
                    self.neighbours.return_to_owner(task)
            if calls is not actor.ready:
                self._advance(actor, calls)
        return 0

    cdef int _fail_all(self, TaskList tasks, bytes error) except -1:
        while tasks.count:
            self.tasks.fail(tasks.first(), error)
        return 0

    cdef int drop_constructor(self, Actor actor) except -1:
        self.tasks.close(actor.constructor)
        actor.constructor = None
        self.local.needs_pass = True
        return 0
