"""The controller's part that keeps one proxy on each node that is to listen."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import raylite
from raylite._base.addresses import format_address
from raylite.exceptions import RayError
from raylite.serve._proxy import ServeProxy
from raylite.serve._state import DETACHED, UNLIMITED, Report
from raylite.serve.config import HTTPOptions, ProxyLocation
from raylite.serve.schema import ProxyStatus
from raylite.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_RETRY_S = 1.0


class Proxies:
    def __init__(self, options: HTTPOptions, on_change: Callable[[], None]) -> None:
        self.options = options
        self.wanted: set[str] = set()  # Node ids, which are also the proxies' ids.
        self.is_ending = False
        self._on_change = on_change
        self._head_id = raylite.get_runtime_context().get_node_id()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._facts: dict[str, dict[str, Any]] = {}
        self._actors: dict[str, Any] = {}
        self._draining: set[str] = set()

    def update(self, nodes: list[dict[str, Any]], used_nodes: set[str | None]) -> None:
        """A draining node keeps its proxy for as long as it has replicas."""
        self._draining = {node["NodeID"] for node in nodes if node["IsDraining"]}
        self.wanted = {node["NodeID"] for node in nodes} - (self._draining - used_nodes)
        if self.is_ending or self.options.location == ProxyLocation.Disabled:
            self.wanted = set()
        elif self.options.location == ProxyLocation.HeadOnly:
            self.wanted &= {self._head_id}
        for node_id in self.wanted - self._tasks.keys():
            self._tasks[node_id] = asyncio.create_task(self._supervise(node_id))
        for node_id in self._actors.keys() - self.wanted - self._facts.keys():
            raylite.kill(self._actors[node_id])  # It has not started, and may never.

    def take(self, report: Report) -> None:
        if report.sender in self._tasks:
            problem = report.facts["problem"]
            earlier = self._facts.get(report.sender, {}).get("problem")
            if problem and problem != earlier and report.sender != self._head_id:
                print(f"On the node {report.sender[:12]}: {problem}", file=sys.stderr)
            self._facts[report.sender] = report.facts

    def is_head_known(self) -> bool:
        return self._head_id not in self.wanted or any(self._head_facts().values())

    def head_problem(self) -> str:
        return str(self._head_facts().get("problem", ""))

    def listens_on(self, node_id: str | None) -> bool:
        return bool(self._facts.get(node_id or "", {}).get("port"))

    def have_ended(self) -> bool:
        return not self._tasks

    def url(self) -> str | None:
        if not (port := self._head_facts().get("port")):
            return None
        scheme = "https" if self.options.ssl_certfile else "http"
        return f"{scheme}://{format_address(self.options.host, port)}"

    def statuses(self) -> dict[str, ProxyStatus]:
        return {node_id: self._status(node_id) for node_id in self._tasks}

    def _head_facts(self) -> dict[str, Any]:
        return self._facts.get(self._head_id, {})

    def _status(self, node_id: str) -> ProxyStatus:
        facts = self._facts.get(node_id, {})
        if node_id in self._draining or node_id not in self.wanted:
            return ProxyStatus.DRAINING
        if facts.get("problem"):
            return ProxyStatus.UNHEALTHY
        return ProxyStatus.HEALTHY if facts.get("port") else ProxyStatus.STARTING

    async def _supervise(self, node_id: str) -> None:
        actor = self._actors[node_id] = (
            raylite.remote(ServeProxy)
            .options(
                name=f"SERVE_PROXY_ACTOR-{node_id}",
                get_if_exists=True,
                num_cpus=0,
                max_concurrency=UNLIMITED,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
                **DETACHED,
            )
            .remote(self.options)
        )
        try:
            while True:
                with suppress(raylite.exceptions.ActorUnavailableError):  # The core restarts it.
                    await actor.run.remote()
                    break
        except RayError as error:
            if node_id in self.wanted:
                self._facts[node_id] = {"problem": f"The proxy has failed: {error}"}
                self._on_change()
                await asyncio.sleep(_RETRY_S)
        raylite.kill(actor)
        del self._tasks[node_id], self._actors[node_id]
        self._facts.pop(node_id, None)
        self._on_change()
