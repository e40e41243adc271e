"""The settings of an algorithm, and the methods that set them."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from raylite._base.validators import require
from raylite._training.algorithms import ALGORITHMS, import_algorithm
from raylite.rllib import _callback_hooks as hooks
from raylite.rllib import _common_settings as common
from raylite.rllib import _module_settings as modules
from raylite.rllib import _other_settings as other
from raylite.rllib import _rules as rules

if TYPE_CHECKING:
    from raylite.rllib.algorithms.algorithm import Algorithm

__all__ = ["AlgorithmConfig"]

_Config = TypeVar("_Config", bound="AlgorithmConfig")


class AlgorithmConfig:
    """Settings are attributes, and also items. Each method that sets some returns the config.

    The methods are RLlib's groups, but any of them takes any setting. `to_dict()` lists them.
    """

    algo_class: ClassVar[type[Algorithm]]
    _ENVS_IN_ALL: ClassVar[int] = 16
    # A subclass has only its changes in these tables. _common_settings.py describes them.
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        **common.DEFAULTS,
        **hooks.DEFAULTS,
        **modules.DEFAULTS,
        "model": common.MODEL_DEFAULTS,
    }
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        **other.RULES,
        **hooks.RULES,
        **modules.RULES,
        **common.RULES,
    }
    _SPELLINGS: ClassVar[dict[str, str]] = {
        **other.SPELLINGS,
        **hooks.SPELLINGS,
        **common.SPELLINGS,
    }
    _MODEL_RULES: ClassVar[dict[str, rules.Rule]] = {**other.MODEL_RULES, **common.MODEL_RULES}

    def __init__(self) -> None:
        vars(self).update(copy.deepcopy(_table(type(self), "_DEFAULTS")))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A config that an earlier version pickled lacks the settings that have come since."""
        AlgorithmConfig.__init__(self)
        vars(self).update(state, model={**self.model, **state["model"]})

    def environment(self: _Config, env: Any = None, **settings: Any) -> _Config:
        """`env` is an id of gymnasium's, a registered name, or a class or function of a config.

        As in RLlib, `env_config` adds to the earlier one, unless it is for another environment.
        """
        if "env_config" in settings and (env is None or self.env in (None, env)):
            settings["env_config"] = rules.merged(self.env_config, settings["env_config"])
        return self.update_from_dict(settings if env is None else {"env": env, **settings})

    def training(self: _Config, **settings: Any) -> _Config:
        return self.update_from_dict(settings)

    env_runners = rollouts = resources = learners = debugging = reporting = training
    evaluation = exploration = api_stack = fault_tolerance = training
    multi_agent = checkpointing = experimental = python_environment = offline_data = training

    def callbacks(self: _Config, callbacks_class: Any = ..., **functions: Any) -> _Config:
        """Take subclasses of `RLlibCallback`, or functions such as `on_episode_end=...`."""
        classes = {} if callbacks_class is ... else {"callbacks_class": callbacks_class}
        return self.update_from_dict({**classes, **functions})

    def rl_module(self: _Config, **settings: Any) -> _Config:
        """For a custom `TorchRLModule`, `model_config` may hold anything that the class reads."""
        spec = settings.get("rl_module_spec")
        custom = getattr(spec, "module_class", None) or self.model["custom_model"]
        if hasattr(custom, "forward_inference") and (given := settings.pop("model_config", None)):
            own = getattr(spec, "model_config", None) or {}
            earlier = self.model["custom_model_config"]
            settings["model"] = {"custom_model_config": {**earlier, **given, **own}}
        return self.update_from_dict(settings)

    def framework(self: _Config, framework: str | None = None) -> _Config:
        return self.update_from_dict({"framework": framework})

    def update_from_dict(self: _Config, config_dict: dict[str, Any]) -> _Config:
        """Set all of these settings, or else none, and raise one error that has every mistake."""
        require("config", config_dict, (dict,), "a dict of settings")
        changed, mistakes = dict(vars(self)), list[Exception]()
        self._apply(config_dict, changed, mistakes)
        rules.raise_all(mistakes)
        vars(self).update(changed)
        return self

    @classmethod
    def from_dict(cls: type[_Config], config_dict: dict[str, Any]) -> _Config:
        return cls().update_from_dict(config_dict)

    @classmethod
    def overrides(cls, **settings: Any) -> dict[str, Any]:
        """Return these as a dict, for `evaluation_config` or a `PolicySpec`."""
        return settings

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
            if rules.is_searched(value):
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
        changed = (
            f"{name}={v!r}" for name, v in self.items() if repr(v) != repr(defaults.get(name))
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    @classmethod
    def _respelt(cls, key: str) -> str:
        if key in _table(cls, "_DEFAULTS"):
            return key
        return str(_table(cls, "_SPELLINGS").get(key, key))

    def _apply(
        self, given: dict[str, Any], into: dict[str, Any], mistakes: list[Exception]
    ) -> None:
        table, defaults = _table(type(self), "_RULES"), _table(type(self), "_DEFAULTS")
        for key, value in sorted(given.items(), key=lambda pair: _overrides(pair[0])):
            name = self._respelt(key)
            if value is None and key != name and _overrides(key):
                continue
            try:
                if name == "model" and not rules.is_searched(value):
                    value = self._merged_model(into[name], value)
                elif name != "model":
                    if name not in table:
                        raise ValueError(self._unknown(key))
                    value = rules.applied(table[name], key, value)
            except (TypeError, ValueError) as error:
                mistakes.append(error)
                continue
            if name not in defaults:
                into.pop(name, None)
            if isinstance(value, rules.Implied):
                unset = {k: v for k, v in value.if_unset.items() if not into[k]}
                self._apply({**unset, **value.settings}, into, mistakes)
            elif name in defaults or rules.is_searched(value):  # Each trial gets one of its values.
                into[name] = value

    def _merged_model(self, old: dict[str, Any], changes: Any) -> dict[str, Any]:
        defaults = copy.deepcopy(_table(type(self), "_DEFAULTS")["model"])
        merged = {**defaults, **({} if rules.is_searched(old) else old)}
        merged.update(self._checked_model("model", changes))
        return {k: v for k, v in merged.items() if k in defaults or rules.is_searched(v)}

    @classmethod
    def _checked_model(cls, name: str, changes: Any) -> dict[str, Any]:
        table, spellings = _table(cls, "_MODEL_RULES"), common.MODEL_SPELLINGS
        older = {old: table[new] for old, new in spellings.items() if new in table}
        checked = rules.parts(name, changes, {**table, **older})
        return {spellings.get(key, key): value for key, value in checked.items()}

    def _unknown(self, key: str) -> str:
        kind, name = type(self), self._respelt(key)
        owner = kind.__name__.removesuffix("Config")
        if name in _table(kind, "_RULES"):
            return f"raylite does not keep {key!r}: it can be set, and not read."
        if key in _table(kind, "_MODEL_RULES"):
            return f"{key!r} is a setting of the model. Write model={{{key!r}: ...}}."
        if key in ("train", "evaluate", "save"):
            return f"{key}() is a method of the algorithm. Make that with config.build()."
        if key == "learning_rate":
            return f"{owner} has no setting {key!r}. Did you mean 'lr'?"
        configs = {each: import_algorithm(each)._config_class for each in ALGORITHMS}
        if owners := [
            each for each, c in configs.items() if c._respelt(key) in _table(c, "_RULES")
        ]:
            return (
                f"{owner} has no setting {key!r}, which belongs to other algorithms "
                f"({', '.join(owners)}). Remove it."
            )
        known = [*_table(kind, "_RULES"), *_table(kind, "_SPELLINGS"), "model"]
        if near := difflib.get_close_matches(str(key), known, 1, 0.8):
            return f"{owner} has no setting {key!r}. Did you mean {near[0]!r}?"
        return f"{owner} has no setting {key!r}. {kind.__name__}().to_dict() lists its settings."

    @property
    def _envs_per_runner(self) -> int:
        if self.num_envs_per_env_runner != "auto":
            return int(self.num_envs_per_env_runner)
        if self.custom_resources_per_env_runner:  # A device, such as a robot, may serve one env.
            return 1
        return max(1, self._ENVS_IN_ALL // max(1, int(self.num_env_runners)))

    @property
    def _env_count(self) -> int:
        return self._envs_per_runner * max(1, int(self.num_env_runners))

    def _fragment_length(self, auto: int) -> int:
        return auto if self.rollout_fragment_length == "auto" else int(self.rollout_fragment_length)


def _overrides(key: object) -> bool:
    """Return whether this setting wins over those beside it, as a schedule does over a constant."""
    return str(key).endswith(("_schedule", "_fake_gpus"))


def _merged_tables(cls: type, name: str) -> dict[str, Any]:
    """Merge the tables of this name that a config's classes have."""
    merged: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        own = vars(base).get(name, {})
        model = (
            {"model": {**merged["model"], **own["model"]}} if "model" in merged.keys() & own else {}
        )
        merged.update({**own, **model})
    return merged


_table: Callable[[type, str], dict[str, Any]] = cache(_merged_tables)
