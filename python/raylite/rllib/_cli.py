"""The `rllib` command."""

from __future__ import annotations

import argparse
import atexit
import os
import re
import shlex
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import raylite
from raylite import tune
from raylite._base import commands as cli
from raylite._base.validators import require, show, suggest, warn_ignored
from raylite.exceptions import RayError
from raylite.rllib import _checkpoints, _envs, _results, _settings, _yaml
from raylite.rllib._notices import notice
from raylite.rllib._rules import merged, raise_all
from raylite.rllib.algorithms.algorithm import Algorithm
from raylite.rllib.algorithms.registry import ALGORITHMS, get_algorithm_class

_COLUMNS = {
    "timesteps_total": "steps",
    "episode_reward_mean": "return",
    "episode_len_mean": "length",
}
_TUNES_COUNTS = ("training_iteration", "time_total_s", "time_since_restore", "timestamp")
_OPEN_KEYS = re.compile(r"(evaluation|info|learners|.*(policy_reward|_returns?)_(mean|min|max))/")
_CHECKPOINT_KEYS = {"checkpoint_freq", "checkpoint_config", "keep_checkpoints_num"}
# Flags that set the key of the same name in an experiment.
_KEYS = ("run", "env", "restore", "num_samples", "checkpoint_freq", "storage_path", "max_failures")


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    parser = cli.Parser(prog="rllib", description="Train and evaluate policies.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train a policy, through Tune")
    train.set_defaults(command=_train, parser=train, ignored=())
    add = train.add_argument
    add("--run", "--algo", metavar="NAME", help=", ".join(ALGORITHMS))
    add("--env", help="an id of gymnasium's, or module:Class")
    add("--config", metavar="JSON", help="settings that differ from the defaults")
    add("--stop", metavar="JSON", help="results to stop at (default: the reward threshold)")
    add("-f", "--config-file", metavar="FILE", help="experiments in YAML; flags override it")
    add("--restore", metavar="CHECKPOINT", help="go on from it, with its settings as defaults")
    add("--address", "--ray-address", metavar="HOST:PORT", help="a cluster to train on")
    add("--num-cpus", "--ray-num-cpus", type=int, metavar="N", help="of a new local node")
    add("--experiment-name", metavar="NAME", help="of the folder for results")
    add("--storage-path", "--local-dir", metavar="FOLDER", help="default: ~/ray_results")
    add("--num-samples", type=int, metavar="N", help="how often to run each variant")
    add("--checkpoint-freq", type=int, metavar="N", help="default: every 10, keeping the last 3")
    add("--checkpoint-at-end", action="store_true", help=argparse.SUPPRESS)  # Always on.
    add("--max-failures", type=int, metavar="N", help="restarts from the latest checkpoint")
    add(
        "-v",
        dest="verbose",
        action="count",
        default=0,
        help="print each iteration; -vv: with losses",
    )
    cli.add_ignored(train, "--framework")
    cli.add_ignored(train, "--torch", has_value=False)

    evaluate = commands.add_parser("evaluate", aliases=["rollout"], help="play from a checkpoint")
    evaluate.set_defaults(command=_evaluate, parser=evaluate, ignored=())
    add = evaluate.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="or the folder of its trial or experiment")
    add("--episodes", type=int, default=10, metavar="N", help="default: 10")
    add("--seed", type=int, help="to play the same episodes again")
    add("--env", help="default: the checkpoint's")
    add("--config", metavar="JSON", help="settings that differ from the checkpoint's")
    cli.add_ignored(evaluate, "--run", "--algo")

    options = vars(parser.parse_args(arguments))
    sys.path.append(os.getcwd())  # For --env=module:Class. Workers get the driver's path.
    try:
        return cli.run(options.pop("parser"), options.pop("command"), options, RayError)
    except ImportError as error:
        print(f"rllib: {error}", file=sys.stderr)
        return 1
    finally:
        raylite.shutdown()


