"""What raylite itself says on a program's stderr."""

import sys


def say(text: str) -> None:
    print(f"(raylite) {text}", file=sys.stderr, flush=True)
