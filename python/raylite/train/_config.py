"""A run's own settings: how many workers it has, and how they share its datasets."""

from __future__ import annotations

from copy import copy, deepcopy
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from raylite._base.validators import (
    flag,
    gpus,
    ignored,
    nonempty_text,
    optional,
    quantity,
    refused,
    require,
    show,
    suggest,
)
from raylite._training.checks import check_count, check_number
from raylite._training.config import RunConfig
from raylite.train.backend import BackendConfig

if TYPE_CHECKING:
    from raylite.data import DataIterator, Dataset

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


@dataclass
class ScalingConfig:
    """How many workers train, and what each holds.

    Args:
        num_workers: A count, or `(least, most)`. With a range, the run takes as many as fit, goes
            on with fewer after a loss, and grows again at a checkpoint.
        use_gpu: Whether each worker has a GPU.
        resources_per_worker: Such as `{"CPU": 4, "GPU": 1}`. The default is one CPU, or one GPU.
        placement_strategy: That of the workers' placement group.
        label_selector: The labels of the workers' nodes, or a list with those of each rank.
        elastic_resize_monitor_interval_s: How long workers run before they restart to grow.
    """

    _: KW_ONLY
    num_workers: int | tuple[int, int] = 1
    use_gpu: bool = False
    resources_per_worker: dict[str, float] | None = None
    placement_strategy: str = "PACK"
    accelerator_type: str | None = None
    label_selector: dict[str, str] | list[dict[str, str]] | None = None
    elastic_resize_monitor_interval_s: float = 0.0
    trainer_resources: dict[str, float] | None = None
    use_tpu: bool = False
    topology: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.num_workers, (tuple, list)) and len(self.num_workers) == 2:
            check_count("The least num_workers", self.min_workers, 1)
            check_count("The most num_workers", self.max_workers, self.min_workers)
        else:
            if isinstance(self.num_workers, dict) or hasattr(self.num_workers, "sample"):
                raise TypeError(
                    "To search num_workers, write {'scaling_config': {'num_workers': ...}} in "
                    "param_space, with a plain dict in place of the ScalingConfig."
                )
            require("num_workers", self.num_workers, (int,), "a count, or a range such as (2, 8)")
            check_count("num_workers", self.num_workers, 1)
        flag("use_gpu", self.use_gpu)
        optional(nonempty_text)("accelerator_type", self.accelerator_type)
        interval_s = self.elastic_resize_monitor_interval_s
        check_number("elastic_resize_monitor_interval_s", interval_s, 0)
        if (strategy := self.placement_strategy) not in _STRATEGIES:
            raise ValueError(f"placement_strategy must be one of {_STRATEGIES}, not {strategy!r}.")
        selector = self.label_selector
        require("label_selector", selector, (dict, list, type(None)), "a dict, or a list of dicts")
        if isinstance(selector, list) and len(selector) != self.max_workers:
            raise ValueError(
                f"label_selector has {len(selector)} entries for {self.max_workers} workers. Give "
                "one dict for all, or one for each."
            )
        ignored("fit() runs in its caller's process")("trainer_resources", self.trainer_resources)
        refused("Train runs on CPUs and GPUs.", False)("use_tpu", self.use_tpu)
        refused("Train runs on CPUs and GPUs.")("topology", self.topology)
        self._check_resources()

    @property
    def min_workers(self) -> int:
        return self.num_workers if isinstance(self.num_workers, int) else self.num_workers[0]

    @property
    def max_workers(self) -> int:
        return self.num_workers if isinstance(self.num_workers, int) else self.num_workers[1]

    @property
    def num_cpus_per_worker(self) -> float:
        return self._bundle.get("CPU", 0)

    @property
    def num_gpus_per_worker(self) -> float:
        return self._bundle.get("GPU", 0)

    @property
    def total_resources(self) -> dict[str, float]:
        return {name: amount * self.max_workers for name, amount in self._bundle.items()}

    @property
    def _bundle(self) -> dict[str, float]:
        given = self.resources_per_worker
        bundle = {**({"GPU": 1} if self.use_gpu else {"CPU": 1}), **(given or {})}
        if self.accelerator_type:
            bundle.setdefault(f"accelerator_type:{self.accelerator_type}", 0.001)
        return {name: amount for name, amount in bundle.items() if amount}

    def _check_resources(self) -> None:
        given = self.resources_per_worker or {}
        require("resources_per_worker", given, (dict,), "a dict such as {'CPU': 2}")
        for name, amount in given.items():
            nonempty_text("A name in resources_per_worker", name)
            if name in ("cpu", "gpu"):
                raise ValueError(f"resources_per_worker has {name!r}. Write {name.upper()!r}.")
            (gpus if name == "GPU" else quantity)(f"resources_per_worker[{name!r}]", amount)
        if bool(self.num_gpus_per_worker) != self.use_gpu:
            raise ValueError(
                f"use_gpu is {self.use_gpu}, but resources_per_worker asks for {given['GPU']} "
                "GPUs. Change one of them."
            )


class DataConfig:
    """Which of a trainer's datasets are divided among its workers.

    Args:
        datasets_to_split: "all", or a list of names. Every worker reads the others whole.
        execution_options: An `ExecutionOptions` for every dataset, or a dict of them by name.
        drop_remainder: Whether the last few rows are dropped, so that all workers get as many.
            Otherwise each row reaches a worker, and all get as many batches.
    """

    def __init__(
        self,
        datasets_to_split: str | list[str] = "all",
        execution_options: Any = None,
        enable_shard_locality: bool = True,
        *,
        drop_remainder: bool = False,
    ) -> None:
        if datasets_to_split != "all" and not isinstance(datasets_to_split, list):
            raise TypeError(
                "datasets_to_split must be 'all' or a list of names, not "
                f"{show(datasets_to_split)}."
            )
        flag("enable_shard_locality", enable_shard_locality)  # Rows never go by node.
        flag("drop_remainder", drop_remainder)
        self._datasets_to_split = datasets_to_split
        self._execution_options = execution_options
        self._drops_remainder = drop_remainder

    @staticmethod
    def default_ingest_options() -> Any:
        from raylite.data import DataContext

        return deepcopy(DataContext.get_current().execution_options)

    def configure(
        self,
        datasets: dict[str, Dataset],
        world_size: int,
        worker_handles: list[Any] | None,
        worker_node_ids: list[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, DataIterator]]:
        """Return each rank's iterators, by name. A subclass may divide the rows in its own way."""
        options, chosen = self._execution_options, self._datasets_to_split
        chosen = list(datasets) if chosen == "all" else chosen
        for name in {*chosen, *(options if isinstance(options, dict) else ())} - datasets.keys():
            raise ValueError(f"The trainer has no dataset {name!r}. {suggest(name, datasets)}")
        shards: list[dict[str, DataIterator]] = [{} for _ in range(world_size)]
        for name, given in datasets.items():
            dataset = copy(given)
            dataset.set_name(given.name or name)
            if own := options.get(name) if isinstance(options, dict) else options:
                dataset._context = given.context.copy()
                dataset.context.execution_options = own
            drops = self._drops_remainder
            parts = (
                dataset.streaming_split(world_size, equal=drops, equal_batches=True)
                if name in chosen
                else [dataset.iterator()] * world_size
            )
            for shard, part in zip(shards, parts, strict=True):
                shard[name] = part
        return shards


class TrainRunContext(NamedTuple):
    """A run's settings."""

    run_config: RunConfig
    train_loop_config: dict[str, Any] | None
    scaling_config: ScalingConfig
    backend_config: BackendConfig
    dataset_config: DataConfig
