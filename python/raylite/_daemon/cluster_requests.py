"""What clients can ask that involves the head or other nodes.

A method that returns a function answers later: it is given a function to answer through.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from raylite._core.scheduler.records import Definition, Member, Process

if TYPE_CHECKING:
    from raylite._daemon.node import Node

Reply = Callable[[Any], None]
Later = Callable[[Reply], None]

_FOR_THE_HEAD = (
    *("kv_put", "kv_get", "kv_delete", "kv_list"),
    *("keep_package", "put_package", "read_documents"),
    *("group", "groups", "find_group", "await_group", "remove_group"),
    *("submit_job", "submissions", "submission", "stop_submission", "delete_submission"),
    *("begin_submission", "await_stop", "end_submission", "await_purge"),
)
_FRESH_S = 0.5


class ClusterRequests:
    def __init__(self, node: Node) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Callable[..., Later]:
        if name not in _FOR_THE_HEAD:
            raise AttributeError(name)
        return lambda _, *arguments: self._ask(name, *arguments)

    def create_group(self, process: Process, group_id: bytes, given: dict[str, Any]) -> Later:
        assert process.job is not None
        return self._ask("create_group", group_id, given, process.job.settings["job_id"])

    def declare_actor(
        self,
        creator: Process,
        object_id: bytes,
        definition_id: bytes,
        name: tuple[str, str] | None,
        interface: bytes,
        finder: bytes | None,
    ) -> Later | None:
        """Answer None, or, if the name is taken, as `find_actor` does for the ref `finder`."""
        scheduler = self._node.scheduler
        definition = scheduler.objects.obtain(definition_id).attachment
        assert isinstance(definition, Definition)
        record = scheduler.objects.add(creator, object_id)
        question: tuple[Any, ...]
        if definition.description["is_detached"]:
            scheduler.actors.at(record)
            details = definition.description, definition.job.settings
            question = "declare_detached", object_id, name, interface, *details
        else:
            scheduler.actors.declare(creator, record, definition, name, interface)
            question = "claim_name", object_id, name, interface
        return None if finder is None else self._find(creator, finder, *question)

    def find_actor(self, process: Process, finder: bytes, name: tuple[str, str]) -> Later:
        """Answer with the actor's id and interface. The asker's fresh ref `finder` now holds it."""
        return self._find(process, finder, "find_name", name)

    def named_actors(self, _: Process) -> Later:
        """Answer with the namespace and name of each."""
        self._node.scheduler.bury_orphans()
        return self._ask("list_names")

    def prepare_runtime_env(self, driver: Process) -> None:
        assert driver.job is not None
        for member in self._node.agent.living():
            if member.facts["role"] != "driver":
                self._node.agent.bus.send(member, ("prepare_runtime_env", driver.job.settings))

    def nodes(self, _: Process) -> Later:
        return self._when_fresh(self._describe_nodes)

    def cluster_resources(self, _: Process) -> Later:
        return self._when_fresh(partial(self._sum, "Resources"))

    def available_resources(self, _: Process) -> Later:
        return self._when_fresh(partial(self._sum, "Available"))

    def status(self, _: Process) -> Later:
        def answer(reply: Reply, groups: dict[bytes, Any]) -> None:
            waiting = [line for member in self._node.agent.living() for line in member.waiting]
            reply({"nodes": self._describe_nodes(), "waiting": waiting, "groups": groups})

        return lambda reply: self._node.agent.ask_head(partial(answer, reply), "groups")

    def inquire(self, _: Process, *question: Any) -> Later:
        return partial(self._node.inquiries.ask, *question)

    def drain(self, _: Process, node_id: str, is_forced: bool) -> Later | str:
        agent = self._node.agent
        member = next((each for each in agent.living() if each.facts["node_id"] == node_id), None)
        if member is None:
            return f"There is no living node {node_id}."
        return partial(agent.drain.request, member, is_forced)

    def drain_losses(self, _: Process) -> str:
        return self._node.agent.drain.describe_losses()

    def _ask(self, name: str, *arguments: Any) -> Later:
        return lambda reply: self._node.agent.ask_head(reply, name, *arguments)

    def _find(self, process: Process, finder: bytes, *question: Any) -> Later:
        objects = self._node.scheduler.objects
        record = objects.add(process, finder)

        def found(reply: Reply, actor: tuple[bytes, bytes] | None) -> None:
            if actor is not None and objects.lookup(finder) is record:
                objects.complete(record, b"", None, [objects.obtain(actor[0])], False)
            reply(actor)

        # An actor whose last handle has just been dropped gives up its name first.
        self._node.scheduler.bury_orphans()
        return lambda reply: self._node.agent.ask_head(partial(found, reply), *question)

    def _when_fresh(self, describe: Callable[[], Any]) -> Later:
        """Answer when the head's latest news has come, or without it if the head is away."""

        def later(reply: Reply) -> None:
            replies = [reply]

            def answer(_: object = None) -> None:
                timer.cancel()
                while replies:
                    replies.pop()(describe())

            timer = self._node.loop.later(_FRESH_S, answer)
            self._node.agent.ask_head(answer, "sync")

        return later

    def _sum(self, column: str) -> dict[str, float]:
        amounts: Counter[str] = Counter()
        for node in self._describe_nodes():
            amounts.update(node[column])
        return {name: round(float(amount), 4) for name, amount in amounts.items() if amount > 0}

    def _describe_nodes(self) -> list[dict[str, Any]]:
        members = self._node.agent.bus.members.values()
        listed = [each for each in members if each.facts and each.facts["role"] != "driver"]
        return [
            self._describe(each) for each in sorted(listed, key=lambda m: m.facts["started_at"])
        ]

    def _describe(self, member: Member) -> dict[str, Any]:
        facts, site = member.facts, member.sites.get(None)
        totals = {name: amount for name, amount in facts["resources"].items() if amount}
        free = {} if site is None else site.free()
        if "object_store_memory" in free:
            is_me = member is self._node.agent.me
            free["object_store_memory"] -= (
                self._node.store.used_bytes if is_me else member.store_bytes
            )
        return {
            "NodeID": facts["node_id"],
            "Alive": member.is_alive,
            "alive": member.is_alive,
            "IsHead": facts["role"] == "head",
            "IsDraining": member.is_draining and member.is_alive,
            "NodeManagerAddress": facts["ip"],
            "NodeManagerPort": facts["port"],
            "NodeManagerHostname": facts["hostname"],
            "NodeName": facts["name"],
            "Resources": totals if member.is_alive else {},
            "Available": free,
            "StartTimeMs": round(facts["started_at"] * 1000),
            "Labels": facts["labels"],
            "DeathReason": int(not member.is_alive),
            "DeathReasonMessage": member.reason or "",
        }
