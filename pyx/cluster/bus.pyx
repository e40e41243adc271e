"""The message bus: carries messages between nodes, in order, and batched once a turn.

One rule keeps reference counts right across nodes. A node learns of an id only through something
that has a reference to the object, such as a task or an enclosing value, and then registers its own
reference with the owner node. A message that may release that task or value (a RemoveReference, a
task's results) waits at the *release barrier* until every AddReference that this node sent before
the message has been confirmed.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.records cimport Member
from raylite._core.wire.event_log cimport RL_MESSAGE, note
from raylite._core.wire.layout cimport rl_id
from raylite._core.wire.messages cimport Dispatcher, Message

from collections import deque

from raylite._core.wire.cursor import MalformedError


@cython.final
cdef class MessageBus:
    def __cinit__(self, uint32_t key, agent, messages):
        self.agent = agent
        self.messages = messages
        self.me = Member(key)
        self.members = {key: self.me}
        self.dispatcher = Dispatcher()
        self.listed = []
        self.confirming = {}
        self.barrier = deque()
        self.on(messages.ReferenceAdded, self._reference_added)

    def on(self, kind, handler):
        self.dispatcher.on(kind, handler)

    def check(self, batch):
        """Raises MalformedError unless `batch` is a list of messages that this node can handle."""
        if type(batch) is not list:
            raise MalformedError("Malformed batch: it is not a list.")
        for wire in <list>batch:
            self.dispatcher.check(wire)

    def receive(self, uint32_t key, list batch not None):
        cdef Member sender = self.member(key)
        cdef tuple wire
        for wire in batch:
            if not sender.is_alive:
                return
            note(RL_MESSAGE, key, wire[0])
            self.dispatcher.dispatch(sender, wire)

    def living(self):
        """The living nodes that the head has announced."""
        return [member for member in self.members.values() if member.is_alive and member.facts]

    def after_barrier(self, callback):
        """Calls `callback` once every AddReference sent so far has been confirmed."""
        self.barrier.append((self.last_sequence, None, callback))
        self._open_barrier()

    def is_quiet(self):
        return not (self.barrier or self.confirming or self.listed or self.closed_count)

    cpdef Member member(self, uint32_t key):
        """The Member with this key, which is made if the key is new.

        A key may be seen before the head has announced its node, or may name a node that never
        existed, so the head is asked about each new key.
        """
        cdef Member member = self.members.get(key)
        if member is None:
            member = self.members[key] = Member(key)
            self.agent.describe_unknown(member)
        return member

    cdef Member owner_of(self, const rl_id* id):
        """The id's owner node: the node that made the id, or its successor after a drain."""
        return self.heir_of(self.member(id.node))

    cdef Member heir_of(self, Member member):
        while member.successor is not None:
            member = member.successor
        return member

    cpdef int send(self, Member member, Message message) except -1:
        if member.is_alive:
            if not member.outbox:
                self.listed.append(member)
            member.outbox.append(message.wire)
        return 0

    cdef int send_add_reference(self, Member owner, bytes object_id) except -1:
        self.last_sequence += 1
        owner.unconfirmed.append(self.last_sequence)
        self.confirming[owner] = None
        return self.send(owner, self.messages.AddReference(object_id))

    cpdef int send_after_barrier(self, Member member, Message message) except -1:
        # An unconfirmed AddReference to the receiver itself need not be waited for, since messages
        # to one node arrive in order.
        if not (self.barrier or self.closed_count) and (
            len(self.confirming) == (member in self.confirming)
        ):
            return self.send(member, message)
        self.barrier.append((self.last_sequence, member, message))
        return 0

    def _reference_added(self, Member owner):
        owner.unconfirmed.popleft()
        if not owner.unconfirmed:
            del self.confirming[owner]
        self._open_barrier()

    cdef int fence(self, Member member) except -1:
        """Drops the messages for a dead node, and stops waiting for its confirmations."""
        member.outbox = []
        member.unconfirmed.clear()
        self.confirming.pop(member, None)
        return self._open_barrier()

    cdef int renumber_barrier(self) except -1:
        """Makes every entry at the barrier wait for all the AddReferences sent so far."""
        self.barrier = deque([(self.last_sequence, to, item) for _, to, item in self.barrier])
        return self._open_barrier()

    cdef int _open_barrier(self) except -1:
        cdef uint64_t oldest
        while self.barrier and not self.closed_count:
            oldest = self.last_sequence + 1
            for owner in self.confirming:
                oldest = min(oldest, <uint64_t>(<Member>owner).unconfirmed[0])
            if self.barrier[0][0] >= oldest:
                break
            _, member, item = self.barrier.popleft()
            if member is None:
                item()
            else:
                self.send(member, item)
        return 0

    cpdef bint flush(self) except -1:
        """Sends every outbox. Returns whether this node had sent messages to itself."""
        cdef bint was_for_me = False
        cdef Member member
        if not self.listed:
            return False
        listed, self.listed = self.listed, []
        for member in listed:
            batch, member.outbox = member.outbox, []
            member.outbox_bytes = 0
            if member is self.me:
                was_for_me = True
                self.receive(member.key, batch)
            elif batch and self.transport is not None:
                self.transport(member.key, batch)
        return was_for_me
