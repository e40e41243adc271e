"""Decides whether a run goes on after its workers have failed."""

from __future__ import annotations

from raylite._training.config import FailureConfig
from raylite.exceptions import OutOfMemoryError, RayActorError, RayTaskError

_FRUITLESS_RESTARTS = 3
# A function that counts its epochs from 0 each time would gain checkpoints, and crash, for ever.
_DEATHS = 10
_ENDLESS = "FailureConfig(max_failures=-1) never gives up."


class FailurePolicy:
    """`max_failures` counts exceptions, and deaths of workers if it is given. No lost node counts.

    What is not counted still ends the run if it recurs with no checkpoint gained.
    """

    def __init__(self, config: FailureConfig) -> None:
        self._config = config
        self._counted = self._fruitless = self._deaths = 0

    def note_progress(self) -> None:
        self._fruitless = 0

    def refusal(self, error: BaseException, has_lost_node: bool) -> str | None:
        """Return None if the run goes on, or else what to add to the error.

        After the loss of any node an exception is not counted either: data may have been there.
        """
        config = self._config
        if config.fail_fast:
            return ""
        if config.max_failures < 0:
            return None
        is_death = isinstance(error, (RayActorError, OutOfMemoryError))
        is_death &= not isinstance(error, RayTaskError)  # That is of an actor that the rank called.
        if not (has_lost_node or (is_death and not config._is_given)):
            self._counted += 1
            if self._counted <= config.max_failures:
                return None
            text = f"That is failure {self._counted}, and max_failures is {config.max_failures}."
            return text if is_death or config.max_failures else ""
        self._fruitless += 1
        self._deaths += not has_lost_node
        if self._fruitless > max(_FRUITLESS_RESTARTS, config.max_failures):
            return (
                f"Workers were lost {self._fruitless} times with no checkpoint gained. Report "
                f"checkpoints more often, and go on from get_checkpoint(). {_ENDLESS}"
            )
        if self._deaths > _DEATHS:
            return f"Workers have died {self._deaths} times in this run. {_ENDLESS}"
        return None
