"""Builds the modules named `ray...`.

The module `ray.a.b` has the names in `__all__` of `raylite.compat._ray.a.b`, then those of
`raylite.a.b`, and exists if either does. So a public module of raylite needs no listing here, and
one that only Ray has is a new file under `_ray/`, or a line in `ALIASES`.

Each `ray` module is a separate object that forwards lookups. Were it raylite's module under a
second name, an import would write Ray's extra names into raylite, and hide `util.placement_group`.
"""

from __future__ import annotations

import builtins
import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from raylite._base.extras import LeftOut
from raylite._client import ray_alias
from raylite._core.client.submission import expire_definitions

_DATA_INTERFACES = "ray.data._internal.execution.interfaces"
# Each key is another name for a module and all its submodules.
ALIASES = {
    "ray.air.checkpoint": "ray.air",
    "ray.air.config": "ray.air",
    "ray.air.constants": "ray.tune.result",
    "ray.air.integrations": "ray.tune.integration",
    "ray.air.result": "ray.air",
    f"{_DATA_INTERFACES}.task_context": _DATA_INTERFACES,
    "ray.experimental.multiprocessing": "ray.util.multiprocessing",
    "ray.experimental.queue": "ray.util.queue",
    "ray.experimental.state": "ray.util.state",
    "ray.ray_constants": "ray._private.ray_constants",
    "ray.rllib.agents.callbacks": "ray.rllib.algorithms.callbacks",
    "ray.rllib.algorithms.dqn.dqn": "ray.rllib.algorithms.dqn",
    "ray.rllib.algorithms.dqn.dqn_torch_model": "ray.rllib.models.torch",
    "ray.rllib.algorithms.ppo.ppo": "ray.rllib.algorithms.ppo",
    "ray.rllib.algorithms.sac.sac": "ray.rllib.algorithms.sac",
    "ray.rllib.core.rl_module.apis.value_function_api": "ray.rllib.core.rl_module",
    "ray.rllib.core.rl_module.apis": "ray.rllib.core.rl_module",
    "ray.rllib.core.rl_module.multi_rl_module": "ray.rllib.core.rl_module",
    "ray.rllib.core.rl_module.rl_module": "ray.rllib.core.rl_module",
    "ray.rllib.core.rl_module.torch.torch_rl_module": "ray.rllib.core.rl_module.torch",
    "ray.rllib.connectors.env_to_module.flatten_observations": "ray.rllib.connectors.env_to_module",
    "ray.rllib.env.base_env": "ray.rllib.env",
    "ray.rllib.env.env_runner": "ray.rllib.env",
    "ray.rllib.env.multi_agent_episode": "ray.rllib.env",
    "ray.rllib.env.single_agent_episode": "ray.rllib.env",
    "ray.rllib.evaluation.episode": "ray.rllib.env",
    "ray.rllib.evaluation.episode_v2": "ray.rllib.env",
    "ray.rllib.evaluation.rollout_worker": "ray.rllib.env",
    "ray.rllib.evaluation": "ray.rllib.env",
    "ray.rllib.models.catalog": "ray.rllib.models",
    "ray.rllib.models.modelv2": "ray.rllib.models.torch",
    "ray.rllib.models.torch.fcnet": "ray.rllib.models.torch",
    "ray.rllib.models.torch.misc": "ray.rllib.models.torch",
    "ray.rllib.models.torch.torch_modelv2": "ray.rllib.models.torch",
    "ray.rllib.policy.policy": "ray.rllib.policy",
    "ray.rllib.policy.sample_batch": "ray.rllib.policy",
    "ray.rllib.utils.annotations": "ray.rllib.utils",
    "ray.rllib.utils.framework": "ray.rllib.utils",
    "ray.rllib.utils.metrics.learner_info": "ray.rllib.utils.metrics",
    "ray.rllib.utils.numpy": "ray.rllib.utils",
    "ray.rllib.utils.spaces.space_utils": "ray.rllib.utils",
    "ray.rllib.utils.spaces": "ray.rllib.utils",
    "ray.rllib.utils.test_utils": "ray.rllib.utils",
    "ray.rllib.utils.torch_utils": "ray.rllib.utils",
    "ray.services": "ray._private.services",
    "ray.state": "ray._private.state",
    "ray.train.base_trainer": "ray.train",
    "ray.train.context": "ray.train",
    "ray.train.torch.config": "ray.train.torch",
    "ray.tune.analysis.experiment_analysis": "ray.tune.analysis",
    "ray.tune.execution.placement_groups": "ray.tune.resources",
    "ray.tune.experiment.experiment": "ray.tune.experiment",
    "ray.tune.experiment.trial": "ray.tune.trial",
    "ray.tune.logger.logger": "ray.tune.logger",
    "ray.tune.search.bayesopt.bayesopt_search": "ray.tune.search.bayesopt",
    "ray.tune.search.bohb.bohb_search": "ray.tune.search.bohb",
    "ray.tune.search.concurrency_limiter": "ray.tune.search.searcher",
    "ray.tune.search.hyperopt.hyperopt_search": "ray.tune.search.hyperopt",
    "ray.tune.search.nevergrad.nevergrad_search": "ray.tune.search.nevergrad",
    "ray.tune.search.optuna.optuna_search": "ray.tune.search.optuna",
    "ray.tune.search.repeater": "ray.tune.search.searcher",
    "ray.tune.suggest": "ray.tune.search",
    "ray.tune.trainable.trainable": "ray.tune.trainable",
    "ray.tune.tune_config": "ray.tune",
    "ray.tune.utils.util": "ray.tune.utils",
    "ray.util.dask.scheduler": "ray.util.dask",
    "ray.worker": "ray._private.worker",
}

_EXTRAS = "raylite.compat._ray"
_INSTALL_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


