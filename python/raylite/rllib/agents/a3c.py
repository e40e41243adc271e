"""A3C and A2C under their older names."""

from raylite.rllib.algorithms.a2c import A2C
from raylite.rllib.algorithms.a3c import A3C, A3CConfig

__all__ = ["DEFAULT_CONFIG", "A2CAgent", "A2CTrainer", "A3CAgent", "A3CTrainer"]

A3CAgent = A3CTrainer = A3C
A2CAgent = A2CTrainer = A2C
DEFAULT_CONFIG = A3CConfig().to_dict()
