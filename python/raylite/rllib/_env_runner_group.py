"""The env runners (rollout workers) of one algorithm: placing, calling and replacing them.

Workers reserve no CPUs, so any number can start, whatever else is running. They are spread over
the nodes in proportion to the nodes' CPUs instead. Each worker has at most one call under way.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import raylite
from raylite import exceptions
from raylite.rllib._env_runner import EnvRunner, EnvRunnerSpec, RolloutResult
from raylite.rllib._notices import notice
from raylite.rllib._policy import State
from raylite.rllib._spaces import Spaces
from raylite.util.scheduling_strategies import NodeAffinitySchedulingStrategy

WORKER_LOST_ERRORS = (
    exceptions.RayActorError,
    exceptions.ObjectLostError,
    exceptions.NodeDiedError,
)
_SILENCE_NOTICE_S = 60.0
_CLOSE_S = 2.0
_DEATHS_IN_A_ROW = 5


class _Group:
    """What users call on `Algorithm.env_runner_group`."""

    local_env_runner: EnvRunner  # In the learner's process. Beside workers, it has no environment.

    @property
    def size(self) -> int:
        return 0

    def _on_workers(self, function: Callable[[EnvRunner], Any], ids: Any) -> list[Any]:
        return []

    def foreach_env_runner(
        self,
        func: Callable[[EnvRunner], Any] | str,
        *,
        kwargs: dict[str, Any] | None = None,
        local_env_runner: bool = True,
        remote_worker_ids: list[int] | None = None,
        healthy_only: bool = True,
    ) -> list[Any]:
        """Call a function of a runner, or a method by name: on the local one, then the workers.

        A worker that is being replaced is left out, and one that is sampling finishes that first.
        """
        if isinstance(func, str):
            function: Any = methodcaller(func, **(kwargs or {}))
        else:
            function = partial(func, **(kwargs or {}))
        local = [self.local_env_runner.apply(function)] if local_env_runner else []
        return local + self._on_workers(function, remote_worker_ids)

    foreach_worker = foreach_env_runner

    def local_worker(self) -> EnvRunner:
        return self.local_env_runner

    def foreach_env(self, func: Callable[[Any], Any]) -> list[list[Any]]:
        return self.foreach_env_runner(methodcaller("foreach_env", func))

    def num_healthy_remote_workers(self) -> int:
        return self.size

    num_healthy_remote_env_runners = num_healthy_remote_workers

    def sync_weights(self, *arguments: Any, **options: Any) -> None:
        """There is nothing to do, since each job comes with the learner's weights."""


class LocalEnvRunnerGroup(_Group):
    """With no workers, jobs run in the learner's process, and raylite is not started."""

    restarts = 0

    def __init__(self, runner: EnvRunner) -> None:
        self._runner = self.local_env_runner = runner
        self._rollouts: deque[RolloutResult] = deque()

    def spaces(self) -> dict[str, Spaces]:
        return self._runner.spaces()

    def ask(self, method: str, *arguments: Any) -> Any:
        return getattr(self._runner, method)(*arguments)

    def assign(self, job: Callable[..., Any], state: State, *arguments: Any) -> None:
        """Give a job to each worker that has none."""
        if not self._rollouts:
            self._rollouts.append(self._runner.run(job, state, *arguments))

    def next_rollout(self) -> RolloutResult | None:
        return self._rollouts.popleft()

    def all_rollouts(self) -> list[RolloutResult]:
        return [self._rollouts.popleft()]

    def close(self) -> None:
        self._runner.close()


@dataclass(eq=False)
class _Worker:
    index: int
    actor: Any
    node_id: str | None
    deaths: int  # Since the last finished job.
    is_starting: bool = False  # A replacement. Nothing waits for it, since its node may be gone.


