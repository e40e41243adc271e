"""Where work may run, as the plain values that the daemon schedules by.

A constraint is `(group, selector, preference)`. A selector is a tuple of terms that must all hold,
each `(label key, negated, values)`, where None for the values asks only that the label exists.
Terms and values are sorted, so that equal constraints share a queue.
"""

from __future__ import annotations

Term = tuple[str, bool, tuple[str, ...] | None]
Selector = tuple[Term, ...]
Placement = tuple[bytes, int, bool]  # Group id, bundle index or -1, captures children.
Preference = Selector | str | None
Constraint = tuple[Placement | None, Selector, Preference]

NODE_ID_LABEL = "ray.io/node-id"


def matches(selector: Selector, labels: dict[str, str]) -> bool:
    """Return whether a node with these labels qualifies. A missing label is in no set."""
    for key, negated, values in selector:
        if (key in labels if values is None else labels.get(key) in values) == negated:
            return False
    return True
