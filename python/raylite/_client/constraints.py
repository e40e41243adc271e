"""Turns the options that say where work may run into a constraint."""

from __future__ import annotations

from raylite._base.validators import require, show, text, to_steps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from raylite._protocol.specs import Constraint, Preference, Selector, Term

_NAME = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_NAME_RULE = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"


class ByValue:
    """Equal and hashable by its attributes, since options are cache keys."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, vars(self).values()))})"


class Strategy(ByValue):
    """A value of `scheduling_strategy`. The public ones are in `util.scheduling_strategies`."""

    def _group(self) -> tuple[Group | None, int, bool]:
        return None, -1, False

    def _nodes(self) -> tuple[Selector, Preference]:
        return (), None


class Group:
    """What options need of `util.placement_group.PlacementGroup`."""

    @property
    def _group_id(self) -> bytes:
        raise NotImplementedError

    @property
    def is_empty(self) -> bool:
        """Whether this handle stands for no group at all."""
        return not self._group_id.strip(b"\xff")

    @property
    def bundle_specs(self) -> list[dict[str, float]]:
        raise NotImplementedError


def constraint(options: dict[str, Any]) -> Constraint | None:
    """Return where a task or actor may run, or None if its parent's group may capture it."""
    strategy = options.get("scheduling_strategy")
    selector = parse_selector("label_selector", options.get("label_selector") or {})
    group, index, captures = _group(options)
    preference: Preference = "spread" if strategy == "SPREAD" else None
    if isinstance(strategy, Strategy):
        required, preference = strategy._nodes()
        selector = ordered([*selector, *required])
    is_explicit = (
        strategy is not None
        or options.get("placement_group", "default") != "default"
        or options.get("placement_group_capture_child_tasks") is False
    )
    if not is_explicit and not selector:
        return None
    return None if group is None else (group._group_id, index, captures), selector, preference


def check_fits_group(options: dict[str, Any], resources: dict[str, float]) -> int | None:
    """Raise `ValueError` if the options name a group that can never hold these resources.

    If some bundles fit them better than others, return how few kinds of resources go unused.
    """
    group, index, _ = _group(options)
    if group is None:
        return None
    bundles = group.bundle_specs
    if not -1 <= index < len(bundles):
        raise ValueError(
            f"The bundle index {index} is invalid for this placement group. Give one from 0 to "
            f"{len(bundles) - 1}, or -1 for any bundle."
        )
    allowed = bundles if index == -1 else [bundles[index]]
    unused_counts = {
        len({name for name, amount in bundle.items() if amount} - resources.keys())
        for bundle in allowed
        if all(to_steps(need) <= to_steps(bundle.get(name, 0)) for name, need in resources.items())
    }
    if unused_counts:
        return min(unused_counts) if len(unused_counts) > 1 else None
    where = "any bundles" if index == -1 else f"bundle {index}"
    raise ValueError(
        f"The request {resources} cannot fit into {where} of its placement group: {show(allowed)}. "
        "Ask for less (a task takes one CPU unless num_cpus=0), or make larger bundles."
    )


def parse_selector(name: str, value: Any) -> Selector:
    """Check and convert a dict of "v", "!v", "in(a,b)" and "!in(a,b)" by label key."""
    require(name, value, (dict,), "a dict such as {'zone': 'in(a,b)'}")
    return ordered([_parse_term(name, key, wanted) for key, wanted in value.items()])


def ordered(terms: list[Term]) -> Selector:
    return tuple(sorted(set(terms), key=repr))


def _parse_term(name: str, key: Any, wanted: Any) -> Term:
    import re

    text(f"A key in {name}", key)
    text(f"{name}[{key!r}]", wanted)
    if not re.fullmatch(f"({_DOMAIN}/)?{_NAME}", key):
        raise ValueError(
            f"{show(key)} in {name} is not a label's key. That is {_NAME_RULE}, perhaps after a "
            "prefix such as 'example.com/'."
        )
    body = wanted.removeprefix("!")
    is_list = body.startswith("in(") and body.endswith(")")
    values = [item.strip() for item in body[3:-1].split(",")] if is_list else [body]
    if wanted and not all(re.fullmatch(_NAME, item) for item in values):
        raise ValueError(
            f"{name}[{key!r}] cannot be {show(wanted)}. Write 'v', '!v', 'in(a,b)' or '!in(a,b)', "
            f"where a value is {_NAME_RULE}."
        )
    return str(key), wanted.startswith("!"), tuple(sorted(set(map(str, values))))


def _group(options: dict[str, Any]) -> tuple[Group | None, int, bool]:
    strategy, group = options.get("scheduling_strategy"), options.get("placement_group", "default")
    index = options.get("placement_group_bundle_index")
    index = -1 if index is None else index
    captures = bool(options.get("placement_group_capture_child_tasks"))
    if strategy is not None and (isinstance(group, Group) or index != -1 or captures):
        raise ValueError(
            f"scheduling_strategy={show(strategy)} cannot be combined with the placement_group "
            "options. Pass only scheduling_strategy=PlacementGroupSchedulingStrategy(...)."
        )
    if isinstance(strategy, Strategy):
        group, index, captures = strategy._group()
    if isinstance(group, Group) and not group.is_empty:
        return group, int(index), captures
    if index != -1:
        raise ValueError(f"The bundle index {index} needs a placement group. Pass one, or use -1.")
    if captures and group == "default":
        raise ValueError(
            "placement_group_capture_child_tasks=True needs a group. In a task, pass "
            "placement_group=get_current_placement_group() as well."
        )
    return None, -1, False
