"""The environment variables that a node gives to the processes that it starts."""

from __future__ import annotations

import os
import re

from raylite._protocol.runtime_env import SPEC_VARIABLE

Environment = tuple[tuple[str, str], ...]

_SECRETS = ("RAYLITE_TOKEN", "RAYLITE_REDIS_PASSWORD")


def process_variables(environment: Environment) -> dict[str, str]:
    """Return the node's variables with a runtime_env's, whose $NAME and ${NAME} are expanded."""
    variables = {name: value for name, value in os.environ.items() if name not in _SECRETS}

    def fill(match: re.Match[str]) -> str:
        # As in Ray, what names no variable stays as it is, unless it is ${IN_CAPITALS}.
        is_dropped = match[1] is not None and match[1] == match[1].upper()
        return variables.get(match[1] or match[2], "" if is_dropped else match[0])

    for name, value in environment:
        if name != SPEC_VARIABLE:
            variables[name] = re.sub(r"(?a)\$(?:\{(\w+)\}|(\w+))", fill, value)
    return variables
