"""The owner node's side of a task that runs on another node. remote_tasks.pyx is the other side.

The task stays open here, with its references, until its executing node answers with results, gives
the task back, or dies. Only an answer from the node that the task was last sent to is accepted.
"""

cimport cython

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.cluster.lineage cimport Lineages
from raylite._core.cluster.pulls cimport PullManager
from raylite._core.cluster.references cimport References
from raylite._core.scheduler.objects cimport add_reference_to_each, error_value, has_copies
from raylite._core.scheduler.records cimport (
    ALIVE, CONSTRUCTOR, DEAD, METHOD, QUEUED, STARTING, Actor, Definition, Member, Process,
    Queue, Record, Route, Task, is_here,
)
from raylite._core.scheduler.resources cimport Resources
from raylite._core.scheduler.scheduler cimport Scheduler
from raylite._core.scheduler.tasks cimport may_retry, result_at
from raylite._core.wire.ids cimport id_to_bytes
from raylite._core.wire.messages cimport Builder

cdef enum:
    # A larger dependency is left for the executing node to pull, so that it crosses the network
    # once for many tasks.
    INLINE_ARGUMENT_BYTES = 16384
    CALLS_AWAY = 1024  # how many calls of one actor may be away, beyond those it can run at once

cdef str DIED = "NodeDiedError"


