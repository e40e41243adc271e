from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.records cimport Actor, Member, Queue, Record, SchedulingClass, Task


cdef class Neighbours:
    cdef int register(self, Record record) except -1
    cdef int release_remote(self, Record record) except -1
    cdef int watch(self, Record record) except -1
    cdef int deliver(self, Member member, Record record) except -1
    cdef int pull(self, Record record, object callback) except -1
    cdef int filled(self, Record record) except -1
    cdef bint localize(self, Task task) except -1

    cdef int find_feasible_nodes(self, SchedulingClass scheduling_class) except -1
    cdef uint32_t preferred_node(self, Task task) except? 0
    cdef int export(self, Queue queue, bint only_to_preferred) except -1
    cdef int cancel_remote(self, Task task, bint force, bint recursive, str reason) except -1
    cdef int report(self, Task task) except -1
    cdef int report_item(self, Task task, uint64_t index, Record record) except -1
    cdef int report_delay(self, Task task) except -1
    cdef int report_pause(self, Task task, uint64_t count) except -1
    cdef int report_items_read(self, Task task, uint64_t count) except -1
    cdef int return_to_owner(self, Task task) except -1

    cdef int locate(self, Actor actor) except -1
    cdef int export_calls(self, Actor actor) except -1
    cdef int actor_changed(self, Actor actor, bint at_once) except -1
    cdef int hand_over(self, Task constructor) except -1
