"""The priorities of a replay buffer. Setting one, and drawing by them, take logarithmic time."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free


@cython.final
cdef class SumTree:
    # Node 1 is the root, the children of n are 2n and 2n + 1, and the leaves begin at `width`.
    # Each node is worked out from its children, so rounding errors do not add up.
    cdef double* sums
    cdef double* least  # of the priorities above zero
    cdef Py_ssize_t width
    cdef readonly Py_ssize_t capacity

    def __cinit__(self, Py_ssize_t capacity):
        cdef Py_ssize_t node
        if not 0 < capacity <= 1 << 29:
            raise ValueError(f"A replay buffer holds from 1 to {1 << 29} items, not {capacity}.")
        self.capacity = capacity
        self.width = 1
        while self.width < capacity:
            self.width *= 2
        self.sums = <double*>calloc(2 * self.width, sizeof(double))
        self.least = <double*>calloc(2 * self.width, sizeof(double))
        if self.sums == NULL or self.least == NULL:
            raise MemoryError()
        for node in range(2 * self.width):
            self.least[node] = INFINITY

    def __dealloc__(self):
        free(self.sums)
        free(self.least)

    @property
    def total(self):
        return self.sums[1]

    @property
    def minimum(self):
        """The least priority above zero, or infinity."""
        return self.least[1]

    def update(self, const int64_t[:] indexes not None, const double[:] priorities not None):
        """Sets all of these priorities, or raises and sets none."""
        cdef Py_ssize_t at, node
        if len(indexes) != len(priorities):
            raise ValueError(f"There are {len(indexes)} indexes for {len(priorities)} priorities.")
        for at in range(len(indexes)):
            if not 0 <= indexes[at] < self.capacity:
                raise IndexError(f"The index {indexes[at]} is not below {self.capacity}.")
            if not 0 <= priorities[at] < INFINITY:
                raise ValueError(f"A priority must be finite and 0 or more, not {priorities[at]}.")
        for at in range(len(indexes)):
            node = self.width + indexes[at]
            self.sums[node] = priorities[at]
            self.least[node] = priorities[at] or INFINITY
            while node > 1:
                node >>= 1
                self.sums[node] = self.sums[2 * node] + self.sums[2 * node + 1]
                self.least[node] = min(self.least[2 * node], self.least[2 * node + 1])

    def sample(
        self, const double[:] fractions not None, int64_t[:] indexes not None,
        double[:] priorities not None,
    ):
        """Finds the item at each fraction of the total, and writes its index and priority."""
        cdef Py_ssize_t at, node
        cdef double rest
        if not len(fractions) == len(indexes) == len(priorities):
            raise ValueError("The three arrays must be of one length.")
        if self.sums[1] == 0:
            raise ValueError("No item has a priority above zero.")
        for at in range(len(fractions)):
            rest = fractions[at] * self.sums[1]
            node = 1
            while node < self.width:
                node *= 2
                if self.sums[node + 1] > 0 and (rest >= self.sums[node] or self.sums[node] == 0):
                    rest -= self.sums[node]
                    node += 1
            indexes[at] = node - self.width
            priorities[at] = self.sums[node]
