"""Matches nodes against the label selector of a constraint."""

from __future__ import annotations

from raylite._protocol.specs import Selector

NODE_ID_LABEL = "ray.io/node-id"


def matches(selector: Selector, labels: dict[str, str]) -> bool:
    """Return whether a node with these labels qualifies. A missing label is in no set."""
    for key, negated, values in selector:
        if (key in labels if values is None else labels.get(key) in values) == negated:
            return False
    return True
