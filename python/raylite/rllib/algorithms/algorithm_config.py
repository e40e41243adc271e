"""The settings of an algorithm, and the methods that set them."""

from __future__ import annotations

import copy
import sys
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from raylite._base.validators import require, suggest
from raylite.rllib import _callback_hooks as hooks
from raylite.rllib import _common_settings as common
from raylite.rllib import _other_settings as other
from raylite.rllib._rules import Converted, Implied, Rule, mapping

if TYPE_CHECKING:
    from raylite.rllib.algorithms.algorithm import Algorithm

__all__ = ["AlgorithmConfig"]

_Config = TypeVar("_Config", bound="AlgorithmConfig")
_ENVS_IN_ALL = 16


class AlgorithmConfig:
    """Settings are attributes, and also items. Each method that sets some returns the config.

    The methods are RLlib's groups, but any of them takes any setting. `to_dict()` lists them.
    """

    algo_class: ClassVar[type[Algorithm]]
    # A subclass has only its changes in these tables. _common_settings.py describes them.
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        **common.DEFAULTS,
        **hooks.DEFAULTS,
        "model": common.MODEL_DEFAULTS,
    }
    _RULES: ClassVar[dict[str, Rule]] = {**other.RULES, **hooks.RULES, **common.RULES}
    _SPELLINGS: ClassVar[dict[str, str]] = {
        **other.SPELLINGS,
        **hooks.SPELLINGS,
        **common.SPELLINGS,
    }
    _MODEL_RULES: ClassVar[dict[str, Rule]] = {**other.MODEL_RULES, **common.MODEL_RULES}

    def __init__(self) -> None:
        vars(self).update(copy.deepcopy(_table(type(self), "_DEFAULTS")))

    def environment(self: _Config, env: Any = None, **settings: Any) -> _Config:
        """`env` is an id of gymnasium's, a registered name, or a class or function of a config."""
        return self.update_from_dict(settings if env is None else {"env": env, **settings})

    def training(self: _Config, **settings: Any) -> _Config:
        return self.update_from_dict(settings)

    env_runners = rollouts = resources = learners = debugging = reporting = training
    evaluation = exploration = rl_module = api_stack = fault_tolerance = training
    multi_agent = checkpointing = experimental = python_environment = offline_data = training

    def callbacks(self: _Config, callbacks_class: Any = ..., **functions: Any) -> _Config:
        """Take subclasses of `RLlibCallback`, or functions such as `on_episode_end=...`."""
        classes = {} if callbacks_class is ... else {"callbacks_class": callbacks_class}
        return self.update_from_dict({**classes, **functions})

    def framework(self: _Config, framework: str | None = None) -> _Config:
        return self.update_from_dict({"framework": framework})

    def update_from_dict(self: _Config, config_dict: dict[str, Any]) -> _Config:
        """Set all of these settings, or else none, and raise one error that has every mistake."""
        require("config", config_dict, (dict,), "a dict of settings")
        changed, mistakes = dict(vars(self)), list[Exception]()
        self._apply(config_dict, changed, mistakes)
        _raise_all(mistakes)
        vars(self).update(changed)
        return self

    @classmethod
    def from_dict(cls: type[_Config], config_dict: dict[str, Any]) -> _Config:
        return cls().update_from_dict(config_dict)

    def to_dict(self) -> dict[str, Any]:
        return {name: copy.copy(v) if type(v) in (dict, list) else v for name, v in self.items()}

    def copy(self: _Config, copy_frozen: bool | None = None) -> _Config:
        twin = type(self)()
        vars(twin).update(self.to_dict())
        return twin

    def build(self, env: Any = None) -> Algorithm:
        return self.algo_class(self, env)

    build_algo = build

    def validate(self) -> None:
        """Check the values once more: they may have been changed in place, or left to a search."""
        for name, value in self.items():
            if _is_searched(value):
                raise ValueError(
                    f"{name} is a search space. Give this config to Tuner as param_space, or give "
                    f"{name} one value."
                )
        self.update_from_dict(dict(self.items()))

    def items(self) -> Any:
        return vars(self).items()

    def keys(self) -> Any:
        return vars(self).keys()

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(self._respelt(key), default)

    def __contains__(self, key: str) -> bool:
        return self._respelt(key) in vars(self)

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(self._unknown(key))
        return self.get(key)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name if name.startswith("_") else self._unknown(name))
        return self.get(name)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update_from_dict({key: value})

    __setattr__ = __setitem__

    def __repr__(self) -> str:
        defaults = vars(type(self)())
        changed = (f"{name}={v!r}" for name, v in self.items() if repr(v) != repr(defaults[name]))
        return f"{type(self).__name__}({', '.join(changed)})"

    @classmethod
    def _respelt(cls, key: str) -> str:
        if key in _table(cls, "_DEFAULTS"):
            return key
        return str(_table(cls, "_SPELLINGS").get(key, key))

    def _apply(
        self, given: dict[str, Any], into: dict[str, Any], mistakes: list[Exception]
    ) -> None:
        rules = _table(type(self), "_RULES")
        # A schedule overrides the constant beside it, whichever comes first.
        for key, value in sorted(given.items(), key=lambda pair: _is_schedule(pair[0])):
            name = self._respelt(key)
            try:
                if name not in into and name not in rules:
                    raise ValueError(self._unknown(key))
                if value is None and _is_schedule(key):
                    continue
                if name == "model" and not _is_searched(value):
                    into[name] = self._merged_model(into[name], value, mistakes)
                    continue
                outcome = None if _is_searched(value) else rules[name](key, value)
            except (TypeError, ValueError) as error:
                mistakes.append(error)
                continue
            if isinstance(outcome, Implied):
                self._apply(outcome.settings, into, mistakes)
            elif name in into:
                into[name] = outcome.value if isinstance(outcome, Converted) else value

    def _merged_model(self, old: Any, changes: Any, mistakes: list[Exception]) -> dict[str, Any]:
        mapping("model", changes)
        rules, defaults = (
            _table(type(self), "_MODEL_RULES"),
            _table(type(self), "_DEFAULTS")["model"],
        )
        merged = {name: old.get(name, value) for name, value in copy.deepcopy(defaults).items()}
        for key, value in changes.items():
            name = common.MODEL_SPELLINGS.get(key, key)
            try:
                if name not in rules:
                    raise ValueError(f"model has no setting {key!r}. {suggest(key, defaults)}")
                outcome = None if _is_searched(value) else rules[name](f"model[{key!r}]", value)
            except (TypeError, ValueError) as error:
                mistakes.append(error)
                continue
            if name in merged:
                merged[name] = outcome.value if isinstance(outcome, Converted) else value
        return merged

    def _unknown(self, name: str) -> str:
        owner = type(self).__name__.removesuffix("Config")
        if name in _table(type(self), "_MODEL_RULES"):
            return f"{name!r} is a setting of the model. Write model={{{name!r}: ...}}."
        if name == "n_step":
            return f"{owner} has no setting {name!r}, which belongs to other algorithms. Remove it."
        older = [old for old in _table(type(self), "_SPELLINGS") if old in self]
        return f"{owner} has no setting {name!r}. {suggest(name, [*self.keys(), *older])}"

    @property
    def _envs_per_runner(self) -> int:
        if self.num_envs_per_env_runner != "auto":
            return int(self.num_envs_per_env_runner)
        if self.custom_resources_per_env_runner:  # A device, such as a robot, may serve one env.
            return 1
        return max(1, _ENVS_IN_ALL // max(1, int(self.num_env_runners)))

    @property
    def _env_count(self) -> int:
        return self._envs_per_runner * max(1, int(self.num_env_runners))

    def _fragment_length(self, auto: int) -> int:
        return auto if self.rollout_fragment_length == "auto" else int(self.rollout_fragment_length)


def _is_searched(value: Any) -> bool:
    """Return whether the value is a search space. Such a setting is checked in each trial."""
    sample = sys.modules.get("raylite.tune.search.sample")
    is_domain = sample is not None and isinstance(value, sample.Domain)
    return is_domain or (isinstance(value, dict) and "grid_search" in value)


def _is_schedule(key: object) -> bool:
    return str(key).endswith("_schedule")


@cache
def _table(cls: type, name: str) -> dict[str, Any]:
    """Merge the tables of this name that a config's classes have."""
    merged: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        own = vars(base).get(name, {})
        model = (
            {"model": {**merged["model"], **own["model"]}} if "model" in merged.keys() & own else {}
        )
        merged.update({**own, **model})
    return merged


def _raise_all(mistakes: list[Exception]) -> None:
    if len(mistakes) > 1:
        lines = "".join(f"\n- {mistake}" for mistake in mistakes)
        raise ValueError(f"{len(mistakes)} settings are wrong:{lines}")
    if mistakes:
        raise mistakes[0]
