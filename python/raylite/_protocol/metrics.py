"""The layout of a metrics buffer, which a client writes and its daemon reads.

The buffer is an array of doubles. A counter and a gauge have one slot each; a histogram has one for
each bucket, and then its sum.
"""

import sys
from typing import Literal, NamedTuple

Tags = tuple[tuple[str, str], ...]

MAX_SERIES = 1000  # The most combinations of tags in one metric.
OVERFLOW: Tags = (("overflow", "true"),)
SLOT_BYTES = 8
# Marks a gauge that has no value yet. NaN cannot, since a user may set a gauge to NaN.
UNSET = -sys.float_info.max


class Family(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    boundaries: tuple[float, ...]

    @property
    def width(self) -> int:
        return len(self.boundaries) + 2 if self.kind == "histogram" else 1


def too_many_series(name: str) -> str:
    return (
        f"There is no room for more combinations of tags in the metric {name!r}, so new ones are "
        f'counted together, under overflow="true". Keep each metric below {MAX_SERIES}: do not '
        "use ids as tags."
    )
