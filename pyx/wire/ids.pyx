"""Ids, and a hash table keyed by them that makes no Python objects."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy
from posix.mman cimport MADV_HUGEPAGE, madvise

from raylite._core.wire.layout cimport rl_id, rl_same_id


cdef extern from *:
    void prefetch "__builtin_prefetch"(const void* address)

cdef enum:
    SMALLEST_CAPACITY = 16
    KEPT_CAPACITY = 16384  # only larger tables shrink, so that bursts do not keep resizing one
    HUGE_PAGE_BYTES = 2 << 20
    PREFETCH_DISTANCE = 4


cdef bytes id_to_bytes(const rl_id* id):
    return (<const char*>id)[:sizeof(rl_id)]


cdef rl_id id_from_bytes(bytes object_id) except *:
    cdef rl_id id
    if object_id is None or <size_t>len(object_id) != sizeof(rl_id):
        raise ValueError(f"An id is {sizeof(rl_id)} bytes long, but got {object_id!r}.")
    memcpy(&id, <const char*>object_id, sizeof(rl_id))
    return id


@cython.no_gc
cdef class Identified:
    """Anything that an id names. The serializer writes such a thing as its id."""

    def binary(self):
        return id_to_bytes(&self.id)

    def hex(self):
        return id_to_bytes(&self.id).hex()


cdef class Resolver:
    """Turns an id in a serialized value back into the thing that it names."""

    cdef object resolve(self, const rl_id* id):
        raise NotImplementedError


cdef inline size_t ideal_slot(const rl_id* id, size_t capacity) noexcept:
    # The multiplier was found by search: at each capacity up to 2**26, the bits of it that reach
    # the result are far from any simple fraction, so consecutive serials hardly ever collide.
    # Fibonacci hashing (the top bits of a product with the golden ratio) would spread them too, but
    # a table emptied in slot order would then cluster.
    cdef uint64_t mixed = id.serial + ((<uint64_t>id.client << 36) ^ (<uint64_t>id.node << 20))
    return <size_t>((mixed * 0x38DA1297DA185BF7ULL) >> 32) & (capacity - 1)


cdef void prefer_huge_pages(void* address, size_t size) noexcept:
    """Asks for huge pages: with small ones, nearly each look-up in a large table misses the TLB."""
    cdef size_t skipped = -<uintptr_t>address % HUGE_PAGE_BYTES
    if size >= skipped + HUGE_PAGE_BYTES:
        size -= skipped
        madvise(<char*>address + skipped, size - size % HUGE_PAGE_BYTES, MADV_HUGEPAGE)


@cython.final
cdef class IdTable:
    """Maps ids to non-zero words (counts or pointers), by linear probing."""

    def __cinit__(self):
        if not self._resize(SMALLEST_CAPACITY):
            raise MemoryError()

    def __dealloc__(self):
        free(self.slots)

    cdef uintptr_t get(self, const rl_id* id) noexcept:
        return self._find(id).value

    cdef int set(self, const rl_id* id, uintptr_t value) except -1:
        cdef IdSlot* slot
        if self.count * 2 >= self.capacity and not self._resize(self.capacity * 2):
            raise MemoryError()
        slot = self._find(id)
        self.count += slot.value == 0
        slot.id = id[0]
        slot.value = value
        return 0

    cdef void remove(self, const rl_id* id) noexcept:
        cdef IdSlot* slot = self._find(id)
        if slot.value:
            self._vacate(slot)

    cdef int increment(self, const rl_id* id) except -1:
        return self.set(id, self.get(id) + 1)

    cdef bint decrement(self, const rl_id* id) noexcept:
        """Lowers the id's count, and removes the id at zero. Returns False if the id is absent."""
        cdef IdSlot* slot = self._find(id)
        if slot.value == 0:
            return False
        if slot.value == 1:
            self._vacate(slot)
        else:
            slot.value -= 1
        return True

    cdef list keys(self):
        cdef list found = []
        cdef size_t index
        for index in range(self.capacity):
            if self.slots[index].value:
                found.append(id_to_bytes(&self.slots[index].id))
        return found

    cdef IdSlot* _find(self, const rl_id* id) noexcept:
        cdef size_t index = ideal_slot(id, self.capacity)
        cdef rl_id near
        if self.capacity > KEPT_CAPACITY:
            # Ids are mostly visited in order, up or down, and a large table is not in the cache.
            near = rl_id(id.node, id.client, id.serial + PREFETCH_DISTANCE)
            prefetch(&self.slots[ideal_slot(&near, self.capacity)])
            near.serial -= 2 * PREFETCH_DISTANCE
            prefetch(&self.slots[ideal_slot(&near, self.capacity)])
        while self.slots[index].value and not rl_same_id(&self.slots[index].id, id):
            index = (index + 1) & (self.capacity - 1)
        return &self.slots[index]

    cdef void _vacate(self, IdSlot* slot) noexcept:
        """Empties a slot, and moves later entries back into the gap, so no tombstone is needed."""
        cdef size_t mask = self.capacity - 1
        cdef size_t gap = slot - self.slots
        cdef size_t index = (gap + 1) & mask
        cdef size_t ideal
        while self.slots[index].value:
            ideal = ideal_slot(&self.slots[index].id, self.capacity)
            if ((index - ideal) & mask) >= ((index - gap) & mask):
                self.slots[gap] = self.slots[index]
                gap = index
            index = (index + 1) & mask
        self.slots[gap].value = 0
        self.count -= 1
        if self.capacity > KEPT_CAPACITY and self.count < self.capacity // 16:
            self._resize(self.capacity // 4)

    cdef bint _resize(self, size_t capacity) noexcept:
        cdef IdSlot* old = self.slots
        cdef size_t old_capacity = self.capacity
        cdef IdSlot* slots = <IdSlot*>calloc(capacity, sizeof(IdSlot))
        cdef size_t index
        if slots == NULL:
            return False
        prefer_huge_pages(slots, capacity * sizeof(IdSlot))
        self.slots = slots
        self.capacity = capacity
        for index in range(old_capacity):
            if old[index].value:
                self._find(&old[index].id)[0] = old[index]
        free(old)
        return True
