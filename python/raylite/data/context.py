"""The settings of raylite.data. A dataset keeps a copy of them from when it was made."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any, ClassVar

from raylite._base.validators import flag, ignored, optional, quantity, refused, require

__all__ = ["DataContext", "DatasetContext", "ExecutionOptions", "ExecutionResources"]


def _bytes(name: str, value: Any) -> None:
    require(name, value, (int, float), "a number of bytes")
    if not value >= 1:
        raise ValueError(f"{name} must be 1 or more, not {value}.")


@dataclass(frozen=True)
class ExecutionResources:
    """Amounts of resources. None is no limit."""

    cpu: float | None = None
    gpu: float | None = None
    object_store_memory: float | None = None
    memory: float | None = None

    def __post_init__(self) -> None:
        for name, amount in vars(self).items():
            if amount not in (None, float("inf")):
                quantity(name, amount)

    @classmethod
    def for_limits(cls, *args: Any, **amounts: Any) -> ExecutionResources:
        return cls(*args, **amounts)

    def copy(self, **amounts: float | None) -> ExecutionResources:
        return ExecutionResources(**{**vars(self), **amounts})


@dataclass
class ExecutionOptions:
    """Rows always keep their order, and each stage has its own bar, whatever the flags say."""

    resource_limits: ExecutionResources = ExecutionResources()
    exclude_resources: ExecutionResources = ExecutionResources()
    preserve_order: bool = False
    actor_locality_enabled: bool = True
    verbose_progress: bool = True


_RULES = {
    "target_max_block_size": optional(_bytes),
    "target_min_block_size": _bytes,
    "enable_progress_bars": flag,
    "enable_arrow_backed_pandas_conversion": flag,
    "raise_original_map_exception": flag,
    "max_errored_blocks": lambda name, value: require(name, value, (int,), "an integer"),
    "execution_options": lambda name, value: require(
        name, value, (ExecutionOptions,), "an ExecutionOptions"
    ),
    "checkpoint_config": refused("Write each stage's output, and read it back in the next."),
    "retried_map_errors": refused("Pass retry_exceptions=True to the operator.", False),
    "actor_task_retry_on_errors": refused("Pass retry_exceptions=True to the operator.", False),
    "scheduling_strategy": refused("Pass it to each operator.", "DEFAULT", "SPREAD"),
}


@dataclass
class DataContext:
    target_max_block_size: int | None = 128 << 20
    target_min_block_size: int = 1 << 20
    enable_progress_bars: bool = True
    enable_arrow_backed_pandas_conversion: bool = True
    raise_original_map_exception: bool = False
    max_errored_blocks: int = 0
    execution_options: ExecutionOptions = field(default_factory=ExecutionOptions)
    _configs: dict[str, Any] = field(default_factory=dict, repr=False)

    _current: ClassVar[DataContext]

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            rule = _RULES.get(name) or ignored("raylite.data has no such setting")
            rule(f"DataContext.{name}", value)
        super().__setattr__(name, value)

    @staticmethod
    def get_current() -> DataContext:
        """Return this process's settings. In an operator's function, they are the dataset's."""
        return DataContext._current

    @staticmethod
    def _set_current(context: DataContext) -> DataContext:
        previous, DataContext._current = DataContext._current, context
        return previous

    def copy(self) -> DataContext:
        return copy.deepcopy(self)

    def get_config(self, key: str, default: Any = None) -> Any:
        return self._configs.get(key, default)

    def set_config(self, key: str, value: Any) -> None:
        self._configs[key] = value

    def remove_config(self, key: str) -> None:
        self._configs.pop(key, None)


DataContext._current = DataContext()
DatasetContext = DataContext
