"""Small exchanges among a run's ranks, which need no `torch.distributed`."""

from __future__ import annotations

from typing import TypeVar

from raylite.train import _session
from raylite.util import pickling

__all__ = ["barrier", "broadcast_from_rank_zero"]

_T = TypeVar("_T")


def broadcast_from_rank_zero(data: _T) -> _T:
    """Return rank 0's `data` on every rank. All must call this."""
    session = _session.required("broadcast_from_rank_zero()")
    sent = pickling.dumps(data) if session.info.world_rank == 0 else None
    received: _T = pickling.loads(session.meet("broadcast_from_rank_zero", sent)[0])
    return received


def barrier() -> None:
    """Return once every rank has called this."""
    _session.required("barrier()").meet("barrier")
