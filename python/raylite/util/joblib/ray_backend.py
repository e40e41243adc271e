"""The joblib back end. Each batch is a task, so workers keep their imports from call to call."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from typing import Any, NamedTuple

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

import raylite
from raylite._api.parallel.calls import connect

__all__ = ["RayBackend"]

_SHARED_BYTES = 100 << 10
# As in Ray, n_jobs sets the parallelism, and the work goes on even if actors hold every CPU.
_DEFAULT_OPTIONS = {"name": "joblib", "num_cpus": 0, "scheduling_strategy": "SPREAD"}
_FOR_ACTORS_ALONE = ("max_restarts", "max_concurrency", "max_task_retries")


class RayBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """`ray_remote_args` are the options of each task, such as `{"num_gpus": 1}`."""

    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(
        self,
        nesting_level: int | None = None,
        inner_max_num_threads: int | None = None,
        ray_remote_args: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads, **kwargs
        )
        self.ray_remote_args = ray_remote_args
        self._executor: raylite.Executor | None = None
        self._shared: dict[int, tuple[weakref.ref[Any], _Shared]] = {}

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0 would run nothing. Give a count, or -1 for every CPU.")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        connect()
        return max(int(raylite.cluster_resources().get("CPU", 0)) + 1 + (n_jobs or -1), 1)

    def configure(
        self,
        n_jobs: int | None = 1,
        parallel: Any = None,
        prefer: str | None = None,
        require: str | None = None,
        ray_remote_args: dict[str, Any] | None = None,
        **memmappingpool_args: Any,
    ) -> int:
        self.parallel = parallel
        self._job_count = self.effective_n_jobs(n_jobs)
        self._options = self._task_options(ray_remote_args or self.ray_remote_args or {})
        self._executor = raylite.Executor(self._job_count, **self._options)
        return self._job_count

    def submit(self, func: Any, callback: Callable[[Any], None] | None = None) -> Future[Any]:
        assert self._executor is not None
        if hasattr(func, "items"):
            func = _map_arguments(func, self._share)
        future = self._executor.submit(_run_batch, func)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # The name before joblib 1.5.

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def stop_call(self) -> None:
        self._shared.clear()  # The caller may change its arrays before the next call.

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._executor is not None:
            self._executor.kill_workers()
        if ensure_ready:
            self._executor = raylite.Executor(self._job_count, **self._options)

    def terminate(self) -> None:
        self._executor = None
        self._shared.clear()
        self.reset_batch_stats()

    def _task_options(self, given: dict[str, Any]) -> dict[str, Any]:
        options = {**_DEFAULT_OPTIONS, **given}
        if "placement_group" in given and "scheduling_strategy" not in given:
            del options["scheduling_strategy"]
        if "max_task_retries" in given:
            options.setdefault("max_retries", given["max_task_retries"])
        if self.inner_max_num_threads is not None:
            limits = dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(self.inner_max_num_threads))
            env = dict(given.get("runtime_env") or {})
            options["runtime_env"] = {**env, "env_vars": {**limits, **env.get("env_vars", {})}}
        return {name: value for name, value in options.items() if name not in _FOR_ACTORS_ALONE}

    def _share(self, value: Any) -> Any:
        """Store a large array or table once, however many batches it is an argument of."""
        key, shared = id(value), self._shared
        if (entry := shared.get(key)) is not None:
            return entry[1]
        try:
            size = getattr(value, "nbytes", None) or sys.getsizeof(value)
            if not isinstance(size, int) or size < _SHARED_BYTES:
                return value
            entry = weakref.ref(value, lambda _: shared.pop(key, None)), _Shared(raylite.put(value))
        except TypeError:  # No weak references, or unpicklable, which the task will report.
            return value
        shared[key] = entry
        return entry[1]


class _Shared(NamedTuple):
    ref: raylite.ObjectRef[Any]


def _map_arguments(batch: Any, convert: Callable[[Any], Any]) -> Any:
    batch = copy(batch)
    batch.items = [
        (function, [*map(convert, args)], {name: convert(arg) for name, arg in kwargs.items()})
        for function, args, kwargs in batch.items
    ]
    return batch


def _run_batch(batch: Any) -> Any:
    if hasattr(batch, "items"):
        batch = _map_arguments(batch, lambda x: raylite.get(x.ref) if type(x) is _Shared else x)
    return batch()
