"""The controller: a detached actor that carries out what `_plan` decides.

It is on no request's path. Every process that uses Serve keeps a call of `sync` open, which
brings the controller that process's report and brings back each new table. A decision is in the
checkpoint before anyone learns of it, so a restarted controller goes on where it was.
"""

from __future__ import annotations

import asyncio
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import raylite
from raylite.exceptions import RayError
from raylite.serve import _checkpoint, _plan, _views
from raylite.serve._autoscaling import Autoscaler
from raylite.serve._checkpoint import Checkpoint
from raylite.serve._plan import RUNNING, STARTING, STOPPING
from raylite.serve._proxies import Proxies
from raylite.serve._state import (
    EMPTY_TABLE,
    NAMESPACE,
    App,
    Replica,
    Report,
    Settings,
    Table,
    Trouble,
    Version,
)
from raylite.serve.config import HTTPOptions
from raylite.serve.context import DeploymentID
from raylite.serve.schema import ServeStatus
from raylite.util import documents

_BUSY_TICK_S = 0.1  # While an application is being deployed.
_REPORT_LIFE_S = 5.0
_SPREADING_S = 5.0  # How long a caller waits for a silent process to confirm a table.
_PAUSE_S = 2.0  # A longer gap between two steps means that the controller itself was held up.


