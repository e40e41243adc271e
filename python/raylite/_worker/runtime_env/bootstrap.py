"""A script that runs a fork server or a worker in an interpreter that need not have raylite.

Its arguments are the node's version of Python, the folders in which the node has each of `SHARED`,
and "check", "fork-server" or "worker". Any Python 3 must be able to get as far as the first check.
"""

import os
import sys

# These packages must be the node's own copies, since pickles and shared memory depend on them.
SHARED = ("cloudpickle", "setproctitle", "raylite")


def main() -> None:
    version, *folders, role = sys.argv[1:]
    ours = ".".join(map(str, sys.version_info[:2]))
    if ours != version:
        problem = "%s is Python %s, and functions cannot pass to that from the node's %s."
        sys.exit(problem % (sys.executable, ours, version))
    if os.environ.get("PYTHONUNBUFFERED") == "raylite":
        del os.environ["PYTHONUNBUFFERED"]
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(os.path.realpath(__file__))]
    for index, name in enumerate(SHARED):
        _import_from(folders[index], name)
    from raylite._worker import fork_server
    from raylite._worker import main as worker

    if role == "fork-server":
        fork_server.main([sys.executable, "-u", *sys.orig_argv[1:-1], "worker"])
    elif role == "worker":
        worker.main()


def _import_from(folder: str, name: str) -> None:
    """Import a package without making the rest of its folder importable."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    spec = PathFinder.find_spec(name, [folder])
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


if __name__ == "__main__":
    main()
