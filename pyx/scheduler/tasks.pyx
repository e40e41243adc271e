"""The life of a task, wherever it runs: its references, and the states that it passes through."""

cimport cython
from libc.stdint cimport UINT32_MAX, int32_t, uint32_t, uint64_t

from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.history cimport History
from raylite._core.scheduler.objects cimport ObjectTable, add_reference_to_each, error_value
from raylite._core.scheduler.records cimport (
    CONSTRUCTOR, ENDED, FUNCTION, METHOD, PARKED, QUEUED, RESULTS, SENT, WAITING, Actor,
    Definition, Member, Process, Record, Route, Task, TaskState, Worker, size_of, untracked,
)
from raylite._core.scheduler.streams cimport Streams
from raylite._core.serialization.decoder cimport decode_plain
from raylite._core.wire.cursor cimport task_name
from raylite._core.wire.layout cimport RL_NAMED, rl_id

from functools import lru_cache

# For each state, the states that may follow it, as bits.
cdef int[5] ALLOWED
ALLOWED[<int>WAITING] = 1 << QUEUED | 1 << PARKED | 1 << ENDED
ALLOWED[<int>QUEUED] = 1 << WAITING | 1 << SENT | 1 << ENDED
ALLOWED[<int>SENT] = 1 << WAITING | 1 << QUEUED | 1 << PARKED | 1 << ENDED
ALLOWED[<int>PARKED] = 1 << WAITING | 1 << PARKED | 1 << ENDED
ALLOWED[<int>ENDED] = 0


@lru_cache(1)  # All the calls that were queued for one actor share one value.
def _for_unsent_call(bytes death):
    kind, fields = decode_plain(death)
    return error_value(kind, fields["message"], {**fields, "may_have_run": False})


