"""The local scheduler: gives queued tasks to this node's workers.

A worker leases resources for one queue, and keeps the lease while it has tasks from that queue.
Further tasks are sent ahead to the worker, so that it never waits for the daemon between two tasks.
The daemon takes those back when the worker blocks or turns out slow, when resources come free, and
when a deeper queue waits.

Higher priorities go first. Within a priority deeper queues go first, so that children finish before
new parents start, except that a queue which has made no progress for STARVED_TICKS gets a turn.
Among equals, the queue with the oldest task goes first. A pass costs time in proportion to the
active queues and their workers.
"""

cimport cython
from libc.stdint cimport UINT32_MAX, int32_t, int64_t, uint32_t, uint64_t

from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.neighbours cimport Neighbours
from raylite._core.scheduler.records cimport (
    Job, Member, Pool, Queue, SchedulingClass, Task, TaskList, Worker,
)
from raylite._core.scheduler.resources cimport Resources, Shape
from raylite._core.scheduler.tasks cimport TaskManager

from weakref import WeakValueDictionary

cdef enum:
    MAX_WINDOW = 64
    PATIENCE_TICKS = 2  # a queue that is held back for this long gets one more worker anyway
    STARVED_TICKS = 20
    START_ATTEMPTS = 10
    KEPT_DEPTH = 16  # queues deeper than this are deleted when they empty; others are reused

cdef double START_RETRY_S = 0.25
cdef double IDLE_LIFE_S = 2  # for idle workers beyond one for each CPU, or whose job has ended


cdef inline uint64_t age_rank(Queue queue) noexcept:
    return <uint64_t>-1 if queue.tasks.head == NULL else (<Task>queue.tasks.head).sequence


cdef inline int64_t urgency(Queue queue) noexcept:
    cdef bint is_starved = queue.still_ticks >= STARVED_TICKS and queue.moves == queue.moves_at_tick
    return queue.priority * (1LL << 32) + (UINT32_MAX if is_starved else queue.depth)


cdef inline bint goes_before(Queue a, Queue b) noexcept:
    return urgency(a) > urgency(b) if urgency(a) != urgency(b) else age_rank(a) < age_rank(b)


cdef bint must_yield(Queue queue, Queue saving) except -1:
    """Whether `queue` would take resources that are being saved up for the queue `saving`."""
    if queue.priority >= saving.priority:
        return False
    if not any([site in saving.scheduling_class.sites for site in queue.scheduling_class.sites]):
        return False
    return any([
        name in saving.scheduling_class.shape.amounts
        for name in queue.scheduling_class.shape.amounts
    ])


