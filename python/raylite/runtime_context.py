"""Where the calling code runs: its job, node, worker, task and actor."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from raylite._client.actor_interface import load_interface
from raylite._client.runtime import require_runtime
from raylite._protocol import requests
from raylite.actor import ActorHandle

if TYPE_CHECKING:
    from raylite._client.worker_context import ActorIdentity, WorkerContext
    from raylite._core.client.execution import Call
    from raylite.runtime_env import RuntimeEnv

__all__ = ["RuntimeContext", "get_runtime_context"]

_NO_GROUP = b"\xff" * 16
_OTHER_ACCELERATORS = "FURIOSA", "HPU", "MBLT", "MLU", "NPU", "RBLN", "TPU", "TTNPU", "neuron_cores"


class _Id:
    """An id, as the older properties of `RuntimeContext` give it."""

    def __init__(self, kind: str, text: str) -> None:
        self._kind = kind
        self._text = text

    def hex(self) -> str:
        return self._text

    def binary(self) -> bytes:
        return bytes.fromhex(self._text)

    def is_nil(self) -> bool:
        return not self._text.strip("f")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Id) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return f"{self._kind}({self._text})"


class _OwnHandle(ActorHandle):
    """An actor's handle to itself. It has a ref only while in use, or the actor could never end.

    What it is pickled to is an ordinary handle.
    """

    def __init__(self, actor: ActorIdentity) -> None:
        vars(self).update(
            _ActorHandle__id=actor.actor_id, _ActorHandle__interface=load_interface(actor.interface)
        )

    def __getattr__(self, name: str) -> Any:
        if name == "_ActorHandle__ref":
            return require_runtime().client.refs.from_binary(vars(self)["_ActorHandle__id"])
        method = super().__getattr__(name)
        vars(self).pop(name, None)
        return method


class RuntimeContext:
    """Answers for whichever thread or coroutine asks. Ids are hex strings."""

    def get_job_id(self) -> str:
        return str(require_runtime().job["job_id"])

    def get_node_id(self) -> str:
        return str(require_runtime().node["node_id"])

    def get_worker_id(self) -> str:
        return require_runtime().worker_id

    def get_task_id(self) -> str | None:
        task = require_runtime().client.current_task()
        return None if task is None else task.hex()

    def get_task_name(self) -> str | None:
        call = _current_call()
        return None if call is None else call.name

    def get_task_function_name(self) -> str | None:
        call = _current_call()
        return None if call is None else call.callee.function_name

    def get_actor_id(self) -> str | None:
        actor = _actor()
        return None if actor is None else actor.actor_id.hex()

    def get_actor_name(self) -> str | None:
        """Return None outside an actor, and "" in one that has no name."""
        actor = _actor()
        return None if actor is None else actor.name[1] if actor.name else ""

    def get_assigned_resources(self) -> dict[str, float]:
        worker = require_runtime().worker
        if worker is None:
            raise AssertionError("A driver has no resources. Ask from a task or an actor.")
        call = worker.current_call()
        routine = worker.constructor or (None if call is None else call.callee)
        return {} if routine is None else dict(routine.description["resources"])

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        """Has a key for each of Ray's kinds of accelerator, of which raylite assigns only GPUs."""
        others: dict[str, list[str]] = {kind: [] for kind in _OTHER_ACCELERATORS}
        return {"GPU": [str(gpu) for gpu in get_gpu_ids()], **others}

    get_resource_ids = get_accelerator_ids

    def get_node_labels(self) -> dict[str, str]:
        """Return this node's labels. A driver on a machine with no node gets none."""
        node_id, nodes = self.get_node_id(), require_runtime().client.request(requests.ListNodes())
        return next((dict(node["Labels"]) for node in nodes if node["NodeID"] == node_id), {})

    def get_placement_group_id(self) -> str | None:
        group = _group()
        return None if group is None else group[0].hex()

    def get_runtime_env_string(self) -> str:
        return self.runtime_env.serialize()

    def get_session_name(self) -> str:
        return require_runtime().session.name

    def is_local_mode(self) -> bool:
        """Return whether tasks and actors share the driver's process. Ray has no such method."""
        return bool(require_runtime().job.get("local_mode"))

    def get_temp_dir(self) -> str:
        return os.path.dirname(require_runtime().session.path)

    def is_canceled(self) -> bool:
        """Return whether `cancel` has been called on the task or actor call that asks."""
        worker = _worker("is_canceled()")
        call = worker.current_call()
        return call is not None and call.is_cancelled

    def is_stream_dropped(self) -> bool:
        """In a generator with back-pressure, return whether a pause has found its reader gone."""
        from raylite._client.worker_context import is_stream_dropped

        return is_stream_dropped.get()

    def get(self) -> dict[str, Any]:
        names = "job_id", "node_id", "namespace", "task_id", "actor_id"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def namespace(self) -> str:
        return str(require_runtime().job["namespace"])

    @property
    def gcs_address(self) -> str:
        """The address that `init` takes to attach to this cluster."""
        runtime = require_runtime()
        return runtime.address

    @property
    def current_placement_group_id(self) -> _Id:
        """Outside a group, an id whose `is_nil()` is true."""
        return _Id("PlacementGroupID", self.get_placement_group_id() or _NO_GROUP.hex())

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        group = _group()
        return group is not None and group[2]

    @property
    def runtime_env(self) -> RuntimeEnv:
        """With what it inherits, and with URIs for files. It can be given to another task."""
        from raylite._client.runtime_env.submission import public_fields
        from raylite.runtime_env import RuntimeEnv

        return RuntimeEnv(_validate=False, **public_fields(require_runtime()))

    @property
    def current_actor(self) -> ActorHandle:
        actor = _actor()
        if actor is None:
            raise RuntimeError("current_actor exists only in an actor. Ask from one's method.")
        return _OwnHandle(actor)

    @property
    def was_current_actor_reconstructed(self) -> bool:
        actor = _actor()
        if actor is None:
            raise AssertionError("Only an actor can have been restarted. Ask from one's method.")
        return actor.restart_count > 0

    @property
    def job_id(self) -> _Id:
        return _Id("JobID", self.get_job_id())

    @property
    def node_id(self) -> _Id:
        return _Id("NodeID", self.get_node_id())

    @property
    def task_id(self) -> _Id | None:
        text = self.get_task_id()
        return None if text is None else _Id("TaskID", text)

    @property
    def actor_id(self) -> _Id | None:
        text = self.get_actor_id()
        return None if text is None else _Id("ActorID", text)


def get_runtime_context() -> RuntimeContext:
    """Return the context of the calling driver, task or actor."""
    require_runtime()
    return RuntimeContext()


def get_gpu_ids() -> list[int] | list[str]:
    """Return the GPUs of this task or actor.

    The ids are numbers, or the entries of CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES if the node
    or the runtime_env has set that. MIG instances have UUIDs.
    """
    worker = require_runtime().worker
    return [] if worker is None else list(worker.gpu_ids)


def _worker(what: str) -> WorkerContext:
    worker = require_runtime().worker
    if worker is None:
        raise RuntimeError(f"{what} has no meaning in a driver. Ask from a task or an actor.")
    return worker


def _actor() -> ActorIdentity | None:
    worker = require_runtime().worker
    return None if worker is None else worker.actor


def _group() -> tuple[bytes, int, bool] | None:
    worker = require_runtime().worker
    return None if worker is None else worker.group


def _current_call() -> Call | None:
    worker = require_runtime().worker
    return None if worker is None else worker.current_call()
