# Everything that a daemon knows about objects, tasks, actors and processes.
#
# Records and Tasks are numerous, so they are hidden from Python's collector, and their cycles are
# broken by hand: by ObjectTable when it frees a record, and by TaskManager when a task ends.
#
# An object's or a task's *owner node* is the node where put() or .remote() was called. A task that
# is sent to another node, its *executing node*, is *away* on the owner node and a *remote task* on
# the executing node. A *rebuild* is a task that runs again because a result was lost. An *ordered
# set* is a dict whose values are all None.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from raylite._core.scheduler.resources cimport Resources, Shape
from raylite._core.wire.ids cimport Identified, IdTable, flag
from raylite._core.wire.layout cimport rl_id


cdef extern from "Python.h":
    void PyObject_GC_UnTrack(void* pointer)

cpdef enum TaskState:
    WAITING  # waits for its arguments, or for an earlier call by the same caller
    QUEUED  # waits for a worker
    SENT  # given to a worker, which may or may not have claimed it, or to another node
    PARKED  # a constructor that is kept: for a restart, or while the head takes a detached actor
    ENDED

cpdef enum ActorState:
    STARTING  # the constructor waits or runs, for the first time or for a restart
    ALIVE
    DEAD

cpdef enum Kind:
    FUNCTION
    CONSTRUCTOR
    METHOD

cdef enum:
    UNSENT_BYTES = 8 << 20  # values for a node wait while this much is on its way to that node

# The bits of Task.flags above the 16 that come from its frame.
cdef enum:
    ENDS_ACTOR = 1 << 16  # the call exits its actor on purpose
    CONSUMES = 1 << 17  # the task is likely to free a large result

# Why a queue's first task did not start in the last pass.
cdef enum Obstacle:
    BUSY  # running tasks will free the resources, or the queue has yet to be visited
    HELD  # a node has the resources, but it is not known when they will be free
    INFEASIBLE

cdef enum Output:
    RESULTS  # a fixed number of results
    STREAM  # a generator's items, which the caller reads as they come
    DYNAMIC  # a generator's items, which the task's one result lists


cdef class Job:
    cdef readonly dict settings  # what the job's workers need to know
    cdef public Process driver  # or, on other nodes, the driver's node; None once the job has ended
    cdef readonly Process reference_holder  # a stand-in, whose references last as long as the job
    cdef readonly OpenTasks open_tasks
    cdef bint is_ending  # the job's tasks are being cancelled, so none of them is started
    cdef int64_t share  # the CPUs that its running tasks hold here, in Resources' units
    cdef double usage  # the recent history of `share`: a sum over ticks, which decays
    cdef dict blocked  # by queue depth: an ordered set of the job's blocked workers of plain tasks
    cdef uint64_t usage_tick  # the tick at which `usage` was last brought up to date


cdef class Process:
    cdef readonly uint32_t number
    cdef public int pid
    cdef public Job job
    cdef public object peer  # the daemon's end of the process's channel: a Peer of node/outbox.pxd
    cdef readonly bint is_alive
    cdef readonly IdTable references  # by object id: how many references the process has
    cdef readonly dict actors  # ordered set of the actors that die with this process
    cdef dict declared  # ordered set of its new detached actors that lack their constructors


@cython.final
cdef class Member(Process):
    # A node of the cluster, perhaps this one. A node has references to objects as a process does.
    cdef readonly uint32_t key
    cdef public dict facts  # what the node told the head about itself; empty until known here
    cdef public dict sites  # Resources: the node's own under None, and bundles by (group, index)
    cdef public bint is_draining
    cdef public bint is_drain_blocked  # a task that its drain waits for is waiting for an object
    # Only for reports: what is using the node's resources, the descriptions of its stalled queues,
    # and the bytes in use in its store.
    cdef public list holders
    cdef public list waiting
    cdef public uint64_t store_bytes
    cdef readonly str reason  # why the node is dead
    cdef public bint has_left  # the node is dead because it was stopped or drained
    cdef readonly Member successor  # the node that took over this one's objects in a drain
    cdef public uint64_t unacknowledged_bytes  # of the messages that have been sent to the node
    cdef uint64_t outbox_bytes  # of the objects' values in `outbox`
    cdef list outbox  # messages for the node, which the message bus sends at its next flush
    cdef object unconfirmed  # sequence numbers of new references that the node has yet to confirm


