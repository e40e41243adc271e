"""Decides what to do about one application: wanted and observed state in, actions out.

A new version is a *candidate* until each of its deployments has started one replica. Until then
the current version takes the traffic, so a candidate that fails changes nothing. After that, old
replicas stop as new ones become ready. An old replica stops earlier only if its resources are
all that keeps a new one from starting.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from raylite.serve._state import App, Replica, Settings, Version
from raylite.serve.schema import ReplicaState

STARTING, RUNNING, STOPPING = ReplicaState.STARTING, ReplicaState.RUNNING, ReplicaState.STOPPING

CLEANUP_S = 10.0  # For a lifespan's end and `__del__`, beyond graceful_shutdown_timeout_s.
_SURGE = 0.2  # The share of extra replicas in an update.
_MAX_FAILED_STARTS = 3
_MAX_BACKOFF_S = 30.0
_FREEING_S = 0.5  # How long a node may take to show an ended replica's resources as free.
_PLACING_S = 5.0  # A replica that has no process after this long waits for resources.
_ROOM_S = 300.0  # How long a candidate may stay unplaced after an eviction.


class Node(NamedTuple):
    available: dict[str, float]
    is_draining: bool = False


class Start(NamedTuple):
    version: Version
    deployment: str


class Stop(NamedTuple):
    replica: Replica
    is_eviction: bool = False
    trouble: str = ""


class Kill(NamedTuple):
    replica: Replica
    trouble: str = ""


class Promote(NamedTuple):
    """The candidate becomes the current version."""


class Abandon(NamedTuple):
    deployment: str
    reason: str


Action = Start | Stop | Kill | Promote | Abandon


def plan(app: App, nodes: dict[str, Node], now: float) -> list[Action]:
    """Return the next actions. The caller applies them, and asks again."""
    if ends := list(_check_health(app, now)):
        return ends
    if app.candidate is not None and (verdict := _judge(app, app.candidate, now)) is not None:
        return [verdict]
    stops: list[Action] = [Stop(replica) for replica in _surplus(app, nodes, now)]
    if stops or app.is_deleting or app.goal is None:
        return stops
    return _starts(app, app.goal, nodes, now) or _repairs(app, nodes, now)


def overdue(app: App, now: float) -> list[Replica]:
    """Return the stopping replicas to kill: those with no process, and those out of time."""
    return [
        replica
        for replica in app.replicas.values()
        if replica.state is STOPPING
        and (
            replica.node_id is None
            or now - replica.changed_at > replica.settings.graceful_shutdown_timeout_s + CLEANUP_S
        )
    ]


def cannot_start(app: App, version: Version, name: str) -> str:
    """Return the error of a deployment whose replicas have failed to start too often."""
    trouble = app.troubles.get((version.code, name))
    limit = min(version.deployments[name].max_constructor_retry_count, _MAX_FAILED_STARTS)
    return trouble.message if trouble and trouble.failed_starts >= limit else ""


def is_complete(app: App, version: Version) -> bool:
    """Whether the version has all its replicas, and no other version has any that run."""
    running = [replica for replica in app.replicas.values() if replica.state is RUNNING]
    counts = Counter(replica.deployment for replica in running)
    return all(replica.code == version.code for replica in running) and all(
        counts[name] == app.wanted(version, name) for name in version.deployments
    )


def _check_health(app: App, now: float) -> Iterator[Action]:
    for replica in app.replicas.values():
        # A replica reports once a second, so a shorter silence means nothing.
        timeout_s = max(replica.settings.health_check_timeout_s, 3.0)
        if replica.state is RUNNING and now - replica.heard_at > timeout_s:
            yield Kill(replica, f"It was silent for {timeout_s:g} s (health_check_timeout_s).")
        elif replica.state is RUNNING and replica.problem:
            yield Stop(replica, trouble=replica.problem)


def _needed(app: App, version: Version, name: str) -> int:
    """Code that is to replace other code must start once, even if it then scales to zero."""
    must_start = version is app.candidate and app.is_trying_code and app.current is not None
    return max(app.wanted(version, name), must_start)


def _judge(app: App, candidate: Version, now: float) -> Action | None:
    is_proven = True
    for name, settings in candidate.deployments.items():
        if error := cannot_start(app, candidate, name):
            return Abandon(name, error)
        own = [r for r in app.of(name, STARTING, RUNNING) if r.code == candidate.code]
        for replica in own:
            if replica.rejected_config and replica.rejected_config[0] == settings.user_config:
                return Abandon(name, replica.rejected_config[1])
            if replica.node_id is None and now - (app.evicted_at or now) > _ROOM_S:
                return Abandon(name, f"No node took its replica in {_ROOM_S:g} s.")
        configs = {replica.user_config for replica in own if replica.state is RUNNING}
        if configs != {settings.user_config} and (configs or _needed(app, candidate, name)):
            is_proven = False
    return Promote() if is_proven else None


def _is_leaving(replica: Replica, nodes: dict[str, Node]) -> bool:
    return replica.node_id in nodes and nodes[replica.node_id].is_draining


def _surplus(app: App, nodes: dict[str, Node], now: float) -> Iterator[Replica]:
    goal = None if app.is_deleting else app.goal
    for name in dict.fromkeys(replica.deployment for replica in app.replicas.values()):
        live = app.of(name, STARTING, RUNNING)
        wanted = _needed(app, goal, name) if goal and name in goal.deployments else 0
        fresh = [r for r in live if goal and r.code == goal.code and not _is_leaving(r, nodes)]
        fresh.sort(key=lambda replica: (replica.state is STARTING, replica.changed_at))
        yield from fresh[wanted:]
        missing = wanted - sum(replica.state is RUNNING for replica in fresh)
        others = [replica for replica in live if all(replica is not each for each in fresh)]
        # A drain does not wait for a replacement that no node takes, if other replicas run.
        is_stuck = missing < wanted and any(
            replica.node_id is None and now - replica.changed_at > _PLACING_S for replica in fresh
        )
        for replica in sorted(others, key=lambda replica: _is_leaving(replica, nodes)):
            if replica.is_on_trial:
                yield replica  # Its version has failed, or was replaced before it had started.
            elif goal and app.is_trying_code:
                if replica.node_id is None and replica.changed_at < app.proposed_at:
                    yield replica  # It would take the room that is made for the candidate.
            elif replica.state is STARTING:
                yield replica
            elif missing > 0 and not (is_stuck and _is_leaving(replica, nodes)):
                missing -= 1
            elif not _is_still_called(app, replica, live):
                yield replica


def _is_still_called(app: App, replica: Replica, live: list[Replica]) -> bool:
    """An old version's last replica of a deployment stays for as long as its callers do."""
    if not app.is_deleting and app.goal and replica.code == app.goal.code:
        return False
    first = next(r for r in live if r.code == replica.code and r.state is RUNNING)
    return replica is first and any(
        other.code == replica.code and replica.deployment in other.settings.children
        for other in app.replicas.values()
    )


