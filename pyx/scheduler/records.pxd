# Everything that a daemon knows about objects, tasks, actors and processes.
#
# The numerous records are hidden from Python's collector, so their cycles are broken by hand:
# ObjectTable does it when it frees a record, and TaskManager when a task ends.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from raylite._core.scheduler.resources cimport Resources, Shape
from raylite._core.wire.ids cimport Identified, IdTable
from raylite._core.wire.layout cimport rl_id

cpdef enum TaskState:
    WAITING  # for its arguments, or for an earlier call by the same caller
    QUEUED  # for a worker
    SENT  # to a worker, which may or may not have claimed it, or to another node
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

cdef enum Output:
    RESULTS  # a fixed number
    STREAM  # items, which the caller reads as they come
    DYNAMIC  # items, which the one result lists


cdef class Job:
    cdef readonly dict settings  # what its workers need to know
    cdef public Process driver  # or the driver's node; None once the job has ended
    cdef readonly Process keeper  # holds what must last as long as the job


cdef class Process:
    cdef readonly uint32_t number
    cdef public int pid
    cdef public Job job
    cdef public object peer  # the server's side of it
    cdef readonly bint is_alive
    cdef IdTable references  # how often it holds each object
    cdef readonly dict actors  # as a set in order: those that die with it


@cython.final
cdef class Member(Process):
    # A node of the cluster, perhaps this one. It holds objects as a process does.
    cdef readonly uint32_t key
    cdef public dict facts  # what it told the head of itself; empty until that is known here
    cdef public dict sites  # Resources: the node's own under None, and bundles by (group, index)
    cdef public bint is_draining
    # For reports: who has its resources, what waits on it, and how full its store is.
    cdef public list holders
    cdef public list waiting
    cdef public uint64_t store_bytes
    cdef readonly str reason  # why it is dead
    cdef readonly Member successor  # which took over its objects when it was drained
    cdef list outbox
    cdef object unconfirmed  # the numbers of the holds that it has yet to confirm


cdef class Worker(Process):
    cdef readonly Pool pool
    cdef readonly TaskList sent  # in ticket order
    cdef uint32_t next_ticket
    cdef readonly Queue lease  # whose resources it holds, or None
    cdef readonly Resources site  # where those come from
    cdef readonly Actor actor
    cdef readonly bint is_blocked  # its CPUs are lent out
    cdef readonly bint is_leaving
    cdef readonly bint is_retiring  # it is leaving in good order
    cdef readonly bint has_started
    cdef bint is_lingering  # it has left, but for threads that user code started
    cdef bint is_stuck  # its task is slow: send nothing ahead
    cdef uint32_t ticket_at_tick
    cdef double idle_since
    cdef uint64_t free_since_ns  # it became ready, or ended its last task
    cdef dict call_counts  # by function, for max_calls
    cdef public Process thread_of  # in local mode, the driver that it is a thread of


@cython.final
@cython.no_gc
cdef class Record(Identified):
    cdef readonly uint32_t ref_count
    cdef readonly bint is_ready
    cdef readonly bint is_error
    cdef public bint is_unread  # a result that is to be reported if it is freed as an error
    cdef bint is_doomed  # it is on the list of records to free
    cdef readonly bytes data  # an inline value
    cdef readonly object blob  # or a stored one
    cdef readonly list nested  # held by the value
    cdef readonly Task task  # that is to produce it
    cdef list dependents
    cdef Process watcher
    cdef list other_watchers
    cdef readonly tuple maker  # the label of the definition whose result it is
    cdef readonly object attachment  # the Definition or Actor that this id names
    # In a cluster, a ready record may have neither data nor blob: its value is elsewhere.
    cdef readonly uint64_t size  # of such a value
    cdef uint32_t place  # a node that had it
    cdef readonly bint is_foreign
    cdef readonly bint is_registered  # its home counts this node as a holder
    cdef bint is_watched  # its home will say when it is ready
    cdef readonly bint is_kept  # for its home, even if nothing here holds it
    cdef bint is_wanted  # something waits for its value to exist or to come here
    cdef readonly list locations  # at its home: the Members that keep it
    cdef object lineage  # at its home: how to make it again


@cython.final
cdef class Tally:
    # Of all the tasks that have had one name.
    cdef int64_t state_counts[5]  # by TaskState
    cdef readonly uint64_t away_count  # of those that are SENT
    cdef readonly uint64_t finished_count
    cdef readonly uint64_t failed_count  # of attempts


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
    cdef Output output
    cdef object priority  # None to take its parent's
    cdef readonly str group  # a method's concurrency group
    cdef Record code  # the pickled function or class, if that is an object
    cdef readonly SchedulingClass scheduling_class  # None for a method
    cdef readonly dict workers  # as a set in order: those that have been told of it
    cdef readonly tuple label  # (name, kind, job id), which outlasts it in the history
    cdef Tally tally


