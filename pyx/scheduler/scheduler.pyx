"""The scheduler's events. Each event changes the records; settle() then acts on the changes.

Nothing here does I/O (see effects.pyx), and no decision reads a clock, so the same code runs in the
daemon and in a seeded simulation.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.actors cimport ActorTable
from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.neighbours cimport Neighbours
from raylite._core.scheduler.objects cimport ObjectTable, add_reference_to_each, error_value
from raylite._core.scheduler.placement cimport LocalScheduler
from raylite._core.scheduler.records cimport (
    CONSTRUCTOR, DEAD, DYNAMIC, ENDED, FUNCTION, METHOD, PARKED, QUEUED, RESULTS, SENT, STREAM,
    WAITING, Actor, Definition, Job, Member, Process, Queue, Record, SchedulingClass, Task, Worker,
)
from raylite._core.scheduler.tasks cimport TaskManager, drops_results, may_retry
from raylite._core.wire.ids cimport id_from_bytes
from raylite._core.wire.layout cimport rl_id

from functools import partial
from itertools import islice

cdef enum:
    FREE_MEMORY_KILLS = 8  # for each task, beside one for each CPU

cdef dict KINDS = {"function": FUNCTION, "constructor": CONSTRUCTOR, "method": METHOD}
cdef dict OUTPUTS = {"streaming": STREAM, "dynamic": DYNAMIC}
cdef str JOB_ENDED = "its job ended"
CODE = "code", -1, ""  # the Record.producer_label of a pickled function or class


cdef bytes cancellation(Task task, str reason):
    if task.has_overrun:
        message = (
            f"The task {task.definition.name}() was stopped, since it ran for longer than its "
            f"timeout of {task.definition.description['timeout']:g} s. Raise the timeout, or give "
            "it less to do."
        )
        return error_value("TaskTimeoutError", message)
    message = f"The task {task.definition.name}() was cancelled: {reason}."
    return error_value("TaskCancelledError", message, {"task_id": task.result.hex()})


@cython.final
cdef class Scheduler:
    def __cinit__(
        self, Effects effects not None, Neighbours neighbours not None, uint32_t key,
        dict resources not None,
    ):
        self.effects = effects
        self.neighbours = neighbours
        self.objects = ObjectTable(effects, neighbours, key)
        self.tasks = TaskManager(effects, self.objects)
        self.local = LocalScheduler(effects, neighbours, self.tasks, resources)
        self.actors = ActorTable(neighbours, self.tasks, self.local)

    def define(self, Job job not None, Record record not None, dict description, Member owner_node):
        """Makes `record` name a function, constructor or method, with its options.

        `owner_node` is the node that sent the definition for its remote tasks, or None for a
        definition that was made on this node.
        """
        cdef Definition definition = Definition()
        definition.record = record
        definition.description = description
        definition.kind = KINDS[description["kind"]]
        definition.name = description["name"]
        definition.job = job
        definition.result_count = description["result_count"]
        definition.max_retries = description["max_retries"]
        definition.output = OUTPUTS.get(description.get("yields"), RESULTS)
        definition.priority = description.get("priority")
        definition.group = description.get("group", "")
        definition.workers = {}
        self.tasks.history.define(definition)
        self.method_count += definition.kind == METHOD
        if definition.kind != METHOD:
            definition.max_calls = description["max_calls"]
            definition.scheduling_class = self.local.scheduling_class(
                job, description, description["constraint"], owner_node
            )
            record.nested = [self.objects.obtain(object_id) for object_id in description["refs"]]
            add_reference_to_each(record.nested)
            if "code" in description:
                definition.code = self.objects.lookup(description["code"])
            if definition.code is not None:
                definition.code.producer_label = CODE
        record.attachment = definition
        return definition

    def submit_by_id(
        self, Process caller not None, bytes object_id, Definition definition not None,
        Actor actor, Task parent, list dependencies, list nested, bytes arguments,
    ):
        cdef rl_id id = id_from_bytes(object_id)
        return self.submit(
            caller, &id, definition, actor, parent, dependencies, nested, arguments, 0
        )

    cdef Task submit(
        self, Process caller, const rl_id* id, Definition definition, Actor actor, Task parent,
        list dependencies, list nested, bytes arguments, int flags,
    ):
        cdef Task task = self.tasks.open(
            caller, id, self.tasks.named(definition, arguments, flags), actor, parent, dependencies,
            nested,
        )
        self.tasks.set_arguments(task, arguments, flags)
        if parent is not None and task.scheduling_class is not None:
            self._capture(task, parent.scheduling_class or parent.worker.lease.scheduling_class)
        if definition.kind == CONSTRUCTOR and definition.description["is_detached"]:
            # This task never runs. It keeps the arguments alive until the head has references.
            self.tasks.move(task, PARKED)
            self.actors.stop_expecting(actor, True)
            self.neighbours.hand_over(task)
        else:
            self.admit(task)
        return task

    cdef int _capture(self, Task task, SchedulingClass outer) except -1:
        """Puts a task in its parent's placement group, if the parent captures child tasks."""
        group = None if outer.constraint is None else outer.constraint[0]
        if group is not None and group[2] and task.definition.description["may_be_captured"]:
            task.scheduling_class = self.local.scheduling_class(
                task.definition.job, task.definition.description,
                ((group[0], -1, True), (), None), None,
            )
        return 0

    cdef int admit(self, Task task) except -1:
        """Queues a newly opened task, or leaves it to wait for arguments, or cancels it."""
        cdef Definition definition = task.definition
        if definition.kind == METHOD:
            return self.actors.add_call(task)
        if definition.kind == CONSTRUCTOR:
            self.actors.add_constructor(task.actor, task)
            if definition.job.driver is None and not task.actor.outlives_job:
                self.actors.end(task.actor, f"{JOB_ENDED}.", True)
        elif definition.job.driver is None and not task.outlives_job:
            self._cancel(task, True, False, JOB_ENDED)
        elif task.parent is not None and task.parent.cancels_children:
            self._cancel(task, False, False, "its parent was cancelled")
        return self._start(task)

    cdef int _start(self, Task task) except -1:
        if task.state != WAITING or task.missing_count:
            return 0
        if task.definition.kind == METHOD:
            return self.actors.unblock(task)
        if task.wants_local and self.neighbours.localize(task):
            return 0
        self.tasks.move(task, QUEUED)
        return self.local.enqueue(
            task, task.is_rebuild or (task.wants_local and task.owner_node is None)
        )

    cpdef int yielded(self, Task task, uint64_t index, Record record) except -1:
        """Called once the record that Streams.item() returned has been completed."""
        if task.stream is None:
            return 0
        if task.owner_node is not None:
            return self.neighbours.report_item(task, index, record)
        if index + 1 == task.stream.limit:
            self._cancel(task, False, False, "it has rebuilt all that was lost")
        return 0

    cpdef int succeeded(self, Task task) except -1:
        """The task has returned. Its results have been completed, unless it drops them."""
        cdef Worker worker = task.worker
        if task.definition.kind == CONSTRUCTOR:
            self.tasks.history.finished(task)
            return self.actors.constructed(task.actor, None)
        if drops_results(task):
            self.tasks.fail(task, cancellation(task, "cancel() was called while it ran"))
        else:
            self.tasks.history.finished(task)
            self.tasks.close(task)
        return self._left_worker(worker, task)

    cpdef int failed(self, Task task, bytes error, list nested, bint is_retryable) except -1:
        cdef Worker worker = task.worker
        if task.definition.kind == CONSTRUCTOR:
            task.actor.record.nested = nested  # every later call fails with this error
            add_reference_to_each(nested)
            self.tasks.history.failed(task, error)
            # The actor may never be called, and then nobody would see the error.
            self.effects.report_unread(task.definition.label, error)
            return self.actors.constructed(task.actor, error)
        if is_retryable and may_retry(task):
            self.tasks.retry(task, error)
            if task.actor is None:
                self.local.enqueue(task, True)
            else:
                self.actors.requeue(task)
        else:
            self.tasks.fail(task, error, nested)
        return self._left_worker(worker, task)

    cdef int _left_worker(self, Worker worker, Task task) except -1:
        if task.actor is None:
            return self.local.finished(worker, task)
        self.local.set_blocked(worker, task.actor.lends_idle_cpus and worker.sent.count == 0)
        worker.is_stuck = False
        return self.actors.list_for_sending(task.actor)

    cpdef int blocked(self, Task task, Record awaited, bint is_certain, bint is_fetching) except -1:
        """Notes that a running task waits for an object.

        A plain task lends out its CPUs meanwhile, and so does an actor with `lends_cpus`.
        """
        if awaited is None or (awaited.is_ready and not is_fetching):
            return 0
        task.awaited = awaited
        task.awaits_for_certain = is_certain
        task.alternatives = None
        task.has_blocked = True
        if task.actor is not None and not task.actor.lends_cpus:
            return 0
        if task.actor is None:
            self.tasks.note_delay(task)
        return self.local.set_blocked(task.worker, True)

    cpdef int resumed(self, Task task) except -1:
        task.awaited = task.alternatives = None
        return self.local.set_blocked(task.worker, False)

    def lend_cpus(self, Task task not None, bint is_waiting):
        """Lends out a plain task's CPUs while it waits to submit more, or takes them back."""
        if task.worker is not None and task.actor is None:
            if is_waiting:
                self.tasks.note_delay(task)
            self.local.set_blocked(task.worker, is_waiting)

    def time_out(self, Task task not None, bint force):
        """Stops a running task that has passed its timeout, and without `force` its children."""
        task.has_overrun |= not task.is_cancelled
        self.cancel(task, force, not force, "its parent timed out")

    def cancel(self, Task task not None, bint force, bint recursive, str reason):
        self.objects.chores.start(self._cancel_tree(task, force, recursive, reason))

    def _cancel_tree(self, Task task, bint force, bint recursive, str reason):
        cdef list pending = [task]
        cdef Py_ssize_t count = 0
        while pending:
            count += 1
            if count % self.objects.chores.batch_size == 0:
                yield
            task = pending.pop()
            task.cancels_children |= recursive and task.actor is None and not task.is_cancelled
            if recursive and task.children:
                pending.extend(task.children)
            self._cancel(task, force, recursive, reason)

    cdef int _cancel(self, Task task, bint force, bint recursive, str reason) except -1:
        cdef Worker worker = task.worker
        if task.executing_node is not None:
            task.is_cancelled = True
            return self.neighbours.cancel_remote(task, force, recursive, reason)
        if task.state == SENT:
            if task.actor is None:
                self.local.take_back(worker)
            else:
                self.actors.take_back(task.actor)
        if task.state == ENDED:
            return 0
        if task.state != SENT:
            self.local.needs_pass = True
            if task.actor is None:
                return self.tasks.fail(task, cancellation(task, reason))
            return self.actors.withdraw(task, cancellation(task, reason))
        task.is_cancelled = True
        if task.stream is not None:
            self.tasks.streams.permit(task, -1)
        if not force or task.actor is not None:
            return self.effects.interrupt(worker, task)
        # If the worker has claimed a later task, then this task has finished, and killing the
        # worker would hit the later one.
        return self.local.dismiss(worker, True) if task is worker.sent.last() else 0

    def fail_waiting(self, Task task not None, str kind, str message):
        """Fails a task that cannot get a worker, or the actor that it is to construct."""
        if task.worker is not None and task.definition.kind == METHOD:
            self.actors.take_back(task.actor)
        if task.state == SENT or task.state == ENDED:
            return
        if task.is_rebuild:
            kind, message = "ObjectReconstructionFailedError", (
                f"A result of {task.definition.name}() is lost with its node, and the task cannot "
                f"run again to rebuild it. {message}"
            )
        if task.definition.kind == CONSTRUCTOR:
            self.actors.end(task.actor, message, True, {"has_failed": True}, kind)
        elif task.definition.kind == METHOD:
            self.actors.withdraw(task, error_value(kind, message))
        else:
            self.tasks.fail(task, error_value(kind, message))
            self.local.needs_pass = True

    def for_each_waiting(self, Queue queue not None, fail):
        """Calls `fail` with each task that waits in the queue now. It must remove the task."""
        tasks = iter(lambda: queue.tasks.first(), None)
        self.objects.chores.for_each(islice(tasks, queue.tasks.count), fail)

    def end_worker(self, Worker worker not None, bint at_once):
        """Ends a worker. Its task is retried, or its actor restarted, as after any other death."""
        self.local.dismiss(worker, at_once)

    def worker_started(self, Worker worker not None):
        worker.has_started = True
        worker.began_at = self.local.now
        worker.free_since_ns = self.tasks.history.now_ns()
        if worker.lease is not None:
            worker.lease.scheduling_class.pool.failed_starts = 0

    def worker_lingers(self, Worker worker not None):
        """Handles a dismissed worker that waits for its threads, which may take any time.

        The worker's calls fail and its resources are freed. Returns False, and does neither, if the
        worker has work that is to run again: the worker must exit before that work restarts.
        """
        cdef Actor actor = worker.actor
        if not worker.is_leaving or (worker.sent.count if actor is None else actor.state != DEAD):
            return False
        if actor is not None and not worker.is_lingering:
            self.actors.worker_died(worker, "", False)
        worker.is_lingering = True
        self.local.end_lease_of(worker)
        return True

    def worker_died(self, Worker worker not None, str report, bint lacked_memory):
        """Called once all of a dead worker's frames are handled. `report` says how it died."""
        cdef Queue queue = worker.lease
        cdef bint failed_to_start = not (worker.has_started or worker.is_leaving)
        worker.is_alive = False
        self.local.dismiss(worker, True)
        if worker.actor is not None and not worker.is_lingering:
            self.actors.worker_died(worker, report, lacked_memory)
        else:
            for task in worker.sent.tasks():
                self._task_died(task, report, lacked_memory)
        self.local.remove(worker)
        self.process_gone(worker, f"the worker that created it (pid {worker.pid}) died")
        if failed_to_start and queue is not None and self.local.note_failed_start(queue):
            self.for_each_waiting(queue, partial(self._fail_unstarted, report))

    def _fail_unstarted(self, str report, Task task):
        kind = "WorkerCrashedError" if task.actor is None else "ActorDiedError"
        message = f"No worker could be started for {task.definition.name}().\n{report}"
        self.fail_waiting(task, kind, message)

    def _task_died(self, Task task, str report, bint lacked_memory):
        cdef Queue queue = task.worker.lease
        kind = "OutOfMemoryError" if lacked_memory else "WorkerCrashedError"
        if task.is_cancelled:
            has_job = task.outlives_job or task.definition.job.driver is not None
            reason = "cancel() was called, and its worker has ended" if has_job else JOB_ENDED
            self.tasks.fail(task, cancellation(task, reason))
        elif may_retry(task):
            # A task that was killed while others used much memory may fit once they have ended, so
            # it uses up no retry. They may never end, so that holds only for so many kills.
            is_free = lacked_memory and task.worker.had_rivals and (
                task.memory_kill_count < min(FREE_MEMORY_KILLS + self.local.idle_limit, 255)
            )
            if lacked_memory:
                self.local.pause_for_memory(queue, task.memory_kill_count if is_free else 0)
            task.memory_kill_count += is_free
            self.tasks.retry(task, error_value(kind, report), not is_free)
            self.local.enqueue(task, True)
        else:
            message = (
                f"The worker running {task.definition.name}() died, and the task has no retries "
                f"left (max_retries={task.definition.max_retries}).\n{report}"
            )
            self.tasks.fail(task, error_value(kind, message))

    def driver_gone(self, Process driver not None):
        driver.is_alive = False
        self.end_job(driver.job)
        self.process_gone(driver, JOB_ENDED)

    def end_job(self, Job job not None):
        """Ends the job's tasks and actors, except detached actors and what descends from them."""
        cdef Actor actor
        job.driver = None
        for actor in list(self.actors.living):
            if actor.definition.job is job and not actor.outlives_job:
                self.actors.end(actor, f"{JOB_ENDED}.", is_busy(actor))
        self.objects.remove_all_references(job.reference_holder)
        self.objects.chores.start(self._end_tasks(job))

    def _end_tasks(self, Job job):
        job.is_ending = True
        yield from self.objects.chores.in_batches(job.open_tasks.walk(), self._end_with_job)
        job.is_ending = False
        self.local.needs_pass = True
        self.local.dismiss_idle(job)

    def _end_with_job(self, Task task):
        if task.actor is None and not task.outlives_job:
            self._cancel(task, True, False, JOB_ENDED)

    def process_gone(self, Process process not None, str reason):
        cdef Actor actor
        cdef bint is_retiring = isinstance(process, Worker) and (<Worker>process).is_retiring
        for actor in list(process.actors):
            if is_retiring:
                # The worker is merely no longer needed, but the actors that it created may be. The
                # job's driver becomes their owner.
                del process.actors[actor]
                actor.owner = None if actor.outlives_job else process.job.driver
                if actor.owner is not None:
                    actor.owner.actors[actor] = None
            else:
                remedy = "Give it lifetime='detached' to have it outlive its creator."
                self.actors.end(actor, f"{reason}. {remedy}", is_busy(actor))
        for actor in list(process.declared):
            self.actors.stop_expecting(actor, False)
        self.tasks.streams.process_gone()
        self.objects.remove_all_references(process)

    cpdef int collect_garbage(self) except -1:
        """Frees a batch of unreferenced records, and ends the actors and definitions they name."""
        self.objects.collect()
        while self.objects.freed_attachments:
            self._end_attachment(self.objects.freed_attachments.pop())
        return 0

    cpdef bint settle(self, double now) except -1:
        """Frees, queues and sends what the events call for. Returns whether work remains."""
        cdef ObjectTable objects = self.objects
        cdef Py_ssize_t budget = objects.chores.batch_size
        cdef bint has_more
        cdef Queue queue
        self.local.now = now
        self.tasks.history.turn_ns = <uint64_t>(now * 1e9)
        objects.chores.step()
        self.collect_garbage()
        while objects.unblocked and budget:
            budget -= 1
            self._start(<Task>objects.unblocked.popleft())
        self.local.place()
        while self.local.refused:
            queue = self.local.refused.pop()
            for task in queue.tasks.tasks(objects.chores.batch_size):
                self.fail_waiting(task, *queue.scheduling_class.refusal)
        self.actors.send_calls()
        has_more = objects.packs.settle(not objects.chores.pending)
        return has_more or self.local.needs_pass or len(objects.pending_free) > 0 or (
            bool(objects.unblocked) or bool(objects.chores.pending)
        )

    cdef int _end_attachment(self, object attachment) except -1:
        if isinstance(attachment, Actor):
            del self.actors.known[attachment]
            self.actors.stop_expecting(attachment, False)
            if (<Actor>attachment).is_supervised:
                self.actors.end(attachment, "its last handle was deleted.", False)
            return 0
        self.method_count -= (<Definition>attachment).kind == METHOD
        for worker in (<Definition>attachment).workers:
            self.effects.forget(worker, attachment)
        (<Definition>attachment).workers.clear()
        return 0

    def tick(self, double now):
        """To be called every TICK_S for as long as it returns True, and after any new work."""
        self.local.now = now
        return self.local.tick()


cdef bint is_busy(Actor actor) noexcept:
    return actor.worker is not None and actor.worker.sent.count > 0


TICK_S = 0.05
