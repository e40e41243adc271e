"""Chooses nodes for the tasks that this node does not start at once.

Tasks stay in their home's queue. They go to a node that the last view shows to have room, and
that room becomes a lease: as results come back, more tasks follow, and more are sent ahead. A
stale view can make a task wait on a busy node, but not strand it: that node says so, and the
home recalls the task as soon as there is room elsewhere.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.cluster.exports cimport Exports, load
from raylite._core.cluster.post cimport Post
from raylite._core.scheduler.objects cimport is_here
from raylite._core.scheduler.placement cimport queue_key, site_with_room
from raylite._core.scheduler.records cimport (
    WAITING, Member, Queue, Record, Route, Task, TaskList, WorkClass,
)
from raylite._core.scheduler.resources cimport Resources, Shape
from raylite._core.scheduler.scheduler cimport Scheduler
from raylite._core.wire.layout cimport RL_INLINE_LIMIT_BYTES

cdef enum:
    # A queue that has not moved for this long puts a task in line on a node that has no room,
    # since a node that is always busy with its own work never shows any.
    STANDING_TICKS = 10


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
    """The queue that this one's tasks move on to if they are to run here, or None."""
    return queue.work_class.queues.get(queue_key(0, queue.depth, queue.priority))


@cython.final
cdef class Router:
    def __cinit__(self, Post post, Scheduler scheduler, Exports exports, survey_cluster):
        self.post = post
        self.scheduler = scheduler
        self.exports = exports
        self.survey_cluster = survey_cluster

    cdef int survey(self, WorkClass work_class) except -1:
        candidates, work_class.refusal = self.survey_cluster(work_class)
        work_class.sites = candidates.pop(self.post.me, [])
        work_class.elsewhere = sorted(candidates.items(), key=_node_key)
        if work_class.origin is not None:
            work_class.elsewhere = []
            work_class.refusal = None
        return 0

    cdef uint32_t preferred_node(self, Task task) except? 0:
        cdef WorkClass work_class = task.work_class
        cdef bint is_all_here = True
        cdef uint32_t best = self.post.me.key
        cdef uint64_t best_bytes = 0
        cdef size_t count = len(work_class.elsewhere) + (len(work_class.sites) > 0)
        cdef dict sizes = None
        cdef Record record
        for record in task.dependencies or ():
            is_all_here &= is_here(record)
            if record.blob is None and (is_here(record) or record.size <= RL_INLINE_LIMIT_BYTES):
                continue
            if sizes is None:
                sizes = {}
            place = record.place if record.blob is None else self.post.me.key
            sizes[place] = sizes.get(place, 0) + (record.blob or record).size
            if sizes[place] > best_bytes:
                best, best_bytes = place, sizes[place]
        if count > 1 and work_class.constraint is not None and work_class.constraint[2] == "spread":
            work_class.turn += 1
            if work_class.turn % count < <size_t>len(work_class.elsewhere):
                return (<Member>work_class.elsewhere[work_class.turn % count][0]).key
            best = self.post.me.key
        return 0 if is_all_here and best == self.post.me.key else best

    cdef int export(self, Queue queue, bint only_to_preferred) except -1:
        cdef WorkClass work_class = queue.work_class
        cdef Py_ssize_t count = len(work_class.elsewhere)
        cdef Py_ssize_t index
        cdef Member member
        cdef Route route
        cdef bint has_room = False
        if work_class.origin is not None:
            while queue.tasks.count and not work_class.sites:
                self.scheduler.neighbours.bounce(queue.tasks.first())
            return 0
        if only_to_preferred:
            self.without_room = None  # a pass is beginning
        if queue.tasks.count == 0:
            return self._recall_if_useful(queue) if queue.away_count else 0
        if not only_to_preferred and not work_class.is_for_actors:
            self._overtake(queue)
        if only_to_preferred:
            if queue.preferred == self.post.me.key:
                return self._keep_here(queue, self._room_here(queue))
            candidate = find_candidate(work_class.elsewhere, queue.preferred)
            if candidate is not None:
                member, sites = candidate
                self._fill_room(queue, member, sites)
                self._top_up(self._route(queue, member), 1)
            return 0
        if queue.preferred:
            self._keep_here(queue, self._room_here(queue))
            # Each node may have a queue that prefers it, and one search answers for all of those.
            if work_class.elsewhere is self.without_room:
                count = 0
        for index in range(count):
            if queue.tasks.count == 0:
                return 0
            # Each home begins at a node of its own, so that they do not all pick the same.
            member, sites = work_class.elsewhere[(index + self.post.me.key) % count]
            has_room |= self._fill_room(queue, member, sites)
        if queue.preferred and not has_room:
            self.without_room = work_class.elsewhere
        for route in queue.routes.values():
            if route.version != work_class.version:
                route.version = work_class.version
                if find_candidate(work_class.elsewhere, route.member.key) is None:
                    route.slots = 0
            self._top_up(route, 1)
        # What is sent ahead is shared out in small portions, so that one node does not get it all.
        count = 0
        while count != <Py_ssize_t>queue.tasks.count:
            count = queue.tasks.count
            for route in queue.routes.values():
                self._top_up(route, min(route.window, load(route) // max(route.slots, 1u) + 4))
        return 0

    cdef int _overtake(self, Queue queue) except -1:
        """Claims the leases of lower priorities. Their hosts then start the higher ones first."""
        cdef Queue lower
        cdef Route route, theirs
        for lower in reversed(self.scheduler.placer.queues):
            if lower.priority >= queue.priority:
                break
            if lower.away_count == 0:
                continue
            for member, sites in queue.work_class.elsewhere:
                theirs = lower.routes.get(member)
                if theirs is not None and load(theirs):
                    route = self._route(queue, member)
                    capacity = room_in(sites, queue.work_class.shape, True)
                    route.slots = max(route.slots, min(theirs.slots, <size_t>capacity))
                    route.window = max(route.window, min(queue.work_class.max_window, 2u))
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
        """Returns whether the node had any."""
        cdef Shape shape = queue.work_class.shape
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
                if not queue.work_class.is_for_actors:
                    route.slots = max(route.slots, load(route))
        route.version = queue.work_class.version
        return True

    cdef int _top_up(self, Route route, size_t window) except -1:
        cdef Queue queue = route.queue
        cdef Task task = queue.tasks.first()
        while task is not None and load(route) < route.slots * window:
            # If the node dies, nobody knows which of its tasks had begun, and those cannot rerun.
            if task.definition.max_retries == 0 and load(route) >= route.slots:
                break
            queue.moves += 1
            self.exports.send(task, route)
            task = queue.tasks.first()
        return 0

    cdef Py_ssize_t _room_here(self, Queue queue) except -1:
        cdef WorkClass work_class = queue.work_class
        cdef Queue plain = plain_twin(queue)
        cdef Py_ssize_t room = room_in(work_class.sites, work_class.shape, False)
        if plain is not None:
            room -= <Py_ssize_t>plain.tasks.count
        return max(room - work_class.pulling_count, 0)

    cdef int _keep_here(self, Queue queue, Py_ssize_t count) except -1:
        """Has tasks pull their arguments. They take resources only when those are here."""
        cdef Task task
        while count and queue.tasks.count:
            count -= 1
            queue.moves += 1
            task = queue.tasks.first()
            self.scheduler.book.move(task, WAITING)
            task.wants_local = task.is_pulling = True
            queue.work_class.pulling_count += 1
            self.scheduler.objects.unblocked.append(task)
        return 0

    cdef int _recall_if_useful(self, Queue queue) except -1:
        cdef WorkClass work_class = queue.work_class
        cdef Route route
        cdef list roomy = None
        for route in queue.routes.values():
            if not (route.has_backlog and route.sent.count):
                continue
            if roomy is None:
                roomy = [
                    member
                    for member, sites in work_class.elsewhere
                    if room_in(sites, work_class.shape, False)
                ]
            if site_with_room(work_class) is not None or (roomy and roomy != [route.member]):
                self.exports.recall(route)
        return 0

    cdef int tick(self) except -1:
        cdef Queue queue
        cdef Task first
        for queue in self.scheduler.placer.queues:
            first = queue.tasks.first()
            if first is None or queue.work_class.version != self.scheduler.placer.version:
                continue
            if first.origin is not None and queue.is_held_back:
                continue  # it has room here, and its wait would only begin again
            if first.origin is not None and first.sequence != queue.reported_sequence:
                queue.reported_sequence = first.sequence
                self.post.send(first.origin, ("backlog", first.result.binary()))
            elif queue.still_ticks % STANDING_TICKS == STANDING_TICKS - 1:
                self._stand_in_line(queue)
        return 0

    def forget_the_dead(self):
        """Empty queues are kept for reuse. One that is in use now goes after a later death."""
        cdef WorkClass work_class
        cdef Member preferred
        cdef Queue queue
        for work_class in self.scheduler.placer.work_classes.values():
            for key, queue in list(work_class.queues.items()):
                preferred = self.post.members.get(queue.preferred)
                if not (queue.is_active or preferred is None or preferred.is_alive):
                    del work_class.queues[key]
                for member in [each for each in queue.routes if not each.is_alive]:
                    del queue.routes[member]

    def _stand_in_line(self, Queue queue):
        cdef WorkClass work_class = queue.work_class
        cdef Member member
        cdef Route route
        cdef Queue plain = plain_twin(queue)
        if queue.preferred and work_class.sites and (plain is None or plain.tasks.count == 0):
            self._keep_here(queue, 1)
        for member, sites in work_class.elsewhere:
            if queue.tasks.count == 0:
                return
            route = self._route(queue, member)
            # Room beside a full lease means that its tasks lack arguments.
            if load(route) == 0 or room_in(sites, work_class.shape, False):
                self.exports.send(queue.tasks.first(), route)
                return
