"""Advantage actor-critic: A3C's loss, in rounds. _on_policy.py has both the loss and the loop."""

from __future__ import annotations

from typing import Any, ClassVar

from raylite._base.validators import ignored
from raylite.rllib._rules import Rule
from raylite.rllib.algorithms._on_policy import BatchConfig, OnPolicy

__all__ = ["A2C", "A2CConfig"]


class A2CConfig(BatchConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "train_batch_size": 128,
        "min_sample_timesteps_per_iteration": 5000,
    }
    _RULES: ClassVar[dict[str, Rule]] = {
        "microbatch_size": ignored("it works out the same gradient in one piece"),
    }


class A2C(OnPolicy):
    _name = "A2C"
    _config_class = A2CConfig
