"""How fast a node adds workers where its resources do not limit them.

That is so for tasks that block, and lend out their CPUs, and for *light* tasks, which take less
than one CPU. Neither kind can have a fixed limit, since the running tasks may be waiting for the
queued ones, as at a barrier. So past a few workers for each CPU, a queue gets one more only when
none of its tasks has ended for a while, and that while grows with the number of workers.
"""

cimport cython
from libc.stdint cimport int64_t

from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.records cimport STARTING, Actor, Job, Queue, Task, Worker
from raylite._core.scheduler.resources cimport UNIT, Shape

from itertools import islice

cdef enum:
    LEAST_PATIENCE_TICKS = 2
    LONGEST_USUAL_TICKS = 100
    NEVER = 1 << 30
    FOLLOWED_STEPS = 16


cdef bint ends_by_itself(Task task) except -1:
    """Whether a blocked task's wait leads to running work that no further task can speed up."""
    cdef Actor actor
    for _ in range(FOLLOWED_STEPS):
        if task is None:
            return False
        if task.awaited is None:
            return True
        task = task.awaited.task
        if task is None:
            return False
        actor = task.actor
        if actor is not None and actor.state != STARTING and actor.concurrency > 1:
            return False  # the call may be waiting for later calls
        if task.executing_node is not None or (actor and actor.executing_node) is not None:
            return True
        worker = task.worker if actor is None else actor.worker
        task = None if worker is None else (<Worker>worker).sent.first()
    return False


cdef Task blocked_like(Task task, dict blocked):
    """The latest task of the same function among those of the `blocked` workers, or None."""
    cdef Task other
    for worker in islice(reversed(blocked), FOLLOWED_STEPS):
        other = (<Worker>worker).sent.first()
        if other is not None and other.definition.task_counts is task.definition.task_counts:
            return other
    return None


cdef int64_t patience_for(Queue queue, int64_t extra_count, bint is_needless) noexcept:
    """With `extra_count` workers past the limit. `is_needless` if more are unlikely to help."""
    if queue.quiet_ticks <= 2 * queue.usual_quiet_ticks:
        return NEVER
    if is_needless:
        return LEAST_PATIENCE_TICKS + 4 * extra_count + extra_count * extra_count // 4
    return LEAST_PATIENCE_TICKS + extra_count * extra_count // 1024


@cython.final
cdef class Growth:
    def __cinit__(self, Effects effects not None, Py_ssize_t cpu_count):
        self.effects = effects
        self.cpu_count = cpu_count
        self.light_limit = max(2 * cpu_count, 8)
        self.doubling_limit = max(16 * cpu_count, 64)

    cdef int64_t patience(self, Queue queue) except -1:
        """For how many ticks to hold the queue back, though its first task's resources are free.

        The limit on blocked workers is for each depth, so it never delays the deepest level of a
        tree of tasks, which blocks on nothing.
        """
        cdef Shape shape = queue.scheduling_class.shape
        cdef Job job = queue.scheduling_class.pool.job
        cdef Task task = queue.tasks.first()
        cdef dict blocked = job.blocked.get(queue.depth) if job.blocked else None
        cdef bint has_idle = len(queue.scheduling_class.pool.idle) > 0
        cdef Task like
        if queue.scheduling_class.is_for_actors:
            return 0
        if blocked is not None and len(blocked) >= self._blocked_limit(shape) and not has_idle:
            like = blocked_like(task, blocked)
            if like is None:
                return LEAST_PATIENCE_TICKS
            extra_count = len(blocked) - self._blocked_limit(shape)
            return patience_for(queue, extra_count, ends_by_itself(like))
        if shape.cpu < UNIT and self.light_count >= self.light_limit and not (
            has_idle
            or (self.credit > 0 and (shape.count or self.light_count < self.doubling_limit))
        ):
            if not queue.workers:
                return LEAST_PATIENCE_TICKS
            if not (<Worker>queue.workers[-1]).has_started:
                return NEVER
            return patience_for(queue, max(self.light_count - self.doubling_limit, 0), False)
        return 0 if not queue.workers or self.effects.has_room_for(task) else LEAST_PATIENCE_TICKS

    cdef Py_ssize_t _blocked_limit(self, Shape shape) noexcept:
        """As many tasks may block as could run at once, and one more for each CPU."""
        if shape.cpu == 0:
            return self.doubling_limit
        return self.cpu_count + min(self.cpu_count * UNIT // min(shape.cpu, <int64_t>UNIT), 1 << 20)

    cdef void count_running(self, Worker worker, int sign) noexcept:
        """Counts a leased worker of plain tasks as running (1), or as no longer running (-1)."""
        cdef int64_t cpu = worker.lease.scheduling_class.shape.cpu
        worker.job.share += max(cpu, 1) * sign
        if cpu < UNIT:
            self.light_count += sign
            self.credit -= sign > 0 and self.credit > 0

    cdef int count_blocked(self, Worker worker) except -1:
        """Called when a worker of plain tasks has blocked or resumed."""
        cdef dict blocked = worker.job.blocked.setdefault(worker.lease.depth, {})
        self.count_running(worker, -1 if worker.is_blocked else 1)
        if worker.is_blocked:
            blocked[worker] = None
        else:
            del blocked[worker]
        if not blocked:
            del worker.job.blocked[worker.lease.depth]
        return 0

    cdef void finished(self, Queue queue) noexcept:
        if queue.quiet_ticks:
            queue.usual_quiet_ticks = max(
                min(queue.quiet_ticks, <int64_t>LONGEST_USUAL_TICKS), queue.usual_quiet_ticks - 1
            )
        queue.quiet_ticks = queue.held_ticks = 0

    cdef int tick(self, list queues, double last_tick_at) except -1:
        """Allows one more light worker for each whose task has run since the tick before."""
        cdef Queue queue
        cdef Worker worker
        self.credit = 0
        for queue in queues:
            queue.held_ticks += queue.is_held_back
            queue.quiet_ticks += 1
            if queue.scheduling_class.shape.cpu < UNIT:
                for worker in queue.workers:
                    self.credit += (
                        worker.has_started and not worker.is_blocked
                        and worker.began_at < last_tick_at
                    )
        return 0
