"""The resources of a site: a node, or a bundle of a placement group.

Amounts are counted in ten-thousandths, so that fractions add up exactly.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, realloc

cdef enum:
    CPU = 0
    ROOM_LIMIT = 1024  # the most that room_for() returns, as for a shape that needs nothing

cdef int64_t LARGEST_AMOUNT = 1LL << 62


cdef int64_t to_units(amount) except -1:
    """Rounds down, so that n amounts of 1/n always fit in 1. The 0.01 absorbs float error."""
    return min(int(amount * UNIT + 0.01), LARGEST_AMOUNT)


cdef int64_t* widened(int64_t* amounts, Py_ssize_t old_width, Py_ssize_t width) except NULL:
    cdef Py_ssize_t index
    amounts = <int64_t*>realloc(amounts, width * sizeof(int64_t))
    if amounts == NULL:
        raise MemoryError()
    for index in range(old_width, width):
        amounts[index] = 0
    return amounts


@cython.final
cdef class Shape:
    """The resources that one task or actor needs."""

    def __dealloc__(self):
        free(self.needs)


@cython.final
cdef class Resources:
    def __cinit__(self, dict totals not None, gpus, Resources sibling=None):
        """`gpus` lists the numbers of the site's GPUs, or is None for a site on another node."""
        cdef Py_ssize_t index
        self.indexes = {"CPU": CPU} if sibling is None else sibling.indexes
        self._widen(1)
        for name, amount in totals.items():
            index = self._index(name)
            self.totals[index] = self.available[index] = to_units(amount)
        if gpus is not None:
            self.gpu_shares = dict.fromkeys(gpus, min(to_units(totals.get("GPU", 0)), UNIT))

    def __dealloc__(self):
        free(self.totals)
        free(self.available)
        free(self.reserved)

    def total(self):
        return {
            name: self.totals[index] / 1e4
            for name, index in self.indexes.items()
            if index < self.width and self.totals[index]
        }

    def free(self):
        return {
            name: self.available[index] / 1e4
            for name, index in self.indexes.items()
            if index < self.width and self.available[index] > 0
        }

    def surplus(self, Shape shape not None):
        """Ranks sites by how much of them work of this shape would leave unused, GPUs first."""
        totals = self.total()
        unneeded = totals.keys() - shape.amounts.keys()
        return "GPU" in unneeded, len(unneeded), sum([
            totals.get(name, 0) / amount for name, amount in shape.amounts.items() if amount
        ])

    def set_free(self, dict amounts not None):
        cdef Py_ssize_t index
        for index in range(self.width):
            self.available[index] = 0
        for name, amount in amounts.items():
            index = self._index(name)
            self.available[index] = to_units(amount)

    cpdef Shape shape(self, dict amounts):
        cdef Shape shape = Shape.__new__(Shape)
        shape.amounts = amounts
        shape.needs = <Need*>calloc(len(amounts) + 1, sizeof(Need))
        if shape.needs == NULL:
            raise MemoryError()
        for name, amount in amounts.items():
            if to_units(amount):
                shape.needs[shape.count] = Need(self._index(name), to_units(amount))
                shape.width = max(shape.width, shape.needs[shape.count].index + 1)
                shape.count += 1
        shape.cpu = to_units(amounts.get("CPU", 0))
        shape.gpu = to_units(amounts.get("GPU", 0))
        return shape

    cpdef bint fits(self, Shape shape) except -1:
        cdef Py_ssize_t i
        self._widen(shape.width)
        for i in range(shape.count):
            if self.available[shape.needs[i].index] < shape.needs[i].amount:
                return False
        return shape.gpu == 0 or self.gpu_shares is None or self._choose_gpus(shape.gpu) is not None

    cpdef Py_ssize_t room_for(self, Shape shape, bint when_idle) except -1:
        """How many tasks of this shape fit now, or with `when_idle`, would fit if nothing ran."""
        cdef int64_t count = ROOM_LIMIT
        cdef int64_t* amounts
        cdef Py_ssize_t i
        self._widen(shape.width)
        amounts = self.totals if when_idle else self.available
        for i in range(shape.count):
            count = min(count, amounts[shape.needs[i].index] // shape.needs[i].amount)
        return max(count, 0)

    cdef bint has_spare(self, Shape shape) except -1:
        """Whether the shape's amounts are available beside what is reserved."""
        cdef Py_ssize_t i, index
        self._widen(shape.width)
        for i in range(shape.count):
            index = shape.needs[i].index
            if self.available[index] - self.reserved[index] < shape.needs[i].amount:
                return False
        return True

    cdef bint is_overdrawn(self, Shape shape) except -1:
        """Whether a reservation still lacks some of a resource that the shape takes."""
        cdef Py_ssize_t i, index
        self._widen(shape.width)
        for i in range(shape.count):
            index = shape.needs[i].index
            if self.reserved[index] > max(self.available[index], 0):
                return True
        return False

    cdef void reserve(self, Shape shape, int times) noexcept:
        """Adds `times` times the shape to what is reserved, after has_spare() for that shape."""
        cdef Py_ssize_t i
        for i in range(shape.count):
            self.reserved[shape.needs[i].index] += shape.needs[i].amount * times

    cdef void add(self, Shape shape, Py_ssize_t times) noexcept:
        """Adds `times` times the shape to what is available.

        The arrays must be wide enough for the shape, as they are after fits() or room_for().
        """
        cdef Py_ssize_t i
        for i in range(shape.count):
            self.available[shape.needs[i].index] += shape.needs[i].amount * times

    cdef void refund(self, Shape shape) noexcept:
        """Updates the view of another node's site, where a task of this shape has ended."""
        cdef Py_ssize_t i, index
        for i in range(shape.count):
            index = shape.needs[i].index
            self.available[index] = min(
                self.available[index] + shape.needs[i].amount, self.totals[index]
            )

    cpdef tuple acquire(self, Shape shape):
        """Takes the resources of a shape that fits, and returns the numbers of the GPUs chosen."""
        self._widen(shape.width)
        self.add(shape, -1)
        if shape.gpu == 0:
            return ()
        gpus = self._choose_gpus(shape.gpu)
        for gpu in gpus:
            self.gpu_shares[gpu] -= min(shape.gpu, UNIT)
        return gpus

    cpdef int release(self, Shape shape, tuple gpus) except -1:
        self.add(shape, 1)
        for gpu in gpus:
            self.gpu_shares[gpu] += min(shape.gpu, UNIT)
        return 0

    cdef void lend_cpu(self, Shape shape, int direction) noexcept:
        """Frees a blocked task's CPUs (1), or takes them back (-1) even if they are in use."""
        self.available[<int>CPU] += shape.cpu * direction

    cdef Py_ssize_t _index(self, str name) except -1:
        cdef Py_ssize_t index = self.indexes.setdefault(name, len(self.indexes))
        self._widen(index + 1)
        return index

    cdef int _widen(self, Py_ssize_t width) except -1:
        if width > self.width:
            self.totals = widened(self.totals, self.width, width)
            self.available = widened(self.available, self.width, width)
            self.reserved = widened(self.reserved, self.width, width)
            self.width = width
        return 0

    cdef tuple _choose_gpus(self, int64_t amount):
        """Chooses whole GPUs, or for a fraction the fullest GPU with room. None if too few fit."""
        cdef Py_ssize_t count = max(amount // UNIT, 1)
        cdef int64_t each = min(amount, UNIT)
        roomy = sorted([(share, gpu) for gpu, share in self.gpu_shares.items() if share >= each])
        return tuple([gpu for _, gpu in roomy[:count]]) if len(roomy) >= count else None
