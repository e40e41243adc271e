"""Environments: what their makers are given, and those with several agents."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raylite.rllib.env.env_context import EnvContext

if TYPE_CHECKING:
    from raylite.rllib.env.multi_agent_env import MultiAgentEnv
    from raylite.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv

__all__ = ["EnvContext", "MultiAgentEnv", "ParallelPettingZooEnv", "PettingZooEnv"]


def __getattr__(name: str) -> Any:
    """The classes of environments need gymnasium, which acting from a checkpoint does not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.wrappers.pettingzoo_env"), name)
