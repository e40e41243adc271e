"""The names by which `rllib train --run`, Tune and checkpoints know the algorithms."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from raylite._base.validators import suggest

if TYPE_CHECKING:
    from raylite.rllib.algorithms.algorithm import Algorithm

__all__ = ["ALGORITHMS", "get_algorithm_class"]

ALGORITHMS = {
    "A3C": "a3c.A3C",
    "APEX": "dqn.ApexDQN",
    "APEX_DDPG": "ddpg.ApexDDPG",
    "APEX_DQN": "dqn.ApexDQN",
    "DDPG": "ddpg.DDPG",
    "DQN": "dqn.DQN",
    "PPO": "ppo.PPO",
}


def get_algorithm_class(name: str) -> type[Algorithm]:
    if name not in ALGORITHMS:
        raise ValueError(
            f"No algorithm is named {name!r}. {suggest(str(name).upper(), ALGORITHMS)}"
        )
    module, _, member = ALGORITHMS[name].partition(".")
    return getattr(import_module(f"{__package__}.{module}"), member)  # type: ignore[no-any-return]
