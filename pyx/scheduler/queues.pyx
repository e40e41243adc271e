"""The queues of tasks that wait for resources, and the order in which they are served.

1. Higher priorities go first.
2. A queue that has had no CPU and no turn for STARVED_TICKS gets a turn.
3. Of two jobs, the one whose tasks hold fewer CPUs goes first, or else the one that lately has.
4. Deeper queues go first, so that children finish before new parents start.
5. Consumers of large results go before other tasks, so that a wide graph runs branch by branch.
6. The queue with the oldest task goes first.

A pass of the local scheduler visits the *active* queues. There may be thousands, as when each task
asks for its own amount of memory. So in a crowd, the queues that wait for the same thing form a
*lane*, of which only the first few are active. The others are *hidden* in a heap. Each tick probes
some of those, since one may fit where the first few do not.
"""

cimport cython
from libc.math cimport pow
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.records cimport (
    BUSY, CONSUMES, Job, Queue, Record, SchedulingClass, Task, TaskList, Worker, size_of,
)

from heapq import heappop, heappush

cdef enum:
    STARVED_TICKS = 20
    KEPT_DEPTH = 16  # queues deeper than this are deleted when they empty; others are reused
    SHOWN_IN_LANE = 4
    PROBES_PER_TICK = 256
    LARGE_RESULT_BYTES = 8192
    FEW_REFERENCES = 8

cdef double USAGE_DECAY = 0.95  # for each tick


cdef inline uint64_t age_rank(Queue queue) noexcept:
    return <uint64_t>-1 if queue.tasks.head == NULL else (<Task>queue.tasks.head).sequence


cdef int compare(Queue a, Queue b) noexcept:
    """1 if `a` goes before `b` whatever their ages, -1 if `b` does, and otherwise 0."""
    cdef Job job = a.scheduling_class.pool.job, other = b.scheduling_class.pool.job
    if a.priority != b.priority:
        return 1 if a.priority > b.priority else -1
    if is_starved(a) != is_starved(b):
        return 1 if is_starved(a) else -1
    if job.share != other.share:
        return 1 if job.share < other.share else -1
    if job.usage != other.usage:
        return 1 if job.usage < other.usage else -1
    if is_starved(a):
        return 0
    if a.depth != b.depth:
        return 1 if a.depth > b.depth else -1
    return a.is_consuming - b.is_consuming


cdef inline bint goes_before(Queue a, Queue b) noexcept:
    cdef int order = compare(a, b)
    return order > 0 if order else age_rank(a) < age_rank(b)


cdef bint consumes(Task task) except -1:
    """Whether running the task is likely to free a large result of another task."""
    cdef Record record
    for record in task.dependencies:
        if (
            record.producer_label is not None and record.ref_count <= FEW_REFERENCES
            and size_of(record) >= LARGE_RESULT_BYTES
        ):
            return True
    return False


cdef inline bint is_only_waiting(Queue queue) noexcept:
    return queue.away_count == 0 and not queue.workers


cdef inline tuple lane_key(Queue queue):
    return queue.scheduling_class.family, queue.preferred, <int>queue.obstacle


@cython.final
cdef class Lane:
    pass


