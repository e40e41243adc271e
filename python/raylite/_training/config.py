"""The settings of a training run. Each is checked where it is given."""

from __future__ import annotations

import os
from copy import copy
from dataclasses import dataclass, fields
from typing import Any

from raylite._base.validators import flag, ignored, nonempty_text, optional, require, show
from raylite._training.checks import check_count, check_mode
from raylite._training.location import Location, checked_path, redacted


@dataclass
class FailureConfig:
    """What happens when a trial or a trainer fails. The loss of a node is not counted.

    Args:
        max_failures: How often it goes on from its latest checkpoint. -1 means no limit.
        fail_fast: True ends the experiment at the first error, and "raise" also raises the error.
    """

    max_failures: int = 0
    fail_fast: bool | str = False
    _is_given = True  # False for the one that a `RunConfig` has by default.

    def __post_init__(self) -> None:
        check_count("max_failures", self.max_failures, -1)
        if self.fail_fast not in (True, False, "raise", "RAISE"):
            raise ValueError(
                f"fail_fast must be True, False or 'raise', not {show(self.fail_fast)}."
            )
        if self.fail_fast and self.max_failures:
            raise ValueError(
                "fail_fast ends the run at the first error, so max_failures must be 0."
            )


@dataclass
class CheckpointConfig:
    """Which checkpoints are taken and kept.

    Args:
        num_to_keep: How many of the best to keep for each trial. The latest is kept as well.
        checkpoint_score_attribute: The metric that says which are best. The default is the newest.
        checkpoint_frequency: For a class, the iterations from one checkpoint to the next.
        checkpoint_at_end: Whether a class saves at its end. With a `Tuner`, the default is True.
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str = "max"
    checkpoint_frequency: int = 0
    checkpoint_at_end: bool | None = None

    def __post_init__(self) -> None:
        if self.num_to_keep is not None:
            check_count("num_to_keep", self.num_to_keep, 1)
        optional(nonempty_text)("checkpoint_score_attribute", self.checkpoint_score_attribute)
        check_mode(self.checkpoint_score_order, "checkpoint_score_order")
        check_count("checkpoint_frequency", self.checkpoint_frequency or 0, 0)
        optional(flag)("checkpoint_at_end", self.checkpoint_at_end)


@dataclass
class SyncConfig:
    """Has no effect: a trial's files always arrive with each checkpoint, and at its end."""

    sync_period: int = 300
    sync_timeout: int = 1800
    sync_artifacts: bool = False
    sync_artifacts_on_checkpoint: bool = True

    def __post_init__(self) -> None:
        reason = "a trial's files arrive with each checkpoint, and at its end"
        ignored(reason, 300)("sync_period", self.sync_period)
        ignored(reason, 1800)("sync_timeout", self.sync_timeout)
        ignored(reason, True)("sync_artifacts_on_checkpoint", self.sync_artifacts_on_checkpoint)


@dataclass
class RunConfig:
    """Where an experiment or a trainer's run is kept, when its trials stop, and what it shows.

    Args:
        name: The name of its folder. The default is the function's, with the time.
        storage_path: The parent of that folder: a path on the driver's machine, a URI such as
            "s3://bucket/runs", or a path in `storage_filesystem`. Formerly `local_dir`.
        storage_filesystem: One of `pyarrow.fs`.
        stop: A dict of metrics and the values at which a trial stops, a function of a trial's id
            and result, a `Stopper`, or a list of any of these.
        verbose: 0 shows only errors, 1 the status, 2 each trial's end, and 3 each result.
        log_to_file: Copies a trial's output into its folder: True, a file's name, or two names.
        worker_runtime_env: The runtime environment of a trainer's workers.
    """

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    storage_filesystem: Any = None
    failure_config: FailureConfig | None = None
    checkpoint_config: CheckpointConfig | None = None
    sync_config: SyncConfig | None = None
    verbose: int | None = None
    stop: Any = None
    callbacks: list[Any] | None = None
    progress_reporter: Any = None
    log_to_file: bool | str | tuple[str, str] = False
    local_dir: str | os.PathLike[str] | None = None
    worker_runtime_env: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        optional(nonempty_text)("name", self.name)
        if self.storage_path is not None and self.local_dir is not None:
            raise ValueError("local_dir is the older name of storage_path. Give only one of them.")
        if self.local_dir is not None:
            self.storage_path, self.local_dir = self.local_dir, None
        if self.storage_path is not None:
            self.storage_path = checked_path(
                "storage_path", self.storage_path, self.storage_filesystem
            )
        elif self.storage_filesystem is not None:
            raise ValueError("storage_filesystem needs a storage_path, such as 'bucket/runs'.")
        if self.failure_config is None:
            self.failure_config = FailureConfig()
            self.failure_config._is_given = False
        self.checkpoint_config = self.checkpoint_config or CheckpointConfig()
        require("failure_config", self.failure_config, (FailureConfig,), "a FailureConfig")
        require(
            "checkpoint_config", self.checkpoint_config, (CheckpointConfig,), "a CheckpointConfig"
        )
        require("sync_config", self.sync_config, (SyncConfig, type(None)), "a SyncConfig")
        if self.verbose not in (None, 0, 1, 2, 3):
            raise ValueError(f"verbose must be 0, 1, 2 or 3, not {show(self.verbose)}.")
        require("callbacks", self.callbacks, (list, tuple, type(None)), "a list of Callbacks")
        require("worker_runtime_env", self.worker_runtime_env, (dict, type(None)), "a dict")
        self._log_files()

    def __repr__(self) -> str:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        values["storage_path"] = self.storage_path and redacted(os.fspath(self.storage_path))
        return f"RunConfig({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    def _storage(self) -> Location:
        default = os.environ.get("RAYLITE_STORAGE_PATH") or "~/ray_results"
        given = default if self.storage_path is None else self.storage_path
        return Location.parse("storage_path", given, self.storage_filesystem)

    def _without_credentials(self) -> RunConfig:
        """Return a copy to keep in a file. A file system's pickle may have its keys in it."""
        bare = copy(self)
        bare.storage_path = self.storage_path and redacted(os.fspath(self.storage_path))
        bare.storage_filesystem = None
        return bare

    def _log_files(self) -> tuple[str, str] | None:
        given: Any = self.log_to_file
        if not given:
            return None
        names = ("stdout", "stderr") if given is True else given
        names = (names, names) if isinstance(names, str) else names
        if not isinstance(names, (list, tuple)) or [*map(type, names)] != [str, str]:
            raise ValueError(f"log_to_file must be a bool, a name or two names, not {show(given)}.")
        return names[0], names[1]
