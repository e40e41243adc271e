"""A3C under its older names."""

from raylite.rllib.algorithms.a3c import A3C, A3CConfig

__all__ = ["DEFAULT_CONFIG", "A3CAgent", "A3CTrainer"]

A3CAgent = A3CTrainer = A3C
DEFAULT_CONFIG = A3CConfig().to_dict()
