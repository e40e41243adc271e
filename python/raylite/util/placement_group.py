"""Placement groups: bundles of resources that are reserved together, or not at all."""

from __future__ import annotations

import os
from typing import Any, TypeVar

from raylite import exceptions
from raylite._base import validators
from raylite._base.validators import refused, require, show
from raylite._client.constraints import Group, parse_selector
from raylite._client.runtime import require_runtime
from raylite._core.client.refs import ObjectRef
from raylite._core.wire.messages import Request
from raylite._protocol import requests
from raylite._protocol.constraints import matches
from raylite._protocol.specs import GroupInfo, GroupSpec
from raylite.remote_function import RemoteFunction
from raylite.runtime_context import _NO_GROUP, _Id

__all__ = [
    "PlacementGroup",
    "get_current_placement_group",
    "get_placement_group",
    "placement_group",
    "placement_group_table",
    "remove_placement_group",
]

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_EXAMPLE = "[{'CPU': 1}, {'CPU': 2, 'GPU': 1}]"
_T = TypeVar("_T")


class PlacementGroup(Group):
    """Names a placement group. Handles can be passed anywhere, and do not keep it alive."""

    def __init__(self, id: _Id, bundle_cache: list[dict[str, float]] | None = None) -> None:
        self.id = id
        self._bundles = bundle_cache

    @property
    def _group_id(self) -> bytes:
        return self.id.binary()

    @staticmethod
    def empty() -> PlacementGroup:
        """Return the handle that stands for no group."""
        return _handle(_NO_GROUP)

    @property
    def bundle_specs(self) -> list[dict[str, float]]:
        if self._bundles is None:
            self._bundles = self._describe()["bundles"]
        return [dict(bundle) for bundle in self._bundles]

    @property
    def bundle_count(self) -> int:
        return len(self.bundle_specs)

    def ready(self) -> ObjectRef[PlacementGroup]:
        """Return a ref that yields this handle once every bundle is reserved."""
        ref: ObjectRef[PlacementGroup] = _ready.options(placement_group=self).remote(self)
        return ref

    def wait(self, timeout_seconds: float = 30) -> bool:
        """Return whether every bundle is reserved within that time.

        Raises:
            ValueError: If the group has been removed.
        """
        require("timeout_seconds", timeout_seconds, (int, float), "a number of seconds")
        if not timeout_seconds >= 0:
            raise ValueError(f"timeout_seconds must be 0 or more, not {timeout_seconds}.")
        # The state is read first, so that a ready group is found despite a short timeout.
        state = self._describe()["state"]
        try:
            if state == "CREATED" or (
                state != "REMOVED"
                and _ask(requests.AwaitGroup(self._group_id), timeout_s=timeout_seconds)
            ):
                return True
        except TimeoutError:
            return False
        raise ValueError(f"The placement group {self.id.hex()} was removed. Create another.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and self._group_id == other._group_id

    def __hash__(self) -> int:
        return hash(self._group_id)

    def __repr__(self) -> str:
        return f"PlacementGroup({self.id.hex()})"

    def _describe(self) -> GroupInfo:
        described = _ask(requests.GetGroup(self._group_id))
        if described is None:
            raise ValueError(
                f"This cluster has no placement group {self.id.hex()}. A handle is good only in "
                "the cluster that made it."
            )
        return described


def placement_group(
    bundles: list[dict[str, float]],
    strategy: str | None = None,
    name: str = "",
    lifetime: str | None = None,
    _soft_target_node_id: str | None = None,
    bundle_label_selector: list[dict[str, str]] | None = None,
    topology_strategy: dict[str, str] | None = None,
) -> PlacementGroup:
    """Ask for a group, and return its handle at once. It is pending until all of it fits.

    Args:
        bundles: Resources, by name. Each bundle is reserved on one node.
        strategy: "PACK" (the default) prefers few nodes and "SPREAD" many. "STRICT_PACK" insists
            on one node, and "STRICT_SPREAD" on a node for each bundle.
        name: For `get_placement_group`. It is unique in this job's namespace.
        lifetime: "detached" makes the group outlive its creator.
        bundle_label_selector: For each bundle, the labels of its node, as in `label_selector`.
    """
    checked = _check_bundles(bundles)
    if strategy is not None and strategy not in _STRATEGIES:
        raise ValueError(f"strategy must be one of {_STRATEGIES}, not {show(strategy)}.")
    validators.optional(validators.text)("name", name)
    if lifetime not in (None, "detached"):
        raise ValueError(f"lifetime must be 'detached' or None, not {show(lifetime)}.")
    by_label = refused("Choose nodes with strategy and bundle_label_selector.", {})
    by_label("_soft_target_node_id", _soft_target_node_id)
    by_label("topology_strategy", topology_strategy)
    selectors = bundle_label_selector or [{}] * len(checked)
    if not _is_list_of_dicts(selectors) or len(selectors) != len(checked):
        raise ValueError(
            f"bundle_label_selector must be a list of {len(checked)} dicts, one for each bundle, "
            f"not {show(selectors)}. Give {{}} for a bundle that can go anywhere."
        )
    description: GroupSpec = {
        "bundles": [{key: amount for key, amount in each.items() if amount} for each in checked],
        "strategy": str(strategy or "PACK"),
        "name": str(name or ""),
        "is_detached": lifetime == "detached",
        "selectors": [parse_selector("bundle_label_selector", each) for each in selectors],
        "namespace": require_runtime().job["namespace"],
    }
    group_id = os.urandom(len(_NO_GROUP))
    if not _ask(requests.CreateGroup(group_id, description)):
        raise exceptions.RaySystemError(
            f"A placement group named {name!r} already exists in the namespace "
            f"{description['namespace']!r}. Use get_placement_group(), or choose another name."
        )
    return _handle(group_id, checked)


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Free a group's resources. Its actors die, and its unfinished tasks fail."""
    _ask(requests.RemoveGroup(_id_of(placement_group)))


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    """Return the group of this name in this job's namespace."""
    validators.nonempty_text("placement_group_name", placement_group_name)
    namespace = require_runtime().job["namespace"]
    group_id = _ask(requests.FindGroup(namespace, str(placement_group_name)))
    if group_id is None:
        raise ValueError(
            f"There is no placement group named {placement_group_name!r} in the namespace "
            f"{namespace!r}. If another job made it, pass its namespace to init()."
        )
    return _handle(group_id)


def placement_group_table(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    """Describe one group, or all of them by their ids in hex. Removed groups are included."""
    if placement_group is None:
        return {
            group_id.hex(): _row(group_id, group)
            for group_id, group in _ask(requests.ListGroups()).items()
        }
    return _row(_id_of(placement_group), placement_group._describe())


def get_current_placement_group() -> PlacementGroup | None:
    """Return the group of the calling task or actor, if it is in one."""
    worker = require_runtime().worker
    return None if worker is None or worker.group is None else _handle(worker.group[0])


def _has_labels(selector: dict[str, str], labels: dict[str, str]) -> bool:
    """Return whether a node with these labels may hold a bundle with this selector."""
    return matches(parse_selector("label_selector", selector), labels)


def _ask(request: Request[_T], timeout_s: float | None = None) -> _T:
    return require_runtime().client.request(request, timeout_s=timeout_s)


def _handle(group_id: bytes, bundles: list[dict[str, float]] | None = None) -> PlacementGroup:
    return PlacementGroup(_Id("PlacementGroupID", group_id.hex()), bundles)


def _id_of(group: object) -> bytes:
    if not isinstance(group, PlacementGroup):
        raise validators.OptionTypeError(
            f"Expected a PlacementGroup, not {show(group)}. For a name, use get_placement_group()."
        )
    return group._group_id


def _row(group_id: bytes, group: GroupInfo) -> dict[str, Any]:
    return {
        "placement_group_id": group_id.hex(),
        "name": group["name"],
        "bundles": dict(enumerate(group["bundles"])),
        "bundles_to_node_id": {index: node or "" for index, node in enumerate(group["nodes"])},
        "strategy": group["strategy"],
        "state": group["state"],
        "stats": group["stats"],
    }


def _is_list_of_dicts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _check_bundles(bundles: Any) -> list[dict[str, float]]:
    if not _is_list_of_dicts(bundles) or not bundles:
        raise ValueError(
            f"bundles must be a list of one or more dicts, such as {_EXAMPLE}, not {show(bundles)}."
        )
    for index, bundle in enumerate(bundles):
        where = f"bundles[{index}]"
        for name, amount in bundle.items():
            try:
                validators.nonempty_text(f"A name in {where}", name)
                (validators.gpus if name == "GPU" else validators.quantity)(
                    f"{where}[{name!r}]", amount
                )
            except TypeError as error:
                raise ValueError(*error.args) from None  # As in Ray.
            if name == "bundle":
                raise ValueError(f"{where} cannot contain 'bundle', a reserved name. Remove it.")
            if name == "object_store_memory":
                validators.warn_ignored(f"{name} in a bundle", "the store is shared by all work")
        if not any(amount for name, amount in bundle.items() if name != "object_store_memory"):
            raise ValueError(f"{where} is {show(bundle)}, which reserves nothing. Leave it out.")
    return [
        {str(name): float(amount) for name, amount in each.items() if name != "object_store_memory"}
        for each in bundles
    ]


def _placement_group_ready(group: PlacementGroup) -> PlacementGroup:
    return group


_ready = RemoteFunction(_placement_group_ready, {"num_cpus": 0, "max_retries": -1})
