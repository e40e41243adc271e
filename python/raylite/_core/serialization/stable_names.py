"""Lets stored pickles outlive the moves of raylite's private modules.

Pickle names a function or class by the module that defines it, which for most of raylite is
private. So raylite's picklers write a call of `raylite._by_stable_name` instead, with a public name
such as "raylite:get", or with a key of `_STABLE` for something that has none. Version 1 of the
journal, of job records and of Tune's folders has private names, which `_MOVED` translates.

A name here is "module:qualname". A key of either table also stands for the names that extend it.
"""

from __future__ import annotations

import pickle
import sys
from contextlib import suppress
from functools import cache
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_POOL_RESULTS = "raylite.util.multiprocessing._results"

# A stable name, and where its object is defined now. After a move, change the right-hand side only.
_STABLE = {
    "ActorMethodInterface": "raylite._client.actor_interface:Method",
    "ActorSettings": "raylite._client.actor_interface:Settings",
    "ConfigView": "raylite.tune.search._space:_View",
    "ExpiredReference": "raylite.tune._pickles:Expired",
    "IterationPrinter": "raylite.rllib._cli:_IterationPrinter",
    "JobError": "raylite._client.jobs.link:JobError",
    "JobSupervisor": "raylite._worker.job_supervisor:JobSupervisor",
    "MetricFamily": "raylite._protocol.metrics:Family",
    "NotFoundError": "raylite._training.location:NotFoundError",
    "OptionTypeError": "raylite._base.validators:OptionTypeError",
    "OptionValueError": "raylite._client.init_options:OptionValueError",
    "PackageError": "raylite._client.runtime_env.archives:PackageError",
    "RayContext": "raylite._api.lifecycle:RayContext",
    "RemoteTraceback": "raylite._api.parallel.dispatch:RemoteTraceback",
    "SavedCheckpoint": "raylite._training.result:SavedCheckpoint",
    "ServeController": "raylite.serve._controller:ServeController",
    "ServeIngress": "raylite.serve._ingress:_ASGIIngressDeployment",
    "ServeLauncher": "raylite.serve._launcher:ServeLauncher",
    "ServePayload": "raylite.serve._pickling:Payload",
    "ServeProxy": "raylite.serve._proxy:ServeProxy",
    "ServeRecipe": "raylite.serve._launcher:Recipe",
    "ServeReplica": "raylite.serve._replica:ServeReplica",
    "StorageLocation": "raylite._training.location:Location",
    "TrainableParameter": "raylite.tune._parameters:Parameter",
    "TrainableProgress": "raylite.tune._progress:Progress",
    "WithParameters": "raylite.tune._parameters:WithParameters",
    "WriteError": "raylite._training.storage:WriteError",
    "find_or_make_class": "raylite._core.serialization.class_state:find_or_make_class",
    "has_reached_goal": "raylite.rllib._cli:_has_reached_goal",
    "import_as_ray": "raylite.compat._importer:import_as_ray",
    "join_array": "raylite._core.serialization.arrays:join_array",
    "join_tensor": "raylite._core.serialization.tensors:join_tensor",
    "list_generator_items": "raylite._client.generators:_list_items",
    "load_script_code": "raylite._core.serialization.script_code:load_script_code",
    "new_lock": "raylite.serve._pickling:_new_lock",
    "numpy_bit_generator": "raylite._core.serialization.numpy_versions:_bit_generator",
    "numpy_dtype": "raylite._core.serialization.numpy_versions:dtype_of",
    "numpy_seed_sequence": "raylite._core.serialization.numpy_versions:_seed_sequence",
    "ray": "raylite.compat._ray",
    "read_arrow": "raylite._core.serialization.arrow:read_arrow",
    "read_task_error": "raylite._client.errors:_read",
    "recall_filesystem": "raylite._training.keyless:_recall",
    "recall_location": "raylite._training.location:_recall",
    "recall_subtree": "raylite._training.keyless:_subtree",
    "restore_ref": "raylite._client.runtime:_restore_ref",
    "set_class_state": "raylite._core.serialization.class_state:set_class_state",
    # These are public, but not in the package around their module.
    "raylite:timeline": "raylite.util.state._timeline:timeline",
    "raylite.train:UserCallback": "raylite._training.callback:UserCallback",
    "raylite.tune:Checkpoint": "raylite._training.checkpoint:Checkpoint",
    "raylite.tune:CheckpointConfig": "raylite._training.config:CheckpointConfig",
    "raylite.tune:FailureConfig": "raylite._training.config:FailureConfig",
    "raylite.tune:RunConfig": "raylite._training.config:RunConfig",
    "raylite.tune:SyncConfig": "raylite._training.config:SyncConfig",
    "raylite.tune.error:StorageError": "raylite._training.location:StorageError",
    "raylite.tune.utils:flatten_dict": "raylite._training.values:flatten_dict",
    "raylite.tune.utils:merge_dicts": "raylite._training.values:merge_dicts",
    "raylite.tune.utils:unflatten_dict": "raylite._training.values:unflatten_dict",
    "raylite.util.multiprocessing.pool:AsyncResult": f"{_POOL_RESULTS}:AsyncResult",
    "raylite.util.multiprocessing.pool:IMapIterator": f"{_POOL_RESULTS}:IMapIterator",
}

