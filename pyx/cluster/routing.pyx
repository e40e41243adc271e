"""Chooses nodes for the tasks that this node does not start at once.

Tasks wait in a queue on their owner node. They go to a node whose last view shows room, and that
room becomes a lease: as results come back, more tasks follow, and more are sent ahead. A stale view
can make a task wait on a busy node, but cannot strand the task: the busy node reports its backlog,
and the owner node recalls the task as soon as there is room elsewhere.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.cluster.exports cimport Exports, has_room, load
from raylite._core.scheduler.objects cimport has_copies
from raylite._core.scheduler.placement cimport site_with_room
from raylite._core.scheduler.queues cimport queue_key
from raylite._core.scheduler.records cimport (
    WAITING, Member, Queue, Record, Route, SchedulingClass, Task, TaskList, is_here,
)
from raylite._core.scheduler.resources cimport Resources, Shape
from raylite._core.scheduler.scheduler cimport Scheduler
from raylite._core.wire.layout cimport RL_INLINE_LIMIT_BYTES

from operator import methodcaller

cdef enum:
    # A queue that has made no progress for this long sends one task to wait on a node with no room,
    # since a node that is always busy with its own work never shows any.
    STANDING_TICKS = 10
    OVERTAKERS = 32  # how many queues may have been given slots on nodes that are full


cdef Py_ssize_t room_in(list sites, Shape shape, bint when_idle) except -1:
    cdef Py_ssize_t room = 0
    for site in sites:
        room += (<Resources>site).room_for(shape, when_idle)
    return room


def _node_key(tuple candidate):
    return (<Member>candidate[0]).key


cdef tuple find_candidate(list candidates, uint32_t key):
    """The node with this key and its sites, or None. Candidates are in the order of their keys."""
    cdef Py_ssize_t low = 0
    cdef Py_ssize_t high = len(candidates)
    cdef Py_ssize_t middle
    cdef Member member
    while low < high:
        middle = (low + high) // 2
        member = candidates[middle][0]
        if member.key == key:
            return candidates[middle]
        if member.key < key:
            low = middle + 1
        else:
            high = middle
    return None


cdef Queue plain_twin(Queue queue):
    """The queue with no preferred node that takes `queue`'s tasks if they run here, or None."""
    key = queue_key(0, queue.depth, queue.priority, queue.is_consuming)
    return queue.scheduling_class.queues.get(key)


cdef bint must_share(Queue holder, Queue queue) noexcept:
    if holder.priority != queue.priority:
        return holder.priority < queue.priority
    return queue.is_consuming > holder.is_consuming or (
        holder.scheduling_class.pool.job is not queue.scheduling_class.pool.job
    )


