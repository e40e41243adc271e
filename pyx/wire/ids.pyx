"""Ids, and a hash table keyed by them that makes no Python objects."""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memmove

from raylite._core.wire.layout cimport rl_id, rl_same_id

cdef enum:
    SMALLEST_CAPACITY = 16
    KEPT_CAPACITY = 1024  # only larger tables shrink, so that bursts do not keep resizing one
    FEWEST_VALUES = 8  # a page's array has room for at least this many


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
    # the result are far from any simple fraction, so consecutive pages hardly ever collide.
    # Fibonacci hashing (the top bits of a product with the golden ratio) would spread them too, but
    # a table emptied in slot order would then cluster.
    cdef uint64_t mixed = (
        id.serial // PAGE_IDS + ((<uint64_t>id.client << 36) ^ (<uint64_t>id.node << 20))
    )
    return <size_t>((mixed * 0x38DA1297DA185BF7ULL) >> 32) & (capacity - 1)


cdef inline uint64_t bit_of(const rl_id* id) noexcept:
    return <uint64_t>1 << (id.serial % PAGE_IDS)


cdef inline size_t count_bits(uint64_t bits) noexcept:
    # __builtin_popcountll is a library call unless the build requires a newer processor.
    bits -= bits >> 1 & 0x5555555555555555ULL
    bits = (bits & 0x3333333333333333ULL) + (bits >> 2 & 0x3333333333333333ULL)
    return ((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0FULL) * 0x0101010101010101ULL >> 56


cdef inline uint64_t* value_at(IdPage* page, uint64_t bit) noexcept:
    return &page.values[count_bits(page.mask & (bit - 1))]


cdef inline size_t room_for(size_t count) noexcept:
    """A page with `count` entries has an array with room for at least this many."""
    if count > 2 * FEWEST_VALUES:
        return PAGE_IDS
    return FEWEST_VALUES if count <= FEWEST_VALUES else 2 * FEWEST_VALUES


cdef inline bint reallocate(IdPage* page, size_t count) noexcept:
    # Not Python's allocator: these arrays outlive the objects around them, and would pin arenas.
    cdef void* values = realloc(page.values, count * sizeof(uint64_t))
    if values != NULL:
        page.values = <uint64_t*>values
    return values != NULL


@cython.final
cdef class IdTable:
    """Maps ids to non-zero words, such as counts or pointers.

    A process numbers its ids consecutively, so the table hashes pages of ids, by linear probing.
    Among its neighbours, an entry takes under 10 bytes, or 2 if all are counts of 1. A resize moves
    only the pages.
    """

    def __cinit__(self):
        if not self._resize(SMALLEST_CAPACITY):
            raise MemoryError()

    def __dealloc__(self):
        cdef size_t index
        for index in range(self.capacity):
            free(self.pages[index].values)
        free(self.pages)

    def batches(self, size_t size, nodes=None):
        """Yields the ids in lists of about `size`, or only those whose node is in `nodes`.

        The table may change between two lists. An id that is in it throughout is yielded once.
        """
        cdef bytearray firsts = bytearray(self.page_count * sizeof(rl_id))
        cdef rl_id* first = <rl_id*><char*>firsts
        cdef size_t index, count = 0
        cdef list batch = []
        for index in range(self.capacity):
            if self.pages[index].mask and (nodes is None or self.pages[index].first.node in nodes):
                first[count] = self.pages[index].first
                count += 1
        for index in range(count):
            if <size_t>len(batch) >= size:
                yield batch
                batch = []
            list_ids(self._find(&first[index]), batch)
        yield batch

    cdef uint64_t get(self, const rl_id* id) noexcept:
        cdef IdPage* page = self._find(id)
        if not page.mask & bit_of(id):
            return 0
        return 1 if page.values == NULL else value_at(page, bit_of(id))[0]

    cdef int set(self, const rl_id* id, uint64_t value) except -1:
        self._entry(id)[0] = value
        return 0

    cdef void remove(self, const rl_id* id) noexcept:
        cdef IdPage* page = self._find(id)
        if page.mask & bit_of(id):
            self._erase(page, bit_of(id))

    cdef int increment(self, const rl_id* id) except -1:
        cdef IdPage* page = self._page(id)
        cdef uint64_t* value
        if page.values == NULL and not page.mask & bit_of(id):
            self._mark(page, id)
        else:
            value = self._entry(id)
            value[0] += 1
        return 0

    cdef bint decrement(self, const rl_id* id) noexcept:
        """Lowers the id's count, and removes the id at zero. Returns False if the id is absent."""
        cdef IdPage* page = self._find(id)
        cdef uint64_t* value
        if not page.mask & bit_of(id):
            return False
        value = NULL if page.values == NULL else value_at(page, bit_of(id))
        if value == NULL or value[0] == 1:
            self._erase(page, bit_of(id))
        else:
            value[0] -= 1
        return True

    cdef list keys(self, size_t limit):
        """The ids, or about `limit` of them."""
        cdef list found = []
        cdef size_t index
        for index in range(self.capacity):
            if <size_t>len(found) >= limit:
                break
            list_ids(&self.pages[index], found)
        return found

    cdef inline IdPage* _find(self, const rl_id* id) noexcept:
        """The id's page, or the empty slot where that page belongs."""
        cdef rl_id first = rl_id(id.node, id.client, id.serial - id.serial % PAGE_IDS)
        cdef size_t index = ideal_slot(id, self.capacity)
        while self.pages[index].mask and not rl_same_id(&self.pages[index].first, &first):
            index = (index + 1) & (self.capacity - 1)
        return &self.pages[index]

    cdef IdPage* _page(self, const rl_id* id) except NULL:
        """As _find(), after making sure that there is room for another page."""
        if self.page_count * 2 >= self.capacity and not self._resize(self.capacity * 2):
            raise MemoryError()
        return self._find(id)

    cdef uint64_t* _entry(self, const rl_id* id) except NULL:
        """Where the id's value is. A new entry is 0, and the caller must set it."""
        cdef IdPage* page = self._page(id)
        cdef size_t count = count_bits(page.mask)
        cdef size_t index, later_count
        cdef bint has_array = page.values != NULL
        cdef uint64_t* value
        if not has_array or room_for(count + 1) > room_for(count):
            if not reallocate(page, room_for(count + 1)):
                raise MemoryError()
            for index in range(0 if has_array else count):
                page.values[index] = 1
        value = value_at(page, bit_of(id))
        if not page.mask & bit_of(id):
            later_count = page.values + count - value
            if later_count:
                memmove(value + 1, value, later_count * sizeof(uint64_t))
            value[0] = 0
            self._mark(page, id)
        return value

    cdef inline void _mark(self, IdPage* page, const rl_id* id) noexcept:
        if page.mask == 0:
            page.first = rl_id(id.node, id.client, id.serial - id.serial % PAGE_IDS)
            self.page_count += 1
        page.mask |= bit_of(id)
        self.count += 1

    cdef void _erase(self, IdPage* page, uint64_t bit) noexcept:
        cdef uint64_t* value
        cdef size_t count
        page.mask &= ~bit
        self.count -= 1
        if page.mask == 0:
            self._vacate(page)
        elif page.values != NULL:
            value, count = value_at(page, bit), count_bits(page.mask)
            memmove(value, value + 1, (page.values + count - value) * sizeof(uint64_t))
            if count == FEWEST_VALUES // 2:
                reallocate(page, FEWEST_VALUES)

    cdef void _vacate(self, IdPage* page) noexcept:
        """Empties a slot, and moves later pages back into the gap, so no tombstone is needed."""
        cdef size_t mask = self.capacity - 1
        cdef size_t gap = page - self.pages
        cdef size_t index = (gap + 1) & mask
        cdef size_t ideal
        free(page.values)
        while self.pages[index].mask:
            ideal = ideal_slot(&self.pages[index].first, self.capacity)
            if ((index - ideal) & mask) >= ((index - gap) & mask):
                self.pages[gap] = self.pages[index]
                gap = index
            index = (index + 1) & mask
        self.pages[gap].mask = 0
        self.pages[gap].values = NULL
        self.page_count -= 1
        if self.capacity > KEPT_CAPACITY and self.page_count < self.capacity // 16:
            self._resize(self.capacity // 4)

    cdef bint _resize(self, size_t capacity) noexcept:
        cdef IdPage* old = self.pages
        cdef size_t old_capacity = self.capacity
        cdef IdPage* pages = <IdPage*>calloc(capacity, sizeof(IdPage))
        cdef size_t index
        if pages == NULL:
            return False
        self.pages = pages
        self.capacity = capacity
        for index in range(old_capacity):
            if old[index].mask:
                self._find(&old[index].first)[0] = old[index]
        free(old)
        return True


cdef int list_ids(const IdPage* page, list ids) except -1:
    cdef rl_id id = page.first
    cdef uint64_t bits = page.mask
    while bits:
        if bits & 1:
            ids.append(id_to_bytes(&id))
        bits >>= 1
        id.serial += 1
    return 0
