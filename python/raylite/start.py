"""`python -m raylite.start` is `raylite start`: pass `--head`, or `--address HOST:PORT`."""

from __future__ import annotations

import sys

from raylite import _cli

__all__ = ["main"]


def main(arguments: list[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    return _cli.main(["start", *(sys.argv[1:] if arguments is None else arguments)])


if __name__ == "__main__":
    sys.exit(main())
