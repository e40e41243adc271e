"""The settings that all algorithms with a replay buffer have."""

from __future__ import annotations

from typing import Any, ClassVar

from raylite._base.validators import flag, ignored, optional, refused
from raylite.rllib import _rules as rules
from raylite.rllib.algorithms.algorithm_config import AlgorithmConfig

APEX_DEFAULTS = {"num_env_runners": 2, "per_worker_exploration": True}
_ALPHA = 0.6
_BUFFER_TYPES = tuple(
    f"{agents}{draw}{unit}ReplayBuffer"
    for agents in ("", "MultiAgent")
    for draw in ("", "Prioritized")
    for unit in ("", "Episode")
)
_BUFFER_KEYS = {
    "capacity": "buffer_size",
    "alpha": "prioritized_replay_alpha",
    "beta": "prioritized_replay_beta",
}


def _buffer_config(name: str, value: Any) -> rules.Implied:
    rules.mapping(name, value)
    settings = {_BUFFER_KEYS.get(key, key): part for key, part in value.items() if key != "type"}
    if "type" not in value:
        return rules.Implied(settings)
    if value["type"] not in _BUFFER_TYPES:
        raise ValueError(
            f"raylite does not support {name}['type']={value['type']!r}. Choose ReplayBuffer or "
            "PrioritizedReplayBuffer."
        )
    alpha = _prioritized(name, "Prioritized" in value["type"])
    return alpha._replace(settings={**settings, **alpha.settings})


def _group(name: str, value: Any) -> rules.Implied:
    rules.mapping(name, value)
    return rules.Implied(value)


def _prioritized(name: str, value: Any) -> rules.Implied:
    flag(name, value)
    if value:
        return rules.Implied({}, if_unset={"prioritized_replay_alpha": _ALPHA})
    return rules.Implied({"prioritized_replay_alpha": 0.0})


def _n_step(name: str, value: Any) -> object:
    if isinstance(value, (tuple, list)):
        raise ValueError(
            f"raylite does not support a range as {name}, as in {value}. Give one number."
        )
    return rules.count(1)(name, value)


def _loss(name: str, value: Any) -> rules.Implied:
    rules.one_of("huber", "mse")(name, value)
    return rules.Implied({"use_huber": value == "huber"})


class _BufferView(dict[str, Any]):
    """The buffer's settings as RLlib nests them. A change goes to the config."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config
        self._read()

    def _read(self) -> None:
        config = self._config
        kind = "PrioritizedReplayBuffer" if config.prioritized_replay_alpha else "ReplayBuffer"
        super().update({"type": kind, **{key: config[name] for key, name in _BUFFER_KEYS.items()}})

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *others: Any, **changes: Any) -> None:
        self._config.training(replay_buffer_config=dict(*others, **changes))
        self._read()


class ReplayConfig(AlgorithmConfig):
    _INTENSITY: ClassVar[float]  # What a `training_intensity` of "auto" means by default.
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "model": {"fcnet_activation": "relu"},
        "grad_clip": 10.0,
        "adam_epsilon": 1e-5,
        "train_batch_size": 128,
        "training_intensity": "auto",
        "n_step": 3,
        "no_done_at_end": False,
        "use_huber": True,
        "huber_threshold": 1.0,
        "buffer_size": 100_000,
        "compress_observations": False,
        "num_replay_buffer_shards": 2,
        "prioritized_replay_alpha": _ALPHA,
        "prioritized_replay_beta": 0.4,
        "prioritized_replay_eps": 1e-6,
        "worker_side_prioritization": True,
        "num_steps_sampled_before_learning_starts": 1000,
        "target_network_update_freq": 0,
        "tau": 0.01,
        "per_worker_exploration": False,
        "exploration_config": {},
    }
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        "adam_epsilon": rules.above_zero,
        "train_batch_size": rules.count(1),
        "training_intensity": rules.unless(("auto", None), rules.above_zero),
        "n_step": _n_step,
        "no_done_at_end": flag,
        "use_huber": flag,
        "huber_threshold": rules.above_zero,
        "td_error_loss_fn": _loss,
        "buffer_size": rules.count(1),
        "compress_observations": flag,
        "num_replay_buffer_shards": rules.count(1),
        "prioritized_replay": _prioritized,
        "prioritized_replay_alpha": rules.between(0),
        "prioritized_replay_beta": rules.schedule(rules.between(0, 1)),
        "prioritized_replay_eps": rules.above_zero,
        "worker_side_prioritization": flag,
        "num_steps_sampled_before_learning_starts": rules.count(0),
        "target_network_update_freq": rules.count(0),
        "tau": rules.between(0, 1),
        "per_worker_exploration": flag,
        "replay_buffer_config": optional(_buffer_config),
        "optimizer": _group,
        "storage_unit": refused("It replays single steps.", "timesteps"),
        "_enable_replay_buffer_api": ignored("it has one API stack", True, False),
        "max_weight_sync_delay": refused("A worker gets the weights before each rollout."),
    }
    _SPELLINGS: ClassVar[dict[str, str]] = {
        "learning_starts": "num_steps_sampled_before_learning_starts",
        "replay_batch_size": "train_batch_size",
    }

    @property
    def replay_buffer_config(self) -> dict[str, Any]:
        return _BufferView(self)

    @property
    def _intensity(self) -> float:
        """The transitions to learn from for each step that is sampled."""
        given, length = self.training_intensity, self.rollout_fragment_length
        if given not in ("auto", None):
            return float(given)
        if given == "auto" and (length == "auto" or self.per_worker_exploration):
            return self._INTENSITY
        # As in RLlib, one update for each round of fragments. "auto" is 1 there.
        envs = 1 if self.num_envs_per_env_runner == "auto" else self.num_envs_per_env_runner
        steps = max(self._fragment_length(1), self.n_step) * envs * max(1, self.num_env_runners)
        return float(self.train_batch_size / steps)


RATE = optional(rules.schedule(rules.between(0)))  # The rule of a rate that `lr` stands in for.
