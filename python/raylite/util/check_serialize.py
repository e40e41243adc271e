"""Finds what keeps a value from being sent to a task."""

from __future__ import annotations

from typing import Any, TextIO

from raylite._client import serialization

__all__ = ["FailureTuple", "inspect_serializability"]


class FailureTuple:
    """`obj` cannot be serialized. `parent` holds it, and the names in `path` lead to it."""

    def __init__(self, obj: Any, path: tuple[str, ...], parent: Any) -> None:
        self.obj = obj
        self.path = path
        self.parent = parent

    def __repr__(self) -> str:
        return f"FailureTuple({' -> '.join(self.path) or 'the value itself'}: {self.obj!r:.80})"


def inspect_serializability(
    base_obj: Any, name: str | None = None, depth: int = 3, print_file: TextIO | None = None
) -> tuple[bool, set[FailureTuple]]:
    """Return whether a value can be serialized, and the members that cannot. Print a report too.

    The search goes `depth` members deep: into attributes, items, and the variables that a function
    uses. `name` is what the report calls the value.
    """
    from raylite._client.unpicklable import find_culprits

    root = name or getattr(base_obj, "__name__", "value")
    failures, lines = set(), []
    for path, description in find_culprits(base_obj, root, depth, serialization.dumps):
        names = [step.strip(".") if key is None else str(key) for step, key, _ in path]
        *_, parent, culprit = None, base_obj, *(value for _, _, value in path)
        failures.add(FailureTuple(culprit, (*([name] if name else []), *names), parent))
        lines.append(f"\n  {description}")
    verdict = "cannot be serialized:" if failures else "can be serialized."
    print(f"{root} {verdict}{''.join(lines)}", file=print_file)
    return not failures, failures
