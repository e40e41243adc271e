"""What each definition means in this worker: a function, a constructor or a method."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from raylite._core.client.execution import Callee
from raylite._core.client.results import get

if TYPE_CHECKING:
    from raylite._worker.main import Worker


class _Loaded:
    """Unpickled code, shared by the definitions that differ only in their options."""

    def __init__(self, value: Callable[..., Any]) -> None:
        self.value = value


_loaded: WeakValueDictionary[bytes, _Loaded] = WeakValueDictionary()


class Routine(Callee):
    def __init__(self, worker: Worker, description: dict[str, Any]) -> None:
        self._worker = worker
        self.description = description
        self.name: str = description["name"]
        self.kind: str = description["kind"]
        self.result_count = description["result_count"]
        self.lends_cpu = self.kind == "function"

    @property
    def function_name(self) -> str:
        if self.kind == "function":
            return str(self.description["function_name"])
        assert self._worker.constructor is not None
        method = self.description.get("method", "__init__")
        return f"{self._worker.constructor.description['function_name']}.{method}"

    def load(self) -> None:
        if self.kind == "method":
            name = self.description["method"]
            if name.startswith("__ray_"):
                from raylite.compat._actor_methods import bind

                self.function = bind(self._worker.instance, name)
            else:
                self.function = getattr(self._worker.instance, name)
            return
        if self.description.get("stands_for_ray"):
            from raylite import compat

            compat.install()
        self._code = _loaded.get(self.description["digest"]) or self._unpickle()
        if self.kind == "function":
            self.function = self._code.value
        else:
            self.function = self._worker.constructing(self._code.value)

    def retries(self, error: BaseException) -> bool:
        return isinstance(error, self._retried)

    @cached_property
    def _retried(self) -> tuple[type[BaseException], ...]:
        given = self.description["retry_exceptions"]
        if isinstance(given, bytes):
            return tuple(pickle.loads(given))
        return (Exception,) if given else ()

    def _unpickle(self) -> _Loaded:
        wanted = list(dict.fromkeys(self._worker.first_folders + self.description["sys_path"]))
        sys.path[:] = wanted + [entry for entry in sys.path if entry not in wanted]
        client = self._worker.client
        data = self.description.get("code_data")
        if data is None:
            data, _refs = get(client, client.refs.from_binary(self.description["code"]), None)
        loaded = _loaded[self.description["digest"]] = _Loaded(pickle.loads(data))
        return loaded
