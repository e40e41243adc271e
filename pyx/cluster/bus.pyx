"""Messages between nodes: tuples of plain values, in order, batched once a turn.

One rule keeps reference counts right across nodes. A node only learns of an id through
something that holds it, and registers its own hold at the id's home. Every message that may let
go of that something (a release, a task's results) waits at the *gate* until all the holds that
this node sent before it have been confirmed.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.records cimport Member
from raylite._core.wire.layout cimport rl_id
from raylite._core.wire.trail cimport RL_MESSAGE, note

from collections import deque

from raylite._core.wire.cursor import MalformedError


@cython.final
cdef class MessageBus:
    def __cinit__(self, uint32_t key, agent, network):
        self.agent = agent
        self.network = network
        self.me = Member(key)
        self.members = {key: self.me}
        self.handlers = {"held": self._held}
        self.listed = []
        self.confirming = {}
        self.barrier = deque()

    def check(self, messages):
        """Refuses what is not a batch of messages that this node has handlers for."""
        if type(messages) is not list:
            raise MalformedError("Malformed batch: it is not a list.")
        for message in <list>messages:
            name = (<tuple>message)[0] if type(message) is tuple and message else None
            if type(name) is not str or name not in self.handlers:
                raise MalformedError(f"Malformed batch: no message is named {name!r:.80}.")

    def receive(self, uint32_t key, list messages not None):
        cdef Member sender = self.member(key)
        cdef tuple message
        for message in messages:
            if not sender.is_alive:
                return
            note(RL_MESSAGE, key, message[0])
            self.handlers[message[0]](sender, *message[1:])

    def after_barrier(self, callback):
        self.barrier.append((self.reference_count, None, callback))
        self._open_barrier()

    def is_quiet(self):
        return not (self.barrier or self.confirming or self.listed)

    cpdef Member member(self, uint32_t key):
        """A node may be heard of before the head has announced it, or may never have existed."""
        cdef Member member = self.members.get(key)
        if member is None:
            member = self.members[key] = Member(key)
            self.agent.inquire(member)
        return member

    cdef Member owner_of(self, const rl_id* id):
        cdef Member owner = self.member(id.node)
        while owner.successor is not None:
            owner = owner.successor
        return owner

    cpdef int send(self, Member member, tuple message) except -1:
        if member.is_alive:
            if not member.outbox:
                self.listed.append(member)
            member.outbox.append(message)
        return 0

    cdef int send_add_reference(self, Member owner, bytes object_id) except -1:
        self.reference_count += 1
        owner.unconfirmed.append(self.reference_count)
        self.confirming[owner] = None
        return self.send(owner, ("hold", object_id))

    cpdef int send_after_barrier(self, Member member, tuple message) except -1:
        # Holds for the same node are ahead of the message anyway.
        if not self.barrier and len(self.confirming) == (member in self.confirming):
            return self.send(member, message)
        self.barrier.append((self.reference_count, member, message))
        return 0

    def _held(self, Member owner):
        owner.unconfirmed.popleft()
        if not owner.unconfirmed:
            del self.confirming[owner]
        self._open_barrier()

    cdef int fence(self, Member member) except -1:
        """The member is dead. Holds that went to its successor since take its holds' place."""
        member.outbox = []
        member.unconfirmed.clear()
        self.confirming.pop(member, None)
        self.barrier = deque([(self.reference_count, to, item) for _, to, item in self.barrier])
        return self._open_barrier()

    cdef int _open_barrier(self) except -1:
        cdef uint64_t oldest
        while self.barrier:
            oldest = self.reference_count + 1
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
        """Sends what has been posted. Returns whether some of it was for this node."""
        cdef bint was_for_me = False
        cdef Member member
        if not self.listed:
            return False
        listed, self.listed = self.listed, []
        for member in listed:
            messages, member.outbox = member.outbox, []
            if member is self.me:
                was_for_me = True
                self.receive(member.key, messages)
            elif messages:
                self.network.send(member.key, messages)
        return was_for_me
