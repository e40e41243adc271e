"""Keeps an actor's supervisor, its executing node and its callers' nodes in step.

The supervisor is the creator's node, or for a detached actor the head. The other nodes tell the
supervisor what they have observed, and the supervisor tells every node that has asked where the
actor is. Each message carries the incarnation that it is about, so a late message changes nothing.
"""

cimport cython

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.scheduler.objects cimport error_value
from raylite._core.scheduler.records cimport (
    ALIVE, DEAD, PARKED, QUEUED, STARTING, Actor, Member, Record, Task,
)
from raylite._core.scheduler.scheduler cimport Scheduler
from raylite._core.wire.layout cimport RL_HEAD_KEY, rl_id

from functools import partial

from raylite._core.scheduler.actors import describe_actor

cdef long long ANY_INCARNATION = -1


@cython.final
cdef class Supervision:
    def __cinit__(self, MessageBus bus, Scheduler scheduler):
        self.bus = bus
        self.scheduler = scheduler
        bus.on(bus.messages.LocateActor, self._locate)
        bus.on(bus.messages.ActorStatus, self._status_came)
        bus.on(bus.messages.ActorObserved, self._observed)
        bus.on(bus.messages.RestartActor, self._restart_actor)

    def _tell_supervisor(self, Actor actor, message):
        cdef Member owner
        if actor.record.id.node == RL_HEAD_KEY:
            forward = self.bus.messages.Forward(message.wire)
            self.bus.after_barrier(partial(self.bus.agent.ask_head, forward))
            return
        owner = self.bus.owner_of(&actor.record.id)
        if owner.is_alive:
            self.bus.send_after_barrier(owner, message)
        else:
            self._orphan(actor, owner)

    def _orphan(self, Actor actor, Member owner):
        reason = (
            f"the {owner}, on which it was created, is dead: {owner.reason}. Give it "
            "lifetime='detached' to have it outlive its creator."
        ) if owner.facts else "its session or job has ended. Create it again."
        self.scheduler.actors.end_with(actor, death_of(actor, reason), True, False)

    def _supervised(self, bytes actor_id):
        cdef Record record = self.scheduler.objects.lookup(actor_id)
        cdef Actor actor = None if record is None else record.attachment
        return actor if actor is not None and actor.is_supervised else None

    cdef int locate(self, Actor actor) except -1:
        self.has_used_others = True
        self._tell_supervisor(actor, self.bus.messages.LocateActor(actor.record.binary()))
        return 0

    def locate_detached(self):
        """Tells a new head which detached actors run here, and asks again where each one is."""
        cdef Actor actor
        for actor in self._all_actors():
            if actor.record.id.node == RL_HEAD_KEY and not actor.is_supervised:
                if actor.worker is not None and actor.state == ALIVE:
                    self.actor_changed(actor, False)
                if actor.state != DEAD:
                    self.locate(actor)

    def _all_actors(self):
        return list(self.scheduler.actors.known)

    def _locate(self, Member asker, bytes actor_id):
        cdef Actor actor = self._supervised(actor_id)
        if actor is None:
            message = (
                f"The actor (id {actor_id.hex()}) is dead, and no more is known of it. Its last "
                "handle had gone, or it was detached and has ended."
            )
            death = error_value("ActorDiedError", message, {"actor_id": actor_id.hex()})
            status = self.bus.messages.ActorStatus(actor_id, <int>DEAD, 0, 0, death, True, None)
            self.bus.send(asker, status)
            return
        if actor.subscribers is None:
            actor.subscribers = {}
        actor.subscribers[asker] = None
        self.bus.send(asker, self._status(actor, True))

    def _status(self, Actor actor, bint at_once):
        executor = actor.executing_node or self.bus.me
        traits = (
            actor.class_name, actor.name, actor.max_restarts, actor.concurrency, actor.is_ordered
        )
        return self.bus.messages.ActorStatus(
            actor.record.binary(), <int>actor.state, actor.restart_count, executor.key,
            actor.death, at_once, traits,
        )

    cdef int actor_changed(self, Actor actor, bint at_once) except -1:
        self.bus.agent.actor_changed(actor)
        if not actor.is_supervised:
            message = self.bus.messages.ActorObserved(
                actor.record.binary(), <int>actor.state, actor.restart_count, actor.death, at_once
            )
            self._tell_supervisor(actor, message)
        elif actor.subscribers is not None:
            status = self._status(actor, at_once)
            for member in actor.subscribers:
                self.bus.send(member, status)
        return 0

    def _observed(
        self, Member sender, bytes actor_id, int state, incarnation, bytes death, bint at_once
    ):
        """On the supervisor: the sender has constructed the actor, lost it, or ended it."""
        cdef Actor actor = self._supervised(actor_id)
        cdef bint is_constructing
        if actor is None or actor.state == DEAD:
            if state == ALIVE:
                self._locate(sender, actor_id)
            return
        is_constructing = (
            actor.constructor is not None and actor.constructor.executing_node is sender
        )
        if state == DEAD:
            self.scheduler.actors.end_with(actor, death, at_once, True)
        elif state == STARTING:
            if incarnation == actor.restart_count + 1 and (
                is_constructing or actor.executing_node is sender
            ):
                self.scheduler.actors.lost(actor, "its worker died", "")
        elif actor.state == STARTING and actor.constructor is not None and (
            (is_constructing and incarnation == actor.restart_count)
            # The previous head may have restarted the actor, and died before storing the restart.
            or (actor.constructor.state == PARKED and incarnation >= actor.restart_count)
        ):
            self._adopt(actor, incarnation, sender)
        elif actor.executing_node is not sender:
            # A head that has since died placed the actor on the sender, and this head has placed it
            # elsewhere. The sender's worker must go.
            self.bus.send(sender, self.bus.messages.RestartActor(actor_id, incarnation))

    def _adopt(self, Actor actor, incarnation, Member executor):
        """Makes the actor alive on `executor`, where its constructor has run."""
        self.scheduler.actors.move(actor, STARTING, incarnation, None)
        if actor.subscribers is None:
            actor.subscribers = {}
        actor.subscribers[executor] = None
        self.scheduler.actors.constructed(actor, None, executor)
        self.scheduler.local.needs_pass = True

    def _status_came(
        self, Member _supervisor, bytes actor_id, int state, incarnation, node_key, bytes death,
        bint at_once, tuple traits,
    ):
        cdef Record record = self.scheduler.objects.lookup(actor_id)
        cdef Actor actor = None if record is None else record.attachment
        cdef Member executor
        if actor is None or actor.is_supervised:
            return
        if traits is not None:
            actor.class_name, actor.name, actor.max_restarts = traits[:3]
            actor.concurrency, actor.is_ordered = traits[3:]
        if state == DEAD:
            self.scheduler.actors.end_with(actor, death, at_once, False)
            return
        executor = self.bus.member(node_key)
        if actor.state == DEAD or incarnation < actor.restart_count or actor.record.is_kept:
            return
        if state == ALIVE and executor.is_alive and executor is not self.bus.me:
            self.scheduler.actors.move(actor, ALIVE, incarnation, executor)
        else:
            self.scheduler.actors.move(actor, STARTING, incarnation, None)
        self.scheduler.actors.list_for_sending(actor)

    def restart(self, Actor actor not None):
        """Kills the actor's present worker, on whichever node that runs."""
        message = self.bus.messages.RestartActor(actor.record.binary(), ANY_INCARNATION)
        if actor.worker is not None:
            self.scheduler.end_worker(actor.worker, True)
        elif actor.executing_node is not None:
            self.bus.send(actor.executing_node, message)
        elif not actor.is_supervised:
            self._tell_supervisor(actor, message)

    def _restart_actor(self, Member _sender, bytes actor_id, long long incarnation):
        cdef Record record = self.scheduler.objects.lookup(actor_id)
        cdef Actor actor = None if record is None else record.attachment
        if actor is not None and incarnation in (ANY_INCARNATION, actor.restart_count) and (
            actor.worker is not None or actor.is_supervised
        ):
            self.restart(actor)

    cdef int hand_over(self, Task constructor) except -1:
        self.has_used_others = True
        call = {
            "arguments": constructor.arguments,
            "flags": constructor.flags,
            "dependencies": [record.binary() for record in constructor.dependencies or ()],
            "nested": [record.binary() for record in constructor.nested or ()],
            "constraint": constructor.scheduling_class.constraint,
        }
        request = self.bus.messages.ConstructDetached(constructor.actor.record.binary(), call)
        self.bus.agent.ask_head(request, partial(self._handed_over, constructor))
        return 0

    def _handed_over(self, Task constructor, _answer):
        self.scheduler.tasks.close(constructor)

    def construct(self, Actor actor not None, dict call, incarnation):
        """On the head: gives a detached actor its constructor, which waits for resume()."""
        cdef rl_id id = self.scheduler.objects.fresh_id()
        obtain = self.scheduler.objects.obtain
        cdef Task task = self.scheduler.tasks.open(
            self.bus.me, &id, actor.definition, actor, None,
            [obtain(each) for each in call["dependencies"]] or None,
            [obtain(each) for each in call["nested"]] or None,
        )
        flags = call.get("flags", 0)  # absent for a job's supervisor, and in an old journal
        self.scheduler.tasks.set_arguments(task, call["arguments"], flags)
        task.scheduling_class = self.scheduler.local.scheduling_class(
            actor.definition.job, actor.definition.description, call["constraint"], None
        )
        if actor.state != DEAD:
            self.scheduler.actors.move(actor, STARTING, incarnation, None)
        self.scheduler.tasks.move(task, PARKED)
        self.scheduler.actors.add_constructor(actor, task)

    def resume(self, Actor actor not None, str report):
        """On the head: starts a detached actor that is running on no node.

        `report` is None unless the actor had been alive. Then it is lost, which costs a restart.
        """
        if actor.state == STARTING and actor.constructor.state == PARKED:
            if report is None:
                self.scheduler.actors.construct_again(actor)
            else:
                self.scheduler.actors.lost(actor, "its node died", report)

    cdef int member_died(self, Member member) except -1:
        cdef Actor actor
        cdef Task first
        report = f"The {member} is dead: {member.reason}."
        for actor in self._all_actors():
            if actor.subscribers is not None:
                actor.subscribers.pop(member, None)
            if actor.record.is_foreign and actor.record.id.node == member.key:
                self._orphan(actor, member)
            elif actor.executing_node is member and actor.state == ALIVE:
                self.scheduler.actors.lost(actor, "its node died", report)
            first = actor.away.first()
            if first is None or first.executing_node is not member:
                continue
            if member.successor is None:
                self.scheduler.actors.fail_or_retry(actor, actor.away, report)
            for call in actor.away.tasks():  # a drained node has answered every call that it began
                self.scheduler.tasks.move(call, QUEUED)
                self.scheduler.actors.requeue(call)
                if call.is_cancelled:
                    self.scheduler.cancel(call, False, False, "cancel() was called")
        return 0


cdef bytes death_of(Actor actor, str reason):
    message = f"The actor {describe_actor(actor)} is dead: {reason}"
    return error_value(
        "ActorDiedError", message, {"actor_id": actor.record.hex(), "reason": reason}
    )