cdef class Worker(Process):
    cdef readonly Pool pool
    cdef public dict first_task  # the description of the task that the worker was started for
    cdef readonly TaskList sent  # the tasks sent to this worker, in ticket order
    cdef uint32_t next_ticket
    cdef readonly Queue lease  # the queue for which the worker has acquired resources, or None
    cdef readonly Resources site  # the node or bundle that the leased resources come from
    cdef readonly Actor actor
    cdef readonly bint is_blocked  # its task waits for an object, and its CPUs are lent out
    cdef readonly bint is_leaving  # the worker has been dismissed, and gets no more tasks
    cdef readonly bint is_retiring  # dismissed gracefully, so the actors it created live on
    cdef readonly bint has_started
    cdef bint is_spare  # started ahead for an actor that waits for resources, and unused so far
    cdef bint is_lingering  # dismissed, and kept alive only by threads that user code started
    # The running task is slow, or tasks have been taken back. None is sent ahead until one ends.
    cdef bint is_stuck
    cdef double began_at  # when the worker got its lease, or last ended a task
    cdef public bint had_rivals  # it was killed for memory, of which other tasks were using much
    cdef uint32_t ticket_at_tick  # next_ticket as of the last tick
    cdef double idle_since
    cdef uint64_t free_since_ns  # when the worker became ready, or ended its last task
    cdef dict call_counts  # finished calls by the function's digest, for max_calls
    cdef public Process thread_of  # in local mode, the driver in which this worker is a thread


@cython.final
cdef class Pack:
    # Small values that have left the heap together, as one blob of the store: see packs.pyx.
    cdef readonly object blob
    cdef size_t number
    cdef size_t size  # in bytes
    cdef size_t live_bytes  # of the entries that have not been freed
    cdef size_t read_count  # reads under way, which keep the blob
    cdef list labels  # the producer labels of its frozen records


@cython.final
@cython.no_gc
cdef class Record(Identified):
    cdef readonly uint32_t ref_count
    cdef uint32_t location_key  # the key of a node that was last known to have the value
    cdef uint32_t registered_key  # the node that counts a reference from this node, or 0
    cdef readonly uint32_t offset  # of the value in `pack`, or in a pack being written; or else 0
    cdef readonly flag is_ready
    cdef readonly flag is_error
    cdef public flag is_unread  # a result that nothing has read; an error is reported when freed
    cdef flag is_pending_free  # the record is in ObjectTable.pending_free
    cdef readonly flag is_foreign  # another node is the owner node
    cdef flag is_watched  # the owner node will tell this node when the object is ready
    cdef readonly flag is_kept  # stays even at ref_count 0, until the owner node frees it
    cdef flag is_wanted  # a pull, by this node or another, waits for the value
    # The value is in one of these three. In a cluster, a ready record's may instead be elsewhere.
    cdef readonly bytes data  # a small value, in the heap
    cdef readonly Pack pack  # a small value that has left the heap
    cdef readonly object blob  # a large value, in the store
    cdef readonly uint64_t size  # in bytes, of a value that is in a pack or on another node
    cdef readonly list nested  # the records whose refs are inside the value; each is referenced
    cdef readonly Task task  # the open task that is to produce the value, or None
    cdef list dependents  # the tasks that wait for this object as an argument
    cdef Process watcher  # the first process or node to tell when the object is ready
    cdef list other_watchers
    cdef readonly tuple producer_label  # the Definition.label of the task that produces the value
    cdef readonly object attachment  # the Definition or Actor that this id names
    # On the owner node: the other Members that keep a copy. has_copies() drops those that are dead.
    cdef readonly list locations
    cdef object lineage  # on the owner node: the Lineage that can rebuild the value
    cdef void* older  # neighbours in the ring of Packs.residents; NULL outside it
    cdef void* newer


@cython.final
cdef class TaskCounts:
    # Counts of all the tasks that have had one name and Kind.
    cdef int64_t state_counts[5]  # by TaskState
    cdef readonly uint64_t away_count  # how many of the SENT tasks are on other nodes
    cdef readonly uint64_t finished_count
    cdef readonly uint64_t failed_count  # failed attempts, so a task may count several times


