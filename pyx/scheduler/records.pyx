"""The classes of records.pxd. They only keep state, which the other scheduler modules change."""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint32_t

from raylite._core.wire.ids cimport Identified, IdTable

from collections import deque


cdef class Job:
    def __init__(self, dict settings not None, Process driver):
        self.driver = driver
        self.reference_holder = Process(0)
        self.open_tasks = OpenTasks()
        self.blocked = {}
        self.settings = settings


cdef class Process:
    def __init__(self, uint32_t number):
        self.number = number
        self.is_alive = True
        self.references = IdTable()
        self.actors = {}
        self.declared = {}

    def referenced_ids(self, size_t limit=<size_t>-1):
        return self.references.keys(limit)


@cython.final
cdef class Member(Process):
    def __init__(self, uint32_t key):
        Process.__init__(self, 0)
        self.key = key
        self.sites = {}
        self.facts = {}
        self.holders = []
        self.waiting = []
        self.outbox = []
        self.unconfirmed = deque()

    def __str__(self):
        if not self.facts:
            return f"node {self.key:08x}"
        return f"node {self.facts['node_id'][:8]} ({self.facts['name']})"


cdef class Worker(Process):
    def __init__(self, uint32_t number, Pool pool not None):
        Process.__init__(self, number)
        self.pool = pool
        self.job = pool.job
        self.sent = TaskList(None)
        self.call_counts = {}


@cython.final
cdef class Pack:
    pass


@cython.final
@cython.no_gc
cdef class Record(Identified):
    @property
    def is_here(self):
        return is_here(self)

    @property
    def stored(self):
        """The blob that has the value, alone or in a pack, or None."""
        return self.blob if self.pack is None else self.pack.blob

    @property
    def value_bytes(self):
        return size_of(self)


@cython.final
cdef class TaskCounts:
    def count(self, TaskState state):
        return self.state_counts[<int>state]


@cython.final
cdef class Definition:
    pass


@cython.final
@cython.no_gc
cdef class Task:
    def results(self):
        return [self.result, *(self.other_results or ())]


@cython.final
cdef class Stream:
    pass


@cython.final
cdef class TaskList:
    """A doubly linked list of tasks. A task is in at most one list, and is removed in O(1)."""

    def __cinit__(self, owner):
        self.owner = owner

    def tasks(self, size_t limit=0x7fffffff):
        cdef list found = []
        cdef void* task = self.head
        while task != NULL and <size_t>len(found) < limit:
            found.append(<Task>task)
            task = (<Task>task).next
        return found

    cdef void push(self, Task task) noexcept:
        self._link(task, self.tail, NULL)

    cdef void insert_in_order(self, Task task) noexcept:
        """Inserts by sequence number. The search starts at the front, where returning tasks go."""
        cdef void* next = self.head
        while next != NULL and (<Task>next).sequence < task.sequence:
            next = (<Task>next).next
        self._link(task, self.tail if next == NULL else (<Task>next).previous, next)

    cdef void remove(self, Task task) noexcept:
        if task.previous == NULL:
            self.head = task.next
        else:
            (<Task>task.previous).next = task.next
        if task.next == NULL:
            self.tail = task.previous
        else:
            (<Task>task.next).previous = task.previous
        self.count -= 1
        self.weight -= task.weight
        task.task_list = None
        Py_DECREF(task)

    cpdef Task first(self):
        return None if self.head == NULL else <Task>self.head

    cpdef Task last(self):
        return None if self.tail == NULL else <Task>self.tail

    cdef void _link(self, Task task, void* previous, void* next) noexcept:
        Py_INCREF(task)
        task.task_list = self
        task.previous = previous
        task.next = next
        if previous == NULL:
            self.head = <void*>task
        else:
            (<Task>previous).next = <void*>task
        if next == NULL:
            self.tail = <void*>task
        else:
            (<Task>next).previous = <void*>task
        self.count += 1
        self.weight += task.weight


@cython.final
cdef class OpenTasks:
    """A job's tasks that have not ended, in a doubly linked list."""

    def walk(self):
        """Yields the open tasks, oldest first. Tasks may open and end between two steps."""
        cdef Task bookmark = Task.__new__(Task)
        cdef size_t left = self.count
        cdef Task task
        self._link(bookmark, NULL)
        try:
            while left and bookmark.newer_of_job != NULL:
                task = <Task>bookmark.newer_of_job
                self._unlink(bookmark)
                self._link(bookmark, <void*>task)
                if task.definition is not None:  # or else it is another walk's bookmark
                    left -= 1
                    yield task
        finally:
            self._unlink(bookmark)

    cdef void add(self, Task task) noexcept:
        self._link(task, self.newest)
        self.count += 1

    cdef void remove(self, Task task) noexcept:
        self._unlink(task)
        self.count -= 1

    cdef void _link(self, Task task, void* older) noexcept:
        Py_INCREF(task)
        task.older_of_job = older
        if older == NULL:
            task.newer_of_job, self.oldest = self.oldest, <void*>task
        else:
            task.newer_of_job = (<Task>older).newer_of_job
            (<Task>older).newer_of_job = <void*>task
        if task.newer_of_job == NULL:
            self.newest = <void*>task
        else:
            (<Task>task.newer_of_job).older_of_job = <void*>task

    cdef void _unlink(self, Task task) noexcept:
        if task.older_of_job == NULL:
            self.oldest = task.newer_of_job
        else:
            (<Task>task.older_of_job).newer_of_job = task.newer_of_job
        if task.newer_of_job == NULL:
            self.newest = task.older_of_job
        else:
            (<Task>task.newer_of_job).older_of_job = task.older_of_job
        Py_DECREF(task)


@cython.final
cdef class Actor:
    pass


@cython.final
cdef class Pool:
    pass


@cython.final
cdef class SchedulingClass:
    pass


@cython.final
cdef class Reservation:
    pass


@cython.final
cdef class Queue:
    pass


@cython.final
cdef class Route:
    pass
