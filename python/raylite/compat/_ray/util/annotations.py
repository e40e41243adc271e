"""The decorators with which Ray, and libraries after it, mark how stable an API is."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

__all__ = ["Deprecated", "DeveloperAPI", "PublicAPI", "RayDeprecationWarning"]


class RayDeprecationWarning(DeprecationWarning):
    """Something marked with `Deprecated(warning=True)` was used."""


def PublicAPI(target: Any = None, /, *, stability: str = "stable", api_group: str = "") -> Any:
    return PublicAPI if target is None else target


def DeveloperAPI(target: Any = None, /) -> Any:
    return DeveloperAPI if target is None else target


def Deprecated(target: Any = None, /, *, message: str = "", warning: bool = False) -> Any:
    if target is None:
        return functools.partial(Deprecated, message=message, warning=warning)
    if not warning:
        return target
    text = f"{getattr(target, '__name__', 'This')} is deprecated. {message}".strip()
    if isinstance(target, property) and target.fget is not None:
        return target.getter(_warning_first(target.fget, text))
    if not isinstance(target, type):
        return _warning_first(target, text)
    target.__init__ = _warning_first(target.__init__, text)  # type: ignore[misc]
    return target


def _warning_first(function: Callable[..., Any], text: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def warn_and_call(*args: Any, **kwargs: Any) -> Any:
        warnings.warn(text, RayDeprecationWarning, stacklevel=2)
        return function(*args, **kwargs)

    return warn_and_call
