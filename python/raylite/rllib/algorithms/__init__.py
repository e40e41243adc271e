"""The algorithms. Each module has a class and its config."""

from raylite.rllib.algorithms.algorithm import Algorithm
from raylite.rllib.algorithms.algorithm_config import AlgorithmConfig

__all__ = ["Algorithm", "AlgorithmConfig"]
