"""One node's scheduler, joined to the parts that deal with other nodes.

A local session has a Cluster too, whose only member is also the head. Like the scheduler, a Cluster
takes events, and has effects only through the collaborators that are passed in.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.cluster.exports cimport Exports
from raylite._core.cluster.lineage cimport Lineages
from raylite._core.cluster.pulls cimport PullManager
from raylite._core.cluster.references cimport References
from raylite._core.cluster.remote_tasks cimport RemoteTasks
from raylite._core.cluster.routing cimport Router
from raylite._core.cluster.supervision cimport Supervision
from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.neighbours cimport Neighbours
from raylite._core.scheduler.objects cimport add_reference_to_each
from raylite._core.scheduler.records cimport (
    Actor, Member, Queue, Record, SchedulingClass, Task, untracked,
)
from raylite._core.scheduler.scheduler cimport Scheduler
from raylite._core.wire.layout cimport RL_HEAD_KEY

from functools import partial

HEAD_KEY = RL_HEAD_KEY


@cython.final
cdef class Cluster(Neighbours):
    def __cinit__(
        self, uint32_t key, dict resources, uint64_t lineage_bytes, Effects effects, agent,
        messages,
    ):
        cdef MessageBus bus = MessageBus(key, agent, messages)
        cdef Scheduler scheduler = Scheduler(effects, self, key, resources)
        self.bus = bus
        self.scheduler = scheduler
        self.references = References(bus, scheduler.objects)
        self.lineages = Lineages(bus, scheduler, lineage_bytes)
        self.pull_manager = PullManager(bus, scheduler, self.references, self.lineages)
        self.exports = Exports(bus, scheduler, self.references, self.pull_manager, self.lineages)
        self.remote_tasks = RemoteTasks(bus, scheduler, self.references)
        self.router = Router(bus, scheduler, self.exports, agent.find_feasible_nodes)
        self.supervision = Supervision(bus, scheduler)
        bus.me.sites[None] = scheduler.local.resources

    cpdef bint settle(self, double now) except -1:
        """Acts on the events so far, and sends the messages. Returns whether work remains."""
        cdef bint has_more
        self.pull_manager.serve_demands()
        self.references.send_values()
        has_more = self.scheduler.settle(now)
        return self.bus.flush() or has_more or len(self.pull_manager.changed) > 0 or (
            self.references.can_send_values()
        )

    def tick(self, double now):
        """To be called every TICK_S for as long as it returns True, and after any new work."""
        if self.scheduler.local.has_neighbours:
            self.router.tick()
        return self.scheduler.tick(now)

    def sites_changed(self):
        """Notes that nodes or bundles have come or gone, which may change where tasks can run."""
        self.scheduler.local.version += 1
        self.scheduler.local.has_neighbours = len(self.bus.members) > 1
        self.room_changed()

    def room_changed(self):
        self.scheduler.local.needs_pass = True

    def take_traffic(self):
        """Whether remote tasks have come or gone since the last call."""
        had_traffic, self.remote_tasks.has_traffic = self.remote_tasks.has_traffic, False
        return had_traffic

    def count_routes(self):
        """How many leases on other nodes, and queues that prefer a node, are kept for reuse."""
        cdef SchedulingClass scheduling_class
        cdef Queue queue
        count = 0
        for scheduling_class in self.scheduler.local.scheduling_classes.values():
            for queue in scheduling_class.queues.values():
                count += len(queue.routes) + (queue.preferred != 0)
        return count

    def fetch(self, Record record not None, callback):
        """Pulls a referenced object. Calls back with None once its value is here, or an error."""
        self.pull_manager.pull(record, callback)

    def member_died(self, Member member not None, str reason, Member successor):
        """Fences a dead node.

        The dead node's references stay until forget(), since it may have passed a ref to a node
        that has yet to register its own reference.
        """
        cdef Member each
        cdef set keys = {
            each.key for each in self.bus.members.values() if self.bus.heir_of(each) is member
        } - {HEAD_KEY}
        member.is_alive = False
        member.reason = reason
        member.successor = successor
        member.sites = {}
        self.sites_changed()
        self.pull_manager.member_died(member)
        self.supervision.member_died(member)
        self.exports.member_died(member)
        self.scheduler.objects.chores.start(self._lose_owner(member, keys))
        self.remote_tasks.member_died(member)
        self.router.forget_the_dead()
        self.bus.fence(member)

    def _lose_owner(self, Member member, set keys):
        """Visits the records whose owner node has died or been drained. `keys` made their ids."""
        # Nothing may be released until this node's references are registered with the successor.
        self.bus.closed_count += member.successor is not None
        yield from self.scheduler.objects.chores.in_batches(
            self.scheduler.objects.walk(keys), partial(self._owner_gone, member)
        )
        self.bus.closed_count -= member.successor is not None
        self.bus.renumber_barrier()

    def _owner_gone(self, Member member, Record record):
        # A record that was first referenced since the death is registered with the successor.
        if record.is_foreign and record.registered_key in (0, member.key):
            self.references.owner_gone(record, member)
            self.pull_manager.owner_changed(record)

    def forget(self, Member member not None):
        """Releases a dead node's references, and ends the actors that die with that node.

        By now every living node has fenced the dead one, and has had its own references confirmed.
        """
        self.scheduler.process_gone(member, f"the {member}, on which its creator ran, died")

    def inherit(self, Member old_owner not None, Record record not None, list nested):
        """Makes this node the owner node of a draining node's object, whose value is here."""
        if record.is_foreign:
            record.is_foreign = record.is_kept = False
            record.registered_key = 0
            self.scheduler.objects.add_reference(old_owner, record)
            add_reference_to_each(nested)
            if nested:
                record.nested = untracked(nested + (record.nested or []))

    cdef int register(self, Record record) except -1:
        return self.references.register(record)

    cdef int release_remote(self, Record record) except -1:
        self.lineages.forget(record)
        return self.references.release_remote(record)

    cdef int watch(self, Record record) except -1:
        return self.references.watch(record)

    cdef int deliver(self, Member member, Record record) except -1:
        return self.references.send_ready(member, record)

    cdef int pull(self, Record record, object callback) except -1:
        return self.pull_manager.pull(record, callback)

    cdef int filled(self, Record record) except -1:
        return self.pull_manager.filled(record)

    cdef bint localize(self, Task task) except -1:
        return self.pull_manager.localize(task)

    cdef int find_feasible_nodes(self, SchedulingClass scheduling_class) except -1:
        return self.router.find_feasible_nodes(scheduling_class)

    cdef uint32_t preferred_node(self, Task task) except? 0:
        return self.router.preferred_node(task)

    cdef int export(self, Queue queue, bint only_to_preferred) except -1:
        return self.router.export(queue, only_to_preferred)

    def cancel(self, Record record not None, bint force, bint recursive, str reason):
        """Cancels the task that is to produce an object, on whichever node owns the object."""
        if record.is_foreign:
            message = self.bus.messages.CancelTask(record.binary(), force, recursive, reason)
            self.bus.send(self.bus.owner_of(&record.id), message)
        elif record.task is not None and not record.task.is_rebuild:
            self.scheduler.cancel(record.task, force, recursive, reason)

    cdef int cancel_remote(self, Task task, bint force, bint recursive, str reason) except -1:
        message = self.bus.messages.CancelTask(task.result.binary(), force, recursive, reason)
        return self.bus.send(task.executing_node, message)

    cdef int report(self, Task task) except -1:
        return self.remote_tasks.report(task)

    cdef int report_item(self, Task task, uint64_t index, Record record) except -1:
        return self.remote_tasks.report_item(task, index, record)

    cdef int report_delay(self, Task task) except -1:
        return self.bus.send(task.owner_node, self.bus.messages.TaskDelayed(task.result.binary()))

    cdef int report_pause(self, Task task, uint64_t count) except -1:
        message = self.bus.messages.AwaitReader(task.result.binary(), count)
        return self.bus.send(task.owner_node, message)

    cdef int report_items_read(self, Task task, uint64_t count) except -1:
        message = self.bus.messages.ItemsRead(task.result.binary(), count)
        return self.bus.send(task.executing_node, message)

    cdef int return_to_owner(self, Task task) except -1:
        return self.remote_tasks.return_to_owner(task)

    cdef int locate(self, Actor actor) except -1:
        return self.supervision.locate(actor)

    cdef int export_calls(self, Actor actor) except -1:
        return self.exports.send_calls(actor)

    cdef int actor_changed(self, Actor actor, bint at_once) except -1:
        return self.supervision.actor_changed(actor, at_once)

    cdef int hand_over(self, Task constructor) except -1:
        return self.supervision.hand_over(constructor)

    def owner_of(self, Record record not None):
        """The node that knows what an object waits for: its owner node.

        For a detached actor's id, the result is this node.
        """
        is_elsewhere = record.is_foreign and record.id.node != RL_HEAD_KEY
        return self.bus.owner_of(&record.id) if is_elsewhere else self.bus.me