class _IterationPrinter(tune.Callback):
    """Prints a line for each iteration. Tune's verbose line would repeat most values."""

    def __init__(self, has_losses: bool) -> None:
        self._has_losses = has_losses

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        line = (
            "{trial} iteration {training_iteration}: {timesteps_total:,} steps, {episodes_total:,} "
            "episodes, return {episode_reward_mean:.1f} ({episode_reward_min:.1f} to "
            "{episode_reward_max:.1f}), {num_env_steps_sampled_throughput_per_sec:,.0f} steps/s"
        ).format(trial=trial, **result)
        learners = result["learners"]
        losses = tune.utils.flatten_dict(learners.get("default_policy", learners))
        losses = losses if self._has_losses else {}
        print(line, *(f"{name}={value:.3g}" for name, value in losses.items()), flush=True)


def _train(options: dict[str, Any]) -> None:
    specs, mistakes = _specs(options), list[Exception]()
    for name, spec in specs.items():
        try:
            specs[name] = _completed(spec)
        except (TypeError, ValueError) as error:
            place = f"In {name}: " if len(specs) > 1 else ""
            mistakes += [ValueError(f"{place}{each}") for each in getattr(error, "each", [error])]
    raise_all(mistakes)
    experiments = [tune.Experiment.from_json(name, spec) for name, spec in specs.items()]
    raylite.init(options["address"], num_cpus=options["num_cpus"])
    trials = tune.run(
        experiments,
        callbacks=[_IterationPrinter(options["verbose"] > 1)] if options["verbose"] else None,
        progress_reporter=tune.CLIReporter(metric_columns=_COLUMNS),
        raise_on_failed_trial=False,
    ).trials
    for trial in trials:
        if trial.checkpoint is not None:
            print(f"To try {trial}: rllib evaluate {shlex.quote(str(trial.checkpoint._location))}")
    if failed := [trial for trial in trials if trial.status == trial.ERROR]:
        raise cli.Failure(f"{len(failed)} of {len(trials)} failed. See {failed[0].error_file}.")