class EnvRunnerGroup(_Group):
    def __init__(self, spec: EnvRunnerSpec, seed: list[int]) -> None:
        if not raylite.is_initialized():
            raylite.init()
        self.restarts = 0
        self._config = config = spec.config
        self._spec = raylite.put(spec)
        self._seed = seed
        self.local_env_runner = EnvRunner(spec, 0, 0, seed)
        self._class: Any = raylite.remote(type("RolloutWorker", (EnvRunner,), {}))
        self._workers: dict[int, _Worker] = {}
        self._calls: dict[Any, _Worker] = {}  # Oldest first, so that none is starved.
        cpus, count = raylite.cluster_resources().get("CPU", 0), config.num_env_runners
        if count * config.num_cpus_per_env_runner > cpus:
            notice(f"{count} rollout workers share {cpus:g} CPUs, so each runs more slowly.")
        self._idle = [self._start(index, 0) for index in range(1, count + 1)]

    @property
    def size(self) -> int:
        return sum(not worker.is_starting for worker in self._workers.values())

    def _start(self, index: int, deaths: int) -> _Worker:
        config = self._config
        self._workers.pop(index, None)
        options = {"num_cpus": 0, "resources": config.custom_resources_per_env_runner}
        if (threads := math.floor(config.num_cpus_per_env_runner)) > 1:
            options["runtime_env"] = {"env_vars": {"OMP_NUM_THREADS": str(threads)}}
        node_id = None if options["resources"] else self._least_busy_node()
        options["scheduling_strategy"] = (
            "SPREAD" if node_id is None else NodeAffinitySchedulingStrategy(node_id, soft=True)
        )
        seed = [*self._seed, index, self.restarts]
        actor = self._class.options(**options).remote(
            self._spec, index, config._envs_per_runner, seed
        )
        self._workers[index] = _Worker(index, actor, node_id, deaths)
        return self._workers[index]

    def _least_busy_node(self) -> str | None:
        cpus = {n["NodeID"]: n["Resources"].get("CPU") for n in raylite.nodes() if n["Alive"]}
        load = Counter(worker.node_id for worker in self._workers.values())
        load[raylite.get_runtime_context().get_node_id()] += 1  # The learner.
        usable = [node for node in cpus if cpus[node]]
        return min(usable, key=lambda node: (load[node] + 1) / cpus[node], default=None)

    def spaces(self) -> dict[str, Spaces]:
        return self.ask("spaces")  # type: ignore[no-any-return]

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of one worker, after the job that it may have."""
        while True:
            worker = min(self._workers.values(), key=lambda each: each.is_starting)
            call = getattr(worker.actor, method).remote(*arguments)
            self._wait({call: worker})
            try:
                return raylite.get(call)
            except WORKER_LOST_ERRORS as error:
                self._replace(worker, error)

    def _on_workers(self, function: Callable[[EnvRunner], Any], ids: Any) -> list[Any]:
        indexes = sorted(self._workers) if ids is None else ids
        if unknown := [index for index in indexes if index not in self._workers]:
            raise ValueError(f"Workers count from 1 to {len(self._workers)}, unlike {unknown}.")
        workers = [self._workers[i] for i in indexes if not self._workers[i].is_starting]
        results = []
        for call, worker in [(worker.actor.apply.remote(function), worker) for worker in workers]:
            try:
                results.append(raylite.get(self._wait({call: worker})))
            except WORKER_LOST_ERRORS as error:
                self._replace(worker, error)
        return results

    def assign(self, job: Callable[..., Any], state: State, *arguments: Any) -> None:
        shared = raylite.put(state) if len(self._idle) > 1 else state
        while self._idle:
            call = self._idle[0].actor.run.remote(job, shared, *arguments)
            self._calls[call] = self._idle.pop(0)

    def next_rollout(self) -> RolloutResult | None:
        """Wait for any worker. None means that one has died, or has become ready for a job."""
        return self._take(self._wait(self._calls))

    def all_rollouts(self) -> list[RolloutResult]:
        """Wait for every job. The order is that of the workers, so that a seed repeats."""
        rollouts = []
        while jobs := {call: w for call, w in self._calls.items() if not w.is_starting}:
            rollouts.append(self._take(self._wait(jobs)))
        if self._calls:
            ready = raylite.wait(
                list(self._calls), num_returns=len(self._calls), timeout=0, fetch_local=False
            )[0]
            for call in ready or ([] if self._idle else [self._wait(self._calls)]):
                self._take(call)
        return sorted(filter(None, rollouts), key=lambda rollout: rollout.worker_index)

    def _wait(self, calls: dict[Any, _Worker]) -> Any:
        while not (ready := raylite.wait(list(calls), timeout=_SILENCE_NOTICE_S)[0]):
            call, worker = next(iter(calls.items()))
            notice(
                f"No rollout worker has answered for {_SILENCE_NOTICE_S:g} s. Worker "
                f"{worker.index} has been silent longest: {raylite.explain(call)}"
            )
        return ready[0]

    def _take(self, call: Any) -> RolloutResult | None:
        worker = self._calls.pop(call)
        self._idle.append(worker)  # The worker is idle even if its environment has raised.
        try:
            rollout = raylite.get(call)
        except WORKER_LOST_ERRORS as error:
            self._replace(worker, error)
            return None
        if worker.is_starting:
            worker.is_starting = False
            return None
        worker.deaths = 0
        return rollout  # type: ignore[no-any-return]

    def _replace(self, worker: _Worker, error: Exception) -> None:
        self._idle = [each for each in self._idle if each is not worker]
        self._calls = {call: each for call, each in self._calls.items() if each is not worker}
        raylite.kill(worker.actor)
        self.restarts += 1
        successor = self._start(worker.index, worker.deaths + 1)
        successor.is_starting = True
        self._calls[successor.actor.spaces.remote()] = successor
        if successor.deaths >= _DEATHS_IN_A_ROW:
            raise RuntimeError(
                f"Rollout worker {worker.index} has died {successor.deaths} times in a row without "
                "finishing a rollout. To debug its environment, set num_env_runners to 0. The "
                f"last cause: {error}"
            ) from error
        if worker.deaths == 0:
            notice(f"Rollout worker {worker.index} has died, and is being replaced: {error}")

    def close(self) -> None:
        workers, self._workers, self._calls, self._idle = self._workers, {}, {}, []
        if workers and raylite.is_initialized():
            with suppress(exceptions.RayError, ValueError):  # The session may have ended.
                closing = [worker.actor.close.remote() for worker in workers.values()]
                raylite.wait(closing, num_returns=len(closing), timeout=_CLOSE_S, fetch_local=False)
                for worker in workers.values():
                    raylite.kill(worker.actor)
        vars(self).pop("_spec", None)
