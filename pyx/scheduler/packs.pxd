cimport cython
from libc.stdint cimport int64_t, uint64_t

from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.records cimport Pack, Record
from raylite._core.wire.ids cimport IdTable
from raylite._core.wire.layout cimport rl_id

cdef enum:
    RECORD_BYTES = 224  # about what a Record and a bytes object take, beyond the value itself
    SHORT_ARGUMENT_BYTES = 256  # these count as part of their task, and never leave the heap


@cython.final
cdef class Packs:
    cdef Effects effects
    cdef IdTable records  # ObjectTable.records
    cdef public uint64_t budget_bytes
    cdef public size_t pack_bytes  # a pack is closed once it is this large
    cdef readonly uint64_t inline_bytes  # of the values in the heap
    cdef uint64_t argument_bytes  # of the long arguments of tasks and lineages
    cdef Record residents  # a stand-in that closes the ring of records that may leave the heap
    cdef uint64_t resident_bytes  # of those records, with their values
    cdef list by_number  # each Pack, or None for a number that is in `free_numbers`
    cdef list free_numbers
    cdef dict sparse  # ordered set of the packs that are mostly freed entries
    cdef bint is_compacting
    cdef size_t write_count  # how many packs are being written
    cdef uint64_t writing_bytes  # of the values in those packs, which are in the heap until then
    cdef object finished  # a deque with a callable for each write or read that has ended
    cdef readonly bytes failure  # the error of the last write, if that failed

    cdef inline uint64_t heap_bytes(self) noexcept:
        return self.resident_bytes + min(self.argument_bytes, self.budget_bytes // 2)

    cdef inline bint is_behind(self) noexcept:
        """Whether values come faster than they can be packed, so that writers must wait."""
        return self.heap_bytes() + self.writing_bytes > self.budget_bytes + self.budget_bytes // 2

    cdef inline bint has_room_for_arguments(self, size_t size) noexcept:
        return size <= SHORT_ARGUMENT_BYTES or self.argument_bytes + size < self.budget_bytes // 2

    cdef inline void count_arguments(self, bytes arguments, int sign) noexcept:
        if arguments is not None and len(arguments) > SHORT_ARGUMENT_BYTES:
            self.argument_bytes += <int64_t>len(arguments) * sign

    cdef void list_resident(self, Record record, bint is_first) noexcept
    cdef void unlist(self, Record record) noexcept
    cdef Record thaw(self, const rl_id* id, uint64_t word)
    cdef int forget(self, Record record) except -1
    cdef bytes value_now(self, Record record)
    cdef int read(self, Record record, object callback) except -1
    cdef bint settle(self, bint may_compact) except -1
    cdef int _evict(self) except -1
    cdef int _freeze(self, Record record) except -1
    cdef int _leave_pack(self, Record record) except -1
    cdef int _check_use(self, Pack pack) except -1


cdef inline bint is_frozen(uint64_t word) noexcept:
    """Whether a word of ObjectTable.records is a frozen record, and not a Record's address."""
    return word & 1