def _starts(app: App, goal: Version, nodes: dict[str, Node], now: float) -> list[Action]:
    lacking = {
        name: n for name in goal.deployments if (n := _shortfall(app, goal, name, nodes, now))
    }
    old = [replica for replica in app.replicas.values() if replica.code != goal.code]
    if not (old and lacking):
        return [Start(goal, name) for name, count in lacking.items() for _ in range(count)]
    # In an update, replicas are placed one by one, so that it is known what is free for the next.
    if any(r.node_id is None and now - r.changed_at < _PLACING_S for r in app.replicas.values()):
        return []
    counts = Counter(r.deployment for r in app.replicas.values() if r.code == goal.code)
    name = min(lacking, key=counts.__getitem__)
    settings = goal.deployments[name]
    if any(_fits(settings, node.available) for node in _usable(app, name, settings, nodes)):
        return [Start(goal, name)]
    if any(replica.state is STOPPING for replica in old) or now - app.freed_at < _FREEING_S:
        return []
    victim = _choose_victim(app, name, settings, old, nodes)
    return [Start(goal, name) if victim is None else Stop(victim, is_eviction=True)]


def _repairs(app: App, nodes: dict[str, Node], now: float) -> list[Action]:
    """While a candidate starts, the current version gets its lost replicas back, room allowing."""
    if app.current is None or not app.is_trying_code or app.evicted_at is not None:
        return []
    return [
        Start(app.current, name)
        for name, settings in app.current.deployments.items()
        if _shortfall(app, app.current, name, nodes, now)
        and any(_fits(settings, node.available) for node in nodes.values())
    ]


def _shortfall(app: App, version: Version, name: str, nodes: dict[str, Node], now: float) -> int:
    """Return how many replicas may start now."""
    trouble = app.troubles.get((version.code, name))
    if trouble and trouble.failed_starts >= _MAX_FAILED_STARTS:
        doublings = min(trouble.failed_starts - _MAX_FAILED_STARTS, 10)
        if now - trouble.at < min(2**doublings, _MAX_BACKOFF_S):
            return 0
    live = [r for r in app.of(name, STARTING, RUNNING) if not _is_leaving(r, nodes)]
    own = sum(replica.code == version.code for replica in live)
    wanted = _needed(app, version, name)
    others = min(len(live) - own, wanted)
    return max(min(wanted, wanted + math.ceil(_SURGE * wanted) - others) - own, 0)


def _fits(settings: Settings, available: dict[str, float]) -> bool:
    return all(available.get(key, 0) + 1e-6 >= need for key, need in settings.resources.items())


def _usable(app: App, name: str, settings: Settings, nodes: dict[str, Node]) -> list[Node]:
    """A deployment that selects its nodes is taken to select those that it runs on."""
    used = {replica.node_id for replica in app.of(name, RUNNING, STOPPING)}
    return [
        node
        for node_id, node in nodes.items()
        if not node.is_draining and (not settings.selects_nodes or not used or node_id in used)
    ]


def _choose_victim(
    app: App, name: str, settings: Settings, old: list[Replica], nodes: dict[str, Node]
) -> Replica | None:
    """Return an old replica on a node where the new one would fit if all such were stopped."""
    victims = []
    for node in _usable(app, name, settings, nodes):
        here = [replica for replica in old if nodes.get(replica.node_id or "") is node]
        freed = Counter(node.available)
        for replica in here:
            freed.update(replica.settings.resources)
        if _fits(settings, dict(freed)):
            lacking = {
                k for k, need in settings.resources.items() if node.available.get(k, 0) < need
            }
            victims += [replica for replica in here if lacking & replica.settings.resources.keys()]

    def harm(replica: Replica) -> tuple[bool, bool]:
        return len(app.of(replica.deployment, RUNNING)) == 1, replica.deployment != name

    return min(victims, key=harm, default=None)
