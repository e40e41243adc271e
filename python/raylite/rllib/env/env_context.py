"""What the maker of an environment is given."""

from __future__ import annotations

from typing import Any

__all__ = ["EnvContext"]


class EnvContext(dict[str, Any]):
    """The `env_config`, and which copy this is. Workers count from 1; the learner is 0."""

    def __init__(
        self,
        env_config: dict[str, Any],
        worker_index: int = 0,
        vector_index: int = 0,
        num_workers: int = 0,
    ) -> None:
        super().__init__(env_config)
        self.worker_index = worker_index
        self.vector_index = vector_index
        self.num_workers = num_workers
