"""The actor that keeps one version of an application, and starts its replicas.

The program that deploys the version creates it. So replicas belong to that program's job, and
have its import path, its runtime_env and its terminal, whichever program started the controller.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import raylite
from raylite._base.used_modules import HINT
from raylite.serve._pickling import Payload
from raylite.serve._replica import ServeReplica
from raylite.serve._state import DETACHED, UNLIMITED
from raylite.serve.context import DeploymentID


class Recipe(NamedTuple):
    payload: Payload
    actor_options: dict[str, Any]
    imports: list[str]  # Large libraries that its replicas can inherit from a fork server.


class ServeLauncher:
    def __init__(self, app_name: str, code: str, recipes: dict[str, Recipe]) -> None:
        self._app_name, self._code, self._recipes = app_name, code, recipes
        self._classes: dict[str, Any] = {}

    def payload(self, deployment: str) -> Payload:
        return self._recipes[deployment].payload

    def start_replica(self, deployment: str, replica_id: str, actor_name: str) -> Any:
        recipe = self._recipes[deployment]
        if deployment not in self._classes:
            title = f"ServeReplica:{self._app_name}:{deployment}"
            self._classes[deployment] = raylite.remote(
                max_concurrency=UNLIMITED,
                scheduling_strategy="SPREAD",
                **DETACHED,
                **recipe.actor_options,
            )(type(title, (ServeReplica,), {HINT: recipe.imports}))
        key = DeploymentID(deployment, self._app_name)
        launcher = raylite.get_runtime_context().get_actor_name()
        replica_class = self._classes[deployment].options(name=actor_name, get_if_exists=True)
        return replica_class.remote(replica_id, key, launcher, self._code)
