"""Reinforcement learning with the interface of RLlib: PPO, A3C, Ape-X, DQN and DDPG."""

from raylite.tune.registry import register_env

__all__ = ["register_env"]