@cython.final
@cython.no_gc
cdef class Task:
    cdef readonly Record result  # the first; its id is the task's
    cdef list other_results
    cdef readonly Definition definition
    cdef readonly Actor actor
    cdef readonly SchedulingClass scheduling_class  # None for a call
    cdef object caller_key  # calls with the same key keep their order
    cdef readonly Member owner_node  # a guest's home
    cdef readonly Member executing_node  # where it is, while it is away
    cdef bint has_finished_remotely  # a constructor that is over there; news of its actor is to follow
    cdef bint wants_local  # it is to run here, once its arguments have been pulled
    cdef bint is_pulling  # and is counted in scheduling_class.pulling_count
    cdef readonly bint is_rebuild
    cdef bytes arguments
    cdef int flags
    cdef readonly list dependencies
    cdef readonly list nested
    cdef list pinned  # blobs that were located for its worker
    cdef uint32_t missing_count
    cdef readonly TaskState state
    cdef readonly uint64_t sequence
    cdef uint32_t depth  # how many tasks stand between it and a driver or actor
    cdef int32_t priority
    cdef readonly Stream stream
    cdef readonly bint outlives_job  # it descends from a detached actor
    cdef readonly bint is_cancelled
    cdef bint has_overrun  # it was cancelled for running past its timeout
    cdef public bint cancels_children  # until it has been interrupted, it may submit more
    cdef bint has_blocked
    cdef bint is_delayed  # away, or a guest: it has waited for other work, so is not in the lease
    cdef readonly int64_t retries_used
    cdef readonly Worker worker
    cdef readonly uint32_t ticket
    cdef readonly Record awaited  # what it is blocked on
    cdef readonly bint awaits_for_certain
    cdef uint64_t submitted_ns
    cdef uint64_t started_ns  # until its worker has said, when it was sent there
    cdef uint64_t ended_ns  # as its worker said
    cdef rl_id parent_id
    cdef Task parent
    cdef dict children  # as a set in order
    cdef readonly TaskList line  # the list that it stands in
    cdef void* previous
    cdef void* next


@cython.final
cdef class Stream:
    # A generator task's items: see streams.pyx.
    cdef bint is_original  # the task is neither a guest nor a rebuild
    cdef Process reader  # None once it has dropped the generator
    cdef Record tail  # the next item; in a rebuild, the one that it is for
    cdef uint64_t count  # of the items so far
    cdef Stream original  # in a rebuild
    cdef uint64_t limit  # a rebuild is stopped when it has yielded this many
    cdef bint is_open
    cdef object lineage  # that its items share
    cdef readonly uint64_t read_count
    cdef uint64_t wanted_count  # the task waits for read_count to reach this
    cdef readonly Record permit  # by waiting for this object
    cdef list lost  # items in demand, which this attempt may yield again
    cdef bytes error  # that the task has ended with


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
    cdef readonly Definition definition  # None unless it has been supervised or hosted here
    cdef readonly str class_name
    cdef readonly ActorState state
    cdef readonly tuple name  # (namespace, name), or None
    cdef readonly bytes interface  # what a handle needs
    cdef readonly Process owner  # it dies with this; None if it is detached
    cdef readonly bint outlives_job  # it is detached, or descends from an actor that is
    cdef readonly bint is_ordered
    cdef readonly size_t concurrency
    cdef bint lends_cpus  # while a call waits, as a plain task does
    cdef readonly int64_t max_restarts
    cdef readonly int64_t restart_count
    cdef readonly Task constructor
    cdef readonly Worker worker
    cdef readonly TaskList ready
    cdef readonly dict lanes  # by caller: calls that stand behind a missing argument
    cdef dict group_limits  # by concurrency group, if it has any
    cdef dict group_lines  # likewise: calls that its worker has no room for
    cdef bint is_listed  # for the next pass of ActorTable.send_calls
    cdef readonly bytes death  # the error that its calls get
    cdef bint is_paused  # it gets no more calls, since it is about to move
    cdef Task lingering  # unless this is still its oldest, since that may wait for a later one
    cdef bint is_self_referencing  # it is detached, and so needs no handle
    cdef readonly bint is_supervised  # by this node
    cdef bint is_located  # its supervisor keeps this node informed
    cdef dict subscribers  # as a set in order: the Members that this node keeps informed
    cdef readonly Member executing_node  # if it is alive on another node
    cdef readonly TaskList away  # calls that have been sent to a host
    cdef int64_t away_incarnation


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
cdef class SchedulingClass:
    # Tasks that need the same resources and the same kind of worker.
    cdef readonly Shape shape
    cdef readonly Pool pool
    cdef readonly bint is_for_actors
    cdef size_t max_window
    cdef dict queues  # by queue_key()
    cdef readonly tuple constraint  # see raylite._client.constraints; or None
    cdef readonly Member owner_node  # if its tasks are guests
    cdef uint64_t version  # of the cluster, when the next three were worked out
    cdef readonly list sites  # this node's Resources that could run its tasks
    cdef list elsewhere  # (Member, sites) for each other node that could
    cdef tuple refusal  # (kind, message) if none ever will
    cdef Py_ssize_t pulling_count
    cdef size_t turn  # for taking nodes in rotation
    cdef object __weakref__


@cython.final
cdef class Queue:
    cdef readonly SchedulingClass scheduling_class
    cdef readonly uint32_t depth
    cdef readonly int32_t priority
    cdef readonly TaskList tasks
    cdef readonly list workers  # leased, and running its tasks
    cdef readonly uint64_t moves  # how many of its tasks have been given a worker, or finished
    cdef size_t window  # how many tasks each of those may have at once
    cdef bint is_active
    cdef bint is_held_back  # resources are free, but starting more looks unwise
    cdef int held_ticks
    cdef uint64_t moves_at_tick
    cdef int still_ticks  # for which it has had tasks, and has not moved
    cdef double paused_until
    # A queue with a preferred node leases no workers. Tasks that are to run here move on to the
    # queue that has none, once their arguments are here.
    cdef readonly uint32_t preferred
    cdef dict routes  # by Member
    cdef size_t away_count
    cdef uint64_t reported_sequence  # of the guest whose wait its home was last told of


@cython.final
cdef class Route:
    # A queue's lease on another node: how many of its tasks may be there at once.
    cdef Queue queue
    cdef Member member
    cdef TaskList sent
    cdef size_t delayed_count  # of those
    cdef size_t slots  # how many that node has been able to run at once
    cdef size_t window  # how many may be sent for each of those
    cdef bint has_backlog  # some are waiting there
    cdef uint64_t version  # of the cluster, when the node was last found suitable
