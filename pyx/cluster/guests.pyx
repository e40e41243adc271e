"""A host's side of another node's task. exports.pyx is the other side.

A guest is scheduled, and retried, as any other task is, but is never passed on to a third node.
It waits for its arguments to be pulled before it asks for resources.
"""

cimport cython
from libc.stdint cimport uint64_t

from raylite._core.cluster.holds cimport Holds
from raylite._core.cluster.post cimport Post
from raylite._core.scheduler.objects cimport hold_each
from raylite._core.scheduler.records cimport (
    ALIVE, CONSTRUCTOR, DEAD, ENDED, FUNCTION, METHOD, QUEUED, SENT, STARTING, Actor, Definition,
    Member, Record, Task,
)
from raylite._core.scheduler.scheduler cimport Scheduler
from raylite._core.scheduler.tasks cimport result_at
from raylite._core.wire.ids cimport id_from_bytes, id_to_bytes
from raylite._core.wire.layout cimport rl_id


cdef tuple offer(Record record, Member home):
    """Describes a result for its home. One that is stored, or holds refs, is kept for it."""
    binaries = None
    if record.nested is not None:
        binaries = [id_to_bytes(&(<Record>each).id) for each in record.nested]
    record.is_kept |= home.is_alive and (record.blob is not None or binaries is not None)
    return record.data, record.is_error, 0 if record.blob is None else record.blob.size, binaries


@cython.final
cdef class Guests:
    def __cinit__(self, Post post, Scheduler scheduler, Holds holds):
        self.post = post
        self.scheduler = scheduler
        self.holds = holds
        post.handlers.update(
            define=self._define, run=self._run, recall=self._recall, cancel=self._cancel,
            has_read=self._has_read, hold_arguments=self._hold_arguments,
        )

    def _define(self, Member home, bytes binary, dict description, dict job_settings):
        cdef rl_id id = id_from_bytes(binary)
        cdef Record record = self.scheduler.objects.create(&id)
        record.is_kept = True
        self.scheduler.define(self.post.agent.job(job_settings), record, description, home)

    def _run(
        self, Member home, bytes binary, bytes definition_id, bytes arguments, int flags,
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
            self.post.send_after_holds(home, ("returned", binary, retries_used))
            return
        if described is not None:
            dependencies = [
                self.holds.learn(self.scheduler.objects.obtain(each), data, is_error, size, place)
                for each, data, is_error, size, place in described
            ]
        id = id_from_bytes(binary)
        task = self.scheduler.book.open(home, &id, definition, actor, None, dependencies, None)
        task.origin = home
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
            task.caller_key = home.key, extras[2]
            task.is_rebuild = extras[2] is None
        else:
            self.has_traffic = True
            if extras[0] != definition.work_class.constraint:
                task.work_class = self.scheduler.placer.work_class(
                    definition.job, definition.description, extras[0], home
                )
        self.scheduler.admit(task)

    def _hosted(self, bytes binary, incarnation):
        cdef Record record = self.scheduler.objects.lookup(binary)
        cdef Actor actor = None if record is None else record.attachment
        if actor is None or actor.state == DEAD:
            return actor
        is_here = actor.worker is not None and actor.state == ALIVE
        return actor if is_here and actor.restart_count == incarnation else None

    def _host(self, Definition definition, bytes binary, incarnation, tuple name, bytes interface):
        cdef rl_id id = id_from_bytes(binary)
        # The record is kept, not held: a host must not be what keeps an actor alive.
        cdef Record record = self.scheduler.objects.find(&id) or self.scheduler.objects.create(&id)
        cdef Actor actor = record.attachment
        if actor is not None and (actor.worker is not None or actor.constructor is not None):
            return None  # an incarnation that an earlier head placed here has yet to end
        actor = self.scheduler.actors.declare(None, record, definition, name, interface)
        if actor.state != DEAD:
            actor.state = STARTING
            actor.restart_count = incarnation
            actor.host = None
        return actor

    cdef int report(self, Task guest) except -1:
        cdef Py_ssize_t index
        values = [
            offer(result_at(guest, index), guest.origin)
            for index in range(guest.definition.result_count)
        ]
        self.has_traffic |= guest.actor is None
        return self.post.send_after_holds(
            guest.origin, ("done", id_to_bytes(&guest.result.id), guest.retries_used, values)
        )

    cdef int report_item(self, Task guest, uint64_t index, Record record) except -1:
        message = "item", id_to_bytes(&guest.result.id), index, offer(record, guest.origin)
        return self.post.send_after_holds(guest.origin, message)

    def _has_read(self, Member home, bytes binary, count):
        cdef Task guest = self._guest_of(home, binary)
        if guest is not None:
            self.scheduler.book.streams.has_read(guest, count)

    def _hold_arguments(self, Member home, bytes binary, list nested):
        """The home is leaving, and has held the refs inside this call's arguments so far."""
        cdef Task guest = self._guest_of(home, binary)
        if guest is not None and guest.nested is None:
            guest.nested = [self.scheduler.objects.obtain(each) for each in nested]
            hold_each(guest.nested)

    cdef int bounce(self, Task guest) except -1:
        cdef Member home = guest.origin
        self.has_traffic = True
        guest.origin = None
        self.scheduler.book.close(guest)
        if guest.definition.kind == CONSTRUCTOR:
            guest.actor.constructor = None
            self.scheduler.actors.stop_hosting(guest.actor)
        return self.post.send_after_holds(
            home, ("returned", guest.result.binary(), guest.retries_used)
        )

    cdef Task _guest_of(self, Member home, bytes binary):
        cdef Record record = self.scheduler.objects.lookup(binary)
        if record is None or record.task is None or record.task.origin is not home:
            return None
        return record.task

    def _recall(self, Member home, list binaries):
        """Gives back those that wait for resources. Those that are pulling arguments stay."""
        cdef Task guest
        for binary in reversed(binaries):
            guest = self._guest_of(home, binary)
            if guest is not None and guest.state == SENT and guest.definition.kind == FUNCTION:
                self.scheduler.placer.take_back(guest.worker)
            if guest is not None and guest.state == QUEUED:
                self.bounce(guest)

    def _cancel(self, Member sender, bytes binary, bint force, bint recursive, str reason):
        """From a task's home to its host, or from any holder of its ref to its home."""
        cdef Record record = self.scheduler.objects.lookup(binary)
        cdef Task task = None if record is None else record.task
        if task is not None and (task.origin is sender or not task.is_rebuild):
            self.scheduler.cancel(task, force, recursive, reason)

    cdef int member_died(self, Member member) except -1:
        cdef Record record
        cdef Task guest
        for record in self.scheduler.objects.all_records():
            guest = record.task
            if guest is None or guest.origin is not member or guest.state == ENDED:
                continue
            if guest.definition.kind == METHOD and member.successor and guest.stream is None:
                continue  # its program has ended in good order, and has left the call to run
            if guest.definition.kind != CONSTRUCTOR:
                self.scheduler.cancel(guest, True, True, f"its home, {member}, died")
            elif guest.worker is None and guest.actor.state != DEAD:
                self.bounce(guest)  # a detached actor's: the next head will place it again
        return 0
