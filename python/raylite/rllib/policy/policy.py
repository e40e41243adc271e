"""Describes the policies of a multi-agent run."""

from __future__ import annotations

from typing import Any, NamedTuple

from raylite.rllib._policy import RandomPolicy

__all__ = ["PolicySpec", "RandomPolicy"]


class PolicySpec(NamedTuple):
    """A value of `policies`. What is None comes from the algorithm and the environment."""

    policy_class: Any = None  # The algorithm's own, or RandomPolicy.
    observation_space: Any = None
    action_space: Any = None
    config: dict[str, Any] | None = None  # Settings that differ for this policy.
