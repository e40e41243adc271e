"""Which policies a run has, with what settings and spaces, and which agents they play."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from raylite._base.signatures import signature
from raylite._base.validators import show
from raylite.rllib import models
from raylite.rllib._policy import DEFAULT_POLICY, Policies, Policy
from raylite.rllib._settings import Settings
from raylite.rllib._spaces import Spaces, describe
from raylite.rllib.policy import PolicySpec, RandomPolicy

# The settings that each policy may have a value of its own for.
_OWN_SETTINGS = """model gamma lr grad_clip observation_filter lambda_ use_gae entropy_coeff
    vf_loss_coeff vf_clip_param clip_param kl_coeff kl_target use_kl_loss num_epochs minibatch_size
    """.split()  # noqa: SIM905
_PROBES = 32  # Episodes that are made up to see which agents a policy may be given.


def specs(config: Settings) -> dict[str, PolicySpec]:
    given = config.policies or [DEFAULT_POLICY]
    values = given if isinstance(given, dict) else dict.fromkeys(given)
    found = {key: PolicySpec(*(value or ())) for key, value in values.items()}
    for key, model in config.policy_models.items():
        if key not in found:
            raise ValueError(f"A module's spec is for {key!r}, but the policies are {list(found)}.")
        own = found[key].config or {}
        merged = {**model, **own.get("model", {})}
        found[key] = found[key]._replace(config={**own, "model": merged})
    return found


def resolved(config: Any) -> Any:
    """Check the policies, and replace models' names, which mean nothing in another process."""

    def model_of(own: Any) -> dict[str, Any]:
        return {**own.model, "custom_model": models._resolve(own.model["custom_model"])}

    policies = {}
    for key, spec in specs(config).items():
        if spec.policy_class not in (None, RandomPolicy):
            raise ValueError(
                f"The policy {key!r} has the class {show(spec.policy_class)}, and raylite supports "
                "only None, for the algorithm's own, and raylite.rllib.policy.RandomPolicy. Put a "
                "scripted player into the environment."
            )
        own = config.copy().update_from_dict(spec.config or {})
        named = {*map(own._respelt, spec.config or {})}
        # A setting may stand for others, as `replay_buffer_config` does.
        differing = [n for n, v in own.items() if v is not config[n] and v != config[n]]
        changes = {
            name: own[name]
            for name in _OWN_SETTINGS
            if name in {*named, *differing} and name in own
        }
        for name in differing:
            if name not in _OWN_SETTINGS:
                raise ValueError(
                    f"{name} cannot differ for the policy {key!r}. Set it for the algorithm. A "
                    f"policy may have its own {', '.join(n for n in _OWN_SETTINGS if n in own)}."
                )
        changes.update({"model": model_of(own)} if "model" in changes else {})
        policies[key] = spec._replace(config=changes or None)
    if len(policies) > 1 and config.policy_mapping_fn is None:
        raise ValueError(
            f"There are several policies, {list(policies)}, so give a policy_mapping_fn, such as "
            "lambda agent_id, episode, **kwargs: agent_id."
        )
    trained = config.policies_to_train
    if not callable(trained) and (unknown := sorted({*(trained or ())} - policies.keys())):
        raise ValueError(f"policies_to_train has {unknown}, but the policies are {list(policies)}.")
    changes = {"policies": policies} if any(map(any, map(_given, specs(config).values()))) else {}
    return config.copy().training(model=model_of(config), **changes)


def _given(spec: PolicySpec) -> list[bool]:
    return [part is not None for part in spec]


def trained(config: Settings) -> list[str]:
    chosen = config.policies_to_train
    keys = [key for key, spec in specs(config).items() if spec.policy_class is None]
    if callable(chosen):
        return [key for key in keys if _call(chosen, [(key, None), (key,)])]
    return [key for key in keys if chosen is None or key in chosen]


