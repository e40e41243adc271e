"""What others see of the controller's state: the routing table's rows, and the status."""

from __future__ import annotations

from collections import Counter
from typing import Any

from raylite.serve._plan import RUNNING, STARTING, STOPPING, cannot_start
from raylite.serve._state import App, Row, Target
from raylite.serve.context import DeploymentID
from raylite.serve.schema import (
    ApplicationStatus,
    ApplicationStatusOverview,
    DeploymentStatus,
    DeploymentStatusOverview,
)

UNPLACED = "Replicas that wait for a node"


def rows_of(app: App, actors: dict[str, Any]) -> dict[DeploymentID, Row]:
    versions = [] if app.is_deleting else [each for each in (app.current, app.candidate) if each]
    names = {name for version in versions for name in version.deployments}
    names.update(r.deployment for r in app.replicas.values() if r.state is RUNNING)
    rows = {}
    for name in names:
        running = [replica for replica in app.of(name, RUNNING) if replica.id in actors]
        is_all_on_trial = all(replica.is_on_trial for replica in running)
        targets = [
            Target(
                replica.id,
                actors[replica.id],
                replica.node_id,
                replica.code,
                replica.settings.max_ongoing_requests,
                replica.models,
                is_all_on_trial or not replica.is_on_trial,
            )
            for replica in running
        ]
        owners = [version for version in versions if name in version.deployments]
        settings = owners[-1].deployments[name] if owners else running[0].settings
        # An old version's handles call the new replicas once their own have gone.
        codes = {replica.code for replica in running} | {each.code for each in owners[-1:]}
        error = "" if running else cannot_start(app, owners[-1], name)
        rows[DeploymentID(name, app.name)] = Row(
            targets, codes, settings.max_queued_requests, error
        )
    return rows


def status_of(app: App) -> ApplicationStatusOverview:
    version = app.candidate or app.failed or app.current
    assert version is not None
    names = [*version.deployments, *(replica.deployment for replica in app.replicas.values())]
    deployments = {name: _deployment_status(app, name) for name in names}
    unhealthy = [n for n, each in deployments.items() if each.status is DeploymentStatus.UNHEALTHY]
    status, message = ApplicationStatus.RUNNING, ""
    if app.is_deleting:
        status = ApplicationStatus.DELETING
    elif app.failed is not None:
        status, message = ApplicationStatus.DEPLOY_FAILED, describe_failure(app)
    elif unhealthy:
        status = ApplicationStatus.UNHEALTHY
        message = f"These deployments are unhealthy: {', '.join(unhealthy)}."
    elif not app.is_settled:
        status = ApplicationStatus.DEPLOYING
    route_prefix = app.served.route_prefix if app.served else None
    return ApplicationStatusOverview(
        status, message, version.deployed_at, deployments, route_prefix
    )


def describe_failure(app: App) -> str:
    name, reason = app.failure
    kept = " Its earlier version goes on serving." if app.current else ""
    return f"The application {app.name!r} failed to deploy, because of {name!r}.{kept} {reason}"


def _deployment_status(app: App, name: str) -> DeploymentStatusOverview:
    replicas = app.of(name, STARTING, RUNNING, STOPPING)
    states = dict(Counter(replica.state for replica in replicas))
    if app.failed is not None and name == app.failure[0]:
        return DeploymentStatusOverview(DeploymentStatus.DEPLOY_FAILED, states, app.failure[1])
    goal = app.goal
    if app.is_deleting or goal is None or name not in goal.deployments:
        return DeploymentStatusOverview(DeploymentStatus.UPDATING, states, "It is being removed.")
    trouble = app.troubles.get((goal.code, name))
    message = trouble.message if trouble else ""
    if unplaced := [r for r in replicas if r.state is STARTING and r.node_id is None]:
        message = message or (
            f"{UNPLACED} with {unplaced[0].settings.resources} free, or for "
            f"their runtime_env: {len(unplaced)}."
        )
    missing = app.wanted(goal, name) - states.get(RUNNING, 0)
    if trouble and app.candidate is None and missing > 0:
        status = DeploymentStatus.UNHEALTHY
    elif not app.is_settled and app.failed is None:
        status = DeploymentStatus.UPDATING
    elif missing:
        status = DeploymentStatus.UPSCALING if missing > 0 else DeploymentStatus.DOWNSCALING
    else:
        status, message = DeploymentStatus.HEALTHY, ""
    return DeploymentStatusOverview(status, states, message)