@cython.final
cdef class TaskManager:
    def __cinit__(self, Effects effects not None, ObjectTable objects not None):
        self.effects = effects
        self.objects = objects
        self.streams = Streams(objects)
        self.history = History()

    cdef Task open(
        self, Process caller, const rl_id* id, Definition definition, Actor actor, Task parent,
        list dependencies, list nested,
    ):
        """Makes a task and its results. Until it ends, the task references those and its inputs.

        If the caller is a node, the task is a remote task or a rebuild: its results may exist
        already, and the caller is given no reference to them.
        """
        cdef bint is_new = not isinstance(caller, Member)
        cdef Task task = Task.__new__(Task)
        cdef rl_id result_id = id[0]
        cdef Record record
        cdef uint32_t index
        self.last_sequence += 1
        self.open_count += 1
        task.sequence = self.last_sequence
        task.submitted_ns = self.history.now_ns()
        definition.task_counts.state_counts[<int>WAITING] += 1
        task.caller_key = caller
        task.scheduling_class = definition.scheduling_class
        task.definition = definition
        task.actor = actor
        task.dependencies = untracked(dependencies)
        task.nested = untracked(nested)
        definition.job.open_tasks.add(task)
        definition.record.ref_count += 1
        if definition.kind == METHOD:
            actor.record.ref_count += 1
        add_reference_to_each(dependencies)
        add_reference_to_each(nested)

        if definition.result_count > 1:
            task.other_results = untracked([])
        for index in range(max(definition.result_count, <uint32_t>1)):
            result_id.serial = id.serial + index
            record = None if is_new else self.objects.find(&result_id)
            if record is None:
                record = self.objects.create(&result_id)
            record.ref_count += 1
            record.task = task
            record.producer_label = definition.label
            if is_new and definition.result_count:
                self.objects.add_reference(caller, record)
                record.watcher = caller
            # A remote task with no results sends its owner node no error, so this node reports it.
            record.is_unread = is_new or not definition.result_count
            if index:
                task.other_results.append(record)
            else:
                task.result = record
        if definition.output != RESULTS:
            self.streams.open(task, caller)

        if dependencies is not None:
            for record in dependencies:
                record.is_unread = False  # an error in a dependency becomes this task's error
                if record.is_foreign and not (record.is_ready or record.is_watched):
                    self.objects.neighbours.watch(record)
                if not record.is_ready:
                    task.missing_count += 1
                    if record.dependents is None:
                        record.dependents = untracked([])
                    record.dependents.append(task)

        if isinstance(caller, Worker) and (<Worker>caller).actor is not None:
            task.outlives_job = (<Worker>caller).actor.outlives_job
        if definition.priority is not None:
            task.priority = definition.priority
        elif parent is not None:
            task.priority = parent.priority
        if parent is not None:
            task.parent_id = parent.result.id
            if parent.worker is not None and parent.worker.thread_of is caller:
                task.caller_key = parent.worker
            task.depth = parent.depth + (parent.definition.kind == FUNCTION)
            task.outlives_job |= parent.outlives_job and parent.definition.kind == FUNCTION
            if definition.kind != CONSTRUCTOR:
                task.parent = parent
                if parent.children is None:
                    parent.children = {}
                parent.children[task] = None
        return task

    cdef Definition named(self, Definition definition, bytes arguments, int flags):
        """The definition for a task: a copy that only this task has, if it has a name of its own.

        Workers and other nodes know only the original, which is the attachment of the same record.
        """
        if not flags & RL_NAMED or definition.kind == CONSTRUCTOR:
            return definition
        cdef Definition copy = Definition.__new__(Definition)
        copy.name = task_name(arguments, len(arguments))
        copy.record = definition.record
        copy.description = definition.description
        copy.kind = definition.kind
        copy.job = definition.job
        copy.result_count = definition.result_count
        copy.max_retries = definition.max_retries
        copy.max_calls = definition.max_calls
        copy.output = definition.output
        copy.priority = definition.priority
        copy.group = definition.group
        copy.code = definition.code
        copy.scheduling_class = definition.scheduling_class
        self.history.define(copy)
        return copy

    cdef void set_arguments(self, Task task, bytes arguments, int flags) noexcept:
        task.arguments = arguments
        task.flags = flags
        self.objects.packs.count_arguments(arguments, 1)

    cdef int move(self, Task task, TaskState target) except -1:
        """The one place where a task's state changes.

        The task leaves its TaskList, and its worker or executing node.
        """
        assert ALLOWED[<int>task.state] >> target & 1, (
            f"task {task.result.hex()} ({task.definition.name}) cannot go "
            f"from state {<int>task.state} to {<int>target}"
        )
        if task.executing_node is not None:
            if task.definition.kind != METHOD:
                (<Route>task.task_list.owner).queue.away_count -= 1
                (<Route>task.task_list.owner).delayed_count -= task.is_delayed
            task.definition.task_counts.away_count -= 1
            task.executing_node = None
            task.has_finished_remotely = task.is_delayed = False
        if task.is_pulling:
            task.is_pulling = False
            task.scheduling_class.pulling_count -= 1
        if task.task_list is not None:
            task.task_list.remove(task)
        if task.state == SENT:
            task.worker = task.awaited = task.alternatives = None
            if task.pinned is not None:
                self.effects.unpin(task.pinned)
                task.pinned = None
        task.definition.task_counts.state_counts[<int>task.state] -= 1
        task.definition.task_counts.state_counts[<int>target] += 1
        task.state = target
        return 0

    cdef int note_delay(self, Task task) except -1:
        """Notes that the task waits for other work, which may need the room reserved for the task.

        So the task stops counting as pulling, and a remote task gives up its place in its lease.
        """
        if task.is_pulling:
            task.is_pulling = False
            task.scheduling_class.pulling_count -= 1
        if (
            task.owner_node is not None and task.scheduling_class is not None
            and not task.is_delayed
        ):
            task.is_delayed = True
            self.objects.neighbours.report_delay(task)
        return 0

    cdef int mark_sent(self, Task task) except -1:
        """Moves the task to SENT, and weighs the small values that may travel with it."""
        cdef uint64_t weight = len(task.arguments)
        self.move(task, SENT)
        if task.dependencies is not None:
            for record in task.dependencies:
                if (<Record>record).data is not None or (<Record>record).pack is not None:
                    weight += size_of(<Record>record)
        task.weight = min(weight, <uint64_t>UINT32_MAX)
        return 0

    cdef int send(self, Task task, Worker worker) except -1:
        self.mark_sent(task)
        task.worker = worker
        task.started_ns = self.history.turn_ns
        task.ended_ns = 0
        task.ticket = worker.next_ticket
        worker.next_ticket += 1
        worker.sent.push(task)
        return self.effects.send_task(worker, task)

    cdef list revoke(self, Worker worker):
        """Takes back the worker's unclaimed tasks, latest first. The caller queues them again."""
        cdef list revoked = []
        cdef uint32_t first_unclaimed
        cdef Task task = worker.sent.last()
        if task is None:
            return revoked
        first_unclaimed = self.effects.revoke(worker, worker.next_ticket)
        while task is not None and <int32_t>(task.ticket - first_unclaimed) >= 0:
            self.move(task, QUEUED)
            revoked.append(task)
            task = worker.sent.last()
        # The revoked frames stay in the worker's memory until it is free to skip them.
        worker.is_stuck |= len(revoked) > 0
        return revoked

    cdef int fail(self, Task task, bytes error, list nested=None) except -1:
        cdef Py_ssize_t index
        self.history.failed(task, error)
        if task.actor is not None and error is task.actor.death:
            nested = task.actor.record.nested
            if task.state != SENT and task.definition.max_retries == 0:
                error = _for_unsent_call(error)
        if task.stream is not None:
            task.stream.error = error
        for index in range(max(task.definition.result_count, <uint32_t>1)):
            self.objects.complete(result_at(task, index), error, None, nested, True)
        return self.close(task)

    cdef int retry(self, Task task, bytes error, bint counts=True) except -1:
        """Records a failed attempt of a task that is to run again. The caller queues the task."""
        self.history.failed(task, error)
        task.retries_used += counts
        return self.move(task, QUEUED)

    cdef int close(self, Task task) except -1:
        cdef Py_ssize_t index
        cdef Record record
        self.move(task, ENDED)
        if task.stream is not None:
            self.streams.close(task)
        if task.owner_node is not None:
            self.objects.neighbours.report(task)
        self.open_count -= 1
        task.definition.job.open_tasks.remove(task)
        self.objects.packs.count_arguments(task.arguments, -1)
        for index in range(max(task.definition.result_count, <uint32_t>1)):
            record = result_at(task, index)
            record.task = None
            self.objects.release(record)
        self.objects.release_each(task.dependencies)
        self.objects.release_each(task.nested)
        self.objects.release(task.definition.record)
        if task.definition.kind == METHOD:
            self.objects.release(task.actor.record)
        if task.parent is not None:
            del task.parent.children[task]
        if task.children is not None:
            for child in task.children:
                (<Task>child).parent = None
        # A cancelled task stays in the `dependents` of an argument that it waited for, so an ended
        # task must keep little memory alive.
        task.parent = task.children = task.dependencies = task.nested = task.arguments = None
        task.other_results = None
        return 0
