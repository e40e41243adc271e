"""Hands out ranges of the arena. The blocks' records are in the heap, never in shared memory.

A block comes from the smallest size bin that can serve it, so the untouched end of the arena is
used last and pages that are already mapped are reused. Freed neighbours merge at once.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint64_t

cdef enum:
    GRAIN_BYTES = 64
    SEARCH_LIMIT = 16  # blocks examined in the request's own bin before larger bins are tried


cdef inline int bin_of(uint64_t size) noexcept:
    cdef int index = 0
    while size > 1:
        size >>= 1
        index += 1
    return index


@cython.final
@cython.no_gc
cdef class Block:
    pass


@cython.final
cdef class Allocator:
    def __cinit__(self, uint64_t capacity_bytes):
        cdef Block whole = Block.__new__(Block)
        self.capacity_bytes = whole.size = capacity_bytes - capacity_bytes % GRAIN_BYTES
        Py_INCREF(whole)
        self.first = <void*>whole
        self._add_to_bin(whole)

    def __dealloc__(self):
        cdef Block block
        while self.first != NULL:
            block = <Block>self.first
            self.first = block.after
            Py_DECREF(block)

    cpdef Block allocate(self, uint64_t size):
        """A block of at least `size` bytes, aligned to 64, or None."""
        cdef Block block, rest
        if size > self.capacity_bytes:
            return None
        size = max(size + -size % GRAIN_BYTES, <uint64_t>GRAIN_BYTES)
        block = self._best_fit(size)
        if block is None:
            return None
        self._remove_from_bin(block)
        if block.size > size:
            rest = Block.__new__(Block)
            Py_INCREF(rest)
            rest.offset = block.offset + size
            rest.size = block.size - size
            rest.is_dirty = block.is_dirty
            rest.before = <void*>block
            rest.after = block.after
            if block.after != NULL:
                (<Block>block.after).before = <void*>rest
            block.after = <void*>rest
            block.size = size
            self._add_to_bin(rest)
        self.used_bytes += size
        return block

    cpdef int free(self, Block block, bint is_dirty=True) except -1:
        assert not block.is_free, "a block was freed twice"
        self.used_bytes -= block.size
        block.is_dirty = is_dirty
        if block.after != NULL and (<Block>block.after).is_free:
            self._remove_from_bin(<Block>block.after)
            self._absorb_next(block)
        if block.before != NULL and (<Block>block.before).is_free:
            block = <Block>block.before
            self._remove_from_bin(block)
            self._absorb_next(block)
        self._add_to_bin(block)
        return 0

    cpdef list take_dirty(self, uint64_t smallest_bytes):
        """Allocates the dirty free blocks from the bin of `smallest_bytes` up, and returns them.

        The caller gives their pages back to the system, and then frees the blocks as clean.
        """
        cdef list taken = []
        cdef Block block
        cdef void* next_block
        cdef int index
        for index in range(bin_of(smallest_bytes), BIN_COUNT):
            next_block = self.bins[index]
            while next_block != NULL:
                block = <Block>next_block
                next_block = block.next_free
                if block.is_dirty:
                    self._remove_from_bin(block)
                    self.used_bytes += block.size
                    taken.append(block)
        return taken

    cdef Block _best_fit(self, uint64_t size):
        cdef int own = bin_of(size)
        cdef void* candidate = self.bins[own]
        cdef int index, _count
        for _count in range(SEARCH_LIMIT):
            if candidate == NULL:
                break
            if (<Block>candidate).size >= size:
                return <Block>candidate
            candidate = (<Block>candidate).next_free
        for index in range(own + 1, BIN_COUNT):
            if self.bins[index] != NULL:
                return <Block>self.bins[index]
        # The alternative is to spill, so now a search of the whole bin is worth its cost.
        while candidate != NULL and (<Block>candidate).size < size:
            candidate = (<Block>candidate).next_free
        return None if candidate == NULL else <Block>candidate

    cdef void _add_to_bin(self, Block block) noexcept:
        cdef int index = bin_of(block.size)
        block.is_free = True
        block.previous_free = NULL
        block.next_free = self.bins[index]
        if block.next_free != NULL:
            (<Block>block.next_free).previous_free = <void*>block
        self.bins[index] = <void*>block

    cdef void _remove_from_bin(self, Block block) noexcept:
        block.is_free = False
        if block.previous_free == NULL:
            self.bins[bin_of(block.size)] = block.next_free
        else:
            (<Block>block.previous_free).next_free = block.next_free
        if block.next_free != NULL:
            (<Block>block.next_free).previous_free = block.previous_free

    cdef void _absorb_next(self, Block block) noexcept:
        cdef Block absorbed = <Block>block.after
        block.size += absorbed.size
        block.is_dirty |= absorbed.is_dirty
        block.after = absorbed.after
        if block.after != NULL:
            (<Block>block.after).before = <void*>block
        absorbed.is_free = True
        Py_DECREF(absorbed)
