"""What a trial needs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from raylite._base.validators import gpus, nonempty_text, quantity, require, show

if TYPE_CHECKING:
    from raylite.util.placement_group import PlacementGroup

__all__ = ["PlacementGroupFactory", "Resources"]

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


class PlacementGroupFactory:
    """Bundles that are reserved together for each trial.

    The first is for the trial itself, and may be empty. If there are others, the trial's tasks and
    actors run in them.
    """

    def __init__(self, bundles: list[dict[str, float]], strategy: str = "PACK") -> None:
        require("bundles", bundles, (list, tuple), "a list such as [{'CPU': 1}, {'CPU': 2}]")
        if not bundles:
            raise ValueError("bundles is empty. Give at least the trial's own: [{'CPU': 1}].")
        if strategy not in _STRATEGIES:
            raise ValueError(f"strategy must be one of {_STRATEGIES}, not {show(strategy)}.")
        head, *others = map(_checked_bundle, bundles)
        self._bundles = [head, *filter(None, others)]
        self.strategy = strategy
        # Whether the other bundles are a placement group, or only room that Tune leaves free.
        self._is_group = len(self._bundles) > 1

    @property
    def bundles(self) -> list[dict[str, float]]:
        return [dict(bundle) for bundle in self._bundles if bundle]

    @property
    def head_bundle_is_empty(self) -> bool:
        return not self._bundles[0]

    @property
    def head_cpus(self) -> float:
        return self._bundles[0].get("CPU", 0.0)

    @property
    def required_resources(self) -> dict[str, float]:
        total: Counter[str] = Counter()
        for bundle in self._bundles:
            total.update(bundle)
        return dict(total)

    def __call__(self, **options: Any) -> PlacementGroup:
        from raylite.util import placement_group

        return placement_group(self.bundles, self.strategy, **options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroupFactory) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(frozenset(bundle.items()) for bundle in self._bundles))

    def __repr__(self) -> str:
        return f"PlacementGroupFactory({self._bundles}, {self.strategy!r})"


@dataclass(frozen=True)
class Resources:
    """What a trial holds itself, and the `extra` room that its actors and tasks need.

    The extra room may be anywhere in the cluster. Tune starts no trials in it.
    """

    cpu: float = 1
    gpu: float = 0
    extra_cpu: float = 0
    extra_gpu: float = 0
    memory: float = 0
    extra_memory: float = 0
    custom_resources: dict[str, float] | None = field(default=None, hash=False)
    extra_custom_resources: dict[str, float] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        for name in ("cpu", "gpu", "extra_cpu", "extra_gpu", "memory", "extra_memory"):
            quantity(name, getattr(self, name))

    def cpu_total(self) -> float:
        return self.cpu + self.extra_cpu

    def gpu_total(self) -> float:
        return self.gpu + self.extra_gpu


def _as_factory(given: Any) -> PlacementGroupFactory:
    """Convert any way of saying what a trial needs."""
    factory = given if isinstance(given, PlacementGroupFactory) else _convert(given)
    if not factory.required_resources:
        raise ValueError(
            f"{show(given)} reserves nothing, so all trials would start at once. Ask for part of a "
            "CPU, such as {'cpu': 0.1}."
        )
    return factory


def _convert(given: Any) -> PlacementGroupFactory:
    if not isinstance(given, Resources):
        expected = "a dict such as {'cpu': 2, 'gpu': 1}, or a PlacementGroupFactory"
        require("A trial's resources", given, (dict,), expected)
        named = {name.lower() if name in ("CPU", "GPU") else name: v for name, v in given.items()}
        known = {name: named.pop(name) for name in Resources.__annotations__ if name in named}
        known["custom_resources"] = {**named, **(known.get("custom_resources") or {})}
        given = Resources(**{"cpu": 0, **known})
    own = {"CPU": given.cpu, "GPU": given.gpu, "memory": given.memory}
    factory = PlacementGroupFactory([{**own, **(given.custom_resources or {})}])
    extra = {"CPU": given.extra_cpu, "GPU": given.extra_gpu, "memory": given.extra_memory}
    for name, amount in {**extra, **(given.extra_custom_resources or {})}.items():
        quantity(f"The extra {name}", amount)
        if amount:
            factory._bundles.append({name: float(amount)})
    return factory


def _checked_bundle(bundle: Any) -> dict[str, float]:
    require("A bundle", bundle, (dict,), "a dict such as {'CPU': 1}")
    for name, amount in bundle.items():
        nonempty_text("A resource's name", name)
        (gpus if name == "GPU" else quantity)(f"The amount of {name}", amount)
    return {name: float(amount) for name, amount in bundle.items() if amount}
