"""A script that makes a template of another interpreter, which need not have raylite.

Its arguments are the node's version of Python, "check" or "run", and the folders in which the node
has raylite and what that needs. Any Python 3 must be able to get as far as the first check.
"""

import os
import sys


def main() -> None:
    version, action, home, *others = sys.argv[1:]
    ours = ".".join(map(str, sys.version_info[:2]))
    if ours != version:
        problem = "%s is Python %s, and functions cannot pass to that from the node's %s."
        sys.exit(problem % (sys.executable, ours, version))
    if os.environ.get("PYTHONUNBUFFERED") == "raylite":
        del os.environ["PYTHONUNBUFFERED"]
    own = [each for each in sys.path if each != os.path.dirname(os.path.realpath(__file__))]
    # The node's folders are in sight only for these imports: the interpreter keeps to its own.
    sys.path[:] = own
    _import_raylite(home)
    sys.path[:] = own + others
    from raylite._worker import template

    __import__("cloudpickle")
    sys.path[:] = own
    if action == "run":
        template.main()


def _import_raylite(home: str) -> None:
    """It must be the node's, whichever the interpreter has, since they share memory."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    spec = PathFinder.find_spec("raylite", [home])
    assert spec is not None and spec.loader is not None
    sys.modules["raylite"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["raylite"])


if __name__ == "__main__":
    main()
