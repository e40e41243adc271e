"""What has become of tasks and actors, in bounded memory.

An attempt is recorded once: on the node where it ran, or else on the node that declared it failed.
The latest attempts are kept in a ring. Failures are also kept separately, with their errors, so
that a million successes do not push them out. The counts_by_name count every attempt.

This is the one part of the scheduler that reads a clock, and no decision depends on the times. A
history with no capacity, as in the simulation, reads no clock.
"""

cimport cython
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free

from raylite._core.scheduler.records cimport (
    CONSTRUCTOR, ENDS_ACTOR, Actor, Definition, Task, TaskCounts,
)
from raylite._core.serialization.decoder cimport decode_plain
from raylite._core.serialization.encoder cimport encode_plain
from raylite._core.wire.ids cimport id_to_bytes
from raylite._core.wire.layout cimport rl_id, rl_now_ns

from collections import OrderedDict, deque

cdef enum:
    KEPT_FAILURES = 1000
    KEPT_ACTORS = 1000
    TALLIED_NAMES = 1000
    ERROR_BYTES = 16384

OTHER_NAMES = "(other names)"


cdef void describe(Task task, Attempt* attempt) noexcept:
    attempt.task = task.result.id
    attempt.parent = task.parent_id
    attempt.actor = rl_id(0, 0, 0) if task.actor is None else task.actor.record.id
    attempt.submitted_ns = task.submitted_ns
    attempt.started_ns = attempt.ended_ns = attempt.worker = attempt.pid = 0
    attempt.label = <void*>task.definition.label
    attempt.number = <unsigned int>task.retries_used
    attempt.has_failed = False
    attempt.was_cancelled = task.is_cancelled
    if task.definition.kind == CONSTRUCTOR:
        attempt.number = <unsigned int>task.actor.restart_count
    if task.worker is not None:
        attempt.worker = task.worker.number
        attempt.pid = task.worker.pid
        attempt.started_ns = task.started_ns
        attempt.ended_ns = task.ended_ns
        if not task.ended_ns and (task.actor is None or task.actor.concurrency == 1):
            # A worker reports a task's start time only when the task ends. Until then, assume that
            # the task began as soon as it had been sent and the worker was free.
            attempt.started_ns = max(task.started_ns, task.worker.free_since_ns)


cdef tuple as_row(const Attempt* attempt):
    return (
        id_to_bytes(&attempt.task),
        id_to_bytes(&attempt.parent) if attempt.parent.node else None,
        id_to_bytes(&attempt.actor) if attempt.actor.node else None,
        <object>attempt.label,
        attempt.number,
        attempt.worker,
        attempt.pid,
        attempt.submitted_ns,
        attempt.started_ns,
        attempt.ended_ns,
        <bint>attempt.has_failed,
        <bint>attempt.was_cancelled,
    )


cdef bytes abridged(bytes error):
    """Shortens a long error: drops all fields but the message, and the middle of a long message."""
    if len(error) <= ERROR_BYTES:
        return error
    kind, fields = decode_plain(error)
    message = fields["message"]
    if len(message) > ERROR_BYTES // 2:
        message = f"{message[:ERROR_BYTES // 4]}\n[...]\n{message[-(ERROR_BYTES // 4):]}"
    return encode_plain((kind, {"message": message}))


def row_of(Task task not None):
    """The history row for the attempt that an open task is making."""
    cdef Attempt attempt
    describe(task, &attempt)
    return as_row(&attempt)


@cython.final
cdef class History:
    def __cinit__(self):
        self.failures = OrderedDict()
        self.counts_by_name = {}
        self.dead_actors = deque(maxlen=KEPT_ACTORS)

    def __dealloc__(self):
        cdef size_t slot
        for slot in range(min(self.capacity, self.count)):
            Py_XDECREF(<PyObject*>self.ring[slot].label)
        free(self.ring)

    def reserve(self, size_t capacity):
        """Sizes the ring, before the first task. Memory is touched only as the ring fills."""
        assert self.ring == NULL and self.count == 0
        if capacity:
            self.ring = <Attempt*>calloc(capacity, sizeof(Attempt))
            if self.ring == NULL:
                raise MemoryError(f"There is no room for a history of {capacity} tasks.")
            self.capacity = capacity

    def note_exit(self, Task task not None):
        """Marks a call that exits its actor on purpose.

        The caller gets an error, but the history counts the call as finished.
        """
        task.flags |= ENDS_ACTOR

    def rows_before(self, uint64_t position, size_t count):
        """Up to `count` attempts before `position` that are still in the ring, newest first."""
        cdef uint64_t oldest = self.count - min(self.capacity, self.count)
        cdef list rows = []
        position = min(position, self.count)
        while position > oldest and <size_t>len(rows) < count:
            position -= 1
            rows.append(as_row(&self.ring[position % self.capacity]))
        return rows

    cdef uint64_t now_ns(self) noexcept:
        return rl_now_ns() if self.capacity else 0

    cdef int define(self, Definition definition) except -1:
        definition.label = definition.name, <int>definition.kind, definition.job.settings["job_id"]
        key = definition.label[:2]
        if key not in self.counts_by_name and len(self.counts_by_name) >= TALLIED_NAMES:
            key = OTHER_NAMES, key[1]
        if key not in self.counts_by_name:
            self.counts_by_name[key] = TaskCounts()
        definition.task_counts = self.counts_by_name[key]
        return 0

    cdef void finished(self, Task task) noexcept:
        task.definition.task_counts.finished_count += 1
        if self.capacity:
            self._append(task)

    cdef int failed(self, Task task, bytes error) except -1:
        cdef Attempt* attempt
        if task.flags & ENDS_ACTOR:
            task.ended_ns = task.ended_ns or self.now_ns()
            self.finished(task)
            return 0
        task.definition.task_counts.failed_count += 1
        if self.capacity:
            attempt = self._append(task)
            attempt.has_failed = True
            if not attempt.ended_ns:
                attempt.ended_ns = rl_now_ns()
            if error is not self.last_error:
                self.last_error, self.last_abridged = error, abridged(error)
            self.failures[self.count - 1] = as_row(attempt), self.last_abridged
            if len(self.failures) > KEPT_FAILURES:
                self.failures.popitem(False)
        return 0

    cdef int actor_died(self, Actor actor) except -1:
        if actor.definition is not None:
            self.dead_actors.append((actor_row(actor), abridged(actor.death)))
        return 0

    cdef Attempt* _append(self, Task task) noexcept:
        cdef Attempt* attempt = &self.ring[self.next_slot]
        Py_INCREF(task.definition.label)
        Py_XDECREF(<PyObject*>attempt.label)
        describe(task, attempt)
        self.count += 1
        self.next_slot = 0 if self.next_slot + 1 == self.capacity else self.next_slot + 1
        return attempt


def actor_row(Actor actor not None):
    """The history row of an actor that this node has supervised or run."""
    return (
        actor.record.binary(),
        actor.definition.label,
        actor.name or (actor.definition.job.settings.get("namespace"), ""),
        actor.restart_count,
        actor.definition.description["is_detached"],
        actor.is_supervised,
        actor.definition.scheduling_class.shape.amounts,
    )
