"""What the scheduler needs of other nodes. pyx/cluster implements it.

An object is *foreign* on every node but its owner node. records.pxd defines the other terms.
"""

from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.records cimport Actor, Member, Queue, Record, SchedulingClass, Task


cdef class Neighbours:
    cdef int register(self, Record record) except -1:
        """Registers a reference from this node with a foreign object's owner node."""
        raise NotImplementedError

    cdef int release_remote(self, Record record) except -1:
        """Cleans up after a record that nothing on this node references any more.

        Removes this node's reference on the owner node, frees other nodes' copies, and forgets the
        record's lineage.
        """
        raise NotImplementedError

    cdef int watch(self, Record record) except -1:
        """Asks a foreign object's owner node to say when the object is ready."""
        raise NotImplementedError

    cdef int deliver(self, Member member, Record record) except -1:
        """Tells a node that watches an object that the object is ready."""
        raise NotImplementedError

    cdef int pull(self, Record record, object callback) except -1:
        """Brings an object's value to this node, then calls back with None or an error value."""
        raise NotImplementedError

    cdef int filled(self, Record record) except -1:
        """Looks again at the pulls that wait for an object, since it may have a value now."""
        raise NotImplementedError

    cdef bint localize(self, Task task) except -1:
        """Pulls the task's arguments and code, which count as missing until they are here.

        Returns whether the task is missing anything.
        """
        raise NotImplementedError

    cdef int find_feasible_nodes(self, SchedulingClass scheduling_class) except -1:
        """Works out where the class's tasks can run: its `sites`, `elsewhere` and `refusal`."""
        raise NotImplementedError

    cdef uint32_t preferred_node(self, Task task) except? 0:
        """The key of the best node for the task, or 0 if it can start here with no preference."""
        raise NotImplementedError

    cdef int export(self, Queue queue, bint only_to_preferred) except -1:
        """Sends tasks of the queue to other nodes, or only to the queue's preferred node."""
        raise NotImplementedError

    cdef int cancel_remote(self, Task task, bint force, bint recursive, str reason) except -1:
        """Asks the executing node of a task that is away to cancel the task."""
        raise NotImplementedError

    cdef int report(self, Task task) except -1:
        """Sends a remote task's results to its owner node."""
        raise NotImplementedError

    cdef int report_item(self, Task task, uint64_t index, Record record) except -1:
        """Sends an item that a remote task has yielded to the task's owner node."""
        raise NotImplementedError

    cdef int report_delay(self, Task task) except -1:
        """Tells a remote task's owner node that the task waits for other work."""
        raise NotImplementedError

    cdef int report_pause(self, Task task, uint64_t count) except -1:
        """Tells the owner node that a remote generator is paused until `count` items are read."""
        raise NotImplementedError

    cdef int report_items_read(self, Task task, uint64_t count) except -1:
        """Tells a generator's executing node how many items its caller has read."""
        raise NotImplementedError

    cdef int return_to_owner(self, Task task) except -1:
        """Ends a remote task that is not running, and gives it back to its owner node."""
        raise NotImplementedError

    cdef int locate(self, Actor actor) except -1:
        """Asks an actor's supervisor where the actor is, now and after each change."""
        raise NotImplementedError

    cdef int export_calls(self, Actor actor) except -1:
        """Sends an actor's ready calls to its executing node."""
        raise NotImplementedError

    cdef int actor_changed(self, Actor actor, bint at_once) except -1:
        """Tells the supervisor of the actor's new state. The supervisor tells its subscribers."""
        raise NotImplementedError

    cdef int hand_over(self, Task constructor) except -1:
        """Gives a detached actor's constructor to the head."""
        raise NotImplementedError
