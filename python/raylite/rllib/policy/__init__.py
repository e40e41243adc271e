"""Describes the policies of a multi-agent run."""

from raylite.rllib.policy.policy import PolicySpec, RandomPolicy

__all__ = ["PolicySpec", "RandomPolicy"]
