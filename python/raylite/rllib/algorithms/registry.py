"""The names by which `rllib train --run`, Tune and checkpoints know the algorithms."""

from __future__ import annotations

from raylite._training.algorithms import ALGORITHMS, import_algorithm
from raylite.rllib.algorithms.algorithm import Algorithm

__all__ = ["ALGORITHMS", "get_algorithm_class"]


def get_algorithm_class(name: str) -> type[Algorithm]:
    found: type[Algorithm] = import_algorithm(name)
    return found
