"""Turns a bound application into what the controller and a launcher are given."""

from __future__ import annotations

import inspect
import os
from dataclasses import replace
from typing import Any, NamedTuple

from raylite._base.used_modules import used_modules
from raylite._base.validators import show, suggest
from raylite.serve import _pickling
from raylite.serve._launcher import Recipe
from raylite.serve._state import Settings
from raylite.serve.deployment import Application, Deployment


class Built(NamedTuple):
    code: str
    ingress: str
    settings: dict[str, Settings]
    recipes: dict[str, Recipe]


def build(
    root: Any, overrides: dict[str, dict[str, Any]] | None = None, logging_config: Any = None
) -> Built:
    """`overrides` has options by the deployment's name. `logging_config` is their default."""
    if not isinstance(root, Application):
        hint = f" Call {root.name}.bind()." if isinstance(root, Deployment) else ""
        raise TypeError(f"Serve runs what a deployment's bind() returns, not {show(root)}.{hint}")
    names: dict[Application, str] = {}
    order, children = [root], list[str]()

    def name_of(application: Application) -> str:
        if application not in names:
            name, count = application._deployment.name, 0
            while name in names.values():
                name = f"{application._deployment.name}_{(count := count + 1)}"
            names[application] = name
            order.extend([application] * (application is not root))
        children.append(names[application])
        return names[application]

    built = Built(os.urandom(8).hex(), name_of(root), {}, {})
    for application in order:  # Pickling finds the others, wherever they are in the arguments.
        children.clear()
        name, deployment = names[application], application._deployment
        payload = _pickling.dump(application, name_of)
        options = dict((overrides or {}).get(name, {}))
        if logging_config is not None and deployment._options.get("logging_config") is None:
            options.setdefault("logging_config", logging_config)
        deployment = deployment.options(**options) if options else deployment
        definition = deployment.func_or_class
        _check(name, deployment)
        built.settings[name] = replace(
            deployment._settings, children=tuple(dict.fromkeys(children))
        )
        built.recipes[name] = Recipe(
            payload, deployment.ray_actor_options, used_modules(definition)
        )
    for name in (overrides or {}).keys() - built.settings.keys():
        raise ValueError(
            f"The application has no deployment {name!r}. {suggest(name, built.settings)}"
        )
    return built


def _check(name: str, deployment: Deployment) -> None:
    definition = deployment.func_or_class
    can_reconfigure = inspect.isclass(definition) and hasattr(definition, "reconfigure")
    if deployment.user_config is not None and not can_reconfigure:
        raise ValueError(
            f"{name!r} has a user_config, but no method reconfigure(self, config). Add one."
        )