def new_policies(
    kind: type[Policy],
    spaces: dict[str, Spaces],
    config: Any,
    rng: np.random.Generator,
    on_gpu: bool,
) -> Policies:
    policies = Policies()
    for key, spec in specs(config).items():
        own = config.copy().update_from_dict(spec.config) if spec.config else config
        policies[key] = (spec.policy_class or kind)(spaces[key], own, rng, on_gpu)
    return policies


def mapping(config: Settings, runner: Any) -> Callable[[Any, Any], str]:
    """Return the function from an agent and its episode to its policy's id."""
    keys, function = list(specs(config)), config.policy_mapping_fn
    if function is None:
        return lambda agent, episode: keys[0]
    if isinstance(function, dict):  # As experiment files give it.
        options = {name: value for name, value in function.items() if name != "type"}
        function = pkgutil.resolve_name(function["type"])
        function = function(**options) if isinstance(function, type) else function
    # RLlib has had three signatures.
    count = len(_call(function, [(0, 0), (0, 0, 0), (0,)], is_trial=True))

    def policy_of(agent: Any, episode: Any) -> str:
        key = function(*(agent, episode, runner)[:count])
        if key not in keys:
            raise ValueError(
                f"policy_mapping_fn gave {key!r} for the agent {agent!r}, but the policies are "
                f"{keys}. Add it to multi_agent(policies=...)."
            )
        return str(key)

    return policy_of


def _call(function: Any, choices: list[tuple[Any, ...]], is_trial: bool = False) -> Any:
    """Call it with the first of these arguments that it takes. A trial returns them instead."""
    for arguments in choices:
        try:
            signature(function).bind(*arguments)
        except TypeError:
            continue
        return arguments if is_trial else function(*arguments)
    raise TypeError(f"{show(function)} must take {len(choices[0])} positional arguments.")


def is_multi_agent(env: Any) -> bool:
    from raylite.rllib.env.multi_agent_env import MultiAgentEnv

    if isinstance(getattr(env, "unwrapped", env), MultiAgentEnv):
        return True
    if hasattr(env, "possible_agents") and callable(getattr(env, "action_space", None)):
        wrapper = "PettingZooEnv" if hasattr(env, "agent_iter") else "ParallelPettingZooEnv"
        raise TypeError(f"{env} is PettingZoo's. Wrap it in raylite.rllib.env.{wrapper}.")
    return False


def find_spaces(env: Any, is_atari: bool, config: Settings, runner: Any) -> dict[str, Spaces]:
    """A policy has the spaces of its spec, or else of the agents that are mapped to it."""
    policies = specs(config)
    if is_multi_agent(env):
        inner = env.unwrapped
        agents = inner.possible_agents or inner.observation_spaces or inner.get_agent_ids()
        pairs = {
            agent: (inner.get_observation_space(agent), inner.get_action_space(agent))
            for agent in agents or env.reset()[0]
        }
    elif len(policies) == 1:
        pairs = {
            None: (getattr(env, "observation_space", None), getattr(env, "action_space", None))
        }
    else:
        raise ValueError(f"There are several policies, but {env} is not a MultiAgentEnv.")
    found = {}
    for key, spec in policies.items():
        choices = {}
        for agent, pair in pairs.items():
            given = zip(spec[1:3], pair, strict=True)
            seen, taken = (own if own is not None else theirs for own, theirs in given)
            choices[agent] = describe(seen, taken, is_atari, config, env)
        if not _are_alike(choices):
            policy_of = mapping(config, runner)
            episodes = [SimpleNamespace(id_=f"{n:032x}", episode_id=n) for n in range(_PROBES)]
            choices = {
                a: s for a, s in choices.items() if key in (policy_of(a, e) for e in episodes)
            }
        if not _are_alike(choices):
            raise ValueError(
                f"The agents differ in their spaces, and the policy {key!r} plays {list(choices)}. "
                "Give each kind of agent its own policy, or name the spaces in a PolicySpec."
            )
        found[key] = next(iter(choices.values()))
    return found


def _are_alike(choices: dict[Any, Spaces]) -> bool:
    return len({repr(spaces) for spaces in choices.values()}) == 1
