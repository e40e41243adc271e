"""The modules of raylite that a fork server may import on behalf of its workers.

A library offers its own modules as it is imported. A worker reports the offered modules that it
did not inherit, and the daemon passes the names to that worker's fork server. So neither the
daemon nor the fork server names a library, and a job pays only for the libraries that it uses.
"""

offered: set[str] = set()


def offer(*names: str) -> None:
    """Importing these modules must start no thread, open no file and load no user code."""
    offered.update(names)
