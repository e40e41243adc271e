"""The names by which Tune, `rllib train --run` and checkpoints know RLlib's algorithms.

RLlib is built on Tune, and Tune accepts these names as trainables. The table lies below both, and
an algorithm is imported only when a program names it.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from raylite._base.validators import suggest

ALGORITHMS = {
    "A2C": "raylite.rllib.algorithms.a2c:A2C",
    "A3C": "raylite.rllib.algorithms.a3c:A3C",
    "APEX": "raylite.rllib.algorithms.dqn:ApexDQN",
    "APEX_DDPG": "raylite.rllib.algorithms.ddpg:ApexDDPG",
    "APEX_DQN": "raylite.rllib.algorithms.dqn:ApexDQN",
    "APPO": "raylite.rllib.algorithms.appo:APPO",
    "DDPG": "raylite.rllib.algorithms.ddpg:DDPG",
    "DQN": "raylite.rllib.algorithms.dqn:DQN",
    "IMPALA": "raylite.rllib.algorithms.impala:IMPALA",
    "PPO": "raylite.rllib.algorithms.ppo:PPO",
    "SAC": "raylite.rllib.algorithms.sac:SAC",
    "TD3": "raylite.rllib.algorithms.ddpg:TD3",
}


def import_algorithm(name: str) -> Any:
    if name not in ALGORITHMS:
        raise ValueError(
            f"No algorithm is named {name!r}. {suggest(str(name).upper(), ALGORITHMS)}"
        )
    module, _, member = ALGORITHMS[name].partition(":")
    return getattr(import_module(module), member)
