"""`raylite up`: all hosts are prepared at once, and the workers start as soon as the head has."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from raylite._base.addresses import format_address
from raylite._ops.launcher import scripts
from raylite._ops.launcher.config import Cluster
from raylite._ops.launcher.host import Host
from raylite._ops.launcher.preparation import abridge, digest, prepare
from raylite._ops.launcher.progress import Progress
from raylite._ops.launcher.ssh import HostFailure, require_program

_JOIN_S = 20  # For a start command that returns before its node has joined.
_REJOIN_S = 10
_FORGET_S = 15  # A restarted head lists a node that has stopped, until the node times out.

Nodes = list[dict[str, Any]]


@dataclass(frozen=True)
class Choices:
    no_restart: bool = False
    restart_only: bool = False
    redo_setup: bool = False
    use_login_shells: bool = True
    show_output: bool = False


def up(cluster: Cluster, choices: Choices) -> str:
    """Return a summary. A host's failure is raised once the other hosts are up."""
    if cluster.mounts:
        require_program("rsync", "rsync")
    with ExitStack() as cleanup:
        return _Launch(cluster, choices, cleanup).run()


class _Launch:
    def __init__(self, cluster: Cluster, choices: Choices, cleanup: ExitStack) -> None:
        self._cluster = cluster
        self._choices = choices
        self._cleanup = cleanup
        self._progress = Progress(choices.show_output)
        self._head = self._host(cluster.head)
        self._head_ip = cluster.head
        if cluster.head_outside == cluster.head:  # Workers do not know this machine's ssh aliases.
            self._head_ip = self._head.connection.host_name()
        self._head_is_settled = threading.Event()
        self._head_address: str | None = None
        self._node_ids: dict[str, list[str]] = {}
        self._stopped_ids: set[str] = set()
        self._is_changed = False

    def _host(self, name: str) -> Host:
        host = Host(self._cluster, name, self._progress)
        self._cleanup.callback(host.connection.close)
        return host

    def run(self) -> str:
        cluster, progress = self._cluster, self._progress
        progress.each([self._head, *map(self._host, cluster.workers)], self._bring_up)
        summary = f"The cluster {cluster.name} is not up, since its head failed."
        if self._head_address is not None:
            self._retire_former_workers()
            members: dict[str, dict[str, float]] = {}
            progress.each([self._head], lambda _: members.update(self._members()))
            if members:
                summary = self._summarize(members)
        count = len(progress.failures)
        progress.raise_failures(
            f"{count} of {len(cluster.workers) + 1} hosts failed: "
            f"{', '.join(sorted(progress.failures))}. {summary} Another run goes on from here."
        )
        return summary + " Nothing was restarted." * (not self._is_changed)

    def _bring_up(self, host: Host) -> None:
        try:
            self._prepare(host)
            if host.is_head:
                heads = [node for node in self._start(host) if node["is_head"]]
                if not heads:
                    raise HostFailure("The start commands started no head. Add --head.")
                address = format_address(self._head_ip, heads[0]["port"])
                host.write({"head_address": address})
                self._head_address = address
                return
            self._progress.rest(host.name)
            self._head_is_settled.wait()
            if self._head_address is None:
                self._progress.say(host.name, "Prepared, but there is no head to join")
            else:
                self._start(host)
        finally:
            if host.is_head:
                self._head_is_settled.set()
            else:
                host.connection.close()

    def _prepare(self, host: Host) -> None:
        choices = self._choices
        host.connect(to_change=True)
        files = scripts.files(host, self._head_ip, choices.use_login_shells)
        if host.is_head and not host.token:
            host.token = os.urandom(32).hex()
            self._progress.hide(host.token)
            files["token"] = f"{host.token}\n"
        host.write(files)
        host.is_prepared = True
        if host.is_head:  # Record the workers first, so that `down` finds them after a crash.
            host.note(workers=sorted({*host.record.get("workers", ()), *self._cluster.workers}))
        if choices.redo_setup:
            host.note(initialization=[], setup=[])
        prepare(
            host, not choices.restart_only, not (choices.no_restart and host.record.get("nodes"))
        )

    def _start(self, host: Host) -> Nodes:
        cluster, head = self._cluster, self._head
        commands = (cluster.head_role if host.is_head else cluster.worker_role).start_commands
        where = None if host.is_head else self._head_address
        wanted = digest(commands, head.token, where, self._head_ip, cluster.uses_tls)
        host.begin("Looking at its nodes", is_shown=False)
        nodes: Nodes = []
        reason = self._change(host, wanted)
        if reason is None or self._choices.no_restart:
            nodes = self._check_nodes(host, 0)
            ids = [node["id"] for node in nodes]
        else:  # Only list the nodes: they may be cut off from their head, and slow to answer.
            ids = host.ask("The check of its nodes", "ids")
        is_running = bool(ids)
        if reason is None and is_running:
            nodes = self._check_nodes(host, _REJOIN_S) if _problem(nodes) else nodes
            reason = self._fault(host, nodes)

        if is_running and reason is None:
            self._progress.say(host.name, "Up to date")
        elif is_running and self._choices.no_restart:
            self._progress.say(host.name, f"Not restarted, although {reason}")
        else:
            self._is_changed = True
            host.begin(f"Restarting, because {reason}" if is_running else "Starting")
            if is_running:
                host.stop_nodes()
                self._stopped_ids.update(ids)
            nodes = self._run_start_commands(host, commands, wanted)
        if problem := _problem(nodes):
            raise HostFailure(f"Its node is running, but not well. {problem}")
        self._node_ids[host.name] = [node["id"] for node in nodes]
        return nodes

    def _change(self, host: Host, wanted: str) -> str | None:
        """Return why the host's nodes must restart even if they are healthy, or None."""
        started = host.record.get("nodes")
        if self._choices.restart_only:
            return "of --restart-only"
        if not started:
            return "its start commands did not finish"
        if host.record.get("is_stale"):
            return "its packages or setup changed"
        return "its start commands or its head changed" if started["digest"] != wanted else None

    def _fault(self, host: Host, nodes: Nodes) -> str | None:
        if len(nodes) < host.record["nodes"]["count"]:
            return "a node of it has ended"
        if (problem := _problem(nodes)) and host.is_head:
            # The head may only be busy, and a restart would lose all its work.
            raise HostFailure(f"{problem} To restart the cluster, pass --restart-only.")
        return problem and "its node is out of touch with the head"

    def _run_start_commands(self, host: Host, commands: list[str], wanted: str) -> Nodes:
        host.note(nodes=None)
        if self._head_address is not None:
            host.write({"token": f"{self._head.token}\n", "head_address": self._head_address})
        for command in commands:
            host.step(f"The start command `{abridge(command)}`", command)
        if not (nodes := self._check_nodes(host, _JOIN_S)):
            raise HostFailure(
                "The start commands left no node running. One of them must run `ray start` or "
                "`raylite start`, and not through a service manager."
            )
        host.note(nodes={"digest": wanted, "count": len(nodes)}, is_stale=False)
        if not _problem(nodes):
            self._progress.say(host.name, "The head is up" if host.is_head else "Joined")
        return nodes

    def _check_nodes(self, host: Host, patience_s: float) -> Nodes:
        nodes: Nodes = host.ask("The check of its nodes", "nodes", str(patience_s))
        return nodes

    def _retire_former_workers(self) -> None:
        cluster, head = self._cluster, self._head
        former = sorted({*head.record["workers"]} - {cluster.head, *cluster.workers})
        if self._choices.no_restart:
            for name in former:
                self._progress.say(name, "Not stopped, although it has left the file")
            return

        def retire(host: Host) -> None:
            try:
                host.connect(to_change=True)
                if host.stop_nodes():
                    self._progress.say(host.name, "Stopped, because it has left the file")
            except HostFailure as error:  # A host often leaves the file because it is dead.
                self._progress.say(host.name, f"It has left the file, and was not stopped. {error}")

        self._progress.each(map(self._host, former), retire)
        self._progress.each([head], lambda _: head.note(workers=sorted(cluster.workers)))

    def _members(self) -> dict[str, dict[str, float]]:
        """Return the resources of each node that the head lists, and fail hosts that it lacks."""
        self._head.begin("Counting the nodes", is_shown=False)
        deadline = time.monotonic() + _FORGET_S
        while True:
            nodes = self._check_nodes(self._head, 0)
            if not nodes or _problem(nodes):
                raise HostFailure(_problem(nodes) or "The head has ended since it started.")
            members: dict[str, dict[str, float]] = nodes[0]["members"]
            if self._stopped_ids.isdisjoint(members) or time.monotonic() > deadline:
                break
            time.sleep(1)
        for name, ids in self._node_ids.items():
            if not members.keys() >= set(ids):
                self._progress.fail(
                    name,
                    f"Its node has ended, or has joined another head than {self._head_address}. "
                    "Check --address in worker_start_ray_commands.",
                )
        return {key: value for key, value in members.items() if key not in self._stopped_ids}

    def _summarize(self, members: dict[str, dict[str, float]]) -> str:
        totals: Counter[str] = Counter()
        for resources in members.values():
            totals.update(resources)
        counts = {"node": len(members), "CPU": totals["CPU"], "GPU": totals["GPU"]}
        parts = [f"{n:g} {name}{'s' * (n != 1)}" for name, n in counts.items() if n]
        return (
            f"The cluster {self._cluster.name} is up at {self._head_address}: {', '.join(parts)}."
        )


def _problem(nodes: Nodes) -> str | None:
    return next((node["problem"] for node in nodes if node["problem"]), None)
