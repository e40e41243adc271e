"""Every setting's rule, and its other spellings. The defaults are with each algorithm."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from raylite._base.validators import flag, ignored, optional, quantity, refused, require, show

Rule = Callable[[str, Any], object]


class Settings(Protocol):
    """An `AlgorithmConfig` as policies and env runners see it: an attribute for each of `RULES`."""

    def __getattr__(self, name: str) -> Any: ...


def _count(least: int) -> Rule:
    def rule(name: str, value: Any) -> None:
        require(name, value, (Integral,), "a whole number")
        if value < least:
            raise ValueError(f"{name} must be {least} or more, not {value}.")

    return rule


def _between(low: float, high: float = math.inf) -> Rule:
    def rule(name: str, value: Any) -> None:
        require(name, value, (Real,), "a number")
        if not (low <= value <= high and math.isfinite(value)):
            span = f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
            raise ValueError(f"{name} must be {span}, not {value}.")

    return rule


def _above_zero(name: str, value: Any) -> None:
    require(name, value, (Real,), "a number")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be above 0, not {value}.")


def _one_of(*choices: Any) -> Rule:
    def rule(name: str, value: Any) -> None:
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {show(value)}.")

    return rule


def _unless(choices: tuple[Any, ...], rule: Rule) -> Rule:
    return lambda name, value: value in choices or rule(name, value)


def _schedule(rule: Rule) -> Rule:
    def check(name: str, value: Any) -> None:
        if not isinstance(value, (list, tuple)):
            rule(name, value)
            return
        if not value or not all(isinstance(p, (list, tuple)) and len(p) == 2 for p in value):
            raise ValueError(
                f"{name} must be a number or [[step, value], ...], not {show(value)}. To try "
                "several values, use grid_search."
            )
        for step, level in value:
            _between(0)(f"A step in {name}", step)
            rule(f"A value in {name}", level)
        if sorted(value, key=lambda point: point[0]) != list(value):
            raise ValueError(f"The steps in {name} must rise, unlike those in {show(value)}.")

    return check


def value_at(schedule: Any, steps: int) -> float:
    if isinstance(schedule, (list, tuple)):
        return float(np.interp(steps, *zip(*schedule, strict=True)))  # type: ignore[call-overload]
    return float(schedule)


def _dict(name: str, value: Any) -> None:
    require(name, value, (dict,), "a dict")


def _name_or_maker(name: str, value: Any) -> None:
    if not (isinstance(value, str) or callable(value)):
        raise TypeError(
            f"{name} must be a name, a class or a function, not {show(value)}. Each worker makes "
            "its own."
        )


def _resources(name: str, value: Any) -> None:
    _dict(name, value)
    for resource, amount in value.items():
        quantity(f"{name}[{resource!r}]", amount)


def _sizes(name: str, value: Any) -> None:
    require(name, value, (list, tuple), "a list such as [64, 64]")
    for size in value:
        _count(1)(f"A size in {name}", size)


def _filters(name: str, value: Any) -> None:
    expected = "a list of [channels, kernel, stride]"
    require(name, value, (list, tuple), expected)
    if not all(isinstance(each, (list, tuple)) and len(each) == 3 for each in value):
        raise ValueError(f"{name} must be {expected}, not {show(value)}.")


RULES: dict[str, Rule] = {
    "env": optional(_name_or_maker),
    "env_config": _dict,
    "horizon": optional(_count(1)),
    "clip_rewards": _unless((None, True, False), _above_zero),
    "observation_filter": _one_of("auto", "MeanStdFilter", "NoFilter"),
    "num_env_runners": _count(0),
    "num_envs_per_env_runner": _unless(("auto",), _count(1)),
    "num_cpus_per_env_runner": quantity,
    "custom_resources_per_env_runner": _resources,
    "rollout_fragment_length": _unless(("auto",), _count(1)),
    "num_gpus": _between(0, 1),
    "seed": optional(_count(0)),
    "gamma": _between(0, 1),
    "lr": _schedule(_between(0)),
    "grad_clip": optional(_above_zero),
    "model": _dict,
    "min_sample_timesteps_per_iteration": _count(0),
    "min_time_s_per_iteration": optional(_between(0)),
    "metrics_num_episodes_for_smoothing": _count(1),
    "evaluation_interval": optional(_count(0)),
    "evaluation_duration": _count(1),
    "train_batch_size": _count(1),
    "minibatch_size": optional(_count(1)),
    "num_epochs": _count(1),
    "lambda_": _between(0, 1),
    "clip_param": _schedule(_between(0)),
    "entropy_coeff": _schedule(_between(0)),
    "vf_loss_coeff": _between(0),
    "n_step": _count(1),
    "buffer_size": _count(1),
    "num_replay_buffer_shards": _count(1),
    "prioritized_replay_alpha": _between(0),
    "prioritized_replay_beta": _schedule(_between(0, 1)),
    "prioritized_replay_eps": _above_zero,
    "num_steps_sampled_before_learning_starts": _count(0),
    "training_intensity": _above_zero,
    "target_network_update_freq": _count(0),
    "tau": _between(0, 1),
    "per_worker_exploration": flag,
    "epsilon": _schedule(_between(0, 1)),
    "exploration_noise": _schedule(_between(0)),
    "double_q": flag,
    "dueling": flag,
    "actor_lr": optional(_schedule(_between(0))),
    "critic_lr": optional(_schedule(_between(0))),
}
MODEL_RULES: dict[str, Rule] = {
    "fcnet_hiddens": _sizes,
    "fcnet_activation": _one_of("tanh", "relu"),
    "vf_share_layers": optional(flag),
    "conv_filters": optional(_filters),
    "dim": _count(8),
    "custom_model": optional(_name_or_maker),
    "custom_model_config": _dict,
}

_NO_KL = "clipping alone bounds the update"
# RLlib's settings that have no effect here. Their values are checked and dropped.
UNUSED: dict[str, Rule] = {
    "framework": ignored("it uses NumPy, or PyTorch where the model needs it", "torch"),
    "log_level": ignored("it has no log; use verbose in Tune", "WARN", "ERROR"),
    "enable_rl_module_and_learner": ignored("it has one API stack", True, False),
    "enable_env_runner_and_connector_v2": ignored("it has one API stack", True, False),
    "kl_coeff": ignored(_NO_KL, 0, 0.0),
    "kl_target": ignored(_NO_KL),
    "use_kl_loss": ignored(_NO_KL, False),
    "vf_clip_param": ignored("it standardises the value targets instead"),
    "evaluation_num_env_runners": ignored("the learner evaluates", 0),
    "restart_failed_env_runners": ignored("it always replaces a dead worker", True),
    "num_learners": refused("There is one learner, in the algorithm's own process.", 0, 1),
    "num_gpus_per_env_runner": refused("Workers act on the CPU. Set num_gpus for the learner.", 0),
    "use_gae": refused("For plain returns, set lambda_ to 1.", True),
    "batch_mode": refused("Fragments bootstrap where they end.", "truncate_episodes"),
    "evaluation_duration_unit": refused("Give evaluation_duration in episodes.", "episodes"),
    "callbacks": refused("Use a callback of Tune's, or override log_result()."),
    "multiagent": refused("It trains one policy.", {}),
}
UNUSED_IN_MODEL: dict[str, Rule] = {
    "use_lstm": refused("Stack recent observations with a wrapper instead.", False),
    "use_attention": refused("Stack recent observations with a wrapper instead.", False),
    "free_log_std": refused("Deviations never depend on the observation.", True),
}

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
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "model_config": "model",
}
# What the keys of RLlib's `replay_buffer_config` stand for.
REPLAY_SPELLINGS = {
    "capacity": "buffer_size",
    "alpha": "prioritized_replay_alpha",
    "beta": "prioritized_replay_beta",
}
