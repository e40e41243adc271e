"""The pull manager: brings stored values to the nodes that need them.

A node that needs a value, a *reader*, asks the object's owner node for a source. The owner node
knows every copy, and lets each serve only a few readers at once, so that the new copies serve the
remaining readers. If no copy is left, the owner node has the object rebuilt. A node keeps its copy
until the owner node frees the object.
"""

cimport cython

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.cluster.lineage cimport Lineages
from raylite._core.cluster.references cimport References
from raylite._core.scheduler.objects cimport has_copies
from raylite._core.scheduler.records cimport (
    CONSTRUCTOR, METHOD, WAITING, Member, Record, Task, is_here, untracked,
)
from raylite._core.scheduler.scheduler cimport Scheduler

from functools import partial

cdef enum:
    READERS_PER_COPY = 2


@cython.final
cdef class PullManager:
    def __cinit__(
        self, MessageBus bus, Scheduler scheduler, References references, Lineages lineages
    ):
        self.bus = bus
        self.scheduler = scheduler
        self.references = references
        self.lineages = lineages
        self.pulls = {}
        self.copying = {}
        self.demands = {}
        self.changed = {}
        self.needers = {}
        bus.on(bus.messages.LocateObject, self._locate)
        bus.on(bus.messages.ObjectSource, self._source)
        bus.on(bus.messages.PullFinished, self._pull_finished)
        bus.on(bus.messages.ObjectPending, self._pending)

    # A reader's side.

    cdef int pull(self, Record record, object callback) except -1:
        if record not in self.pulls:
            self.pulls[record] = []
            record.is_wanted = True
            record.ref_count += 1
            self.owner_changed(record)
        self.pulls[record].append(callback)
        return 0

    cdef int owner_changed(self, Record record) except -1:
        """Asks the owner node for a source, if the record is being pulled and has no source."""
        if record in self.pulls and record not in self.copying:
            self.bus.send(self._owner(record), self.bus.messages.LocateObject(record.binary()))
        return 0

    cdef bint localize(self, Task task) except -1:
        cdef Record record
        if task.dependencies is not None:
            for record in task.dependencies:
                if not is_here(record):
                    self._pull_for(task, record)
        # The code is pulled first too. A worker that waited for its code would lend out its CPUs,
        # and later tasks would start.
        record = task.definition.code
        if record is not None and not is_here(record):
            self._pull_for(task, record)
        return task.missing_count > 0

    def _pull_for(self, Task task, Record record):
        task.missing_count += 1
        self.pull(record, partial(self._argument_came, task))
        if self.needers.setdefault(record, []) is None:
            self.scheduler.tasks.note_delay(task)
        else:
            self.needers[record].append(task)

    def _pending(self, Member _owner, bytes object_id):
        cdef Record record = self.scheduler.objects.lookup(object_id)
        cdef Task task
        if record in self.pulls:
            for task in self.needers.get(record) or ():
                if task.state == WAITING:
                    self.scheduler.tasks.note_delay(task)
            self.needers[record] = None
            self.scheduler.local.needs_pass = True

    def _argument_came(self, Task task, bytes error):
        task.missing_count -= 1
        if task.state != WAITING:
            return
        if error is None:
            self.scheduler.objects.unblocked.append(task)
        elif task.definition.kind == METHOD:
            self.scheduler.actors.withdraw(task, error)
        elif task.definition.kind == CONSTRUCTOR:
            self.scheduler.actors.constructed(task.actor, error)
        else:
            self.scheduler.tasks.fail(task, error)

    cdef int filled(self, Record record) except -1:
        if record in self.demands:
            self.changed[record] = None
        return self._end_pull(record, None) if is_here(record) else 0

    def _end_pull(self, Record record, bytes error):
        callbacks = self.pulls.pop(record, None)
        self.needers.pop(record, None)
        record.is_wanted = record in self.demands
        if callbacks is not None:
            for callback in callbacks:
                callback(error)
            self.scheduler.objects.release(record)
        return 0

    def _source(self, Member owner, bytes object_id, key, size):
        cdef Record record = self.scheduler.objects.lookup(object_id)
        cdef Member source = self.bus.member(key)
        if record not in self.pulls:
            self.bus.send(owner, self.bus.messages.PullFinished(object_id, False, 0))
        elif record not in self.copying:
            self.copying[record] = None
            record.ref_count += 1
            if source is self.bus.me:
                self._arrived(record, source, None, None)
            else:
                self.transfers.copy(object_id, source, size, partial(self._arrived, record, source))

    def _arrived(self, Record record, Member source, blob, bytes error):
        """Ends a transfer. With neither `blob` nor `error`, the source has died or has no copy."""
        cdef Member owner = self._owner(record)
        cdef bint has_come = blob is not None and not is_here(record)
        cdef bint has_failed = blob is None and error is None
        del self.copying[record]
        failed_key = source.key if has_failed else 0
        self.bus.send(owner, self.bus.messages.PullFinished(record.binary(), has_come, failed_key))
        if has_come:
            record.is_kept |= record.registered_key != 0
            if record.is_ready:
                self.scheduler.objects.fill(record, None, blob, False)
            else:
                self.scheduler.objects.complete(record, None, blob, None, False)
        elif blob is not None:
            self.scheduler.effects.discard(blob)
        elif has_failed:
            self.owner_changed(record)
        else:
            self._end_pull(record, error)
        self.scheduler.objects.release(record)

    def _owner(self, Record record):
        return self.bus.owner_of(&record.id) if record.is_foreign else self.bus.me

    # The owner node's side.

    def _locate(self, Member reader, bytes object_id):
        cdef Record record = self.references.own(object_id)
        if record not in self.demands:
            self.demands[record] = {}
            record.is_wanted = True
            record.ref_count += 1
        self.demands[record].setdefault(reader, None)
        self.changed[record] = None

    def _pull_finished(self, Member reader, bytes object_id, bint has_copy, failed_key):
        cdef Record record = self.scheduler.objects.lookup(object_id)
        if record is None:
            return
        if has_copy and reader is not self.bus.me:
            self.add_location(record, reader)
        if failed_key == self.bus.me.key and not has_copies(record):
            error = self.transfers.unreadable(record)
            self.bus.send(reader, self.bus.messages.ObjectReady(object_id, error, True, 0, 0))
        self._remove_location(record, self.bus.members.get(failed_key))
        if record in self.demands:
            self.demands[record].pop(reader, None)
            self.changed[record] = None

    cdef int add_location(self, Record record, Member member) except -1:
        if record.locations is None:
            record.locations = untracked([])
        if member not in record.locations:
            record.locations.append(member)
        return 0

    def _remove_location(self, Record record, Member member):
        if record.locations is not None and member in record.locations:
            record.locations.remove(member)
            record.location_key = (
                (<Member>record.locations[0]).key if record.locations else member.key
            )
            self.bus.send_after_barrier(member, self.bus.messages.FreeCopy(record.binary()))

    cdef int member_died(self, Member member) except -1:
        cdef Record record
        for record, readers in self.demands.items():
            readers.pop(member, None)
            self.changed[record] = None
        return 0

    cdef int serve_demands(self) except -1:
        while self.changed:
            changed, self.changed = self.changed, {}
            for record in changed:
                if record in self.demands:
                    self._serve(record, self.demands[record])
        return 0

    def _serve(self, Record record, dict readers):
        cdef Member reader
        if record.data is not None or record.pack is not None:
            for reader in readers:
                self.references.send_value(reader, record)
            readers.clear()
        elif record.blob is not None and readers.get(self.bus.me, True) is None:
            del readers[self.bus.me]
        if not readers:
            del self.demands[record]
            record.is_wanted = record in self.pulls
            self.scheduler.objects.release(record)
            return
        # The owner node's own copy comes last among equals, since that node has scheduling to do.
        loads = dict.fromkeys(record.locations if has_copies(record) else (), 0)
        if record.blob is not None:
            loads[self.bus.me] = 0
        for source in readers.values():
            if source in loads:
                loads[source] += 1
        if not loads:
            # No rebuild starts while a reader has a source, since that transfer may still succeed.
            if record.task is None and record.is_ready and not any(readers.values()):
                self.lineages.rebuild(record)
            for reader in readers:
                self.bus.send(reader, self.bus.messages.ObjectPending(record.binary()))
            return
        size = record.size if record.blob is None else record.blob.size
        for reader in readers:
            # A reader that is listed as having a copy may have produced the object since it asked,
            # or may have lost the copy. Only the reader can tell, so it is given itself as source.
            source = reader if reader in loads else min(loads, key=loads.get)
            if readers[reader] is None and (source is reader or loads[source] < READERS_PER_COPY):
                loads[source] += 1
                readers[reader] = source
                message = self.bus.messages.ObjectSource(record.binary(), source.key, size)
                self.bus.send(reader, message)