@cython.final
cdef class Definition:
    # TaskManager.named() copies these fields.
    cdef readonly Record record
    cdef readonly dict description  # the options, as the submitter gave them; workers get them too
    cdef readonly Kind kind
    cdef readonly str name
    cdef readonly Job job
    cdef readonly uint32_t result_count
    cdef readonly int64_t max_retries  # -1 for no limit
    cdef readonly int64_t max_calls
    cdef Output output
    cdef object priority  # None if each task takes its parent's priority
    cdef readonly str group  # a method's concurrency group
    cdef Record code  # the pickled function or class, if that is an object
    cdef readonly SchedulingClass scheduling_class  # None for a method
    cdef readonly dict workers  # ordered set of the workers that have been sent this definition
    cdef readonly tuple label  # (name, kind, job id); the history keeps it after the definition
    cdef TaskCounts task_counts


@cython.final
@cython.no_gc
cdef class Task:
    cdef readonly Record result  # the first result, whose id is also the task's id
    cdef list other_results
    cdef readonly Definition definition
    cdef readonly Actor actor
    cdef readonly SchedulingClass scheduling_class  # None for a call of an actor's method
    cdef object caller_key  # calls with the same key keep their order
    cdef readonly Member owner_node  # None unless this is a remote task
    cdef readonly Member executing_node  # None unless the task is away
    # A constructor that is away has finished. A later message gives the actor's new state.
    cdef flag has_finished_remotely
    cdef flag wants_local  # the task is to run on this node, once its arguments have been pulled
    cdef flag is_pulling  # the task is counted in scheduling_class.pulling_count
    cdef readonly flag is_rebuild
    cdef bytes arguments
    cdef int flags
    cdef uint32_t weight  # about how many bytes were sent with the task
    cdef readonly list dependencies
    cdef readonly list nested
    cdef list pinned  # the argument blobs that were pinned for the worker when the task was sent
    cdef uint32_t missing_count
    cdef readonly TaskState state
    cdef readonly uint64_t sequence
    cdef uint32_t depth  # how many of the task's ancestors are plain tasks
    cdef int32_t priority
    cdef readonly Stream stream
    cdef readonly flag outlives_job  # the task descends from a detached actor
    cdef readonly flag is_cancelled
    cdef flag has_overrun  # the task was cancelled for running past its timeout
    cdef public flag was_interrupted  # its code got KeyboardInterrupt, and may have caught it
    cdef public flag cancels_children  # cancelled recursively: children submitted later are too
    cdef flag has_blocked
    # For a task that is away or remote: the task has blocked or waited for a rebuild on its
    # executing node, and so no longer takes up a place in its Route's lease.
    cdef flag is_delayed
    cdef unsigned char memory_kill_count  # how often it was killed for memory at no cost in retries
    cdef readonly int64_t retries_used
    cdef readonly Worker worker
    cdef readonly uint32_t ticket
    cdef readonly Record awaited  # the object that the running task is blocked on, or None
    cdef readonly flag awaits_for_certain  # nothing but `awaited` can end that wait
    # In a long wait of another kind: the records of which one, at least, must become ready first.
    cdef public list alternatives
    cdef uint64_t submitted_ns
    cdef uint64_t started_ns  # as the worker reported it; until then, when the task was sent
    cdef uint64_t ended_ns  # as the worker reported it; 0 until then
    cdef rl_id parent_id
    cdef Task parent
    cdef dict children  # ordered set of the open tasks that this task has submitted
    cdef readonly TaskList task_list  # the one TaskList that the task is in, or None
    cdef void* previous
    cdef void* next
    cdef void* older_of_job  # neighbours in the job's OpenTasks
    cdef void* newer_of_job


@cython.final
cdef class Stream:
    # A generator task's items: see streams.pyx.
    cdef bint is_original  # the task is neither a remote task nor a rebuild
    cdef Process reader  # the process that reads the items; None once it has dropped the generator
    cdef Record tail  # the next item's record; in a rebuild, that of the lost item asked for
    cdef uint64_t count  # how many items have been yielded so far
    cdef Stream original  # in a rebuild, the stream of the task that is being repeated
    cdef uint64_t limit  # a rebuild is stopped when it has yielded this many items
    cdef bint is_open
    cdef object lineage  # the Lineage that all the items share
    cdef readonly uint64_t read_count
    cdef uint64_t wanted_count  # back-pressure: the task waits until read_count reaches this
    cdef readonly Record permit  # the object that the task waits for, completed at wanted_count
    cdef list lost  # records of lost items that are in demand; this attempt may yield them again
    cdef bytes error  # the error that the task has ended with, or None


