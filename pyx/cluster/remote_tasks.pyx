"""A host's side of another node's task. exports.pyx is the other side.

A guest is scheduled, and retried, as any other task is, but is never passed on to a third node.
It waits for its arguments to be pulled before it asks for resources.
"""

cimport cython
from libc.stdint cimport uint64_t

from raylite._core.cluster.references cimport References
from raylite._core.cluster.bus cimport MessageBus
from raylite._core.scheduler.objects cimport add_reference_to_each
from raylite._core.scheduler.records cimport (
    ALIVE, CONSTRUCTOR, DEAD, ENDED, FUNCTION, METHOD, QUEUED, SENT, STARTING, Actor, Definition,
    Member, Record, Task,
)
from raylite._core.scheduler.scheduler cimport Scheduler
from raylite._core.scheduler.tasks cimport result_at
from raylite._core.wire.ids cimport id_from_bytes, id_to_bytes
from raylite._core.wire.layout cimport rl_id


cdef tuple offer(Record record, Member owner):
    """Describes a result for its home. One that is stored, or holds refs, is kept for it."""
    object_ids = None
    if record.nested is not None:
        object_ids = [id_to_bytes(&(<Record>each).id) for each in record.nested]
    record.is_kept |= owner.is_alive and (record.blob is not None or object_ids is not None)
    return record.data, record.is_error, 0 if record.blob is None else record.blob.size, object_ids


