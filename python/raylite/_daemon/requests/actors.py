"""Requests that declare, find and end actors."""

from __future__ import annotations

from functools import partial

from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.records import Definition, Process, Worker
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.member.head_client import HeadClient
from raylite._protocol import messages, requests
from raylite._protocol.requests import FoundActor, HeadRequest, Later, Reply
from raylite._protocol.specs import ActorName


class ActorRequests:
    def __init__(self, cluster: Cluster, head: HeadClient) -> None:
        self._supervision = cluster.supervision
        self._scheduler = cluster.scheduler
        self._objects = cluster.scheduler.objects
        self._actors = cluster.scheduler.actors
        self._head = head

    def serve(self, dispatcher: Dispatcher[Process]) -> None:
        dispatcher.on(requests.DeclareActor, self._declare)
        dispatcher.on(requests.FindActor, self._find_by_name)
        dispatcher.on(requests.ListNamedActors, self._list_names)
        dispatcher.on(requests.CountCalls, self._count_calls)
        dispatcher.on(requests.KillActor, self._kill)
        dispatcher.on(requests.ExitActor, self._exit)

    def _declare(
        self,
        creator: Process,
        actor_id: bytes,
        definition_id: bytes,
        name: ActorName | None,
        interface: bytes,
        holder_id: bytes | None,
    ) -> Later[FoundActor] | None:
        definition = self._objects.obtain(definition_id).attachment
        assert isinstance(definition, Definition)
        record = self._objects.add(creator, actor_id)
        request: HeadRequest[FoundActor]
        if definition.description["is_detached"]:
            self._actors.expect_constructor(creator, record)
            details = definition.description, definition.job.settings
            request = messages.DeclareDetached(actor_id, name, interface, *details)
        else:
            self._actors.declare(creator, record, definition, name, interface)
            if name is None:
                return None
            request = messages.ClaimName(actor_id, name, interface)
        assert holder_id is not None
        return self._find(creator, holder_id, request)

    def _find_by_name(
        self, process: Process, holder_id: bytes, name: ActorName
    ) -> Later[FoundActor]:
        return self._find(process, holder_id, messages.FindName(name))

    def _find(
        self, process: Process, holder_id: bytes, request: HeadRequest[FoundActor]
    ) -> Later[FoundActor]:
        objects = self._objects
        holder = objects.add(process, holder_id)

        def found(reply: Reply[FoundActor], actor: FoundActor) -> None:
            if actor is not None and objects.lookup(holder_id) is holder:
                objects.complete(holder, b"", None, [objects.obtain(actor[0])], False)
            reply(actor)

        # An actor whose last handle has just been dropped gives up its name first.
        self._scheduler.collect_garbage()
        return lambda reply: self._head.ask(request, partial(found, reply))

    def _list_names(self, _: Process) -> Later[list[ActorName]]:
        self._scheduler.collect_garbage()
        return partial(self._head.ask, messages.ListNames())

    def _count_calls(self, caller: Process, actor_id: bytes) -> int:
        return self._actors.count_calls(self._actors.at(self._objects.obtain(actor_id)), caller)

    def _kill(self, process: Process, actor_id: bytes, no_restart: bool) -> None:
        record = self._objects.lookup(actor_id)
        if record is None:
            return
        actor = self._actors.at(record)
        if no_restart:
            self._actors.end(actor, f"kill() was called on it, by pid {process.pid}.", True)
        else:
            self._supervision.restart(actor)

    def _exit(self, worker: Process, reason: str, task_id: bytes | None) -> None:
        assert isinstance(worker, Worker) and worker.actor is not None
        record = None if task_id is None else self._objects.lookup(task_id)
        if record is not None and record.task is not None:
            self._scheduler.tasks.history.note_exit(record.task)
        self._actors.end(worker.actor, reason, False)
