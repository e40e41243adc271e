"""Work whose size has no limit, such as a dead client's references, cut into steps.

A chore is a generator that yields after each batch. Its first step runs at once, so a small chore
is over before the event that caused it. After that, each turn of the loop runs one step of one
chore.
"""

cimport cython

from collections import deque


@cython.final
cdef class Chores:
    def __cinit__(self):
        self.pending = deque()
        self.batch_size = 2048

    def __len__(self):
        return len(self.pending)

    def for_each(self, items, action):
        """Starts a chore that calls `action` with each item."""
        self.start(self.in_batches(items, action))

    def in_batches(self, items, action):
        cdef Py_ssize_t count = 0
        for item in items:
            action(item)
            count += 1
            if count % self.batch_size == 0:
                yield

    cpdef int start(self, object steps) except -1:
        for _ in steps:
            self.pending.append(steps)
            break
        return 0

    cdef int step(self) except -1:
        return self.start(self.pending.popleft()) if self.pending else 0