@cython.final
cdef class Router:
    def __cinit__(self, MessageBus bus, Scheduler scheduler, Exports exports, feasible_nodes):
        self.bus = bus
        self.scheduler = scheduler
        self.exports = exports
        self.feasible_nodes = feasible_nodes
        self.overtakers = []

    cdef int find_feasible_nodes(self, SchedulingClass scheduling_class) except -1:
        candidates, scheduling_class.refusal = self.feasible_nodes(scheduling_class)
        for sites in candidates.values():
            if len(sites) > 1:
                sites.sort(key=methodcaller("surplus", scheduling_class.shape))
        scheduling_class.sites = candidates.pop(self.bus.me, [])
        scheduling_class.elsewhere = sorted(candidates.items(), key=_node_key)
        if scheduling_class.owner_node is not None:
            scheduling_class.elsewhere = []
            scheduling_class.refusal = None
        return 0

    cdef uint32_t preferred_node(self, Task task) except? 0:
        cdef SchedulingClass scheduling_class = task.scheduling_class
        cdef bint is_all_here = True
        cdef uint32_t best = self.bus.me.key
        cdef uint64_t best_bytes = 0
        cdef size_t count = len(scheduling_class.elsewhere) + (len(scheduling_class.sites) > 0)
        cdef dict sizes = None
        cdef Record record
        for record in task.dependencies or ():
            has_copies(record)  # brings `location_key` up to date
            is_all_here &= is_here(record)
            if record.blob is None and (is_here(record) or record.size <= RL_INLINE_LIMIT_BYTES):
                continue
            if sizes is None:
                sizes = {}
            node_key = record.location_key if record.blob is None else self.bus.me.key
            sizes[node_key] = sizes.get(node_key, 0) + (record.blob or record).size
            if sizes[node_key] > best_bytes:
                best, best_bytes = node_key, sizes[node_key]
        if (
            count > 1 and scheduling_class.constraint is not None
            and scheduling_class.constraint[2] == "spread"
        ):
            scheduling_class.turn += 1
            if scheduling_class.turn % count < <size_t>len(scheduling_class.elsewhere):
                return (<Member>scheduling_class.elsewhere[scheduling_class.turn % count][0]).key
            best = self.bus.me.key
        elif count > 1 and scheduling_class.is_for_actors and scheduling_class.constraint:
            best = self._best_bundle(scheduling_class) or best
        if is_all_here and best == self.bus.me.key:
            return 0
        return best or self.bus.me.key  # a freed argument that is being rebuilt has no location

    def _best_bundle(self, SchedulingClass scheduling_class):
        """The key of the node whose free bundle an actor would waste least of, or 0."""
        cdef Shape shape = scheduling_class.shape
        cdef list nodes = [(self.bus.me, scheduling_class.sites), *scheduling_class.elsewhere]
        choices = [
            (site.surplus(shape), member is not self.bus.me, member.key)
            for member, sites in nodes
            for site in sites
            if scheduling_class.constraint[0] is not None and site.fits(shape)
        ]
        return min(choices)[2] if choices and min(choices)[0] != max(choices)[0] else 0

    cdef int export(self, Queue queue, bint only_to_preferred) except -1:
        cdef SchedulingClass scheduling_class = queue.scheduling_class
        cdef Py_ssize_t count = len(scheduling_class.elsewhere)
        cdef Py_ssize_t index
        cdef Member member
        cdef Route route
        cdef bint has_found_room = False
        if scheduling_class.owner_node is not None:
            while queue.tasks.count and not scheduling_class.sites:
                self.scheduler.neighbours.return_to_owner(queue.tasks.first())
            return 0
        if only_to_preferred:
            self.without_room = None  # LocalScheduler.place is beginning a pass
        if queue.tasks.count == 0:
            return self._recall_if_useful(queue) if queue.away_count else 0
        if not only_to_preferred and not scheduling_class.is_for_actors:
            self._overtake(queue)
        if only_to_preferred:
            if queue.preferred == self.bus.me.key:
                return self._keep_here(queue, self._room_here(queue))
            candidate = find_candidate(scheduling_class.elsewhere, queue.preferred)
            if candidate is not None:
                member, sites = candidate
                self._fill_room(queue, member, sites)
                self._top_up(self._route(queue, member), 1)
            return 0
        if queue.preferred:
            self._keep_here(queue, self._room_here(queue))
            # A scheduling class may have a queue for each preferred node. Once one of those queues
            # has found every node full, the others skip the search.
            if scheduling_class.elsewhere is self.without_room:
                count = 0
        for index in range(count):
            if queue.tasks.count == 0:
                return 0
            # Each owner node starts at an offset of its own, so that not all pick the same node.
            member, sites = scheduling_class.elsewhere[(index + self.bus.me.key) % count]
            has_found_room |= self._fill_room(queue, member, sites)
        if queue.preferred and not has_found_room:
            self.without_room = scheduling_class.elsewhere
        for route in queue.routes.values():
            if route.version != scheduling_class.version:
                route.version = scheduling_class.version
                if find_candidate(scheduling_class.elsewhere, route.member.key) is None:
                    route.slots = 0
            self._top_up(route, 1)
        # Tasks are sent ahead in small portions, so that one node does not get them all.
        count = 0
        while count != <Py_ssize_t>queue.tasks.count:
            count = queue.tasks.count
            for route in queue.routes.values():
                self._top_up(route, min(route.window, load(route) // max(route.slots, 1u) + 4))
        return 0

    cdef int _overtake(self, Queue queue) except -1:
        """Gives `queue` slots on the nodes where other queues, which must share, have leases.

        Those nodes then have tasks of both queues, and choose between them as for their own.
        """
        cdef Queue lower
        cdef Route route, theirs
        for lower in self.scheduler.local.queues:
            if lower.away_count == 0 or not must_share(lower, queue):
                continue
            if queue not in self.overtakers:
                self.overtakers = [each for each in self.overtakers if (<Queue>each).away_count]
                if len(self.overtakers) == OVERTAKERS:
                    return 0
                self.overtakers.append(queue)
            for member, sites in queue.scheduling_class.elsewhere:
                theirs = lower.routes.get(member)
                if theirs is not None and load(theirs):
                    route = self._route(queue, member)
                    capacity = room_in(sites, queue.scheduling_class.shape, True)
                    route.slots = max(route.slots, min(theirs.slots, <size_t>capacity))
                    route.window = max(route.window, min(queue.scheduling_class.max_window, 2u))
        return 0

    cdef Route _route(self, Queue queue, Member member):
        cdef Route route = queue.routes.get(member)
        if route is None:
            route = queue.routes[member] = Route()
            route.queue = queue
            route.member = member
            route.sent = TaskList(route)
            route.window = 1
        return route

    cdef bint _fill_room(self, Queue queue, Member member, list sites) except -1:
        """Sends the tasks that the node's view has room for. Returns whether it showed any room."""
        cdef Shape shape = queue.scheduling_class.shape
        cdef Py_ssize_t capacity
        cdef Resources site
        cdef Route route
        if room_in(sites, shape, False) == 0:
            return False
        route = self._route(queue, member)
        capacity = room_in(sites, shape, True)
        for site in sites:
            while queue.tasks.count and load(route) < <size_t>capacity and site.fits(shape):
                site.add(shape, -1)  # until the node's next view says what is really free
                queue.moves += 1
                self.exports.send(queue.tasks.first(), route)
                if not queue.scheduling_class.is_for_actors:
                    route.slots = max(route.slots, load(route))
        route.version = queue.scheduling_class.version
        return True

    cdef int _top_up(self, Route route, size_t window) except -1:
        cdef Queue queue = route.queue
        cdef Task task = queue.tasks.first()
        while task is not None and window and has_room(
            route.sent, route.slots + route.delayed_count, route.slots * (window - 1)
        ):
            # A task that allows no retries is not sent ahead. If the node died, nobody would know
            # whether the task had begun, so it would have to fail.
            if task.definition.max_retries == 0 and load(route) >= route.slots:
                break
            queue.moves += 1
            self.exports.send(task, route)
            task = queue.tasks.first()
        return 0

    cdef Py_ssize_t _room_here(self, Queue queue) except -1:
        cdef SchedulingClass scheduling_class = queue.scheduling_class
        cdef Queue plain = plain_twin(queue)
        cdef Py_ssize_t room = room_in(scheduling_class.sites, scheduling_class.shape, False)
        if plain is not None:
            room -= <Py_ssize_t>plain.tasks.count
        return max(room - scheduling_class.pulling_count, 0)

    cdef int _keep_here(self, Queue queue, Py_ssize_t count) except -1:
        """Has up to `count` tasks pull their arguments, and then queue for this node's workers."""
        cdef Task task
        while count and queue.tasks.count:
            count -= 1
            queue.moves += 1
            task = queue.tasks.first()
            self.scheduler.tasks.move(task, WAITING)
            task.wants_local = task.is_pulling = True
            queue.scheduling_class.pulling_count += 1
            self.scheduler.objects.unblocked.append(task)
        return 0

    cdef int _recall_if_useful(self, Queue queue) except -1:
        cdef SchedulingClass scheduling_class = queue.scheduling_class
        cdef Route route
        cdef list roomy = None
        for route in queue.routes.values():
            if not (route.has_backlog and route.sent.count):
                continue
            if roomy is None:
                roomy = [
                    member
                    for member, sites in scheduling_class.elsewhere
                    if room_in(sites, scheduling_class.shape, False)
                ]
            if site_with_room(scheduling_class) is not None or (roomy and roomy != [route.member]):
                self.exports.recall(route)
        return 0

    cdef int tick(self) except -1:
        cdef Queue queue
        cdef Task first
        self.overtakers = [each for each in self.overtakers if (<Queue>each).away_count]
        for queue in self.scheduler.local.queues:
            first = queue.tasks.first()
            if first is None or queue.scheduling_class.version != self.scheduler.local.version:
                continue
            if first.owner_node is not None and queue.is_held_back:
                continue  # resources are free here, and a recall would only restart the task's wait
            if first.owner_node is not None and first.sequence != queue.reported_sequence:
                queue.reported_sequence = first.sequence
                message = self.bus.messages.TaskBacklogged(first.result.binary())
                self.bus.send(first.owner_node, message)
            elif queue.still_ticks % STANDING_TICKS == STANDING_TICKS - 1:
                self._stand_in_line(queue)
        return 0

    def forget_the_dead(self):
        """Deletes the routes to dead nodes, and the inactive queues that prefer a dead node.

        Both would otherwise be kept for reuse. A queue that is active now goes at a later death.
        """
        cdef SchedulingClass scheduling_class
        cdef Member preferred
        cdef Queue queue
        for scheduling_class in self.scheduler.local.scheduling_classes.values():
            for key, queue in list(scheduling_class.queues.items()):
                preferred = self.bus.members.get(queue.preferred)
                if not (queue.is_active or queue.is_hidden or not preferred or preferred.is_alive):
                    del scheduling_class.queues[key]
                for member in [each for each in queue.routes if not each.is_alive]:
                    del queue.routes[member]

    def _stand_in_line(self, Queue queue):
        """Places a task of a queue that has made no progress, even on a node that shows no room."""
        cdef SchedulingClass scheduling_class = queue.scheduling_class
        cdef Member member
        cdef Route route
        cdef Queue plain = plain_twin(queue)
        if queue.preferred and scheduling_class.sites and (plain is None or plain.tasks.count == 0):
            self._keep_here(queue, 1)
        for member, sites in scheduling_class.elsewhere:
            if queue.tasks.count == 0:
                return
            route = self._route(queue, member)
            # If the node shows room although it has tasks of this queue, they lack arguments.
            if load(route) == 0 or room_in(sites, scheduling_class.shape, False):
                self.exports.send(queue.tasks.first(), route)
                return
