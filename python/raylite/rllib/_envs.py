"""Finds the environment that a config names, and makes copies of it."""

from __future__ import annotations

import importlib
import pkgutil
import re
import warnings
from collections.abc import Callable
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any, NamedTuple

from raylite._base.extras import import_extra, missing
from raylite._base.signatures import signature
from raylite._base.validators import suggest
from raylite.rllib.env import EnvContext
from raylite.tune.registry import get_env_creator

_ATARI_ID = re.compile(r"(ALE/)?([A-Za-z0-9]+?)(-ram)?(Deterministic|NoFrameskip)?-v([045])")


class EnvSource(NamedTuple):
    """Makes the environment in any process: from a function of a context, or from its spec."""

    creator: Callable[[EnvContext], Any] | None = None
    spec: Any = None
    options: dict[str, Any] = {}  # noqa: RUF012
    notice: str | None = None

    @property
    def reward_threshold(self) -> float | None:
        return getattr(self.spec, "reward_threshold", None)

    def shows_pixels(self, env_config: dict[str, Any]) -> bool:
        if self.spec is None or not _is_atari(self.spec):
            return False
        return bool({**self.spec.kwargs, **self.options, **env_config}.get("obs_type") != "ram")

    def make(self, context: EnvContext, model: dict[str, Any]) -> tuple[Any, bool]:
        """Return a new environment, and whether it is an Atari game."""
        if self.creator is not None:
            env = self.creator(context) if _takes_argument(self.creator) else self.creator()  # type: ignore[call-arg]
        else:
            options = {"disable_env_checker": True, **self.options, **context}
            if _is_atari(self.spec):
                ale = import_extra("ale_py", "An Atari game", "atari")
                ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
            if self.shows_pixels(context):
                options.setdefault("obs_type", "grayscale")
            env = _gymnasium().make(self.spec, **options)
        is_atari = hasattr(getattr(env, "unwrapped", None), "ale")
        if is_atari:
            from raylite.rllib._atari import prepared

            env = prepared(env, model["dim"], model["framestack"])
        return env, is_atari

    def make_vector(self, env_config: dict[str, Any], count: int) -> Any:
        """Return that many copies in the environment's own vectorised form, if it has a plain one.

        Atari's is left out, since it also changes the frames, the lives and the rewards.
        """
        spec = self.spec
        if spec is None or not spec.vector_entry_point or spec.additional_wrappers:
            return None
        if env_config or _is_atari(spec):  # The two forms need not take the same arguments.
            return None
        env = _gymnasium().make_vec(spec, count, "vector_entry_point")
        mode = getattr(env.metadata.get("autoreset_mode"), "value", None)
        spaces, seen = _gymnasium().spaces, env.single_observation_space
        has_arrays = isinstance(seen, spaces.Box) and len(seen.shape) > 0
        if mode == "NextStep" and has_arrays and env.single_action_space.shape is not None:
            return env
        env.close()
        return None


def find(env: Any) -> EnvSource:
    gymnasium = _gymnasium()
    if env is None:
        raise ValueError(
            "No environment is set. Call config.environment('CartPole-v1'), or pass env=."
        )
    creator = get_env_creator(env) if isinstance(env, str) else env
    if creator is not None:
        return EnvSource(creator)
    module, _, name = env.rpartition(":")
    if module:
        imported = importlib.import_module(module)
        if name not in gymnasium.registry and callable(getattr(imported, name, None)):
            return EnvSource(getattr(imported, name))
    if name not in gymnasium.registry and re.fullmatch(r"[\w.]+\.\w+", env):
        try:
            return EnvSource(pkgutil.resolve_name(env))
        except (ImportError, AttributeError) as error:
            raise ValueError(
                f"The environment {env!r} is not registered, and does not import: {error}"
            ) from error
    if name not in gymnasium.registry:
        return _find_unlisted(name, gymnasium.registry)
    return EnvSource(spec=gymnasium.registry[name])


def _find_unlisted(name: str, registry: dict[str, Any]) -> EnvSource:
    """Look for a later version, then among the Atari games, whose import registers them."""
    stem, _, version = name.rpartition("-v") if re.search(r"-v\d+$", name) else (name, "", "")
    versions = [s for s in registry.values() if s.id.rpartition("-v")[0] == stem and s.version]
    latest = max(versions, key=lambda spec: spec.version, default=None)
    if latest is not None and not _is_atari(latest) and int(version or -1) < latest.version:
        problem = "is retired" if version else "names no version"
        return EnvSource(spec=latest, notice=f"{name} {problem}, so this uses {latest.id}.")
    hint = ""
    if match := _ATARI_ID.fullmatch(name):
        namespace, game, ram, variant, version = match.groups("")
        if find_spec("ale_py") is not None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                importlib.import_module("ale_py")
            if name in registry:
                return EnvSource(spec=registry[name])
            current = f"{namespace}{game}{variant.replace('Deterministic', '')}-v{version}"
            if current in registry:
                options: dict[str, Any] = {"obs_type": "ram"} if ram else {}
                if variant == "Deterministic":  # Skipping 4 frames hides SpaceInvaders' lasers.
                    options["frameskip"] = 3 if game == "SpaceInvaders" else 4
                shown = ", ".join(f"{key}={value!r}" for key, value in options.items())
                notice = f"{name} is retired, so this uses {current} with {shown}."
                return EnvSource(None, registry[current], options, notice)
        elif namespace or ram or variant:
            raise missing(f"The Atari game {name}", "atari")
        else:
            hint = f" {missing('An Atari game', 'atari')}"
    # With no near name, `suggest` would list all of gymnasium's environments.
    nearest = f" {suggest(name, near)}" if (near := get_close_matches(name, registry, 1)) else ""
    raise ValueError(
        f"No environment is named {name!r}.{nearest} For your own, call register_env(), or write "
        f"'module:Class'.{hint}"
    )


def _gymnasium() -> Any:
    return import_extra("gymnasium", "raylite.rllib", "rllib")


def _is_atari(spec: Any) -> bool:
    return str(spec.entry_point).startswith("ale_py")


def _takes_argument(creator: Callable[..., Any]) -> bool:
    try:
        signature(creator).bind(None)
    except TypeError:
        return False
    return True
