"""The settings that all algorithms have: of environments, runners, models and evaluation.

Each algorithm's config adds tables of the same kinds. A name with a rule and no default is checked
and dropped, unless the rule returns `Implied` settings. These tables take precedence over those of
_other_settings.py.
"""

from __future__ import annotations

from typing import Any

from raylite._base.validators import (
    flag,
    ignored,
    optional,
    quantity,
    refused,
    require,
    show,
    warn_ignored,
)
from raylite.rllib import _rules as rules


def _policies(name: str, value: Any) -> rules.Converted:
    require(
        name, value, (dict, list, tuple, set, frozenset), "a set of ids, or a dict of PolicySpecs"
    )
    for key in value:
        if not isinstance(key, str) or not key or "/" in key:
            raise ValueError(f"An id in {name} must be a text without '/', not {show(key)}.")
        spec = value[key] if isinstance(value, dict) else None
        if spec is not None and not (isinstance(spec, (tuple, list)) and len(spec) == 4):
            raise TypeError(f"{name}[{key!r}] must be a PolicySpec or None, not {show(spec)}.")
    return rules.Converted(value if isinstance(value, dict) else sorted(value))


def _policies_to_train(name: str, value: Any) -> rules.Converted | None:
    if callable(value):
        return None
    require(name, value, (list, tuple, set, frozenset), "a list of ids, or a function of an id")
    return rules.Converted(sorted(value))


def _mapping_function(name: str, value: Any) -> None:
    if not (callable(value) or (isinstance(value, dict) and isinstance(value.get("type"), str))):
        raise TypeError(f"{name} must be a function of (agent_id, episode), not {show(value)}.")


def _group(name: str, value: Any) -> rules.Implied:
    rules.mapping(name, value)
    return rules.Implied(value)


def _overrides(name: str, value: Any) -> None:
    if value is not None:
        require(name, value, (dict,), "a dict of the settings that differ in evaluation")


def _gpus(name: str, value: Any) -> rules.Converted:
    rules.between(0)(name, value)
    if value > 1:
        warn_ignored(f"{name} above 1", "the learner uses one GPU, for the same batches")
    return rules.Converted(min(value, 1))


def _activation(name: str, value: Any) -> rules.Converted:
    rules.one_of("tanh", "relu", "elu", "linear", None)(name, value)
    return rules.Converted(value or "linear")


def _duration(name: str, value: Any) -> object:
    if value == "auto":
        raise ValueError(
            f"raylite does not support {name}='auto', since it evaluates between iterations. Give "
            "a number of episodes."
        )
    return rules.count(1)(name, value)


