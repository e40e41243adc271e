"""Ape-X DQN, under the name that RLlib gave its module."""

from raylite.rllib.algorithms.dqn import ApexDQN, ApexDQNConfig

__all__ = ["ApexDQN", "ApexDQNConfig"]
