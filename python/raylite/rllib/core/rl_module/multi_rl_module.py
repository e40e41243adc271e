"""Describes the models of several policies."""

from __future__ import annotations

from dataclasses import dataclass, field

from raylite.rllib.core.rl_module.rl_module import RLModuleSpec

__all__ = ["MultiRLModuleSpec"]


@dataclass
class MultiRLModuleSpec:
    """`rl_module_specs` has a spec for each policy's id, or is one spec for all."""

    rl_module_specs: dict[str, RLModuleSpec] | RLModuleSpec = field(default_factory=dict)
