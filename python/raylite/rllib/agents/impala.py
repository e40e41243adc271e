"""IMPALA under its older names."""

from raylite.rllib.algorithms.impala import IMPALA, IMPALAConfig

__all__ = ["DEFAULT_CONFIG", "ImpalaAgent", "ImpalaTrainer"]

ImpalaAgent = ImpalaTrainer = IMPALA
DEFAULT_CONFIG = IMPALAConfig().to_dict()
