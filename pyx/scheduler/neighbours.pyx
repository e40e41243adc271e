"""What the scheduler needs of other nodes. pyx/cluster implements it.

An object is *foreign* on every node but its home. A task is a *guest* on a node that runs it
for its home, where it is *away* meanwhile.
"""

from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.records cimport Actor, Member, Queue, Record, Task, SchedulingClass


cdef class Neighbours:
    cdef int register(self, Record record) except -1:
        """Makes this node a holder of a foreign object."""
        raise NotImplementedError

    cdef int release_remote(self, Record record) except -1:
        """Nothing here holds an object that other nodes know of."""
        raise NotImplementedError

    cdef int watch(self, Record record) except -1:
        """Asks to be told when a foreign object is ready."""
        raise NotImplementedError

    cdef int deliver(self, Member member, Record record) except -1:
        raise NotImplementedError

    cdef int pull(self, Record record, object callback) except -1:
        """Brings a ready object's value here, then calls back with None or an error value."""
        raise NotImplementedError

    cdef int filled(self, Record record) except -1:
        """An object that is wanted, here or elsewhere, has got a value."""
        raise NotImplementedError

    cdef bint localize(self, Task task) except -1:
        """Pulls the task's arguments, counting them as missing. Returns whether any are."""
        raise NotImplementedError

    cdef int find_feasible_nodes(self, SchedulingClass scheduling_class) except -1:
        """Works out where its tasks can run."""
        raise NotImplementedError

    cdef uint32_t preferred_node(self, Task task) except? 0:
        """Where the task had best run, or 0 if it can start here and has no preference."""
        raise NotImplementedError

    cdef int export(self, Queue queue, bint only_to_preferred) except -1:
        raise NotImplementedError

    cdef int cancel_remote(self, Task task, bint force, bint recursive, str reason) except -1:
        raise NotImplementedError

    cdef int report(self, Task task) except -1:
        """Tells a guest's home of its results."""
        raise NotImplementedError

    cdef int report_item(self, Task task, uint64_t index, Record record) except -1:
        raise NotImplementedError

    cdef int report_delay(self, Task task) except -1:
        """Tells a remote task's owner node that the task waits for other work."""
        raise NotImplementedError

    cdef int report_pause(self, Task task, uint64_t count) except -1:
        """Tells a remote generator's owner node that it waits until `count` items are read."""
        raise NotImplementedError

    cdef int report_items_read(self, Task task, uint64_t count) except -1:
        """Tells a generator's executing node how many items its caller has read."""
        raise NotImplementedError

    cdef int return_to_owner(self, Task task) except -1:
        """Ends a guest that is not running, and gives it back to its home."""
        raise NotImplementedError

    cdef int locate(self, Actor actor) except -1:
        """Asks to be told where an actor is, from now on."""
        raise NotImplementedError

    cdef int export_calls(self, Actor actor) except -1:
        raise NotImplementedError

    cdef int actor_changed(self, Actor actor, bint at_once) except -1:
        raise NotImplementedError

    cdef int hand_over(self, Task constructor) except -1:
        """Gives a detached actor's constructor to the head."""
        raise NotImplementedError
