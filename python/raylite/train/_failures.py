"""Decides whether a run goes on after its workers have failed."""

from __future__ import annotations

import raylite
from raylite._training.config import FailureConfig
from raylite.exceptions import OutOfMemoryError, RayActorError, RayTaskError

_FRUITLESS_RESTARTS = 3


class FailurePolicy:
    """`max_failures` counts exceptions, and deaths of workers if it is given. No lost node counts.

    What is not counted still ends the run if it recurs with no checkpoint gained.
    """

    def __init__(self, config: FailureConfig) -> None:
        self._config = config
        self._counted = self._fruitless = 0

    def note_progress(self) -> None:
        self._fruitless = 0

    def refusal(self, failures: dict[int, BaseException], nodes: dict[int, str]) -> str | None:
        """Return None if the run goes on, or else what to add to the error."""
        config, (rank, error) = self._config, next(iter(failures.items()))
        if config.fail_fast:
            return ""
        if config.max_failures < 0:
            return None
        is_death = isinstance(error, (RayActorError, OutOfMemoryError))
        is_death &= not isinstance(error, RayTaskError)  # That is of an actor that the rank called.
        if is_death and (not config._is_given or _is_leaving(nodes.get(rank))):
            self._fruitless += 1
            if self._fruitless <= max(_FRUITLESS_RESTARTS, config.max_failures):
                return None
            return (
                f"Workers were lost {self._fruitless} times with no checkpoint gained. Report "
                "checkpoints more often, and go on from get_checkpoint(). "
                "FailureConfig(max_failures=-1) never gives up."
            )
        self._counted += 1
        if self._counted <= config.max_failures:
            return None
        if is_death or config.max_failures:
            return f"That is failure {self._counted}, and max_failures is {config.max_failures}."
        return ""


def _is_leaving(node_id: str | None) -> bool:
    """A worker that has not said where it is has run none of the user's code."""
    staying = [
        each["NodeID"] for each in raylite.nodes() if each["Alive"] and not each["IsDraining"]
    ]
    return node_id not in staying