def _specs(options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the experiments by name: those of the file, if any, as the flags change them."""
    path, name = options["config_file"], options["experiment_name"]
    specs: Any = {} if path is None else _yaml.read_file(path)
    if not isinstance(specs, dict) or (path is not None and not specs):
        raise ValueError(f"{path} must map names to experiments, each with run, env and config.")
    if path is None or specs.keys() & {"run", "env"}:  # One experiment needs no name.
        specs = {"": specs}
    if name and len(specs) > 1:
        raise ValueError(f"--experiment-name names one experiment, and {path} has {len(specs)}.")
    named = {}
    for key, given in specs.items():
        require(f"The experiment {key!r}", given, (dict,), "a mapping with run, env and config")
        spec = {field: value for field, value in given.items() if value is not None}
        spec.update({field: options[field] for field in _KEYS if options[field] is not None})
        if options["stop"] is not None:
            spec["stop"] = _yaml.parse_mapping(options["stop"], "--stop")
        require("config", spec.setdefault("config", {}), (dict,), "a mapping of settings")
        if options["config"] is not None:
            spec["config"] = {
                **spec["config"],
                **_yaml.parse_mapping(options["config"], "--config"),
            }
        stamp = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}"
        named[name or str(key) or f"{spec.get('run', 'restored')}_{stamp}"] = spec
    return named


def _completed(spec: dict[str, Any]) -> dict[str, Any]:
    """Check an experiment before anything starts, and fill in what it leaves out."""
    if spec.pop("pass_criteria", None):
        warn_ignored("pass_criteria", "only RLlib's own tests read it")
    changes = spec["config"]
    if "env" in spec:
        changes = {**changes, "env": spec.pop("env")}
    saved = {}
    if "restore" in spec:
        spec["restore"] = folder = _located(spec["restore"])
        about, arrays = _checkpoints.load(folder)
        spec.setdefault("run", about["algorithm"])
        saved = _checkpoints.settings_in(about, arrays, set(changes))
        if creator := saved.pop("env_creator", None):
            tune.register_env(saved["env"], creator)
        if get_algorithm_class(spec["run"])._name != about["algorithm"]:
            raise ValueError(f"{about['algorithm']} wrote {folder}, so {spec['run']} cannot go on.")
    if "run" not in spec:
        raise ValueError(f"Name an algorithm with --run, or `run:`. Choose from {[*ALGORITHMS]}.")
    spec["run"] = kind = get_algorithm_class(spec["run"])
    config = kind._as_config(saved).update_from_dict(changes)
    if config.env is None:
        raise ValueError("Name an environment with --env, or `env:`, such as CartPole-v1.")
    envs = config.env["grid_search"] if isinstance(config.env, dict) else [config.env]
    sources = {env: _envs.find(env) for env in envs}
    spec["config"] = config.to_dict()

    if spec.get("stop"):
        _check_stop(spec["stop"], config)
    else:
        goals = {env: source.reward_threshold for env, source in sources.items()}
        spec["stop"] = partial(_has_reached_goal, goals)
        for env, goal in goals.items():
            end = "Ctrl-C, since it has no reward threshold" if goal is None else f"{goal:g}"
            notice(f"With no --stop, training on {env} goes on until {end}.")
    if not spec.keys() & _CHECKPOINT_KEYS:
        spec.update(checkpoint_freq=10, keep_checkpoints_num=3)
    return {"checkpoint_at_end": True, **spec}


def _has_reached_goal(
    goals: dict[str, float | None], trial_id: str, result: dict[str, Any]
) -> bool:
    goal = goals[result["config"]["env"]]
    return goal is not None and bool(result["episode_reward_mean"] >= goal)


def _check_stop(stop: Any, config: Any) -> None:
    """Refuse a key that results lack, since training would then never end."""
    require("stop", stop, (dict,), "a mapping such as {'timesteps_total': 10000}")
    known = [
        *_TUNES_COUNTS,
        *tune.utils.flatten_dict(_results.of_training([], _results.Counts(), {})),
    ]
    # Callbacks may add any key, and policies and agents add their names.
    has_callbacks = any(value for name, value in config.items() if name.startswith("callbacks_"))
    for name, limit in tune.utils.flatten_dict(stop).items():
        if name.startswith("evaluation/") and not config.evaluation_interval:
            raise ValueError(f"stop names {name!r}, so set evaluation_interval.")
        if not (name in known or has_callbacks or _OPEN_KEYS.match(name)):
            raise ValueError(f"stop names {name!r}, which results lack. {suggest(name, known)}")
        if not isinstance(limit, (int, float)):
            raise ValueError(f"stop[{name!r}] must be a number, not {show(limit)}.")


def _located(path: str) -> Any:
    try:
        copies = ExitStack()
        atexit.register(copies.close)
        return copies.enter_context(_checkpoints.located(path))
    except FileNotFoundError as error:
        raise ValueError(str(error)) from None


def _evaluate(options: dict[str, Any]) -> None:
    _settings.RULES["evaluation_duration"]("--episodes", options["episodes"])
    settings = _yaml.parse_mapping(options["config"] or "{}", "--config")
    if options["env"] is not None:
        settings["env"] = options["env"]
    folder = _located(options["checkpoint"])
    if "env_config" in settings and "env" not in settings:
        about, arrays = _checkpoints.load(folder)
        others = _checkpoints.part_of(arrays, "pickled").keys() - {"env_config"}
        with suppress(ValueError):  # The saved one does not load here, so this takes its place.
            saved = _checkpoints.settings_in(about, arrays, others).get("env_config")
            settings["env_config"] = merged(saved, settings["env_config"])
    algorithm = Algorithm.from_checkpoint(folder, **{"num_gpus": 0, **settings})
    try:
        result = algorithm.evaluate(options["episodes"], seed=options["seed"])
    finally:
        algorithm.stop()
    print(
        f"{options['episodes']} episodes: mean return {result['episode_reward_mean']:.1f} (from "
        f"{result['episode_reward_min']:.1f} to {result['episode_reward_max']:.1f}), mean length "
        f"{result['episode_len_mean']:.1f}"
    )
