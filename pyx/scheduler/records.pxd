# Everything that a daemon knows about objects, tasks, actors and processes.
#
# The numerous records are hidden from Python's collector, so their cycles are broken by hand:
# ObjectTable does it when it frees a record, and TaskBook when a task ends.

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from raylite._core.scheduler.resources cimport Shape
from raylite._core.wire.ids cimport Identified, IdTable

cpdef enum TaskState:
    WAITING  # for its arguments, or for an earlier call by the same caller
    QUEUED  # for a worker
    SENT  # to a worker, which may or may not have claimed it
    PARKED  # a constructor that has run, kept for a restart
    ENDED

cpdef enum ActorState:
    STARTING  # or starting again
    ALIVE
    DEAD

cpdef enum Kind:
    FUNCTION
    CONSTRUCTOR
    METHOD


cdef class Job:
    cdef readonly uint32_t number
    cdef readonly dict settings  # what its workers need to know
    cdef public Process driver  # None once the job has ended


cdef class Process:
    cdef readonly uint32_t number
    cdef public int pid
    cdef public Job job
    cdef public object peer  # the server's side of it
    cdef readonly bint is_alive
    cdef IdTable holds  # how often it holds each object
    cdef readonly set actors  # those that die with it


cdef class Worker(Process):
    cdef readonly Pool pool
    cdef readonly TaskList sent  # in ticket order
    cdef uint32_t next_ticket
    cdef readonly Queue lease  # whose resources it holds, or None
    cdef readonly Actor actor
    cdef readonly bint is_blocked  # its CPUs are lent out
    cdef readonly bint is_leaving
    cdef readonly bint is_retiring  # it is leaving in good order
    cdef readonly bint has_started
    cdef bint is_stuck  # its task is slow: send nothing ahead
    cdef uint32_t ticket_at_tick
    cdef double idle_since
    cdef dict call_counts  # by function, for max_calls


@cython.final
@cython.no_gc
cdef class Record(Identified):
    cdef readonly uint32_t holds
    cdef readonly bint is_ready
    cdef readonly bint is_error
    cdef bint is_doomed  # it is on the list of records to free
    cdef readonly bytes data  # an inline value
    cdef readonly object blob  # or a stored one
    cdef readonly list nested  # held by the value
    cdef readonly Task task  # that is to produce it
    cdef list dependents
    cdef Process watcher
    cdef list other_watchers
    cdef readonly object attachment  # the Definition or Actor that this id names


@cython.final
cdef class Definition:
    cdef readonly Record record
    cdef readonly dict description  # as its submitter gave it; workers get it too
    cdef readonly Kind kind
    cdef readonly str name
    cdef readonly Job job
    cdef readonly uint32_t result_count
    cdef readonly int64_t max_retries  # -1 for no limit
    cdef readonly int64_t max_calls
    cdef readonly WorkClass work_class  # None for a method
    cdef readonly set workers  # that have been told of it


@cython.final
@cython.no_gc
cdef class Task:
    cdef readonly Record result  # the first; its id is the task's
    cdef list other_results
    cdef readonly Definition definition
    cdef readonly Actor actor
    cdef readonly Process caller
    cdef bytes arguments
    cdef int flags
    cdef readonly list dependencies
    cdef readonly list nested
    cdef list pinned  # blobs that were located for its worker
    cdef uint32_t missing_count
    cdef readonly TaskState state
    cdef readonly uint64_t sequence
    cdef uint32_t depth  # how many tasks stand between it and a driver or actor
    cdef readonly bint outlives_job  # it descends from a detached actor
    cdef readonly bint is_cancelled
    cdef public bint cancels_children  # until it has been interrupted, it may submit more
    cdef bint has_blocked
    cdef readonly int64_t retries_used
    cdef readonly Worker worker
    cdef readonly uint32_t ticket
    cdef readonly Record awaited  # what it is blocked on
    cdef readonly bint awaits_for_certain
    cdef Task parent
    cdef set children
    cdef readonly TaskList line  # the list that it stands in
    cdef void* previous
    cdef void* next


@cython.final
cdef class TaskList:
    cdef void* head  # the list owns a reference to each of its tasks
    cdef void* tail
    cdef readonly size_t count
    cdef readonly object owner

    cdef void push(self, Task task) noexcept
    cdef void insert_in_order(self, Task task) noexcept
    cdef void remove(self, Task task) noexcept
    cpdef Task first(self)
    cpdef Task last(self)
    cdef void _link(self, Task task, void* previous, void* next) noexcept


@cython.final
cdef class Actor:
    cdef readonly Record record
    cdef readonly Definition definition
    cdef readonly ActorState state
    cdef readonly tuple name  # (namespace, name), or None
    cdef readonly bytes interface  # what a handle needs
    cdef readonly Process owner  # it dies with this; None if it is detached
    cdef readonly bint outlives_job  # it is detached, or descends from an actor that is
    cdef readonly bint is_ordered
    cdef readonly size_t concurrency
    cdef readonly int64_t max_restarts
    cdef readonly int64_t restart_count
    cdef readonly Task constructor
    cdef readonly Worker worker
    cdef readonly TaskList ready
    cdef readonly dict lanes  # by caller: calls that stand behind a missing argument
    cdef bint is_listed  # for the next pass of ActorTable.send_calls
    cdef readonly bytes death  # the error that its calls get


@cython.final
cdef class Pool:
    # Workers that can stand in for each other.
    cdef readonly Job job
    cdef readonly tuple environment
    cdef readonly int thread_count
    cdef readonly tuple gpus
    cdef list idle  # the most recently used is last
    cdef readonly int failed_starts  # in a row
    cdef double retry_at
    cdef object __weakref__


@cython.final
cdef class WorkClass:
    # Tasks that need the same resources and the same kind of worker.
    cdef readonly Shape shape
    cdef readonly Pool pool
    cdef readonly bint is_for_actors
    cdef size_t max_window
    cdef dict queues  # by depth
    cdef object __weakref__


@cython.final
cdef class Queue:
    cdef readonly WorkClass work_class
    cdef readonly uint32_t depth
    cdef readonly TaskList tasks
    cdef readonly list workers  # leased, and running its tasks
    cdef readonly uint64_t moves  # how many of its tasks have been given a worker, or finished
    cdef size_t window  # how many tasks each of those may have at once
    cdef bint is_active
    cdef bint is_held_back  # resources are free, but starting more looks unwise
    cdef int held_ticks
    cdef double paused_until
