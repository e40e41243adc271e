"""Reinforcement learning with the interface of RLlib: on-policy, off-policy and multi-agent."""

from raylite.tune.registry import register_env

__all__ = ["register_env"]
