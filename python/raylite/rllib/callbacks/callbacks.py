"""The base class of callbacks."""

from __future__ import annotations

from typing import Any

__all__ = ["RLlibCallback"]


class RLlibCallback:
    """Override any of these. The algorithm and each env runner make their own instance.

    All arguments are passed by name, and a method need list only those that it uses. Every method
    may take `metrics_logger`. Those for episodes may take `episode`, `env_index`, `env_runner`,
    `rl_module`, and `env`, whose `envs` are the runner's environments.
    """

    def on_algorithm_init(self, **arguments: Any) -> None:
        """`algorithm` is ready to train."""

    def on_train_result(self, **arguments: Any) -> None:
        """`algorithm` has ended an iteration. Changes to `result` are reported."""

    def on_evaluate_start(self, **arguments: Any) -> None:
        """`algorithm` is about to evaluate."""

    def on_evaluate_end(self, **arguments: Any) -> None:
        """`algorithm` has evaluated. Changes to `evaluation_metrics` are reported."""

    def on_checkpoint_loaded(self, **arguments: Any) -> None:
        """`algorithm` has been restored."""

    def on_environment_created(self, **arguments: Any) -> None:
        """`env_runner` has made the environments in `env.envs`, from `env_context`."""

    def on_sub_environment_created(self, **arguments: Any) -> None:
        """`worker` has made one `sub_environment`, from `env_context`."""

    def on_episode_created(self, **arguments: Any) -> None:
        """`episode` exists, and has no observation yet."""

    def on_episode_start(self, **arguments: Any) -> None:
        """`episode` has its first observation."""

    def on_episode_step(self, **arguments: Any) -> None:
        """`episode` has one more step."""

    def on_episode_end(self, **arguments: Any) -> None:
        """`episode` is over, and holds all of its steps. Its environment has not been reset."""

    def on_sample_end(self, **arguments: Any) -> None:
        """`env_runner` has ended a rollout. `samples` lists the parts of episodes that it took."""