@cython.final
cdef class LocalScheduler:
    def __cinit__(self, Effects effects, Neighbours neighbours, TaskManager tasks, dict totals):
        self.neighbours = neighbours
        self.effects = effects
        self.tasks = tasks
        self.resources = Resources(totals, range(int(totals.get("GPU", 0))))
        self.scheduling_classes = WeakValueDictionary()
        self.pools = WeakValueDictionary()
        self.queues = []
        self.workers = {}
        self.refused = []
        self.version = 1
        self.blocked_counts = {}
        self.idle_limit = min(max(int(totals.get("CPU", 0)), 1), 1 << 20)
        self.blocked_limit = 2 * self.idle_limit

    cdef SchedulingClass scheduling_class(
        self, Job job, dict description, tuple constraint, Member owner_node
    ):
        cdef bint is_for_actors = description["kind"] == "constructor"
        amounts = description["resources"]
        environment = tuple(sorted(description["env_vars"].items()))
        # A worker must exit after its last call under max_calls, so no task may wait behind that.
        cdef bint sends_ahead = not (is_for_actors or description["max_calls"])
        needs = tuple(sorted(amounts.items()))
        key = (job, needs, environment, is_for_actors, sends_ahead, constraint, owner_node)
        cdef SchedulingClass scheduling_class = self.scheduling_classes.get(key)
        if scheduling_class is None:
            scheduling_class = self.scheduling_classes[key] = SchedulingClass()
            scheduling_class.shape = self.resources.shape(amounts)
            thread_count = min(max(int(amounts.get("CPU", 0)), 1), self.idle_limit)
            scheduling_class.pool = self._pool(job, environment, thread_count, ())
            scheduling_class.is_for_actors = is_for_actors
            scheduling_class.max_window = MAX_WINDOW if sends_ahead else 1
            scheduling_class.queues = {}
            scheduling_class.constraint = constraint
            scheduling_class.owner_node = owner_node
        return scheduling_class

    cdef Pool _pool(self, Job job, tuple environment, int thread_count, tuple gpus):
        key = (job, environment, thread_count, gpus)
        cdef Pool pool = self.pools.get(key)
        if pool is None:
            pool = self.pools[key] = Pool()
            pool.job, pool.environment, pool.thread_count, pool.gpus = key
            pool.idle = []
        return pool

    cpdef uint32_t next_number(self) noexcept:
        """A number for a new process. Every id that the process makes carries this number."""
        self.last_number += 1
        return self.last_number

    cdef int enqueue(self, Task task, bint is_returning) except -1:
        cdef SchedulingClass scheduling_class = task.scheduling_class
        cdef uint32_t preferred = 0
        cdef Queue queue
        if self.has_neighbours and not task.wants_local:
            self._find_feasible_nodes(scheduling_class)
            preferred = self.neighbours.preferred_node(task)
        key = queue_key(preferred, task.depth, task.priority)
        queue = scheduling_class.queues.get(key)
        if queue is None:
            queue = scheduling_class.queues[key] = Queue()
            queue.preferred = preferred
            queue.routes = {}
            queue.scheduling_class = scheduling_class
            queue.depth = task.depth
            queue.priority = task.priority
            queue.tasks = TaskList(queue)
            queue.workers = []
            queue.window = scheduling_class.max_window
        if is_returning:
            queue.tasks.insert_in_order(task)
        else:
            queue.tasks.push(task)
        if not queue.is_active:
            queue.is_active = True
            self.queues.append(queue)
        self.needs_pass = True
        return 0

    cdef int place(self) except -1:
        cdef Py_ssize_t position
        cdef Queue queue, rival
        cdef Queue saving = None
        if not self.needs_pass:
            return 0
        self._sort_queues()
        for queue in self.queues:
            self._find_feasible_nodes(queue.scheduling_class)
            if queue.scheduling_class.refusal is not None:
                self.refused.append(queue)
            elif queue.preferred:
                self.neighbours.export(queue, True)
        for position in range(len(self.queues)):
            queue = self.queues[position]
            rival = saving if saving is not None and must_yield(queue, saving) else None
            if rival is None and not queue.preferred:
                self._lease_while_possible(queue)
            if self.has_neighbours:
                self.neighbours.export(queue, False)
            if saving is None and queue.priority > (<Queue>self.queues[-1]).priority:
                saving = queue if self._would_fit_in_time(queue) else None
            if rival is None:
                rival = self._starved_queue(position)
            if rival is None:
                self._send_ahead(queue)
            elif urgency(rival) > urgency(queue):
                for worker in queue.workers[:]:
                    if (<Worker>worker).sent.count > 1:
                        self.take_back(<Worker>worker)
                        if (<Worker>worker).lease is None:
                            return self.place()  # the lease ended, freeing resources for the rival
        self.needs_pass = False
        return 0

    cdef int _find_feasible_nodes(self, SchedulingClass scheduling_class) except -1:
        if scheduling_class.version != self.version:
            scheduling_class.version = self.version
            self.neighbours.find_feasible_nodes(scheduling_class)
        return 0

    cdef int _sort_queues(self) except -1:
        """Drops the queues that have emptied, and sorts the rest, which are nearly in order."""
        cdef Py_ssize_t kept = 0
        cdef Py_ssize_t position, slot
        cdef Queue queue
        for position in range(len(self.queues)):
            queue = self.queues[position]
            if queue.tasks.count == 0 and queue.away_count == 0 and not queue.workers:
                queue.is_active = queue.is_held_back = False
                queue.still_ticks = 0
                if queue.depth > KEPT_DEPTH:
                    key = queue_key(queue.preferred, queue.depth, queue.priority)
                    del queue.scheduling_class.queues[key]
                continue
            slot = kept
            while slot and goes_before(queue, <Queue>self.queues[slot - 1]):
                self.queues[slot] = self.queues[slot - 1]
                slot -= 1
            self.queues[slot] = queue
            kept += 1
        if kept < len(self.queues):
            del self.queues[kept:]
        return 0

    cdef int _lease_while_possible(self, Queue queue) except -1:
        cdef Resources site = site_with_room(queue.scheduling_class)
        queue.is_held_back = False
        while site is not None and self.now >= queue.paused_until:
            if queue.tasks.count == 0 and not self._steal(queue):
                break
            if not self._should_start_more(queue) and queue.held_ticks < PATIENCE_TICKS:
                queue.is_held_back = True
                queue.still_ticks = 0  # held back, not starved: going first would not help
                return 0
            if not self._lease(queue, site):
                break
            site = site_with_room(queue.scheduling_class)
            queue.held_ticks = 0
        queue.held_ticks = 0
        return 0

    cdef bint _should_start_more(self, Queue queue) except -1:
        """Whether to start one more task of the queue, given that the resources for it are free.

        The number of blocked workers is capped for each depth. The cap cannot deadlock a tree of
        tasks, whose deepest level blocks on nothing. In other patterns, a queue that has been held
        back for PATIENCE_TICKS gets a worker anyway.
        """
        if queue.scheduling_class.is_for_actors:
            return True
        if self.blocked_counts and self.blocked_counts.get(queue.depth, 0) >= self.blocked_limit:
            return False
        return not queue.workers or self.effects.has_room_for(queue.tasks.first())

    cdef bint _lease(self, Queue queue, Resources site) except -1:
        cdef SchedulingClass scheduling_class = queue.scheduling_class
        cdef Pool pool = scheduling_class.pool
        cdef Task task = queue.tasks.first()
        cdef tuple gpus = site.acquire(scheduling_class.shape)
        cdef Worker worker
        if gpus:
            pool = self._pool(pool.job, pool.environment, pool.thread_count, gpus)
        if pool.idle and not scheduling_class.is_for_actors:
            worker = pool.idle.pop()
            self.idle_count -= 1
        elif self.now < scheduling_class.pool.retry_at:
            site.release(scheduling_class.shape, gpus)
            return False
        else:
            worker = Worker(self.next_number(), pool)
            self.workers[worker] = None
            self.effects.start_worker(worker)
        worker.lease = queue
        worker.site = site
        worker.is_stuck = False
        if scheduling_class.is_for_actors:
            worker.actor = task.actor
            task.actor.worker = worker
        else:
            queue.workers.append(worker)
        queue.moves += 1
        self.tasks.send(task, worker)
        return True

    cdef bint _would_fit_in_time(self, Queue queue) except -1:
        """Whether the queue's first task lacks only resources that running tasks will release."""
        cdef SchedulingClass scheduling_class = queue.scheduling_class
        cdef bint would_fit
        cdef Worker worker
        if (
            queue.tasks.count == 0
            or queue.preferred
            or site_with_room(scheduling_class) is not None
        ):
            return False
        running = [
            worker
            for worker in self.workers
            if worker.site in scheduling_class.sites
            and worker.actor is None
            and not worker.is_blocked
        ]
        for worker in running:
            worker.site.add(worker.lease.scheduling_class.shape, 1)
        would_fit = any([
            site.room_for(scheduling_class.shape, False) for site in scheduling_class.sites
        ])
        for worker in running:
            worker.site.add(worker.lease.scheduling_class.shape, -1)
        return would_fit

    cdef bint _steal(self, Queue queue) except -1:
        cdef Worker busiest = None
        cdef Worker worker
        for worker in queue.workers:
            if worker.sent.count > (1 if busiest is None else busiest.sent.count):
                busiest = worker
        if busiest is not None:
            self.take_back(busiest)
        return queue.tasks.count > 0

    cdef Queue _starved_queue(self, Py_ssize_t position):
        """An earlier queue that waits for resources leased by the queue at `position`, or None."""
        cdef Queue queue = self.queues[position]
        cdef Shape shape = queue.scheduling_class.shape
        cdef Resources site
        cdef Queue other
        cdef Py_ssize_t index
        if not queue.workers:
            return None
        site = (<Worker>queue.workers[0]).site
        for index in range(position):
            other = self.queues[index]
            if (
                other.tasks.count
                and site in other.scheduling_class.sites
                and not site.fits(other.scheduling_class.shape)
                and site.would_fit(other.scheduling_class.shape, shape, len(queue.workers))
            ):
                return other
        return None

    cdef int _send_ahead(self, Queue queue) except -1:
        """Sends the queue's tasks ahead to its workers, so that their backlogs rise evenly."""
        cdef size_t level = queue.window
        cdef Worker worker
        if queue.tasks.count == 0 or not queue.scheduling_class.sites:
            return 0
        for worker in queue.workers:
            if not (worker.is_blocked or worker.is_stuck):
                level = min(level, worker.sent.count)
        while level < queue.window:
            level += 1
            for worker in queue.workers:
                if worker.sent.count < level and not (worker.is_blocked or worker.is_stuck):
                    self.tasks.send(queue.tasks.first(), worker)
                    if queue.tasks.count == 0:
                        return 0
        return 0

    cdef int finished(self, Worker worker, Task task) except -1:
        """Updates the worker and its queue after a plain task's attempt has ended on the worker."""
        cdef Queue queue = worker.lease
        self.set_blocked(worker, False)
        self.needs_pass = True
        worker.is_stuck = False
        queue.moves += 1
        if not task.has_blocked:
            queue.window = min(queue.window * 2, queue.scheduling_class.max_window)
        if task.definition.max_calls:
            function = task.definition.description["digest"]
            worker.call_counts[function] = worker.call_counts.get(function, 0) + 1
            if worker.call_counts[function] >= task.definition.max_calls:
                return self.dismiss(worker, False)
        return self._idle_if_done(worker)

    cdef int take_back(self, Worker worker) except -1:
        for task in self.tasks.revoke(worker):
            self.enqueue(<Task>task, True)
        return self._idle_if_done(worker)

    cdef int _idle_if_done(self, Worker worker) except -1:
        if worker.sent.count or worker.is_leaving or worker.lease is None:
            return 0
        self._end_lease(worker)
        worker.idle_since = self.now
        worker.pool.idle.append(worker)
        self.idle_count += 1
        return 0

    cdef int set_blocked(self, Worker worker, bint is_blocked) except -1:
        cdef Queue queue = worker.lease
        if worker.is_blocked == is_blocked:
            return 0
        worker.is_blocked = is_blocked
        self.needs_pass = True
        worker.site.lend_cpu(queue.scheduling_class.shape, 1 if is_blocked else -1)
        if worker.actor is not None:
            return 0
        count = self.blocked_counts.pop(queue.depth, 0) + (1 if is_blocked else -1)
        if count:
            self.blocked_counts[queue.depth] = count
        if is_blocked:
            queue.window = 1
            self.take_back(worker)
        return 0

    cdef int dismiss(self, Worker worker, bint at_once) except -1:
        """Ends a worker. Its lease lasts until it has exited, since its GPU is busy until then."""
        if not worker.is_leaving:
            worker.is_leaving = True
            worker.is_retiring = worker.is_alive and not at_once and worker.actor is None
            if worker.lease is None:
                worker.pool.idle.remove(worker)
                self.idle_count -= 1
            elif worker.actor is None:
                worker.lease.workers.remove(worker)
                self.take_back(worker)
        return self.effects.stop_worker(worker, at_once) if worker.is_alive else 0

    cdef int dismiss_idle(self, Job job) except -1:
        """Ends the idle workers of one job, or of every job if `job` is None."""
        cdef Worker worker
        for worker in list(self.workers):
            if worker.lease is None and not worker.is_leaving and job in (None, worker.job):
                self.dismiss(worker, False)
        return 0

    cdef bint note_failed_start(self, Queue queue) except -1:
        """Delays the next start of a worker. Returns whether to fail the queue's tasks instead."""
        cdef Pool pool = queue.scheduling_class.pool
        if self.now >= pool.retry_at:
            pool.retry_at = self.now + START_RETRY_S
            pool.failed_starts += 1
            self.dismiss_idle(None)  # idle workers may be using up what the start lacked
        if pool.failed_starts < START_ATTEMPTS:
            return False
        for worker in queue.workers:
            if (<Worker>worker).has_started and not (<Worker>worker).is_blocked:
                return False
        pool.failed_starts = 0
        return True

    cdef int remove(self, Worker worker) except -1:
        """Forgets a worker that has died and been dismissed."""
        del self.workers[worker]
        return self.end_lease_of(worker)

    cdef int end_lease_of(self, Worker worker) except -1:
        """Frees the resources of a worker that has been dismissed."""
        if worker.lease is not None:
            self.set_blocked(worker, False)
            self._end_lease(worker)
        return 0

    cdef int _end_lease(self, Worker worker) except -1:
        worker.site.release(worker.lease.scheduling_class.shape, worker.pool.gpus)
        if not worker.is_leaving:
            worker.lease.workers.remove(worker)
        worker.lease = worker.site = None
        self.needs_pass = True
        return 0

    cdef bint tick(self) except -1:
        """Returns whether there is reason to tick again."""
        cdef Queue queue
        cdef Worker worker
        cdef bint has_surplus_workers = False
        self.needs_pass = True
        for queue in self.queues[:]:
            queue.held_ticks += queue.is_held_back
            if queue.tasks.count and queue.moves == queue.moves_at_tick:
                queue.still_ticks += 1
            else:
                queue.moves_at_tick = queue.moves
                queue.still_ticks = 0
            for worker in queue.workers[:]:
                if worker.sent.count > 1 and (
                    <int32_t>((<Task>worker.sent.first().next).ticket - worker.ticket_at_tick) < 0
                ):
                    worker.is_stuck = True
                    queue.window = 1
                    self.take_back(worker)
                worker.ticket_at_tick = worker.next_ticket
        if self.idle_count:
            for worker in list(self.workers):
                if worker.lease is not None or worker.is_leaving:
                    continue
                if self.idle_count > self.idle_limit or worker.job.driver is None:
                    has_surplus_workers = True
                    if self.now - worker.idle_since > IDLE_LIFE_S:
                        self.dismiss(worker, False)
        return has_surplus_workers or len(self.queues) > 0
