"""What Ray has and raylite does not, each in the place where Ray keeps it.

A module here adds the names in its `__all__` to the `ray` module of the same name.
"""

from raylite.compat._ray._raylet import (
    ActorID,
    JobID,
    NodeID,
    ObjectID,
    PlacementGroupID,
    TaskID,
    WorkerID,
)
from raylite.compat._version import RAY_VERSION as __version__

SCRIPT_MODE, WORKER_MODE = 0, 1

__all__ = [
    "SCRIPT_MODE",
    "WORKER_MODE",
    "ActorID",
    "JobID",
    "NodeID",
    "ObjectID",
    "PlacementGroupID",
    "TaskID",
    "WorkerID",
    "__version__",
]
