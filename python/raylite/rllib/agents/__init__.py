"""The older names of the algorithms: `Agent(config={...}, env=...)`, and likewise `Trainer`."""

from raylite.rllib.algorithms.algorithm import Algorithm

__all__ = ["Agent", "Trainer"]

Agent = Trainer = Algorithm
