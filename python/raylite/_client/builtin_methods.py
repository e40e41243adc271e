"""The methods that Ray gives every actor. They are loaded only when a program calls one."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import MethodType
from typing import Any

from raylite._client import actor_interface, serialization
from raylite._client.runtime import require_runtime
from raylite._core.serialization.numpy_versions import loads


class _EveryActor:
    def __ray_ready__(self) -> bool:
        return True

    def __ray_call__(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return fn(self, *args, **kwargs)

    def __ray_terminate__(self) -> None:
        worker = require_runtime().worker
        assert worker is not None
        worker.exit_actor("it called exit_actor().")
        raise SystemExit(0)


@lru_cache(maxsize=256)
def with_ray_methods(interface: bytes) -> actor_interface.Interface:
    """Return this interface with the built-in methods, except any that its class defines itself."""
    class_name, methods, *rest = loads(interface)
    methods = {**actor_interface.find_methods(_EveryActor), **methods}
    return actor_interface.load_interface(serialization.dumps((class_name, methods, *rest)))


def bind(instance: object, name: str) -> Any:
    return getattr(instance, name, None) or MethodType(getattr(_EveryActor, name), instance)
