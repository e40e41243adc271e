"""Ray's tasks, actors and object store in a few megabytes: `import raylite as ray`."""

import typing as _typing

from raylite import actor, exceptions, remote_function, runtime_context
from raylite._api.lifecycle import init, is_initialized, shutdown
from raylite._api.objects import (
    available_resources,
    cancel,
    cluster_resources,
    explain,
    get,
    nodes,
    put,
    wait,
)
from raylite._api.remote import remote
from raylite._base.version import __version__
from raylite._client import ray_alias as _ray_alias
from raylite._client.generators import DynamicObjectRefGenerator, ObjectRefGenerator
from raylite._core.client.refs import ObjectRef
from raylite.actor import get_actor, kill, method
from raylite.runtime_context import get_gpu_ids, get_runtime_context

__all__ = [
    "DynamicObjectRefGenerator",
    "ObjectRef",
    "ObjectRefGenerator",
    "__version__",
    "actor",
    "available_resources",
    "cancel",
    "cluster_resources",
    "exceptions",
    "explain",
    "get",
    "get_actor",
    "get_gpu_ids",
    "get_runtime_context",
    "init",
    "is_initialized",
    "kill",
    "method",
    "nodes",
    "put",
    "remote",
    "remote_function",
    "runtime_context",
    "shutdown",
    "wait",
]

_LAZY_MODULES = (
    "autoscaler",
    "cluster_utils",
    "compat",
    "data",
    "experimental",
    "global_state",
    "job_submission",
    "rllib",
    "runtime_env",
    "serve",
    "train",
    "tune",
    "util",
)
# Not in `__all__`: `import *` would load them, and hide the built-in `map`.
_LAZY_NAMES = {
    "_by_stable_name": "raylite._core.serialization.stable_names",
    "Executor": "raylite._api.parallel.executor",
    "LoggingConfig": "raylite._client.logging_config",
    "map": "raylite._api.parallel.mapping",
    "profile": "raylite._api.profiling",
    "timeline": "raylite.util.state._timeline",
}


def _install_ray_alias() -> None:
    from raylite.compat import install

    install()


_ray_alias.install = _install_ray_alias

if _typing.TYPE_CHECKING:
    from raylite import autoscaler as autoscaler
    from raylite import cluster_utils as cluster_utils
    from raylite import compat as compat
    from raylite import data as data
    from raylite import experimental as experimental
    from raylite import global_state as global_state
    from raylite import job_submission as job_submission
    from raylite import rllib as rllib
    from raylite import runtime_env as runtime_env
    from raylite import serve as serve
    from raylite import train as train
    from raylite import tune as tune
    from raylite import util as util
    from raylite._api.parallel.executor import Executor as Executor
    from raylite._api.parallel.mapping import map as map
    from raylite._api.profiling import profile as profile
    from raylite._client.logging_config import LoggingConfig as LoggingConfig
    from raylite.util.state._timeline import timeline as timeline
else:

    def __getattr__(name):
        if name in _LAZY_NAMES:
            globals()[name] = getattr(__import__(_LAZY_NAMES[name], fromlist=[name]), name)
            return globals()[name]
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'raylite' has no attribute {name!r}")
        __import__(f"raylite.{name}")
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *_LAZY_MODULES, *_LAZY_NAMES})
