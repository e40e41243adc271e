"""The settings of the built-in model, for `config.rl_module(model_config=...)`."""

from __future__ import annotations

from typing import Any

__all__ = ["DefaultModelConfig"]


class DefaultModelConfig(dict[str, Any]):
    """Takes any setting of `model`. Those that it is not given keep the algorithm's defaults."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(settings)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{name} was not given, so it has the algorithm's default.")
        return self[name]

    __setattr__ = dict.__setitem__
