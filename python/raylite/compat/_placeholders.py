"""For a library that imports a missing part of Ray as it loads, but seldom calls it.

The library's import succeeds, and the `ImportError` comes at the call. The placeholder then removes
itself, so that a program which tries the import, to see what it can use, is not misled.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, NoReturn

# For a missing module and a library: the function that the library takes from it.
_IMPORTED = {("ray.data", "modin"): "from_pandas_refs"}


def find_spec(name: str, message: str) -> ModuleSpec | None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    library = "" if frame is None else str(frame.f_globals.get("__name__")).partition(".")[0]
    function = _IMPORTED.get((name, library))
    return None if function is None else ModuleSpec(name, _Loader(function, message))  # type: ignore[arg-type]


class _Loader:
    def __init__(self, function: str, message: str) -> None:
        self._function = function
        self._message = message

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise ImportError(message)

        def take(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            parent, _, child = module.__name__.rpartition(".")
            sys.modules.pop(module.__name__, None)
            vars(sys.modules[parent]).pop(child, None)
            return refuse if name == self._function else refuse()

        message = self._message
        vars(module)["__getattr__"] = take
