"""Takes a node out of the cluster without losing anything.

The node takes no more work, and lets what it runs finish. The head's node, its *successor*, then
copies the values that the draining node stores, and becomes the owner node of its objects. Only
then does the head declare the drained node gone. Every other node fences the drained node, and
moves its own references to the successor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice

from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.actors import describe_actor
from raylite._core.scheduler.records import ActorState, Kind, Member, Process, Record, Task
from raylite._core.serialization.decoder import decode_plain
from raylite._daemon.member.head_client import HeadClient
from raylite._daemon.member.jobs import Jobs
from raylite._daemon.member.views import ViewExchange
from raylite._protocol import messages
from raylite._protocol.specs import JobSettings

_LINGERING_TICKS = 10
Outcome = Callable[[str | None], None]  # Gets None, or why the node was not drained.


class _Inheritance:
    """What a successor has been sent so far. Each stand-in process keeps some records alive."""

    def __init__(self) -> None:
        self.owned, self.others = Process(0), Process(0)
        self.nested: dict[bytes, list[bytes]] = {}


class Drain:
    def __init__(self, cluster: Cluster, head: HeadClient, jobs: Jobs, views: ViewExchange) -> None:
        self._cluster = cluster
        self._bus = cluster.bus
        self._scheduler = cluster.scheduler
        self._head = head
        self._jobs = jobs
        self._views = views
        self._outcomes: dict[Member, list[Outcome]] = {}
        self._askers: list[Member] = []
        self._is_forced = self._leaves_objects = False
        self._successor: Member | None = None
        self._unsent: Iterator[Record] | None = None  # None once the last batch has been sent.
        self._inheritances: dict[Member, _Inheritance] = {}
        self._ages: dict[Task | None, int] = {}  # The age in ticks of each actor's oldest call.
        self._begun: set[Task] = set()  # The tasks that workers had when the drain began.
        self._echoes: dict[Member, list[Callable[[], None]]] = {}
        self._bus.on(messages.StartDrain, self._drain)
        self._bus.on(messages.DrainRefused, self._not_drained)
        self._bus.on(messages.TakeOver, self._take_over)
        self._bus.on(messages.TakenOver, self._taken_over)
        self._bus.on(messages.Echo, self._answer_echo)
        self._bus.on(messages.Echoed, lambda member: self._echoes[member].pop(0)())

    def request(self, member: Member, is_forced: bool, outcome: Outcome) -> None:
        self._outcomes.setdefault(member, []).append(outcome)
        self._bus.send(member, messages.StartDrain(is_forced))

    def member_died(self, member: Member) -> None:
        died = f"The {member} died before it was drained: {member.reason}."
        self._not_drained(member, None if member.successor else died)
        for callback in self._echoes.pop(member, []):
            callback()
        if member is self._successor:
            self._successor = self._unsent = None
        self._drop_inheritance(member)

    def finish(self) -> None:
        """Tell the local askers that the drain has succeeded, since this node has left."""
        self._not_drained(self._bus.me, None)

    def _not_drained(self, member: Member, reason: str | None) -> None:
        for outcome in self._outcomes.pop(member, []):
            outcome(reason)

    # The side of the node that leaves.

    def _drain(self, asker: Member, is_forced: bool) -> None:
        self._askers.append(asker)
        self._is_forced |= is_forced
        if self._head.head is self._bus.me:
            self._give_up("It is the head. Stop it with `raylite stop`; its tables are kept.")
        elif self._successor is None and not self._is_blocked():
            self._set_draining(True)

    def describe_losses(self) -> str:
        """Name what only a forced drain of this node would end, or return "" if nothing."""
        blockers = ["a driver is attached to it"] * bool(self._jobs.programs())
        for actor in self._scheduler.actors.living:
            if actor.is_supervised:
                blockers.append(f"the actor {describe_actor(actor)} was created on it")
            elif actor.restart_count == actor.max_restarts:
                blockers.append(f"the actor {describe_actor(actor)} runs on it and cannot restart")
        return f"These would be lost: {'; '.join(blockers[:10])}." if blockers else ""

    def _is_blocked(self) -> bool:
        if losses := "" if self._is_forced else self.describe_losses():
            self._give_up(f"{losses} End them, or use --force.")
        return bool(losses)

    def _give_up(self, why: str) -> None:
        for asker in self._askers:
            self._bus.send(
                asker, messages.DrainRefused(f"The {self._bus.me} was not drained. {why}")
            )
        self._askers, self._is_forced, self._successor = [], False, None
        self._ages, self._unsent = {}, None
        for actor in self._scheduler.actors.living:
            self._scheduler.actors.resume(actor)
        self._set_draining(False)

    def _set_draining(self, is_draining: bool) -> None:
        if is_draining != self._bus.me.is_draining:
            workers = self._scheduler.local.workers if is_draining else ()
            self._begun = {task for each in workers for task in each.sent.tasks(each.sent.count)}
        self._bus.me.is_draining = is_draining
        self._bus.me.is_drain_blocked &= is_draining
        self._cluster.sites_changed()
        self._views.publish()

    def tick(self) -> None:
        me, scheduler = self._bus.me, self._scheduler
        if not me.is_draining or self._successor is not None or self._is_blocked():
            return
        blocked = [each.sent.first() for each in scheduler.local.workers if each.is_blocked]
        if me.is_drain_blocked == self._begun.isdisjoint(blocked):
            me.is_drain_blocked = not me.is_drain_blocked
            self._cluster.sites_changed()
        for job in list(self._jobs.running.values()):
            if job.driver is not None and not isinstance(job.driver, Member):
                scheduler.end_job(job)
        ages, self._ages = self._ages, {}
        for actor in list(scheduler.actors.living):
            if actor.is_supervised:
                scheduler.actors.end(actor, f"the {me}, its creator's, was drained.", True)
            elif actor.worker is not None and actor.state == ActorState.ALIVE:
                # A call that runs beside others, as on a queue, may be waiting for a later one.
                oldest = actor.worker.sent.first() if actor.concurrency > 1 else None
                age = self._ages[oldest] = ages.get(oldest, 0) + 1
                scheduler.actors.pause(actor, oldest if age > _LINGERING_TICKS else None)
        for worker in list(scheduler.local.workers):
            if not (worker.is_leaving or worker.sent.count):
                scheduler.end_worker(worker, False)
        is_for_driver = me.facts["role"] == "driver"
        if scheduler.local.workers or (scheduler.tasks.open_count and not is_for_driver):
            return
        is_idle = not scheduler.objects.chores and all(map(can_be_left, self.open_tasks()))
        head = self._head.head
        if is_idle and self._bus.is_quiet() and head is not None and head.is_alive:
            for call in self.open_tasks():
                assert call.executing_node is not None
                nested = [record.binary() for record in call.nested or ()]
                self._bus.send(
                    call.executing_node, messages.AdoptArguments(call.result.binary(), nested)
                )
            self._successor = head
            self._unsent, self._leaves_objects = scheduler.objects.walk(), False
            self._send_batch(head, self._unsent)

    def open_tasks(self) -> Iterator[Task]:
        jobs = list(self._jobs.known.values())
        return chain.from_iterable(job.open_tasks.walk() for job in jobs)

    def _send_batch(self, successor: Member, unsent: Iterator[Record]) -> None:
        size = self._scheduler.objects.chores.batch_size
        batch = list(islice(unsent, size))
        records = [each for each in batch if not each.attachment]
        owned = {
            record.binary(): [each.binary() for each in record.nested or ()]
            for record in records
            if record.ref_count and not record.is_foreign and record.task is None
        }
        self._leaves_objects |= bool(owned)
        copies = [record.binary() for record in records if record.is_kept and record.blob]
        kept = []
        if is_last := len(batch) < size:
            self._unsent = None
            jobs = [
                job for job in self._jobs.running.values() if job.reference_holder.references.count
            ]
            kept = [(job.settings, job.reference_holder.referenced_ids()) for job in jobs]
        self._bus.send(successor, messages.TakeOver(owned, copies, kept, is_last))

    def _taken_over(self, successor: Member, failure: str | None) -> None:
        if failure is not None:
            self._give_up(f"The {successor} could not take its objects over: {failure}")
            return
        if self._unsent is not None:
            self._send_batch(successor, self._unsent)
            return
        # When another node fences this node, it drops the messages that it has not read, and
        # assumes that its unanswered tasks never began. So every node must first have read all
        # results.
        members = self._bus.living()
        request = messages.Leave("it was drained", successor.key, self._leaves_objects)
        leave = partial(self._head.ask, request)
        one_done = _after(len(members), leave)
        for member in members:
            self._echo(member, one_done)

    # The successor's side.

    def _take_over(
        self,
        leaver: Member,
        owned: dict[bytes, list[bytes]],
        copies: list[bytes],
        kept: list[tuple[JobSettings, list[bytes]]],
        is_last: bool,
    ) -> None:
        objects = self._scheduler.objects
        inheritance = self._inheritances.setdefault(leaver, _Inheritance())
        for object_id, nested in owned.items():
            objects.add_reference(inheritance.owned, objects.obtain(object_id))
            if nested:
                inheritance.nested[object_id] = nested
        for object_id in chain(copies, *owned.values()):
            objects.add_reference(inheritance.others, objects.obtain(object_id))
        for settings, object_ids in kept:
            job = self._jobs.get(settings)
            for object_id in object_ids if job.driver is not None else ():
                objects.add_reference(job.reference_holder, objects.obtain(object_id))
        records = [objects.obtain(object_id) for object_id in (*owned, *copies)]
        failures: list[bytes] = []

        def conclude() -> None:
            if failures:
                self._drop_inheritance(leaver)
                self._bus.send(leaver, messages.TakenOver(decode_plain(failures[0])[1]["message"]))
            elif is_last:
                objects.chores.start(self._inherit(leaver, inheritance))
            else:
                self._bus.send(leaver, messages.TakenOver(None))

        def fetched(done: Callable[[], None], error: bytes | None) -> None:
            failures.extend([error] if error else [])
            done()

        def confirm() -> None:
            # Each owner node must know of the new copy before it can hear that the old copy has
            # gone.
            owners = dict.fromkeys(map(self._cluster.owner_of, records))
            done = _after(len(owners) + 1, conclude)
            for owner in owners:
                self._echo(owner, done)
            self._bus.after_barrier(done)

        missing = [record for record in records if not record.is_here]
        one_done = _after(len(missing) + 1, confirm)
        for record in missing:
            self._cluster.fetch(record, partial(fetched, one_done))
        one_done()

    def _inherit(self, leaver: Member, inheritance: _Inheritance) -> Iterator[None]:
        objects = self._scheduler.objects

        def inherit(object_id: bytes) -> None:
            if leaver.is_alive:
                nested = [objects.obtain(each) for each in inheritance.nested.get(object_id, ())]
                self._cluster.inherit(leaver, objects.obtain(object_id), nested)

        object_ids = chain.from_iterable(inheritance.owned.references.batches(1))
        yield from objects.chores.in_batches(object_ids, inherit)
        self._drop_inheritance(leaver)
        self._bus.send(leaver, messages.TakenOver(None))

    def _drop_inheritance(self, leaver: Member) -> None:
        if (inheritance := self._inheritances.pop(leaver, None)) is not None:
            self._scheduler.objects.remove_all_references(inheritance.owned)
            self._scheduler.objects.remove_all_references(inheritance.others)

    def _answer_echo(self, member: Member) -> None:
        self._bus.send(member, messages.Echoed())

    def _echo(self, member: Member, callback: Callable[[], None]) -> None:
        if member.is_alive:
            self._echoes.setdefault(member, []).append(callback)
            self._bus.send(member, messages.Echo())
        else:
            callback()


def can_be_left(task: Task) -> bool:
    """Whether the task is a call that has reached its actor, and whose results have no refs.

    A program that ends does not wait for such a call, which may be a server's endless loop.
    """
    is_at_actor = task.definition.kind == Kind.METHOD and task.executing_node is not None
    return is_at_actor and all(each.ref_count == 1 for each in task.results())


def _after(count: int, callback: Callable[[], None]) -> Callable[[], None]:
    """Return a function that calls `callback` when it has been called `count` times."""

    def step() -> None:
        nonlocal count
        count -= 1
        if not count:
            callback()

    return step