class ServeController:
    def __init__(self, http: HTTPOptions) -> None:
        self._checkpoint = Checkpoint(time.monotonic())
        self._apps = self._checkpoint.apps
        self._table = EMPTY_TABLE._replace(number=(self._checkpoint.incarnation, 0))
        self._wakeup = asyncio.Event()
        self._stepped = asyncio.Event()  # These two are replaced each time that they are set.
        self._published = asyncio.Event()
        self._proxies = Proxies(http, self._wakeup.set)
        self._actors: dict[str, Any] = {}
        self._reports: dict[str, tuple[float, Report]] = {}
        self._autoscalers: dict[DeploymentID, Autoscaler] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._document = b""
        self._stepped_at = time.monotonic()
        self._is_shutting_down = False
        for app in self._apps.values():
            for replica in app.replicas.values():
                if replica.state is not STARTING:
                    with suppress(ValueError):
                        self._actors[replica.id] = raylite.get_actor(
                            _name_of(app, replica), NAMESPACE
                        )
                self._spawn(self._supervise(app, replica))
        self._step()
        self._spawn(self._run())

    # Calls from other processes. The core repeats one that a restart has interrupted.

    async def sync(self, report: Report, waits: bool) -> Table | None:
        """Take a report, and return the table if it is newer than the sender's."""
        self._take(report)
        if waits and report.table_number == self._table.number:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._published.wait(), self._table.report_s)
        return None if report.table_number == self._table.number else self._table

    async def listening(self) -> tuple[HTTPOptions, str]:
        """Return the options in force, and why the head cannot listen, once that is known."""
        await self._until(self._proxies.is_head_known)
        return self._proxies.options, self._proxies.head_problem()

    async def deploy(self, name: str, version: Version) -> str:
        """Begin to deploy a version. Return why that is refused, or else ""."""
        await self._until(lambda: name not in self._apps or not self._apps[name].is_deleting)
        if version.launcher in self._checkpoint.launchers:
            return ""
        self._checkpoint.launchers.add(version.launcher)
        refusal = self._find_conflict(name, version)
        if not refusal:
            app = self._apps.setdefault(name, App(name))
            if app.current is not None:
                for each in version.deployments.keys() & app.current.deployments.keys():
                    app.autoscaled[each] = app.wanted(app.current, each)
            app.candidate, app.failed, app.is_settled = version, None, False
            app.troubles, app.evicted_at, app.proposed_at = {}, None, time.monotonic()
        self._step()
        return refusal

    async def outcome(self, name: str, launcher: str) -> tuple[str, Table]:
        """Wait until a version runs, and every server routes by it. Return any error too."""
        await self._until(lambda: self._outcome(name, launcher) is not None)
        error = self._outcome(name, launcher) or ""
        await self._spread()
        return error, self._table

    async def delete(self, names: list[str], waits: bool) -> Table:
        apps = [self._apps[name] for name in names if name in self._apps]
        for app in apps:
            app.is_deleting = True
        self._step()
        if waits:
            await self._until(lambda: not any(app.replicas for app in apps))
            await self._spread()
        return self._table

    async def shutdown(self) -> None:
        self._is_shutting_down = True
        await self.delete(list(self._apps), True)
        self._proxies.is_ending = True
        self._step()
        await self._until(self._proxies.have_ended)
        _checkpoint.erase()
        raylite.actor.exit_actor()

    async def status(self) -> ServeStatus:
        return self._status()

    async def ingresses(self) -> tuple[dict[str, str], Table]:
        versions = {name: app.served for name, app in self._apps.items() if not app.is_deleting}
        return {name: each.ingress for name, each in versions.items() if each}, self._table

    async def declared_apps(self) -> list[str]:
        versions = {name: app.goal or app.failed for name, app in self._apps.items()}
        return [name for name, version in versions.items() if version and version.is_declared]

    # The loop.

    async def _run(self) -> None:
        while True:
            is_busy = any(not (app.is_settled or app.failed) for app in self._apps.values())
            timer = asyncio.get_running_loop().call_later(
                _BUSY_TICK_S if is_busy else self._table.report_s, self._wakeup.set
            )
            await self._wakeup.wait()
            self._wakeup.clear()
            timer.cancel()
            self._step()

    def _step(self) -> None:
        rows = [row for row in raylite.nodes() if row["Alive"]]
        nodes = {row["NodeID"]: _plan.Node(row["Available"], row["IsDraining"]) for row in rows}
        now = time.monotonic()
        replicas = [replica for app in self._apps.values() for replica in app.replicas.values()]
        if now - self._stepped_at > _PAUSE_S:
            for replica in replicas:
                replica.heard_at = now
        self._stepped_at = now
        self._autoscale(now)
        for app in list(self._apps.values()):
            self._advance(app, nodes, now)
        self._proxies.update(rows, {replica.node_id for replica in replicas})
        self._end_unused_launchers()
        self._checkpoint.save()
        self._publish({node_id for node_id, node in nodes.items() if node.is_draining})
        self._stepped.set()
        self._stepped = asyncio.Event()

    def _advance(self, app: App, nodes: dict[str, _plan.Node], now: float) -> None:
        while actions := _plan.plan(app, nodes, now):
            for action in actions:
                self._apply(app, action, now)
        for replica in _plan.overdue(app, now):
            self._kill(replica)
        if (goal := app.goal) is not None:
            for replica in app.replicas.values():
                if replica.code == goal.code:
                    replica.settings = goal.deployments[replica.deployment]
            app.is_settled |= app.candidate is None and _plan.is_complete(app, goal)
        if app.is_deleting and not app.replicas:
            del self._apps[app.name]

    def _apply(self, app: App, action: _plan.Action, now: float) -> None:
        if isinstance(action, _plan.Start):
            version, name = action
            replica = Replica(
                os.urandom(4).hex(), name, version.code, version.launcher, version.deployments[name]
            )
            replica.changed_at = now
            replica.is_on_trial = version is app.candidate and app.is_trying_code
            app.replicas[replica.id] = replica
            self._spawn(self._supervise(app, replica))
        elif isinstance(action, _plan.Promote):
            app.current, app.candidate = app.candidate, None
            for replica in app.replicas.values():
                replica.is_on_trial &= replica.state is STOPPING
        elif isinstance(action, _plan.Abandon):
            app.failed, app.candidate, app.failure = app.candidate, None, (action[0], action[1])
        else:
            replica = action.replica
            if action.trouble:
                self._note_trouble(app, replica, action.trouble)
            if isinstance(action, _plan.Kill) or replica.state is STARTING:
                self._kill(replica)
            elif action.is_eviction:
                app.evicted_at = now
            replica.state, replica.changed_at = STOPPING, now

    def _autoscale(self, now: float) -> None:
        loads: Counter[DeploymentID] = Counter()
        for sender, (heard_at, report) in list(self._reports.items()):
            if now - heard_at > _REPORT_LIFE_S:
                del self._reports[sender]
            else:
                loads.update(report.loads)
        earlier, self._autoscalers = self._autoscalers, {}
        for app in self._apps.values():
            for name, settings in app.goal.deployments.items() if app.goal else ():
                if app.goal and (config := settings.autoscaling_config) is not None:
                    key = DeploymentID(name, app.name)
                    scaler = self._autoscalers[key] = earlier.get(key) or Autoscaler()
                    count = app.wanted(app.goal, name)
                    app.autoscaled[name] = scaler.decide(config, count, loads[key], now)

    def _publish(self, draining_nodes: set[str]) -> None:
        http = self._proxies.options
        table = Table(self._table.number, {}, [], {}, draining_nodes, EMPTY_TABLE.report_s, http)
        table.members.update(dict.fromkeys(self._proxies.wanted))
        intervals = [table.report_s]
        for app in self._apps.values():
            table.rows.update(_views.rows_of(app, self._actors))
            table.members.update(
                {r.id: r.settings for r in app.replicas.values() if r.state is not STOPPING}
            )
            if (served := app.served) and not app.is_deleting:
                intervals += map(_report_interval_s, served.deployments.values())
                if served.route_prefix is not None:
                    table.routes.append(
                        (served.route_prefix, DeploymentID(served.ingress, app.name))
                    )
        table.routes.sort(key=lambda route: -len(route[0]))
        if (table := table._replace(report_s=min(intervals))) != self._table:
            self._table = table._replace(number=(table.number[0], table.number[1] + 1))
            self._published.set()
            self._published = asyncio.Event()
        if (document := json.dumps(asdict(self._status())).encode()) != self._document:
            self._document = document
            documents.publish("serve", "status", document)

    # Replicas.

    async def _supervise(self, app: App, replica: Replica) -> None:
        """Start a replica, or find it again, and wait for its end.

        The open call of `run` also keeps a node's drain waiting until the replica has stopped.
        """
        try:
            if replica.state is STARTING:
                launcher = raylite.get_actor(replica.launcher, NAMESPACE)
                name = _name_of(app, replica)
                actor = await launcher.start_replica.remote(replica.deployment, replica.id, name)
                self._actors[replica.id] = actor
                self._wakeup.set()
            actor = self._actors.get(replica.id)
            reason = "It has died." if actor is None else await actor.run.remote()
        except (RayError, ValueError) as error:
            reason = str(error)
        self._kill(replica)
        self._actors.pop(replica.id, None)
        del app.replicas[replica.id]
        app.freed_at = time.monotonic()
        if replica.state is not STOPPING:
            self._note_trouble(app, replica, reason)
        self._wakeup.set()

    def _note_trouble(self, app: App, replica: Replica, reason: str) -> None:
        key = replica.code, replica.deployment
        is_start = replica.state is STARTING
        count = is_start + (app.troubles[key].failed_starts if key in app.troubles else 0)
        message = f"A replica {'could not start' if is_start else 'was lost'}:\n{reason}"
        if app.candidate is None and (key not in app.troubles or count <= 1):
            where = DeploymentID(replica.deployment, app.name)
            print(f"Serve replaces a replica of {where}. {message}", file=sys.stderr)
        app.troubles[key] = Trouble(message, count, time.monotonic())

    def _kill(self, replica: Replica) -> None:
        if replica.id in self._actors:
            raylite.kill(self._actors[replica.id])

    def _take(self, report: Report) -> None:
        now, earlier = time.monotonic(), self._reports.get(report.sender, (0, None))[1]
        if earlier is not None and earlier.serial > report.serial:
            return
        self._reports[report.sender] = now, report
        facts = dict(report.facts)
        app = self._apps.get(facts.pop("app", None))
        if app is not None and (replica := app.replicas.get(report.sender)):
            if facts.pop("is_ready") and replica.state is STARTING:
                replica.state, replica.changed_at = RUNNING, now
                app.troubles.pop((replica.code, replica.deployment), None)
            if facts.pop("is_delayed"):  # Its time to stop begins once no request waits in it.
                replica.changed_at = now
            vars(replica).update(facts, heard_at=now)
        self._proxies.take(report)
        told = earlier and (earlier.table_number, earlier.facts, earlier.loads.keys())
        if told != (report.table_number, report.facts, report.loads.keys()):
            self._wakeup.set()

    def _end_unused_launchers(self) -> None:
        used: set[str] = set()
        for app in self._apps.values():
            used.update(each.launcher for each in (app.current, app.candidate) if each)
            used.update(r.launcher for r in app.replicas.values() if r.state is not RUNNING)
        for name in self._checkpoint.launchers - used:
            with suppress(ValueError):
                raylite.kill(raylite.get_actor(name, NAMESPACE))
        self._checkpoint.launchers &= used

    # Questions.

    def _find_conflict(self, name: str, version: Version) -> str:
        if self._is_shutting_down:
            return "Serve is shutting down. Deploy the application again when it has."
        for other in self._apps.values():
            prefixes = {each.route_prefix for each in (other.current, other.candidate) if each}
            is_rival = other.name != name and not other.is_deleting
            if is_rival and version.route_prefix in prefixes - {None}:
                return (
                    f"The route_prefix {version.route_prefix!r} belongs to the application "
                    f"{other.name!r}. Give {name!r} another, or None, or delete that one."
                )
        return ""

    def _outcome(self, name: str, launcher: str) -> str | None:
        app = self._apps.get(name)
        if app is None or app.is_deleting:
            return f"The application {name!r} was deleted while it was being deployed."
        if app.failed is not None and app.failed.launcher == launcher:
            return _views.describe_failure(app)
        if app.goal is None or app.goal.launcher != launcher:
            return f"The application {name!r} was deployed again before this version had started."
        for each in app.goal.deployments if app.candidate is None else ():
            if error := _plan.cannot_start(app, app.goal, each):
                return f"Only some replicas of {DeploymentID(each, name)} have started. {error}"
        return "" if app.is_settled else None

    def _status(self) -> ServeStatus:
        applications = {name: _views.status_of(app) for name, app in self._apps.items()}
        return ServeStatus(self._proxies.statuses(), applications, self._proxies.url())

    async def _spread(self) -> None:
        """Wait until the replicas and proxies have the present table, and act on it."""
        number = self._table.number

        def has_spread() -> bool:
            replicas = [r for app in self._apps.values() for r in app.replicas.values()]
            members = {replica.id for replica in replicas} | self._proxies.wanted
            reports = [report for _, report in self._reports.values() if report.sender in members]
            return all(report.table_number >= number for report in reports) and not any(
                replica.awaits_socket and self._proxies.listens_on(replica.node_id)
                for replica in replicas
            )

        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._until(has_spread), _SPREADING_S)

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._stepped.wait()

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        def end(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) is not None:
                # Better a restart from the checkpoint than a controller that does nothing.
                sys.excepthook(type(error), error, error.__traceback__)
                os._exit(1)

        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(end)


def _name_of(app: App, replica: Replica) -> str:
    return f"SERVE_REPLICA::{app.name}#{replica.deployment}#{replica.id}"


def _report_interval_s(settings: Settings) -> float:
    config = settings.autoscaling_config
    return max(config.metrics_interval_s, 0.05) if config else EMPTY_TABLE.report_s
