"""Saves up resources for work that needs more than comes free at a time.

In each pass, a queue whose first task would fit once some running tasks have ended reserves that
task's resources. Later queues get only what is spare beside the reservation, and their workers are
sent no more tasks, so that the resources come free. The head has a node do the same for the oldest
placement group that waits.

A running task may never end, and may even wait for a task that the reservation keeps from starting.
So a reservation *lapses* if it keeps resources idle for long while the running tasks get no fewer.
It resumes once those tasks are out of its way, with more patience, so it succeeds in the end if all
tasks do end.
"""

cimport cython
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.stdint cimport uint64_t

from raylite._core.scheduler.queues cimport compare, is_starved
from raylite._core.scheduler.records cimport Job, Queue, Reservation, Task, Worker
from raylite._core.scheduler.resources cimport Resources, Shape

cdef enum:
    FIRST_PATIENCE_TICKS = 40
    PATIENCE_GROWTH = 4
    GROUP_TICKS = 60


cdef Reservation new_reservation(Shape shape, int priority):
    cdef Reservation reservation = Reservation()
    reservation.shape = shape
    reservation.priority = priority
    reservation.patience_ticks = FIRST_PATIENCE_TICKS
    reservation.lapsed_at = -1
    reservation.holder_count = PY_SSIZE_T_MAX
    return reservation


cdef bint may_displace(Queue queue, Queue later) noexcept:
    """Whether `queue` may take a lease from `later`. Not if `later` would then take it back."""
    cdef Job job = queue.scheduling_class.pool.job, other = later.scheduling_class.pool.job
    if job is other or queue.priority > later.priority or is_starved(queue):
        return True
    return other.share > job.share + (
        0 if other.usage > job.usage else later.scheduling_class.shape.cpu
    )


cdef Py_ssize_t release_all(Resources site, list holders, double since, int sign) except -1:
    """Counts the resources of the site's holders that began after `since` as free, or undoes it."""
    cdef Py_ssize_t count = 0
    cdef Worker worker
    for worker in holders:
        if worker.site is site and not worker.is_blocked and worker.began_at > since:
            site.add(worker.lease.scheduling_class.shape, sign)
            count += 1
    return count


@cython.final
cdef class Reservations:
    def __cinit__(self, list queues not None, Resources resources not None):
        self.queues = queues
        self.resources = resources
        self.leaving = {}
        self.made = []
        self.savers = []
        self.group = new_reservation(None, 0)

    def want_for_group(self, bytes group_id, dict amounts, uint64_t last_sequence):
        """Saves up `amounts` of the node's resources, or with none, stops."""
        self.clear()
        self.group.shape = self.resources.shape(amounts) if amounts else None
        self.group_ticks_left = GROUP_TICKS
        if amounts and group_id != self.group_id:
            self.group_id, self.group_sequence = group_id, last_sequence
            self.group.idle_ticks, self.group.patience_ticks = 0, FIRST_PATIENCE_TICKS
            self.group.holder_count = PY_SSIZE_T_MAX

    def free_soon(self):
        """The node's resources that are free, or that a placement group can wait for."""
        cdef list holders = self._all_holders()
        release_all(self.resources, holders, self.group.lapsed_at, 1)
        amounts = self.resources.free()
        release_all(self.resources, holders, self.group.lapsed_at, -1)
        return amounts

    cdef list _all_holders(self):
        return [*self.leaving, *[each for queue in self.queues for each in (<Queue>queue).workers]]

    cdef int clear(self) except -1:
        cdef Reservation reservation
        if self.made:
            for reservation in self.made:
                reservation.site.reserve(reservation.shape, -1)
                reservation.site = None
            del self.made[:]
            del self.savers[:]
        return 0

    cdef Resources site_for(self, Queue queue):
        """A site where one of the queue's tasks can start now, or None."""
        cdef Shape shape = queue.scheduling_class.shape
        cdef Reservation reservation
        cdef Resources site
        for site in queue.scheduling_class.sites:
            if not site.fits(shape):
                continue
            if not self.made or site.has_spare(shape):
                return site
            for reservation in self.made:
                # Work of a lower priority waits for as long as there is higher.
                reservation.is_withholding |= (
                    reservation.site is site and queue.tasks.count
                    and queue.priority >= reservation.priority
                )
        return None

    cdef bint save_for(self, Py_ssize_t position) except -1:
        """Reserves for the first task of a queue, which has found no room.

        Returns whether that task, or an earlier one that needs the same, waits for running tasks.
        """
        cdef Queue queue = self.queues[position]
        cdef Shape shape = queue.scheduling_class.shape
        cdef list holders = list(self.leaving)
        cdef Py_ssize_t index
        cdef Queue other
        cdef list sites = [
            site for site in queue.scheduling_class.sites
            if not (<Resources>site).is_overdrawn(shape)
        ]
        if not sites:
            return True
        for index in range(len(self.queues)):
            other = self.queues[index]
            if other.workers and (
                may_displace(queue, other) if index > position else other.tasks.count == 0
            ):
                holders += other.workers
        if not holders:
            return False
        if queue.reservation is None:
            queue.reservation = new_reservation(shape, queue.priority)
        return self._save(queue.reservation, queue, sites, holders)

    cdef bint yields_to_group(self, Queue queue) noexcept:
        if self.group.shape is None or self.group.site is not None or queue.tasks.count == 0:
            return False
        if not queue.scheduling_class.sites:
            return False  # such as the group's own work, which would otherwise hasten the group
        return queue.priority < 0 or (
            queue.priority == 0 and queue.depth == 0
            and (<Task>queue.tasks.head).sequence > self.group_sequence
        )

    cdef int save_for_group(self) except -1:
        return self._save(self.group, None, [self.resources], self._all_holders())

    cdef bint _save(self, Reservation reservation, Queue saver, list sites, list holders) except -1:
        cdef Py_ssize_t count
        cdef bint would_fit
        cdef Resources site
        for site in sites:
            count = release_all(site, holders, reservation.lapsed_at, 1)
            would_fit = site.has_spare(reservation.shape)
            release_all(site, holders, reservation.lapsed_at, -1)
            if would_fit and (count or saver is None):
                if count < reservation.holder_count:
                    reservation.holder_count, reservation.idle_ticks = count, 0
                reservation.site = site
                reservation.is_withholding = False
                site.reserve(reservation.shape, 1)
                self.made.append(reservation)
                self.savers.append(saver)
                return True
        return False

    cdef bint is_outranked(self, Queue queue, Resources site) except -1:
        """Whether a reservation on the site is for work that goes first for more than its age."""
        return any([
            (<Reservation>reservation).site is site and (saver is None or compare(saver, queue) > 0)
            for reservation, saver in zip(self.made, self.savers)
        ])

    cdef int tick(self, double now) except -1:
        cdef Reservation reservation
        for reservation in self.made:
            if reservation is not self.group and reservation.is_withholding:
                age(reservation, now)
        # The head withholds a group's resources from later groups too, which this node cannot see.
        if self.group.shape is not None:
            if not self.resources.fits(self.group.shape):
                age(self.group, now)
            self.group_ticks_left -= 1
            if self.group_ticks_left == 0:
                self.want_for_group(None, None, 0)
        return 0


cdef void age(Reservation reservation, double now) noexcept:
    reservation.idle_ticks += 1
    if reservation.idle_ticks > reservation.patience_ticks:
        reservation.idle_ticks = 0
        reservation.lapsed_at = now
        reservation.holder_count = PY_SSIZE_T_MAX
        reservation.patience_ticks *= PATIENCE_GROWTH
