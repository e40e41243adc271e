"""Which of a trial's results TensorBoard plots, and against what."""

from __future__ import annotations

from typing import Any

from raylite._training.tensorboard import scalar_summary, summary_records
from raylite.tune import result as keys

TAG_PREFIX = "ray/tune/"
_UNPLOTTED = frozenset(keys.AUTO_RESULT_KEYS) - {keys.TIME_THIS_ITER_S}


def step_of(row: dict[str, Any]) -> int:
    step = row.get(keys.TIMESTEPS_TOTAL) or row.get(keys.TRAINING_ITERATION)
    return int(step) if isinstance(step, (int, float)) and 0 <= step < 2**63 else 0


def records(row: dict[str, Any], wall_time: float, is_first: bool) -> bytes:
    """Return what to append to an events file for one flat result."""
    summary = scalar_summary(row, TAG_PREFIX, _UNPLOTTED)
    return summary_records(summary, step_of(row), wall_time, is_first)
