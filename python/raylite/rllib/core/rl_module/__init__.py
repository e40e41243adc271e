"""Describes a policy's model, for `config.rl_module()`."""

from raylite.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from raylite.rllib.core.rl_module.rl_module import RLModuleSpec

__all__ = ["MultiRLModuleSpec", "RLModuleSpec"]