@cython.final
cdef class TaskList:
    cdef void* head  # the list owns a reference to each of its tasks
    cdef void* tail
    cdef readonly size_t count
    cdef uint64_t weight  # the sum of its tasks' weights
    cdef readonly object owner

    cdef void push(self, Task task) noexcept
    cdef void insert_in_order(self, Task task) noexcept
    cdef void remove(self, Task task) noexcept
    cpdef Task first(self)
    cpdef Task last(self)
    cdef void _link(self, Task task, void* previous, void* next) noexcept


@cython.final
cdef class OpenTasks:
    cdef void* oldest  # the list owns a reference to each of its tasks
    cdef void* newest
    cdef readonly size_t count

    cdef void add(self, Task task) noexcept
    cdef void remove(self, Task task) noexcept
    cdef void _link(self, Task task, void* older) noexcept
    cdef void _unlink(self, Task task) noexcept


@cython.final
cdef class Actor:
    cdef readonly Record record
    cdef readonly Definition definition  # None unless this node has supervised or run the actor
    cdef readonly str class_name
    cdef readonly ActorState state
    cdef readonly tuple name  # (namespace, name), or None
    cdef readonly bytes interface  # the serialized description that a handle is built from
    cdef readonly Process owner  # the actor dies with this process; None if it is detached
    cdef Process declarer  # the process in whose `declared` the actor is, or None
    cdef readonly bint outlives_job  # the actor is detached, or descends from one that is
    cdef readonly bint is_ordered
    cdef readonly size_t concurrency
    cdef bint lends_cpus  # its CPUs are lent out while a call is blocked, as a plain task's are
    cdef bint lends_idle_cpus  # its CPUs are lent out while its worker has no call
    cdef readonly int64_t max_restarts
    cdef readonly int64_t restart_count
    cdef readonly Task constructor
    cdef readonly Worker worker
    cdef readonly TaskList ready  # calls that have their arguments, and have yet to be sent
    cdef readonly dict caller_queues  # by caller: a call that lacks an argument, and later calls
    cdef dict group_limits  # by concurrency group: how many calls may run; None without groups
    cdef dict group_queues  # by concurrency group: calls that wait for room in that group
    cdef bint is_listed  # the actor is listed for the next pass of ActorTable.send_calls
    cdef readonly bytes death  # once the actor is dead, the error that its calls fail with
    cdef bint is_paused  # the worker is sent no more calls, since the actor is about to move
    # A long-running call of a paused actor. While it runs, calls are sent despite the pause, since
    # it may be waiting for one of them.
    cdef Task long_call
    cdef bint is_self_referencing  # a detached actor has a reference to its own record
    cdef readonly bint is_supervised  # this node keeps the constructor and decides on restarts
    cdef bint has_remote_calls  # another node has sent this node a call for the actor
    cdef bint is_located  # this node has asked the supervisor for updates on the actor
    cdef dict subscribers  # on the supervisor: ordered set of the Members that get those updates
    cdef readonly Member executing_node  # None unless the actor is alive on another node
    cdef readonly TaskList away  # calls that have been sent to an executing node, and not answered
    cdef int64_t away_incarnation  # the restart_count at which the `away` calls were sent


@cython.final
cdef class Pool:
    # Workers that can stand in for each other.
    cdef readonly Job job
    cdef readonly tuple environment
    cdef readonly int thread_count
    cdef readonly tuple gpus
    cdef list idle  # idle workers; the most recently used is last
    cdef bytes ended_digest  # of the class of the last actor to end; None once a spare is started
    cdef readonly int failed_starts  # how many attempts in a row have failed to start a worker
    cdef double retry_at  # after a failed start, no worker is started before this time
    cdef object __weakref__


