"""Reinforcement learning with the interface of RLlib: on-policy, off-policy and multi-agent."""

from typing import Any

from raylite.tune.registry import register_env

__all__ = ["register_env"]


def __getattr__(name: str) -> Any:
    """RLlib has this class here too. It needs gymnasium, so it is imported on first use."""
    if name != "MultiAgentEnv":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from raylite.rllib.env.multi_agent_env import MultiAgentEnv

    return MultiAgentEnv
