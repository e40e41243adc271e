"""Training one LightGBM model on rows that are divided among workers."""

from __future__ import annotations

import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raylite._base.validators import require
from raylite.train import _session
from raylite.train._boosting import RankReporter, checked_function
from raylite.train._worker_group import WorkerGroup
from raylite.train.backend import Backend, BackendConfig
from raylite.train.data_parallel_trainer import DataParallelTrainer
from raylite.tune.integration.lightgbm import TuneReportCheckpointCallback

__all__ = [
    "LightGBMConfig",
    "LightGBMTrainer",
    "RayTrainReportCallback",
    "get_network_params",
    "normalize_pandas_for_lightgbm",
]

_held: list[socket.socket] = []  # Keeps this rank's port from other programs until it is wanted.
_network: dict[str, Any] = {}


@dataclass
class LightGBMConfig(BackendConfig):
    _imports = (__name__,)

    @property
    def backend_cls(self) -> type[Backend]:
        return _LightGBMBackend


class _LightGBMBackend(Backend):
    def on_start(self, worker_group: WorkerGroup, backend_config: LightGBMConfig) -> None:
        worker_group.execute(_note_machines, worker_group.execute(_hold_port))


def _hold_port() -> str:
    _held.append(held := socket.socket())
    held.bind(("", 0))  # LightGBM binds its port on every IPv4 address. This one never listens.
    _network["local_listen_port"] = port = held.getsockname()[1]
    return f"{socket.gethostbyname(_session.required('A backend').info.host)}:{port}"


def _note_machines(machines: list[str]) -> None:
    # The default learner ignores the other machines. This alias yields to a given `tree_learner`.
    _network.update(num_machines=len(machines), machines=",".join(machines), tree_type="data")


def get_network_params() -> dict[str, Any]:
    """Return what to add to the `params` of `lightgbm.train`.

    Outside a `LightGBMTrainer` that is nothing.
    """
    while _held:
        _held.pop().close()
    return dict(_network)


def normalize_pandas_for_lightgbm(df: Any) -> Any:
    """Return a DataFrame with no columns of Arrow's numbers, which LightGBM refuses."""
    import pandas as pd

    arrow = [name for name, kind in df.dtypes.items() if isinstance(kind, pd.ArrowDtype)]
    numbers = [name for name in arrow if df[name].dtype.kind in "biuf"]
    return df.astype(df[numbers].convert_dtypes(convert_integer=False).dtypes.to_dict())


class LightGBMTrainer(DataParallelTrainer):
    """In its workers, `lightgbm.train` with `get_network_params()` builds one model of all rows."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any] | None = None,
        *,
        lightgbm_config: LightGBMConfig | None = None,
        label_column: Any = None,
        params: Any = None,
        num_boost_round: Any = None,
        **settings: Any,
    ) -> None:
        require(
            "lightgbm_config", lightgbm_config, (LightGBMConfig, type(None)), "a LightGBMConfig"
        )
        function = checked_function(
            "lightgbm", train_loop_per_worker, label_column, params, num_boost_round
        )
        super().__init__(function, backend_config=lightgbm_config or LightGBMConfig(), **settings)


class RayTrainReportCallback(RankReporter, TuneReportCheckpointCallback):
    """Reports each round's evaluations, and saves the model every `frequency` rounds and last.

    An evaluation is the mean of the ranks', also for later callbacks, so all stop early together.
    """

    def __call__(self, env: Any) -> None:
        if _network.get("num_machines", 1) > 1:
            if "machines" not in env.params:
                raise ValueError(
                    "Each rank is training a model of its own, on its own rows. Add "
                    "get_network_params() to the params of lightgbm.train()."
                )
            _average(env.evaluation_result_list)
        super().__call__(env)


def _average(results: list[Any]) -> None:
    """Each result has a dataset's name, a metric's name, a value, and more."""
    own = {(data, metric): value for data, metric, value, *_ in results}
    everyones = _session.required("This callback").meet("RayTrainReportCallback", own)
    for place, result in enumerate(results):
        values = [each[result[:2]] for each in everyones if result[:2] in each]
        changed = *result[:2], sum(values) / len(values), *result[3:]
        results[place] = changed if type(result) is tuple else type(result)(*changed)
