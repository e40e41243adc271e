"""How the algorithms with replay explore: `exploration_config`, and noise on a model's weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from raylite._base.validators import optional
from raylite.rllib import _rules as rules
from raylite.rllib._networks import Array, Model
from raylite.rllib._settings import Settings, value_at

RANDOM = float("inf")  # The noise under which actions are uniform.

_EPSILON = {
    "initial_epsilon": 1.0,
    "final_epsilon": 0.02,
    "warmup_timesteps": 0,
    "epsilon_timesteps": 10_000,
    "epsilon_schedule": None,
}
_SCALE = {
    "initial_scale": 1.0,
    "final_scale": 0.02,
    "scale_timesteps": 10_000,
    "scale_schedule": None,
}
# The keys of each type, with their defaults. All types also take `random_timesteps`.
TYPES: dict[str, dict[str, Any]] = {
    "EpsilonGreedy": _EPSILON,
    "SoftQ": {"temperature": 1.0},
    "ParameterNoise": {"initial_stddev": 1.0},
    "OrnsteinUhlenbeckNoise": {"ou_base_scale": 0.1, "ou_theta": 0.15, "ou_sigma": 0.2, **_SCALE},
    "GaussianNoise": {"stddev": 0.1, **_SCALE, "final_scale": 1.0},
    "StochasticSampling": {},
}
_RULES: dict[str, rules.Rule] = {
    **dict.fromkeys(("initial_epsilon", "final_epsilon", "ou_theta"), rules.between(0, 1)),
    **dict.fromkeys(("temperature", "initial_stddev"), rules.above_zero),
    **dict.fromkeys(("ou_base_scale", "ou_sigma", "stddev"), rules.between(0)),
    **dict.fromkeys(("initial_scale", "final_scale"), rules.between(0)),
    **{f"{name}_timesteps": rules.count(0) for name in ("random", "warmup", "epsilon", "scale")},
    "epsilon_schedule": optional(rules.schedule(rules.between(0, 1))),
    "scale_schedule": optional(rules.schedule(rules.between(0))),
}


def rule(*types: str) -> rules.Rule:
    """Make the rule of `exploration_config`. The first of these types is the default."""

    def check(name: str, value: Any) -> rules.Converted:
        value = {} if value is None else value
        rules.mapping(name, value)
        given = value.get("type", types[0])
        kind = given if rules.is_searched(given) else str(given).removeprefix("PerWorker")
        if isinstance(kind, str) and kind not in types:
            raise ValueError(
                f"raylite does not support {name}['type']={given!r} for this algorithm. Choose "
                f"from {', '.join(types)}."
            )
        keys = ["random_timesteps", *TYPES[kind]] if isinstance(kind, str) else list(_RULES)
        table = {"type": lambda *_: None, **{key: _RULES[key] for key in keys}}
        checked = rules.parts(name, value, table)
        has_type = checked.keys() - {"random_timesteps"}
        return rules.Converted({"type": given, **checked} if has_type else checked)

    return check


def options_of(config: Settings) -> dict[str, Any]:
    """Return `exploration_config` with its defaults. With no type, the noise is the usual one."""
    given = config.exploration_config
    kind = given.get("type", "").removeprefix("PerWorker") or None
    return {"random_timesteps": 0, **TYPES.get(kind or "", {}), **given, "type": kind}


def noise_at(config: Settings, own: Any, steps: int) -> tuple[float, float]:
    """Return the noise of the first environment, and the least that any other has.

    The noise is an epsilon, or a factor of the noise on actions. `own` is the schedule that the
    algorithm has for it, which a schedule in `exploration_config` replaces. Ape-X keeps its range
    of noise, but does not go below such a schedule.
    """
    options, given = options_of(config), config.exploration_config
    if "initial_epsilon" in options:
        start, first, last = (options[f] for f in ("warmup_timesteps", *list(_EPSILON)[:2]))
        schedule = options["epsilon_schedule"] or [
            [start, first],
            [start + max(1, options["epsilon_timesteps"]), last],
        ]
    elif "initial_scale" in options:
        schedule = options["scale_schedule"] or [
            [0, options["initial_scale"]],
            [max(1, options["scale_timesteps"]), options["final_scale"]],
        ]
    else:  # The weights or the policy have the noise.
        schedule = {None: own, "ParameterNoise": 0.01}.get(options["type"], 0.0)
    level = value_at(schedule, steps)
    if not is_per_worker(config):
        return level, level
    has_schedule = given.keys() & {*_EPSILON, *_SCALE}
    return value_at(own, steps), level if has_schedule else 0.0


def is_per_worker(config: Settings) -> bool:
    kind = config.exploration_config.get("type", "")
    return bool(config.per_worker_exploration or kind.startswith("PerWorker"))


class ActionNoise:
    """Gaussian noise, or an Ornstein-Uhlenbeck process for each environment."""

    def __init__(self, config: Settings, size: int) -> None:
        self._options = options_of(config)
        self._state = np.zeros((0, size))

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        options, drawn = self._options, rng.standard_normal((count, self._state.shape[1]))
        if options["type"] != "OrnsteinUhlenbeckNoise":
            return np.asarray(options.get("stddev", 1.0) * drawn)
        if count > len(self._state):
            self._state = np.pad(self._state, [(0, count - len(self._state)), (0, 0)])
        state = self._state[:count]
        state += options["ou_sigma"] * drawn - options["ou_theta"] * state
        return np.asarray(2 * options["ou_base_scale"] * state)  # Actions span 2.


class WeightNoise:
    """Factorised Gaussian noise on a model's dense layers (Fortunato and others, 2017)."""

    def __init__(self, model: Any) -> None:
        self._shapes: list[tuple[int, ...]] = model.shapes

    def first_deviations(self, sigma0: float) -> Array:
        return self._vector(lambda rows: np.ones(rows), lambda n: np.full(n, sigma0 / math.sqrt(n)))

    def draw(self, rng: np.random.Generator) -> Array:
        def factor(size: int) -> Array:
            drawn = rng.standard_normal(size, np.float32)
            return np.asarray(np.sign(drawn) * np.sqrt(np.abs(drawn)))

        return self._vector(factor, factor)

    def _vector(self, of_rows: Any, of_columns: Any) -> Array:
        """A matrix is an outer product, and a bias that follows it counts as one more column."""
        parts: list[Array] = []
        bias = None
        for shape in self._shapes:
            if len(shape) == 2:
                rows, columns = of_rows(shape[0]), of_columns(shape[1] + 1)
                parts.append(np.outer(rows, columns[:-1]).ravel())
                bias = rows * columns[-1]
            else:
                is_bias = bias is not None and shape == bias.shape
                parts.append(bias if is_bias else np.zeros(math.prod(shape)))  # type: ignore[arg-type]
                bias = None
        return np.concatenate(parts, dtype=np.float32)


@contextmanager
def shifted(model: Model, shift: Array | None) -> Iterator[None]:
    """Add this to the model's weights for a while."""
    if shift is None:
        yield
        return
    weights = model.get_weights()
    model.set_weights(weights + shift)
    try:
        yield
    finally:
        model.set_weights(weights)


def log_softmax(logits: Array) -> Array:
    """Normalise along the last axis."""
    logits = logits - logits.max(-1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))