class RayModule(ModuleType):
    """`__getattr__` is in the module's dict, so a name that has been cached costs nothing."""

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing a submodule binds it here, which must not hide a function of the same name.
        if isinstance(value, RayModule) and value.__name__ == f"{self.__name__}.{name}":
            found = _look_up(self, name)
            if callable(found):
                value = found
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return import_as_ray, (self.__name__,)


class Importer:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "ray" and not name.startswith("ray."):
            return None
        sources = _sources(name)
        if sources:
            spec = ModuleSpec(name, self, origin=[*sources.values()][-1], is_package=True)  # type: ignore[arg-type]
            spec.has_location = True
            return spec
        asker = sys._getframe(1).f_back
        if asker is not None and asker.f_globals.get("__name__") == "importlib.util":
            return None  # `find_spec` only asks. The parent's path is empty, so Ray is not found.
        # No `name=`: with it, `from ray import llm` would replace this message by its own.
        raise ModuleNotFoundError(_lacks(name))

    def create_module(self, spec: ModuleSpec) -> RayModule:
        return RayModule(spec.name)

    def exec_module(self, module: RayModule) -> None:
        # `importlib.util.LazyLoader` replaces the module's class, and its spec's `loader_state`.
        module.__class__ = RayModule
        sources = [importlib.import_module(name) for name in _sources(module.__name__)]
        vars(module).update(
            __doc__=sources[-1].__doc__,
            __sources__=sources,
            __getattr__=lambda name: _attribute(module, name),
            __dir__=lambda: sorted({*vars(module), *_public_names(module)}),
        )

    def find_distributions(self, context: Any = None) -> list[Any]:
        """Answer `importlib.metadata.version("ray")`, but stay out of lists of packages."""
        if str(getattr(context, "name", None)).lower() != "ray":
            return []
        from raylite.compat._distribution import RayDistribution

        return [RayDistribution()]


def install() -> None:
    """Make `import ray` mean raylite, even where Ray is installed. A second call does nothing.

    The alias holds in this process, in its tasks and actors on every node, and in the Python
    processes that any of them starts.

    Raises:
        RuntimeError: If this process has imported Ray already.
    """
    if is_installed():
        return
    if (other := sys.modules.get("ray")) is not None:
        where = getattr(other, "__file__", None) or "an unknown place"
        raise RuntimeError(
            f"`ray` was imported already, from {where}. Call raylite.compat.install() before "
            "anything imports it (in a notebook, restart the kernel), or use `raylite run`."
        )
    from raylite.compat import _members

    sys.meta_path.insert(0, Importer())
    _members.add()
    # A child of multiprocessing takes sys.path, and any other takes the variable.
    if ray_alias.FOLDER not in sys.path:
        sys.path.insert(1, ray_alias.FOLDER)
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if others[0] != ray_alias.FOLDER:
        os.environ["PYTHONPATH"] = os.pathsep.join(
            [ray_alias.FOLDER, *others] if any(others) else [ray_alias.FOLDER]
        )
    ray_alias.is_installed = True
    expire_definitions()


def is_installed() -> bool:
    """Return whether `import ray` means raylite in this process."""
    return ray_alias.is_installed


def import_as_ray(name: str) -> ModuleType:
    """Import a module of Ray's as raylite's, installing the alias first if need be."""
    install()
    return importlib.import_module(name)


def _sources(name: str) -> dict[str, str]:
    """Return the names and files of the modules that this one is made of."""
    for alias, real in ALIASES.items():
        if name == alias or name.startswith(f"{alias}."):
            name = real + name.removeprefix(alias)
            break
    rest = name.removeprefix("ray")
    # raylite's private modules have nothing to do with Ray's of the same name.
    roots = (_EXTRAS,) if "._" in rest else (_EXTRAS, "raylite")
    return {root + rest: path for root in roots if (path := _find(root + rest))}


def _find(name: str) -> str | None:
    # Not importlib.util.find_spec, which imports the parents. A finder holds the global import
    # lock, so it must not wait for a thread that is importing one of the parents.
    *packages, last = name.split(".")
    spec = PathFinder.find_spec(last, [os.path.join(_INSTALL_FOLDER, *packages)])
    # A folder that holds only a __pycache__ passes for a namespace package, and has no origin.
    return None if spec is None else spec.origin


def _look_up(module: RayModule, name: str) -> Any:
    """Return what the sources have under this name, or `...` if nothing."""
    for source in vars(module).get("__sources__", ()):
        if not source.__name__.startswith(_EXTRAS) or name in getattr(source, "__all__", ()):
            try:
                return getattr(source, name)
            except AttributeError as error:
                if isinstance(error, LeftOut):
                    raise
    return ...


def _attribute(module: RayModule, name: str) -> Any:
    if name == "__all__":
        return _public_names(module)
    value, full_name = _look_up(module, name), f"{module.__name__}.{name}"
    if callable(value):
        vars(module)[name] = value
    elif name.isidentifier() and not name.startswith("__") and _sources(full_name):
        value = importlib.import_module(full_name)
    elif value is ...:
        raise AttributeError(_lacks(full_name))
    return value


def _public_names(module: RayModule) -> list[str]:
    names: dict[str, None] = {}
    for source in vars(module)["__sources__"]:
        listed = getattr(source, "__all__", None)
        if listed is None and not source.__name__.startswith(_EXTRAS):
            listed = [name for name in vars(source) if not name.startswith("_")]
        names.update(dict.fromkeys(listed or ()))
    # A program's `from ray import *` must not lose `map` to raylite's.
    return [name for name in names if name not in vars(builtins)]


def _lacks(name: str) -> str:
    return (
        f"`ray` means raylite here, and raylite has no {name}. "
        "To use Ray itself, run without `raylite run` or raylite.compat.install()."
    )