@cython.final
cdef class RemoteTasks:
    def __cinit__(self, MessageBus bus, Scheduler scheduler, References references):
        self.bus = bus
        self.scheduler = scheduler
        self.references = references
        bus.handlers.update(
            define=self._define, run=self._run, recall=self._recall, cancel=self._cancel,
            has_read=self._has_read, hold_arguments=self._hold_arguments,
        )

    def _define(self, Member owner, bytes object_id, dict description, dict job_settings):
        cdef rl_id id = id_from_bytes(object_id)
        cdef Record record = self.scheduler.objects.create(&id)
        record.is_kept = True
        self.scheduler.define(self.bus.agent.job(job_settings), record, description, owner)

    def _run(
        self, Member owner, bytes object_id, bytes definition_id, bytes arguments, int flags,
        list described, depth, priority, retries_used, bint outlives_job, bytes parent,
        uint64_t age_ns, tuple extras,
    ):
        cdef rl_id id = id_from_bytes(definition_id)
        cdef Definition definition = self.scheduler.objects.find(&id).attachment
        cdef list dependencies = None
        cdef Actor actor = None
        cdef Task task
        if definition.kind == METHOD:
            actor = self._hosted(extras[0], extras[1])
        elif definition.kind == CONSTRUCTOR:
            actor = self._host(definition, *extras[1:])
        if actor is None and definition.kind != FUNCTION:
            self.bus.send_after_barrier(owner, ("returned", object_id, retries_used))
            return
        if described is not None:
            dependencies = [
                self.references.learn(self.scheduler.objects.obtain(each), data, is_error, size, place)
                for each, data, is_error, size, place in described
            ]
        id = id_from_bytes(object_id)
        task = self.scheduler.tasks.open(owner, &id, definition, actor, None, dependencies, None)
        task.owner_node = owner
        task.wants_local = True
        task.arguments = arguments
        task.flags = flags
        task.depth = depth
        task.priority = priority
        task.retries_used = retries_used
        task.outlives_job = outlives_job
        task.submitted_ns -= min(age_ns, task.submitted_ns)
        if parent is not None:
            task.parent_id = id_from_bytes(parent)
        if definition.kind == METHOD:
            task.caller_key = owner.key, extras[2]
            task.is_rebuild = extras[2] is None
        else:
            self.has_traffic = True
            if extras[0] != definition.scheduling_class.constraint:
                task.scheduling_class = self.scheduler.local.scheduling_class(
                    definition.job, definition.description, extras[0], owner
                )
        self.scheduler.admit(task)

    def _hosted(self, bytes object_id, incarnation):
        cdef Record record = self.scheduler.objects.lookup(object_id)
        cdef Actor actor = None if record is None else record.attachment
        if actor is None or actor.state == DEAD:
            return actor
        is_here = actor.worker is not None and actor.state == ALIVE
        return actor if is_here and actor.restart_count == incarnation else None

    def _host(self, Definition definition, bytes object_id, incarnation, tuple name, bytes interface):
        cdef rl_id id = id_from_bytes(object_id)
        # The record is kept, not held: a host must not be what keeps an actor alive.
        cdef Record record = self.scheduler.objects.find(&id) or self.scheduler.objects.create(&id)
        cdef Actor actor = record.attachment
        if actor is not None and (actor.worker is not None or actor.constructor is not None):
            return None  # an incarnation that an earlier head placed here has yet to end
        actor = self.scheduler.actors.declare(None, record, definition, name, interface)
        if actor.state != DEAD:
            self.scheduler.actors.move(actor, STARTING, incarnation, None)
        return actor

    cdef int report(self, Task task) except -1:
        cdef Py_ssize_t index
        values = [
            offer(result_at(task, index), task.owner_node)
            for index in range(task.definition.result_count)
        ]
        self.has_traffic |= task.actor is None
        return self.bus.send_after_barrier(
            task.owner_node, ("done", id_to_bytes(&task.result.id), task.retries_used, values)
        )

    cdef int report_item(self, Task task, uint64_t index, Record record) except -1:
        message = "item", id_to_bytes(&task.result.id), index, offer(record, task.owner_node)
        return self.bus.send_after_barrier(task.owner_node, message)

    def _has_read(self, Member owner, bytes object_id, count):
        cdef Task task = self._task_of(owner, object_id)
        if task is not None:
            self.scheduler.tasks.streams.has_read(task, count)

    def _hold_arguments(self, Member owner, bytes object_id, list nested):
        """The home is leaving, and has held the refs inside this call's arguments so far."""
        cdef Task task = self._task_of(owner, object_id)
        if task is not None and task.nested is None:
            task.nested = [self.scheduler.objects.obtain(each) for each in nested]
            add_reference_to_each(task.nested)

    cdef int bounce(self, Task task) except -1:
        cdef Member owner = task.owner_node
        self.has_traffic = True
        task.owner_node = None
        self.scheduler.tasks.close(task)
        if task.definition.kind == CONSTRUCTOR:
            task.actor.constructor = None
            self.scheduler.actors.stop_executing(task.actor)
        return self.bus.send_after_barrier(
            owner, ("returned", task.result.binary(), task.retries_used)
        )

    cdef Task _task_of(self, Member owner, bytes object_id):
        cdef Record record = self.scheduler.objects.lookup(object_id)
        if record is None or record.task is None or record.task.owner_node is not owner:
            return None
        return record.task

    def _recall(self, Member owner, list object_ids):
        """Gives back those that wait for resources. Those that are pulling arguments stay."""
        cdef Task task
        for object_id in reversed(object_ids):
            task = self._task_of(owner, object_id)
            if task is not None and task.state == SENT and task.definition.kind == FUNCTION:
                self.scheduler.local.take_back(task.worker)
            if task is not None and task.state == QUEUED:
                self.bounce(task)

    def _cancel(self, Member sender, bytes object_id, bint force, bint recursive, str reason):
        """From a task's home to its host, or from any holder of its ref to its home."""
        cdef Record record = self.scheduler.objects.lookup(object_id)
        cdef Task task = None if record is None else record.task
        if task is not None and (task.owner_node is sender or not task.is_rebuild):
            self.scheduler.cancel(task, force, recursive, reason)

    cdef int member_died(self, Member member) except -1:
        cdef Record record
        cdef Task task
        for record in self.scheduler.objects.all_records():
            task = record.task
            if task is None or task.owner_node is not member or task.state == ENDED:
                continue
            if task.definition.kind == METHOD and member.successor and task.stream is None:
                continue  # its program has ended in good order, and has left the call to run
            if task.definition.kind != CONSTRUCTOR:
                self.scheduler.cancel(task, True, True, f"its home, {member}, died")
            elif task.worker is None and task.actor.state != DEAD:
                self.bounce(task)  # a detached actor's: the next head will place it again
        return 0
