"""The settings that all algorithms have: of environments, runners, models and evaluation.

Each algorithm's config adds tables of the same kinds. A name with a rule and no default is checked
and dropped, unless the rule returns `Implied` settings. These tables take precedence over those of
_other_settings.py.
"""

from __future__ import annotations

from typing import Any

from raylite._base.validators import flag, optional, quantity
from raylite.rllib import _rules as rules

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
    "num_gpus": rules.between(0, 1),
    "seed": optional(rules.count(0)),
    "gamma": rules.between(0, 1),
    "lr": rules.schedule(rules.between(0)),
    "grad_clip": optional(rules.above_zero),
    "min_sample_timesteps_per_iteration": rules.count(0),
    "min_time_s_per_iteration": optional(rules.between(0)),
    "metrics_num_episodes_for_smoothing": rules.count(1),
    "evaluation_interval": optional(rules.count(0)),
    "evaluation_duration": rules.count(1),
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
    "conv_filters": None,
    "dim": 84,
    "custom_model": None,
    "custom_model_config": {},
}
MODEL_RULES: dict[str, rules.Rule] = {
    "fcnet_hiddens": rules.sizes,
    "fcnet_activation": rules.one_of("tanh", "relu"),
    "vf_share_layers": optional(flag),
    "conv_filters": optional(rules.filters),
    "dim": rules.count(8),
    "custom_model": optional(rules.name_or_maker),
    "custom_model_config": rules.mapping,
}
MODEL_SPELLINGS: dict[str, str] = {}
