"""Keeps the daemon's heap within a budget, however many small values there are.

Past the budget, the oldest small values are copied into a *pack*: one blob of the store, which
spills and comes back like any other. A value is read from its pack on demand, and stays there.

The Record of a packed value would still take more memory than a value of 100 bytes. So a record to
which nothing points, and that has only references from processes, is *frozen* into its word in the
object table. ObjectTable.find thaws it again. So is the record of another node's small object whose
value has not been asked for.

A pack is a run of entries: an id, a size, and the value, padded to 8 bytes. It is discarded with
its last entry. Once several packs are mostly freed entries, the values that are left in them return
to the heap, to be packed again with others.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy

from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.records cimport Pack, Record
from raylite._core.wire.ids cimport IdTable
from raylite._core.wire.layout cimport RL_SHORT_ERROR_BYTES, rl_id, rl_padded

from collections import deque
from functools import partial


cdef extern from "Python.h":
    Py_ssize_t reference_count "Py_REFCNT"(void* pointer)

ctypedef struct Entry:
    rl_id id
    uint64_t size

cdef enum:
    WRITES_AT_ONCE = 8
    EVICTIONS_PER_TURN = 8192
    KEPT_SPARSE = 16
    # The widths of a frozen record's fields. Three more bits say: frozen, an error, unread.
    NUMBER_BITS = 20
    OFFSET_BITS = 15  # in units of 8 bytes
    SIZE_BITS = 17
    LABEL_BITS = 6
    COUNT_BITS = 3

cdef object FOREIGN = object()  # in Pack.labels, stands for the records that another node owns


cdef inline uint64_t shift_out(uint64_t* word, int bits) noexcept:
    cdef uint64_t field = word[0] & ((<uint64_t>1 << bits) - 1)
    word[0] >>= bits
    return field


cdef inline uint64_t cost_of(Record record) noexcept:
    return RECORD_BYTES + (0 if record.data is None else len(record.data))


cdef inline bint must_stay(Record record) noexcept:
    """Whether other code counts on finding the record's value in the heap."""
    if record.task is not None:
        return True  # a remote task's results are sent to its owner node when the task ends
    return len(record.data) <= (RL_SHORT_ERROR_BYTES if record.is_error else 0)


cdef inline bint is_plain(Record record) noexcept:
    """Whether the record has nothing that a frozen one lacks."""
    if record.is_foreign and not (
        record.registered_key == record.id.node and record.producer_label is None
    ):
        return False
    if record.pack is None and not (record.is_foreign and record.blob is None and (
        record.size > 0 and record.location_key == record.id.node if record.is_ready
        else not (record.size or record.is_watched)
    )):
        return False
    return not (record.is_kept or record.is_wanted) and (
        record.nested is None and record.task is None and record.attachment is None
        and record.locations is None and record.lineage is None
    )