@cython.final
cdef class SchedulingClass:
    # Tasks that need the same resources and the same kind of worker.
    cdef readonly Shape shape
    cdef readonly Pool pool
    cdef readonly bint is_for_actors
    cdef size_t max_window
    cdef dict queues  # by queue_key()
    cdef readonly tuple constraint  # a raylite._core.scheduler.specs.Constraint, or None
    cdef readonly Member owner_node  # None unless the class's tasks are remote tasks
    cdef tuple family  # equal for classes that differ only in their amounts and kinds of worker
    cdef uint64_t version  # LocalScheduler.version when the next three fields were computed
    cdef readonly list sites  # this node's Resources that could run the class's tasks, best first
    cdef list elsewhere  # (Member, sites) for each other node that could run them
    cdef tuple refusal  # (error kind, message) if no node can ever run them; otherwise None
    cdef Py_ssize_t pulling_count  # tasks that are pulling their arguments in order to run here
    cdef size_t turn  # a counter, with which the "spread" strategy takes nodes in rotation
    cdef object __weakref__


@cython.final
cdef class Reservation:
    # Resources that are saved up for one task or placement group: see reservations.pyx.
    cdef Shape shape
    cdef int32_t priority
    cdef Resources site  # where the resources are being saved up in this pass, or None
    cdef double lapsed_at  # tasks that began before this time are not waited for
    cdef int64_t patience_ticks
    cdef int64_t idle_ticks  # for how long resources have lain idle since holder_count last fell
    cdef Py_ssize_t holder_count  # the fewest running tasks that have been in the way
    cdef bint is_withholding  # other work could have used the saved resources in the last pass


@cython.final
cdef class Queue:
    cdef readonly SchedulingClass scheduling_class
    cdef readonly uint32_t depth
    cdef readonly int32_t priority
    cdef readonly TaskList tasks
    cdef readonly list workers  # the workers that have a lease for this queue, and run its tasks
    cdef readonly uint64_t moves  # progress: rises when a task is placed, and when one finishes
    cdef size_t window  # how many tasks each leased worker may have at once
    cdef bint is_consuming  # its tasks take large results that little else needs
    cdef bint is_active  # the queue is in Queues.active
    cdef bint is_hidden  # the queue has an entry in a Lane's heap
    cdef bint is_probed  # the queue was hidden and may fit now, so the next pass visits it
    cdef Obstacle obstacle
    cdef Reservation reservation  # None until the queue has had to save up for its first task
    cdef readonly bint is_held_back  # resources are free, but Growth allows no more workers yet
    cdef int64_t held_ticks  # for how many ticks the queue has been held back since it last moved
    cdef int64_t quiet_ticks  # for how many ticks none of the queue's tasks has finished
    cdef int64_t usual_quiet_ticks  # how long such a time has lately been, and ended by itself
    cdef bint is_starved  # as of the last tick, the queue has long had neither a turn nor a CPU
    cdef uint64_t moves_at_tick
    cdef int still_ticks  # for how many ticks the queue has had tasks, and `moves` has not risen
    cdef double paused_until
    # The key of the preferred node, or 0. A queue with a preferred node leases no workers. Those of
    # its tasks that are to run here move to the queue with no preference, once their arguments are
    # here.
    cdef readonly uint32_t preferred
    cdef dict routes  # by Member
    cdef size_t away_count  # how many of the queue's tasks are on other nodes
    cdef uint64_t reported_sequence  # of the last remote task reported to its owner as waiting


@cython.final
cdef class Route:
    # A queue's lease on another node: how many of the queue's tasks may be on that node at once.
    cdef Queue queue
    cdef Member member
    cdef TaskList sent
    cdef size_t delayed_count  # how many tasks in `sent` are delayed (Task.is_delayed)
    cdef size_t slots  # how many of the queue's tasks the node has been able to run at once
    cdef size_t window  # how many tasks may be sent for each slot
    cdef bint has_backlog  # the node has reported that some of the sent tasks wait for resources
    cdef uint64_t version  # LocalScheduler.version when the node was last found feasible


cdef inline bint is_here(Record record) noexcept:
    return record.data is not None or record.blob is not None or record.pack is not None


cdef inline uint64_t size_of(Record record) except? 0:
    if record.data is not None:
        return len(record.data)
    return record.size if record.blob is None else record.blob.size


cdef inline list untracked(list items):
    """Hides a Record's or a Task's list from the collector, whose passes would visit millions."""
    if items is not None:
        PyObject_GC_UnTrack(<void*>items)
    return items
