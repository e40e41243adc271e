"""The device on which this process trains, and the moving of batches to it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

current = "cpu"  # A training worker with a GPU sets this.


def moved(batch: Any, device: Any, non_blocking: bool = False) -> Any:
    """Return a batch with its tensors on the device, at any depth of dicts, lists and tuples."""
    if callable(getattr(batch, "to", None)):  # Also the batch classes of graphs and tokenizers.
        options = {"non_blocking": True} if non_blocking and hasattr(batch, "is_pinned") else {}
        return batch.to(device, **options)
    if isinstance(batch, Mapping):
        return {key: moved(value, device, non_blocking) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)):
        items = [moved(item, device, non_blocking) for item in batch]
        return getattr(type(batch), "_make", type(batch))(items)
    return batch