@cython.final
cdef class Packs:
    def __cinit__(self, Effects effects not None, IdTable records not None):
        self.effects = effects
        self.records = records
        self.budget_bytes = 1ULL << 62
        self.pack_bytes = 8 << OFFSET_BITS
        self.residents = Record.__new__(Record)
        self.residents.older = self.residents.newer = <void*>self.residents
        self.by_number = []
        self.free_numbers = []
        self.sparse = {}
        self.finished = deque()

    def must_writers_wait(self):
        return self.is_behind()

    def is_catching_up(self):
        return self.is_behind() and self.failure is None

    def retry(self):
        """Lets packing go on after a failure."""
        self.failure = None

    cdef void list_resident(self, Record record, bint is_first) noexcept:
        """Lists a record for eviction, as the first or the last to go."""
        record.older = <void*>self.residents if is_first else self.residents.older
        record.newer = (<Record>record.older).newer
        (<Record>record.older).newer = (<Record>record.newer).older = <void*>record
        self.resident_bytes += cost_of(record)

    cdef void unlist(self, Record record) noexcept:
        if record.older != NULL:
            (<Record>record.older).newer = record.newer
            (<Record>record.newer).older = record.older
            record.older = record.newer = NULL
            self.resident_bytes -= cost_of(record)

    cdef int forget(self, Record record) except -1:
        """Frees the small value, if any, of a record that is being freed."""
        self.unlist(record)
        if record.data is not None:
            self.inline_bytes -= len(record.data)
            record.data = None
        return 0 if record.pack is None else self._leave_pack(record)

    cdef bint settle(self, bint may_compact) except -1:
        """Acts on finished writes and reads, and starts new ones. Returns whether work remains."""
        while self.finished:
            self.finished.popleft()()
        if may_compact and len(self.sparse) > KEPT_SPARSE and not self.is_compacting:
            self._compact(next(iter(self.sparse)))
        return self._evict() or len(self.finished) > 0

    def _finish(self, step, *arguments):
        """The store may call back in the middle of any event, so `step` waits for settle()."""
        self.finished.append(partial(step, *arguments))

    # Leaving the heap.

    cdef int _evict(self) except -1:
        """Packs and freezes the oldest residents. Returns whether there is more to do at once."""
        cdef list chosen = None
        cdef size_t size = 0
        cdef Record record
        cdef int count = 0
        if self.failure is not None or self.write_count == WRITES_AT_ONCE:
            return False
        # A pack that has been begun is filled, even if that takes the heap below its budget.
        while self.resident_bytes and size < self.pack_bytes and count < EVICTIONS_PER_TURN and (
            size or self.heap_bytes() > self.budget_bytes
        ):
            count += 1
            record = <Record>self.residents.newer
            self.unlist(record)
            if record.data is None:
                self._freeze(record)
            elif not must_stay(record):
                if chosen is None:
                    chosen = []
                chosen.append(record)
                size += sizeof(Entry) + rl_padded(len(record.data))
        if chosen is not None:
            self._write(chosen, size)
        return count > 0

    def _write(self, list chosen, size_t size):
        cdef bytearray contents = bytearray(size)
        cdef char* at = contents
        cdef uint64_t value_bytes = 0
        cdef Record record
        cdef Entry entry
        for record in chosen:
            entry.id = record.id
            entry.size = len(record.data)
            memcpy(at, &entry, sizeof(Entry))
            memcpy(at + sizeof(Entry), <const char*>record.data, entry.size)
            record.offset = at + sizeof(Entry) - <char*>contents
            at += sizeof(Entry) + rl_padded(entry.size)
            value_bytes += entry.size
        self.write_count += 1
        self.writing_bytes += value_bytes
        done = partial(self._finish, self._written, chosen, size, value_bytes)
        self.effects.write_pack(contents, done)

    def _written(self, list chosen, size_t size, uint64_t value_bytes, blob, bytes error):
        cdef Pack pack = Pack()
        cdef Record record
        self.write_count -= 1
        self.writing_bytes -= value_bytes
        for record in reversed(chosen):
            if record.data is None:
                continue  # it has been freed meanwhile
            if error is None:
                record.size, record.pack = len(record.data), pack
                record.data = None
                self.inline_bytes -= record.size
                pack.live_bytes += sizeof(Entry) + rl_padded(record.size)
            else:
                record.offset = 0
            self.list_resident(record, True)
        del chosen[:]  # nothing may point to a record that is to be frozen
        self.failure = error
        if error is None:
            pack.blob, pack.size, pack.labels = blob, size, []
            if not self.free_numbers:
                self.free_numbers.append(len(self.by_number))
                self.by_number.append(None)
            pack.number = self.free_numbers.pop()
            self.by_number[pack.number] = pack
            self._check_use(pack)

    cdef int _freeze(self, Record record) except -1:
        """Freezes a record, or leaves it to be tried again when it loses a reference."""
        cdef Pack pack = record.pack
        cdef uint64_t word = 0 if pack is None else pack.number
        cdef uint64_t label_index = 0
        # The two Python references are the object table's and the caller's.
        if reference_count(<void*>record) != 2 or not is_plain(record) or (
            word >> NUMBER_BITS or record.offset // 8 >> OFFSET_BITS
            or record.size >> SIZE_BITS or record.ref_count >> COUNT_BITS
        ):
            return 0
        if pack is not None:
            label = FOREIGN if record.is_foreign else record.producer_label
            if label not in pack.labels:
                if len(pack.labels) >> LABEL_BITS:
                    return 0
                pack.labels.append(label)
            label_index = pack.labels.index(label)
        word = word << OFFSET_BITS | record.offset // 8
        word = word << SIZE_BITS | record.size
        word = word << LABEL_BITS | label_index
        word = word << COUNT_BITS | record.ref_count
        self.records.set(&record.id, word << 3 | record.is_unread << 2 | record.is_error << 1 | 1)
        Py_DECREF(record)
        return 0

    cdef Record thaw(self, const rl_id* id, uint64_t word):
        cdef Record record = Record.__new__(Record)
        cdef size_t label_index
        record.id = id[0]
        shift_out(&word, 1)
        record.is_error = shift_out(&word, 1)
        record.is_unread = shift_out(&word, 1)
        record.ref_count = shift_out(&word, COUNT_BITS)
        label_index = shift_out(&word, LABEL_BITS)
        record.size = shift_out(&word, SIZE_BITS)
        record.offset = shift_out(&word, OFFSET_BITS) * 8
        record.is_ready = record.size > 0
        record.pack = self.by_number[word] if record.offset else None
        label = FOREIGN if record.pack is None else record.pack.labels[label_index]
        if label is FOREIGN:
            record.is_foreign = True
            record.registered_key = id.node
            record.location_key = id.node if record.is_ready else 0
        else:
            record.producer_label = label
        self.records.set(id, <uintptr_t><void*>record)
        Py_INCREF(record)
        self.list_resident(record, False)  # by its turn, whatever has thawed it has let go
        return record

    # Reading.

    cdef bytes value_now(self, Record record):
        """The record's small value, or None if it has none here or its pack is on disk."""
        if record.pack is None:
            return record.data
        return self.effects.read_pack_now(record.pack.blob, record.offset, record.size)

    cdef int read(self, Record record, object callback) except -1:
        """Calls `callback(value, is_error)` with a small value, or with why it cannot be read.

        The record may be freed meanwhile.
        """
        cdef bytes data = self.value_now(record)
        if data is not None:
            callback(data, record.is_error)
            return 0
        record.pack.read_count += 1
        done = partial(self._finish, self._was_read, record.pack, record.is_error, callback)
        return self.effects.read_pack(record.pack.blob, record.offset, record.size, record, done)

    def _was_read(self, Pack pack, bint is_error, callback, bytes data, bytes error):
        pack.read_count -= 1
        self._check_use(pack)
        callback(error or data, is_error or error is not None)

    # Freeing.

    cdef int _leave_pack(self, Record record) except -1:
        cdef Pack pack = record.pack
        record.pack = None
        record.offset = 0
        pack.live_bytes -= sizeof(Entry) + rl_padded(record.size)
        return self._check_use(pack)

    cdef int _check_use(self, Pack pack) except -1:
        if pack.live_bytes == 0 and pack.read_count == 0:
            self.sparse.pop(pack, None)
            self.by_number[pack.number] = None
            self.free_numbers.append(pack.number)
            self.effects.discard(pack.blob)
        elif pack.live_bytes < pack.size // 4:
            self.sparse[pack] = None
        return 0

    def _compact(self, Pack pack):
        self.is_compacting = True
        pack.read_count += 1
        done = partial(self._finish, self._unpack, pack)
        self.effects.read_pack(pack.blob, 0, pack.size, None, done)

    def _unpack(self, Pack pack, bytes contents, _error):
        """Returns the pack's live values to the heap. A pack that cannot be read stays as it is."""
        cdef size_t offset = 0
        cdef Record record
        cdef uint64_t word
        cdef Entry entry
        while contents is not None and offset < pack.size:
            memcpy(&entry, <const char*>contents + offset, sizeof(Entry))
            offset += sizeof(Entry)
            word = self.records.get(&entry.id)
            if word:
                record = self.thaw(&entry.id, word) if is_frozen(word) else (
                    <Record><void*><uintptr_t>word
                )
                if record.pack is pack:
                    self.unlist(record)
                    record.data = contents[offset:offset + entry.size]
                    self.inline_bytes += entry.size
                    self._leave_pack(record)
                    self.list_resident(record, True)
            offset += rl_padded(entry.size)
        self.is_compacting = False
        pack.read_count -= 1
        self._check_use(pack)
        self.sparse.pop(pack, None)
