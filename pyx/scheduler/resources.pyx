"""A node's resources, counted in ten-thousandths so that fractions add up exactly."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, realloc

cdef enum:
    UNIT = 10_000
    CPU = 0

cdef int64_t LARGEST_AMOUNT = 1LL << 62


cdef int64_t to_units(amount) except -1:
    return min(round(amount * UNIT), LARGEST_AMOUNT)


@cython.final
cdef class Shape:
    """What one task or actor needs."""

    def __dealloc__(self):
        free(self.needs)


@cython.final
cdef class Resources:
    def __cinit__(self, dict totals not None):
        cdef Py_ssize_t index
        self.indexes = {}
        self.totals = []
        for name, amount in {"CPU": 0, **totals}.items():
            index = self._index(name)
            self.totals[index] = self.available[index] = to_units(amount)
        self.gpu_shares = [UNIT] * int(totals.get("GPU", 0))

    def __dealloc__(self):
        free(self.available)

    def total(self):
        return {
            name: self.totals[index] / 1e4
            for name, index in self.indexes.items()
            if self.totals[index]
        }

    def free(self):
        return {
            name: self.available[index] / 1e4
            for name, index in self.indexes.items()
            if self.available[index] > 0
        }

    cpdef Shape shape(self, dict amounts):
        cdef Shape shape = Shape.__new__(Shape)
        shape.amounts = amounts
        shape.needs = <Need*>calloc(len(amounts) + 1, sizeof(Need))
        if shape.needs == NULL:
            raise MemoryError()
        for name, amount in amounts.items():
            shape.needs[shape.count] = Need(self._index(name), to_units(amount))
            shape.count += 1
        shape.cpu = to_units(amounts.get("CPU", 0))
        shape.gpu = to_units(amounts.get("GPU", 0))
        return shape

    cpdef bint fits(self, Shape shape) except -1:
        cdef Py_ssize_t i
        for i in range(shape.count):
            if self.available[shape.needs[i].index] < shape.needs[i].amount:
                return False
        return shape.gpu == 0 or self._choose_gpus(shape.gpu) is not None

    cdef bint would_fit(self, Shape shape, Shape freed, Py_ssize_t times) noexcept:
        """Whether `shape` would fit if `freed` were released so many times."""
        cdef Py_ssize_t i, j
        cdef int64_t amount
        for i in range(shape.count):
            amount = self.available[shape.needs[i].index]
            for j in range(freed.count):
                if freed.needs[j].index == shape.needs[i].index:
                    amount += freed.needs[j].amount * times
            if amount < shape.needs[i].amount:
                return False
        return True

    cpdef tuple acquire(self, Shape shape):
        """Takes what fits, and returns the indexes of the GPUs that are part of it."""
        cdef Py_ssize_t i
        for i in range(shape.count):
            self.available[shape.needs[i].index] -= shape.needs[i].amount
        if shape.gpu == 0:
            return ()
        gpus = self._choose_gpus(shape.gpu)
        for gpu in gpus:
            self.gpu_shares[gpu] -= min(shape.gpu, UNIT)
        return gpus

    cpdef int release(self, Shape shape, tuple gpus) except -1:
        cdef Py_ssize_t i
        for i in range(shape.count):
            self.available[shape.needs[i].index] += shape.needs[i].amount
        for gpu in gpus:
            self.gpu_shares[gpu] += min(shape.gpu, UNIT)
        return 0

    cdef void lend_cpu(self, Shape shape, int direction) noexcept:
        """Frees a blocked task's CPUs (1), or takes them back (-1) even if they are in use."""
        self.available[<int>CPU] += shape.cpu * direction

    cdef Py_ssize_t _index(self, str name) except -1:
        cdef int64_t* grown
        if name not in self.indexes:
            grown = <int64_t*>realloc(self.available, (len(self.totals) + 1) * sizeof(int64_t))
            if grown == NULL:
                raise MemoryError()
            grown[len(self.totals)] = 0
            self.available = grown
            self.indexes[name] = len(self.totals)
            self.totals.append(0)
        return self.indexes[name]

    cdef tuple _choose_gpus(self, int64_t amount):
        """Whole GPUs, or for a fraction the fullest GPU that has room. None if there are none."""
        cdef Py_ssize_t count = max(amount // UNIT, 1)
        cdef int64_t each = min(amount, UNIT)
        roomy = sorted([(share, i) for i, share in enumerate(self.gpu_shares) if share >= each])
        return tuple([i for _, i in roomy[:count]]) if len(roomy) >= count else None