@cython.final
cdef class Queues:
    def __cinit__(self):
        self.active = []
        self.lanes = {}
        self.crowd_size = 16

    cdef int add(self, Task task, uint32_t preferred, bint is_returning) except -1:
        cdef SchedulingClass scheduling_class = task.scheduling_class
        cdef Queue queue
        if task.dependencies is not None and task.owner_node is None and consumes(task):
            task.flags |= CONSUMES
        key = queue_key(preferred, task.depth, task.priority, task.flags & CONSUMES != 0)
        queue = scheduling_class.queues.get(key)
        if queue is None:
            queue = scheduling_class.queues[key] = Queue()
            queue.preferred = preferred
            queue.routes = {}
            queue.scheduling_class = scheduling_class
            queue.depth = task.depth
            queue.priority = task.priority
            queue.is_consuming = task.flags & CONSUMES != 0
            queue.tasks = TaskList(queue)
            queue.workers = []
            queue.window = scheduling_class.max_window
        if is_returning:
            queue.tasks.insert_in_order(task)
        else:
            queue.tasks.push(task)
        if queue.is_active or (queue.is_hidden and queue.tasks.count > 1):
            return 0
        queue.obstacle = BUSY
        if len(self.active) > 4 * self.crowd_size and not queue.is_hidden:
            return self._hide(queue, lane_key(queue))
        return self.show(queue)

    cdef int show(self, Queue queue) except -1:
        if not queue.is_active:
            queue.is_active = True
            self.active.append(queue)
        return 0

    cdef int sort(self) except -1:
        """Drops the queues that have emptied, and sorts the rest, which are nearly in order."""
        cdef Py_ssize_t kept = 0
        cdef Py_ssize_t position, slot
        cdef Job job = None
        cdef Queue queue
        cdef Lane lane
        if self.lanes:
            for lane in self.lanes.values():
                for _ in range(min(len(lane.hidden), <Py_ssize_t>SHOWN_IN_LANE)):
                    queue = heappop(lane.hidden)[-1]
                    queue.is_hidden = False
                    self.show(queue)
        self.has_several_jobs = False
        for position in range(len(self.active)):
            queue = self.active[position]
            if queue.tasks.count:
                self.has_several_jobs |= not (job is None or job is queue.scheduling_class.pool.job)
                job = queue.scheduling_class.pool.job
            elif is_only_waiting(queue):
                retire(queue)
                continue
            slot = kept
            while slot and goes_before(queue, <Queue>self.active[slot - 1]):
                self.active[slot] = self.active[slot - 1]
                slot -= 1
            self.active[slot] = queue
            kept += 1
        if kept < len(self.active):
            del self.active[kept:]
        return self._hide_surplus() if self.lanes or kept > self.crowd_size else 0

    cdef int _hide_surplus(self) except -1:
        cdef dict shown = {}
        cdef list active = []
        cdef Queue queue
        cdef Lane lane
        for queue in self.active:
            if is_only_waiting(queue) and not queue.is_probed:
                key = lane_key(queue)
                if len(shown.setdefault(key, [])) == SHOWN_IN_LANE:
                    queue.is_active = False
                    self._hide(queue, key)
                    continue
                shown[key].append(queue)
            queue.is_probed = False
            active.append(queue)
        self.active[:] = active
        for key, lane in list(self.lanes.items()):
            lane.shown = shown.get(key, [])
            if not lane.hidden:
                del self.lanes[key]
        return 0

    cdef int _hide(self, Queue queue, tuple key) except -1:
        cdef Lane lane = self.lanes.get(key)
        if queue.is_hidden:
            return 0
        if lane is None:
            lane = self.lanes[key] = Lane()
            lane.hidden, lane.shown = [], []
        queue.is_hidden = True
        self.hidden_count += 1
        heappush(lane.hidden, (
            -queue.priority, not is_starved(queue), -<long long>queue.depth,
            not queue.is_consuming, age_rank(queue), self.hidden_count, queue,
        ))
        return 0

    cdef bint has_unvisited(self) except -1:
        """After a pass: whether some lane's shown queues have all left it, but it has more."""
        cdef Queue queue
        cdef Lane lane
        for key, lane in self.lanes.items():
            if not any([
                queue.tasks.count and is_only_waiting(queue) and queue.obstacle == key[-1]
                for queue in lane.shown
            ]):
                return True
        return False

    def stuck_hidden(self, Py_ssize_t limit):
        """Some of the first hidden queues of each lane that does not wait for running tasks."""
        return [
            entry[-1]
            for key, lane in self.lanes.items()
            if key[-1] != BUSY
            for entry in (<Lane>lane).hidden[:limit]
        ]

    cdef list probe(self):
        """Some hidden queues of each lane. Repeated calls come round to them all."""
        cdef list found = []
        cdef Lane lane
        for lane in self.lanes.values():
            if lane.probe_at >= len(lane.hidden):
                lane.probe_at = 0
            found += lane.hidden[lane.probe_at:lane.probe_at + PROBES_PER_TICK]
            lane.probe_at += PROBES_PER_TICK
        return [entry[-1] for entry in found]

    cdef int tick(self) except -1:
        cdef Queue queue
        cdef Job job
        self.tick_count += 1
        for queue in self.active:
            if queue.tasks.count and queue.moves == queue.moves_at_tick:
                queue.still_ticks += 1
            else:
                queue.moves_at_tick = queue.moves
                queue.still_ticks = 0
            queue.is_starved = queue.still_ticks >= STARVED_TICKS and all([
                (<Worker>worker).is_blocked for worker in queue.workers
            ])
            job = queue.scheduling_class.pool.job
            if job.usage_tick != self.tick_count:
                job.usage *= pow(USAGE_DECAY, self.tick_count - job.usage_tick)
                job.usage += job.share
                job.usage_tick = self.tick_count
        return 0


cdef int retire(Queue queue) except -1:
    """Resets a queue that has emptied."""
    cdef dict queues = queue.scheduling_class.queues
    queue.is_active = queue.is_held_back = queue.is_starved = queue.is_probed = False
    queue.still_ticks = queue.held_ticks = queue.quiet_ticks = queue.usual_quiet_ticks = 0
    queue.reservation = None
    if queue.depth > KEPT_DEPTH:
        key = queue_key(queue.preferred, queue.depth, queue.priority, queue.is_consuming)
        if queues.get(key) is queue:
            del queues[key]
    return 0
