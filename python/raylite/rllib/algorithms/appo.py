"""Asynchronous PPO: IMPALA's workers and V-trace, with PPO's clipped loss (Luo and others, 2020).

The loss keeps the policy near a target policy: the learner's, at the time when the batch arrived.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from raylite._base.validators import refused
from raylite.rllib._networks import Array
from raylite.rllib._rules import Rule
from raylite.rllib.algorithms.impala import IMPALA, IMPALAConfig
from raylite.rllib.algorithms.ppo import Proximal, ProximalConfig

__all__ = ["APPO", "APPOConfig"]

_TARGET = "The target policy is the learner's at the time when a batch arrives."


class APPOConfig(ProximalConfig, IMPALAConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {"train_batch_size": 512, "num_epochs": 4}
    _RULES: ClassVar[dict[str, Rule]] = {
        "target_network_update_freq": refused(_TARGET, 1),
        "target_update_frequency": refused(_TARGET, 1),
        "tau": refused(_TARGET, 1, 1.0),
    }


class APPO(Proximal, IMPALA):
    _name = "APPO"
    _config_class = APPOConfig

    def _reference(self, now: Array, then: Array) -> Array:
        """The target's probability, or half of the worker's if that is more."""
        return np.maximum(now, then - math.log(2)) if self.config.vtrace else then
