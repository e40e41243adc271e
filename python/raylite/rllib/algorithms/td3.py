"""TD3, under the name that RLlib gave its module."""

from raylite.rllib.algorithms.ddpg import TD3, TD3Config

__all__ = ["TD3", "TD3Config"]
