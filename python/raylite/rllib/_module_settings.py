"""RLlib's newer ways to describe a model and its input, in terms of `model` and other settings."""

from __future__ import annotations

from typing import Any

from raylite._base.signatures import signature
from raylite._base.validators import flag, optional, require, show
from raylite.rllib import _rules as rules
from raylite.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from raylite.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec


def _spec(name: str, value: Any) -> rules.Implied:
    given = value.rl_module_specs if isinstance(value, MultiRLModuleSpec) else value
    for spec in given.values() if isinstance(given, dict) else [given]:
        require(name, spec, (RLModuleSpec,), "an RLModuleSpec or a MultiRLModuleSpec of them")
    if isinstance(given, dict):
        return rules.Implied({"policy_models": {key: s._model() for key, s in given.items()}})
    return rules.Implied({"model": given._model()})


def _connector(name: str, make: Any) -> rules.Implied:
    try:
        made = make(*[None] * len(signature(make).parameters))
    except (AttributeError, TypeError) as error:  # It reads the environment, or it is no function.
        made = error
    settings: dict[str, Any] = {}
    for piece in made if isinstance(made, (list, tuple)) else [made]:
        if not isinstance(piece, (FlattenObservations, MeanStdFilter)):
            raise ValueError(
                f"raylite does not support this {name}, which gave {show(piece)}. It must be a "
                "function that returns FlattenObservations(), MeanStdFilter() or both. For other "
                "changes, use a gymnasium wrapper."
            )
        settings.update(piece.settings)
    return rules.Implied(settings)


DEFAULTS: dict[str, Any] = {"flatten_observations": False, "policy_models": {}}
RULES: dict[str, rules.Rule] = {
    "flatten_observations": flag,
    "policy_models": rules.mapping,
    "rl_module_spec": optional(_spec),
    "env_to_module_connector": optional(_connector),
}