# A name in version 1 of the stored formats that no longer exists, and its stable name.
_MOVED = {
    "raylite._actor_interface:Method": "ActorMethodInterface",
    "raylite._actor_interface:Settings": "ActorSettings",
    "raylite._api": "raylite",
    "raylite._errors:_read": "read_task_error",
    "raylite._generators": "raylite",
    "raylite._generators:_list_items": "list_generator_items",
    "raylite._init_options:OptionValueError": "OptionValueError",
    "raylite._jobs.link:JobError": "JobError",
    "raylite._jobs.supervisor:JobSupervisor": "JobSupervisor",
    "raylite._lifecycle": "raylite",
    "raylite._lifecycle:RayContext": "RayContext",
    "raylite._metric_sheet:Family": "MetricFamily",
    "raylite._options:OptionTypeError": "OptionTypeError",
    "raylite._parallel.dispatch:RemoteTraceback": "RemoteTraceback",
    "raylite._parallel.executor": "raylite",
    "raylite._parallel.mapping": "raylite",
    "raylite._remote": "raylite",
    "raylite._runtime:_restore_ref": "restore_ref",
    "raylite._runtime_env.archives:PackageError": "PackageError",
    "raylite._timeline": "raylite",
    "raylite.rllib._cli:_Narrator": "IterationPrinter",
    "raylite.tune._checkpoint": "raylite.tune",
    "raylite.tune._config": "raylite.tune",
    "raylite.tune._values": "raylite.tune.utils",
    "raylite.tune.trial:_Roster": "raylite.tune.trial:_TrialList",
    "raylite.tune.trial:_Saved": "SavedCheckpoint",
}

_STABLE_BY_DEFINITION = {definition: name for name, definition in _STABLE.items()}


def _by_stable_name(name: str) -> Any:
    return _find(name)  # A plain function, which pickle writes faster than a cached one.


_by_stable_name.__module__ = "raylite"  # Stored pickles name this function there.


def reduce(value: Any) -> tuple[Any, ...] | None:
    """Return how to pickle a function or class of raylite's, or None to leave that to pickle."""
    name = _stable_name(value.__module__, value.__qualname__)
    if name is None or _find(name) is not value:
        return None
    return _by_stable_name, (name,)


class Unpickler(pickle.Unpickler):
    """Also reads pickles that name modules of raylite which have moved."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("cloudpickle.cloudpickle", "subimport"):
            return self._import
        try:
            return super().find_class(module, name)
        except (AttributeError, ImportError):
            if (stable := _translate(f"{module}:{name}", _MOVED)) is None:
                raise
        return _find(stable)

    def _import(self, module: str) -> ModuleType:
        """Import a module, or return an empty one for a private module of raylite that is gone.

        cloudpickle sends a function with each submodule that the names in its code could spell, so
        `raylite.get(self._futures)` brought the module `raylite._futures` without using it.
        """
        try:
            __import__(module)
        except ModuleNotFoundError as error:
            if not (f"{error.name}".startswith("raylite.") and "._" in module):
                raise
            return ModuleType(module)
        return sys.modules[module]


def may_have_moved(error: AttributeError | ImportError, data: memoryview) -> bool:
    """Return whether `Unpickler` might read a pickle on which `pickle.loads` raised `error`."""
    if isinstance(error, ImportError):
        return f"{error.name}".startswith("raylite.")
    return b"raylite." in data.tobytes()  # Pickle's AttributeError has no field for the module.


@cache
def _find(name: str) -> Any:
    module, _, qualname = (_translate(name, _STABLE) or name).partition(":")
    __import__(module)
    found = sys.modules[module]
    for part in qualname.split("."):
        found = getattr(found, part)
    return found


@cache
def _stable_name(module: str, qualname: str) -> str | None:
    package, is_private, _ = module.partition("._")
    if not is_private:
        return None
    name = _translate(f"{module}:{qualname}", _STABLE_BY_DEFINITION) or f"{package}:{qualname}"
    with suppress(AttributeError):
        _find(name)
        return name
    return None


def _translate(name: str, table: dict[str, str]) -> str | None:
    """Replace the longest beginning of `name` that is a key of `table` and ends at "." or ":"."""
    start = name
    while start:
        if start in table:
            return table[start] + name[len(start) :]
        start = start[: max(start.rfind("."), start.rfind(":"), 0)]
    return None