@cython.final
cdef class Exports:
    def __cinit__(
        self, MessageBus bus, Scheduler scheduler, References references, PullManager pull_manager,
        Lineages lineages
    ):
        self.bus = bus
        self.scheduler = scheduler
        self.references = references
        self.pull_manager = pull_manager
        self.lineages = lineages
        self.task_spec = Builder(bus.messages.TaskSpec)
        self.run_task = Builder(bus.messages.RunTask)
        self.call_actor = Builder(bus.messages.CallActor)
        bus.on(bus.messages.TaskDone, self._done)
        bus.on(bus.messages.TaskReturned, self._returned)
        bus.on(bus.messages.TaskBacklogged, self._backlogged)
        bus.on(bus.messages.TaskDelayed, self._delayed)
        bus.on(bus.messages.ItemYielded, self._item_yielded)
        bus.on(bus.messages.AwaitReader, self._await_reader)

    cdef int send(self, Task task, Route route) except -1:
        cdef Actor actor = task.actor
        spec, constraint = self._hand_out(task, route.member), task.scheduling_class.constraint
        if actor is None:
            message = self.run_task.build((spec, constraint))
        else:
            message = self.bus.messages.ConstructActor(
                spec, constraint, actor.record.binary(), actor.restart_count, actor.name,
                actor.interface,
            )
            if actor.subscribers is None:
                actor.subscribers = {}
            actor.subscribers[route.member] = None
        self.bus.send(route.member, message)
        route.sent.push(task)
        route.queue.away_count += 1
        return 0

    cdef int send_calls(self, Actor actor) except -1:
        cdef Task task = actor.ready.first()
        cdef bint has_restarted = actor.away_incarnation != actor.restart_count
        # Calls to a new incarnation wait until it is known what became of those sent to the old.
        if actor.executing_node is None or (actor.away.count and has_restarted):
            return 0
        actor.away_incarnation = actor.restart_count
        actor_id = id_to_bytes(&actor.record.id)
        while task is not None and has_room(actor.away, actor.concurrency, CALLS_AWAY):
            caller = None if task.is_rebuild else (<Process>task.caller_key).number
            spec = self._hand_out(task, actor.executing_node)
            message = self.call_actor.build((spec, actor_id, actor.restart_count, caller))
            self.bus.send(actor.executing_node, message)
            actor.away.push(task)
            task = actor.ready.first()
        return 0

    cdef tuple _hand_out(self, Task task, Member executor):
        """Marks the task as sent, and returns the wire form of its TaskSpec."""
        cdef Definition definition = task.definition
        cdef Record record = definition.record
        definition_id = id_to_bytes(&record.id)
        if record.locations is None or executor not in record.locations:
            self.pull_manager.add_location(record, executor)
            message = self.bus.messages.ShareDefinition(
                definition_id, definition.description, definition.job.settings
            )
            self.bus.send(executor, message)
        dependencies = None
        if task.dependencies is not None:
            dependencies = [
                self.references.describe(record, INLINE_ARGUMENT_BYTES)
                for record in task.dependencies
            ]
        self.scheduler.tasks.mark_sent(task)
        task.executing_node = executor
        definition.task_counts.away_count += 1
        return self.task_spec.build((
            id_to_bytes(&task.result.id), definition_id, task.arguments, task.flags, dependencies,
            task.depth, task.priority, task.retries_used, task.outlives_job,
            id_to_bytes(&task.parent_id) if task.parent_id.node else None,
            self.scheduler.tasks.history.now_ns() - task.submitted_ns,
        )).wire

    cdef int recall(self, Route route) except -1:
        route.has_backlog = False
        task_ids = [task.result.binary() for task in route.sent.tasks()]
        return self.bus.send(route.member, self.bus.messages.RecallTasks(task_ids))

    cdef Task _task_at(self, Member executor, bytes task_id):
        cdef Record record = self.scheduler.objects.lookup(task_id)
        if record is None or record.task is None or record.task.executing_node is not executor:
            return None
        return record.task

    def _done(self, Member executor, bytes task_id, retries_used, list values):
        cdef Task task = self._task_at(executor, task_id)
        cdef list elsewhere = None
        cdef Py_ssize_t index
        cdef Record record
        cdef Route route
        assert task is not None, "a node finished a task that it did not have"
        if task.definition.kind == CONSTRUCTOR:
            task.has_finished_remotely = True
            if task.actor.state == DEAD:
                self.scheduler.actors.drop_constructor(task.actor)
            return
        task.retries_used = retries_used
        if task.stream is not None and values[0][1]:
            task.stream.error = values[0][0]
        for index in range(len(values)):
            record = result_at(task, index)
            self._accept(executor, record, values[index])
            if has_copies(record) and not is_here(record):
                elsewhere = [record] if elsewhere is None else elsewhere + [record]
        if elsewhere is not None:
            self.lineages.remember(task, elsewhere)
        if task.actor is None:
            route = task.task_list.owner
            route.queue.moves += 1
            route.slots = max(route.slots, 1u)
            route.window = min(route.window * 2, task.scheduling_class.max_window)
            self.scheduler.local.needs_pass = True
            if not task.is_delayed:
                self._leave_lease(task)
        else:
            self.scheduler.actors.list_for_sending(task.actor)
        self.scheduler.tasks.close(task)

    def _item_yielded(self, Member executor, bytes task_id, index, tuple value):
        cdef Task task = self._task_at(executor, task_id)
        cdef Record record = self.scheduler.tasks.streams.item(task, index)
        if has_copies(record) and value[0] is None and value[2] == record.size:
            # A retry has yielded an item that has copies already. The new copy is kept too: if the
            # others are lost, this attempt will not yield the item again, and no rebuild can start
            # before the attempt ends, which may be never.
            nested = [self.scheduler.objects.obtain(each) for each in value[3] or ()]
            add_reference_to_each(nested)
            record.nested = nested + (record.nested or [])
            self.pull_manager.add_location(record, executor)
        else:
            self._accept(executor, record, value)
        if has_copies(record) and not is_here(record):
            self.lineages.remember(task, [record])
        self.scheduler.yielded(task, index, record)

    def _delayed(self, Member executor, bytes task_id):
        cdef Task task = self._task_at(executor, task_id)
        task.is_delayed = True
        (<Route>task.task_list.owner).delayed_count += 1
        self._leave_lease(task)

    cdef int _leave_lease(self, Task task) except -1:
        """Frees the task's place in its route's lease, for the next task of the queue.

        If the queue is empty, the resources are credited to this node's view of the executing node,
        so that other queues can use them before the next view arrives.
        """
        cdef Route route = task.task_list.owner
        self.scheduler.local.needs_pass = True
        if route.queue.tasks.count == 0 and load(route) - (not task.is_delayed) < route.slots:
            for member, sites in task.scheduling_class.elsewhere:
                if member is route.member and len(sites) == 1:
                    (<Resources>sites[0]).refund(task.scheduling_class.shape)
        return 0

    def _await_reader(self, Member executor, bytes task_id, count):
        self.scheduler.tasks.streams.await_reader(self._task_at(executor, task_id), count, None)

    cdef int _accept(self, Member executor, Record record, tuple value) except -1:
        """Completes a result from the executing node's description, unless it has a value already.

        The executing node keeps a result that is stored or contains refs, until a FreeCopy arrives.
        """
        cdef bint is_wanted = not (is_here(record) or has_copies(record))
        data, is_error, size, object_ids = value
        if is_wanted:
            nested = object_ids and [self.scheduler.objects.obtain(each) for each in object_ids]
            record.size = size
            record.location_key = executor.key
            self.scheduler.objects.complete(record, data, None, nested, is_error)
        if data is None and is_wanted:
            self.pull_manager.add_location(record, executor)
        elif (data is None or object_ids) and not (
            record.locations and executor in record.locations
        ):
            self.bus.send_after_barrier(executor, self.bus.messages.FreeCopy(record.binary()))
        return 0

    def _returned(self, Member executor, bytes task_id, retries_used):
        cdef Task task = self._task_at(executor, task_id)
        cdef Actor actor
        cdef Route route
        assert task is not None, "a node gave back a task that it did not have"
        actor = task.actor
        task.retries_used = retries_used
        if task.definition.kind != METHOD:
            route = task.task_list.owner
            route.window = 1
            route.slots = min(route.slots, load(route) - (not task.is_delayed))
            for site in executor.sites.values():
                (<Resources>site).set_free({})  # count the node as full until its next view
        elif (
            not actor.is_supervised and actor.state == ALIVE and actor.executing_node is executor
            and actor.restart_count == actor.away_incarnation
        ):
            # The supervisor will say where the actor has gone.
            self.scheduler.actors.move(actor, STARTING, actor.restart_count + 1, None)
        self._take_back(task)

    def _take_back(self, Task task):
        self.scheduler.tasks.move(task, QUEUED)
        if task.definition.kind == METHOD:
            self.scheduler.actors.requeue(task)
        elif task.actor is not None and task.actor.state == DEAD:
            self.scheduler.actors.drop_constructor(task.actor)
        else:
            self.scheduler.local.enqueue(task, True)
        if task.is_cancelled:
            self.scheduler.cancel(task, False, False, "cancel() was called")

    def _backlogged(self, Member executor, bytes task_id):
        cdef Task task = self._task_at(executor, task_id)
        if task is not None:
            (<Route>task.task_list.owner).has_backlog = True
            self.scheduler.local.needs_pass = True

    def _unbegun(self, Route route):
        """The route's tasks that were only waiting on its dead node, and so use up no retry."""
        cdef Task task
        if route.member.successor is not None:  # a drained node has answered every task it began
            return set(route.sent.tasks())
        leased = [task for task in route.sent.tasks() if not task.is_delayed]
        # The tasks beyond the first `slots` were sent ahead. One of them may have begun after all,
        # if the answer for an earlier task was lost, so a task that allows no retries is left out.
        return {task for task in leased[max(route.slots, 1u):] if task.definition.max_retries}

    cdef int member_died(self, Member member) except -1:
        cdef Queue queue
        cdef Route route
        cdef Task task
        report = f"The {member} is dead: {member.reason}."
        for queue in self.scheduler.local.queues[:]:
            route = queue.routes.pop(member, None)
            if route is None:
                continue
            unbegun = self._unbegun(route)
            for task in reversed(route.sent.tasks()):
                if task in unbegun:
                    self._take_back(task)
                elif task.definition.kind == CONSTRUCTOR:
                    self.scheduler.actors.lost(task.actor, "its node died", report)
                elif may_retry(task) or task.is_cancelled:
                    if not task.is_cancelled:
                        self.scheduler.tasks.history.failed(task, error_value(DIED, report))
                        task.retries_used += 1
                    self._take_back(task)
                else:
                    message = (
                        f"The node running {task.definition.name}() died, and the task has no "
                        f"retries left (max_retries={task.definition.max_retries}). {report}"
                    )
                    self.scheduler.tasks.fail(task, error_value(DIED, message))
        return 0
