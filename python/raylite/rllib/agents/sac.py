"""SAC under its older names."""

from raylite.rllib.algorithms.sac import SAC, SACConfig

__all__ = ["DEFAULT_CONFIG", "SACAgent", "SACTrainer"]

SACAgent = SACTrainer = SAC
DEFAULT_CONFIG = SACConfig().to_dict()
