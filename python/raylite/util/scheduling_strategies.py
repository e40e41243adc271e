"""Values for the `scheduling_strategy` option of tasks and actors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raylite._base.validators import flag, optional, refused, require, show, warn_ignored
from raylite._client.constraints import ByValue, Group, Strategy, ordered
from raylite._protocol.constraints import NODE_ID_LABEL

if TYPE_CHECKING:
    from raylite._protocol.specs import Preference, Selector
    from raylite.util.placement_group import PlacementGroup

__all__ = [
    "DoesNotExist",
    "Exists",
    "In",
    "NodeAffinitySchedulingStrategy",
    "NodeLabelSchedulingStrategy",
    "NotIn",
    "PlacementGroupSchedulingStrategy",
]

_NODE_ID_DIGITS = 56


class PlacementGroupSchedulingStrategy(Strategy):
    """Run on what a placement group has reserved.

    Args:
        placement_group: The group, or None to stay out of the one that would capture this work.
        placement_group_bundle_index: The bundle to use, or -1 for any.
        placement_group_capture_child_tasks: Whether the tasks and actors that this work creates
            join the group too, unless they have a strategy of their own.
    """

    def __init__(
        self,
        placement_group: PlacementGroup | None,
        placement_group_bundle_index: int = -1,
        placement_group_capture_child_tasks: bool | None = None,
    ) -> None:
        require("placement_group", placement_group, (Group, type(None)), "a PlacementGroup or None")
        require("placement_group_bundle_index", placement_group_bundle_index, (int,), "an integer")
        optional(flag)("placement_group_capture_child_tasks", placement_group_capture_child_tasks)
        self.placement_group = placement_group
        self.placement_group_bundle_index = placement_group_bundle_index
        self.placement_group_capture_child_tasks = placement_group_capture_child_tasks

    def _group(self) -> tuple[Group | None, int, bool]:
        captures = bool(self.placement_group_capture_child_tasks)
        return self.placement_group, self.placement_group_bundle_index, captures


class NodeAffinitySchedulingStrategy(Strategy):
    """Run on one node, waiting for it if it is busy.

    Args:
        node_id: From `nodes()` or `get_runtime_context().get_node_id()`.
        soft: Whether another node will do if that one is dead or too small.
    """

    def __init__(
        self,
        node_id: str,
        soft: bool,
        _spill_on_unavailable: bool = False,
        _fail_on_unavailable: bool = False,
    ) -> None:
        given: Any = node_id
        digits = given.hex() if hasattr(given, "hex") else given
        is_text = isinstance(digits, str) and len(digits) == _NODE_ID_DIGITS
        if not is_text or digits.lower().strip("0123456789abcdef"):
            raise ValueError(
                f"node_id must be {_NODE_ID_DIGITS} hexadecimal digits, not {show(node_id)}. Take "
                "it from nodes() or get_runtime_context().get_node_id()."
            )
        require("soft", soft, (bool, int), "True or False")
        refused("Leave it out: the work waits until its node has room.", False)(
            "_fail_on_unavailable", _fail_on_unavailable
        )
        if _spill_on_unavailable:
            if not soft:
                raise ValueError("_spill_on_unavailable=True needs soft=True.")
            warn_ignored("_spill_on_unavailable", "work waits for its node while that is busy")
        self.node_id: str = digits.lower()
        self.soft = bool(soft)

    def _nodes(self) -> tuple[Selector, Preference]:
        selector = ((NODE_ID_LABEL, False, (self.node_id,)),)
        return ((), selector) if self.soft else (selector, None)


class _Operator(ByValue):
    _is_negated = False
    values: tuple[str, ...] | None = None


class _ListOperator(_Operator):
    def __init__(self, *values: str) -> None:
        name = type(self).__name__
        if not values or not all(isinstance(value, str) for value in values):
            raise ValueError(
                f"{name} takes one or more strings, not {show(values)}. Write {name}('a', 'b')."
            )
        self.values = tuple(sorted(set(map(str, values))))


class In(_ListOperator):
    """The label has one of these values."""


class NotIn(_ListOperator):
    """The label is missing, or has none of these values."""

    _is_negated = True


class Exists(_Operator):
    """The node has the label."""


class DoesNotExist(_Operator):
    """The node lacks the label."""

    _is_negated = True


class NodeLabelSchedulingStrategy(Strategy):
    """Run on a node chosen by its labels: `NodeLabelSchedulingStrategy({"zone": In("a", "b")})`.

    Args:
        hard: What the node must match.
        soft: What it should match too, as long as such a node is alive and large enough.
    """

    def __init__(
        self, hard: dict[str, _Operator] | None, *, soft: dict[str, _Operator] | None = None
    ) -> None:
        self._hard, self._soft = _selector("hard", hard), _selector("soft", soft)
        if not self._hard and not self._soft:
            raise ValueError("hard and soft are both empty. Give one, such as {'zone': In('a')}.")

    def _nodes(self) -> tuple[Selector, Preference]:
        return self._hard, self._soft or None


def _selector(name: str, operators: Any) -> Selector:
    if operators is None:
        return ()
    if not isinstance(operators, dict) or not all(
        isinstance(key, str) and isinstance(each, _Operator) for key, each in operators.items()
    ):
        raise ValueError(
            f"{name} must be a dict from label keys to In, NotIn, Exists or DoesNotExist, such as "
            f"{{'zone': In('a')}}, not {show(operators)}."
        )
    return ordered([(str(key), each._is_negated, each.values) for key, each in operators.items()])
