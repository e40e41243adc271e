"""Pickles for files that a later version of raylite is to read.

The writer is cloudpickle, so it takes lambdas and local classes too. It names raylite's own
functions and classes by names that stay valid. The reader also takes pickles of earlier versions.
"""

from __future__ import annotations

import io
from typing import Any

from raylite._core.serialization.cloudpickling import Pickler, dumps
from raylite._core.serialization.stable_names import Unpickler

__all__ = ["Pickler", "Unpickler", "dumps", "loads"]


def loads(data: bytes) -> Any:
    """Return the value of a pickle, also one that an earlier version of raylite wrote."""
    return Unpickler(io.BytesIO(data)).load()
