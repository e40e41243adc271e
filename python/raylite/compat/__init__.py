"""Makes `import ray` mean raylite, for programs that are to run unchanged.

`_importer` builds the modules named `ray...`. `_ray/` mirrors Ray's tree, with the names that Ray
has and raylite does not. `_path/` is the folder through which subprocesses find all this.
"""

from __future__ import annotations

import os
import sys

from raylite._base import preloading
from raylite._client import definitions
from raylite._core.client.submission import expire_definitions

__all__ = ["install", "is_installed"]

_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_path")


def install() -> None:
    """Make `import ray` mean raylite, even where Ray is installed. A second call does nothing.

    That holds in this process, in its tasks and actors on every node, and in the Python
    processes that any of them starts.

    Raises:
        RuntimeError: If this process has imported Ray already.
    """
    from raylite.compat import _importer, _members

    if is_installed():
        return
    if (other := sys.modules.get("ray")) is not None:
        where = getattr(other, "__file__", None) or "an unknown place"
        raise RuntimeError(
            f"`ray` was imported already, from {where}. Call raylite.compat.install() before "
            "anything imports it (in a notebook, restart the kernel), or use `raylite run`."
        )
    sys.meta_path.insert(0, _importer.Importer())
    _members.add()
    preloading.offer(_members.__name__, f"{__name__}._ray")
    # A child of multiprocessing takes sys.path, and any other takes the variable.
    if _PATH not in sys.path:
        sys.path.insert(1, _PATH)
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if others[0] != _PATH:
        os.environ["PYTHONPATH"] = os.pathsep.join([_PATH, *others] if any(others) else [_PATH])
    definitions.stands_for_ray = True
    expire_definitions()


def is_installed() -> bool:
    """Return whether `import ray` means raylite in this process."""
    return definitions.stands_for_ray
