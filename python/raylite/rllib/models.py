"""Names for custom models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from raylite._base.validators import nonempty_text, show, suggest

__all__ = ["ModelCatalog"]

_models: dict[str, Callable[..., Any]] = {}


class ModelCatalog:
    @staticmethod
    def register_custom_model(model_name: str, model_class: Callable[..., Any]) -> None:
        """Let a name stand for `model_class(input_shape, num_outputs, **custom_model_config)`.

        That makes a `torch.nn.Module`, which maps a batch of inputs to one tensor of outputs.
        """
        nonempty_text("model_name", model_name)
        if not callable(model_class):
            raise TypeError(f"model_class must be a class or a function, not {show(model_class)}.")
        _models[model_name] = model_class


def _resolve(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if given not in _models:
        raise ValueError(
            f"No custom_model is named {given!r}. Pass the class itself, or call ModelCatalog."
            f"register_custom_model() first. {suggest(given, _models) if _models else ''}".strip()
        )
    return _models[given]