DEFAULTS: dict[str, Any] = {
    "env": None,
    "env_config": {},
    "horizon": None,
    "clip_rewards": None,
    "observation_filter": "auto",
    "num_env_runners": 0,
    "num_envs_per_env_runner": "auto",
    "num_cpus_per_env_runner": 1,
    "custom_resources_per_env_runner": {},
    "rollout_fragment_length": "auto",
    "num_gpus": 0,
    "seed": None,
    "gamma": 0.99,
    "lr": 1e-3,
    "grad_clip": None,
    "min_sample_timesteps_per_iteration": 2000,
    "min_time_s_per_iteration": None,
    "metrics_num_episodes_for_smoothing": 100,
    "evaluation_interval": None,
    "evaluation_duration": 10,
    "evaluation_config": None,
    "evaluation_sample_timeout_s": 120.0,
    "in_evaluation": False,
    "explore": True,
    "batch_mode": "truncate_episodes",
    "soft_horizon": False,
    "normalize_actions": True,
    "clip_actions": False,
    "restart_failed_sub_environments": False,
    "policies": None,
    "policy_mapping_fn": None,
    "policies_to_train": None,
}
RULES: dict[str, rules.Rule] = {
    "env": optional(rules.name_or_maker),
    "env_config": rules.mapping,
    "horizon": optional(rules.count(1)),
    "clip_rewards": rules.unless((None, True, False), rules.above_zero),
    "observation_filter": rules.one_of("auto", "MeanStdFilter", "NoFilter"),
    "num_env_runners": rules.count(0),
    "num_envs_per_env_runner": rules.unless(("auto",), rules.count(1)),
    "num_cpus_per_env_runner": quantity,
    "custom_resources_per_env_runner": rules.resources,
    "rollout_fragment_length": rules.unless(("auto",), rules.count(1)),
    "num_gpus": _gpus,
    "seed": optional(rules.count(0)),
    "gamma": rules.between(0, 1),
    "lr": rules.schedule(rules.between(0)),
    "grad_clip": optional(rules.above_zero),
    "min_sample_timesteps_per_iteration": rules.count(0),
    "min_time_s_per_iteration": optional(rules.between(0)),
    "metrics_num_episodes_for_smoothing": rules.count(1),
    "evaluation_interval": optional(rules.count(0)),
    "evaluation_duration": _duration,
    "evaluation_config": _overrides,
    "evaluation_sample_timeout_s": optional(rules.above_zero),
    "in_evaluation": flag,
    "explore": flag,
    "vf_share_layers": lambda name, value: rules.Implied({"model": {name: value}}),
    "batch_mode": rules.one_of("truncate_episodes", "complete_episodes"),
    "soft_horizon": flag,
    "normalize_actions": flag,
    "clip_actions": flag,
    "restart_failed_sub_environments": flag,
    "grad_clip_by": refused("grad_clip bounds the norm of the whole gradient.", "global_norm"),
    "policies": lambda name, value: value is None or _policies(name, value),
    "policy_mapping_fn": optional(_mapping_function),
    "policies_to_train": lambda name, value: value is None or _policies_to_train(name, value),
    "multiagent": optional(_group),
    "count_steps_by": refused("Steps are those of the environment.", "env_steps"),
    "policy_map_capacity": ignored("it keeps all policies in memory"),
}
# Other names for a setting.
SPELLINGS = {
    "num_workers": "num_env_runners",
    "num_rollout_workers": "num_env_runners",
    "num_envs_per_worker": "num_envs_per_env_runner",
    "num_cpus_per_worker": "num_cpus_per_env_runner",
    "num_gpus_per_worker": "num_gpus_per_env_runner",
    "custom_resources_per_worker": "custom_resources_per_env_runner",
    "num_gpus_per_learner": "num_gpus",
    "sample_batch_size": "rollout_fragment_length",
    "timesteps_per_iteration": "min_sample_timesteps_per_iteration",
    "min_iter_time_s": "min_time_s_per_iteration",
    "evaluation_num_episodes": "evaluation_duration",
    "train_batch_size_per_learner": "train_batch_size",
    "sgd_minibatch_size": "minibatch_size",
    "num_sgd_iter": "num_epochs",
    "lambda": "lambda_",
    "lr_schedule": "lr",
    "entropy_coeff_schedule": "entropy_coeff",
    "model_config": "model",
}

MODEL_DEFAULTS: dict[str, Any] = {
    "fcnet_hiddens": [64, 64],
    "fcnet_activation": "tanh",
    "vf_share_layers": None,
    "post_fcnet_hiddens": None,
    "post_fcnet_activation": "relu",
    "conv_filters": None,
    "conv_activation": "relu",
    "dim": 84,
    "framestack": True,
    "custom_model": None,
    "custom_model_config": {},
}
MODEL_RULES: dict[str, rules.Rule] = {
    "fcnet_hiddens": rules.sizes,
    "fcnet_activation": _activation,
    "post_fcnet_hiddens": optional(rules.sizes),
    "post_fcnet_activation": _activation,
    "conv_activation": _activation,
    "grayscale": refused("Atari frames are always grey. Convert others with a wrapper.", True),
    "zero_mean": refused("Bytes are scaled to between 0 and 1.", False),
    "vf_share_layers": optional(flag),
    "conv_filters": optional(rules.filters),
    "dim": rules.count(8),
    "framestack": flag,
    "custom_model": optional(rules.name_or_maker),
    "custom_model_config": rules.mapping,
}
MODEL_SPELLINGS = {
    "head_fcnet_hiddens": "post_fcnet_hiddens",
    "head_fcnet_activation": "post_fcnet_activation",
}
