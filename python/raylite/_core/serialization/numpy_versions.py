"""Pickles that hold numpy's objects, and are read with another version of it or on another CPU.

Such a pickle has a trailer after its STOP opcode, which `pickle.loads` ignores: the writer's
version of numpy, and a byte with that text's length. A reader with another version maps the names
that numpy 2 moved, and names both versions if it fails even so. Random generators are written
through their public constructors, since the form of their own pickles has changed.
"""

from __future__ import annotations

import io
import pickle
import sys
from types import ModuleType

from raylite._core.serialization import stable_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_STOP = ord(".")
_LONGEST_VERSION = 40  # So that the length is never taken for STOP.
_MOVED = {"numpy.rec": "numpy.core.records", "numpy.char": "numpy.core.defchararray"}
_BIT_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"


def trailer() -> bytes:
    version = (_own_version() or "").encode()
    return version + bytes([len(version)])


def loads(data: Any, buffers: Iterable[Any] = ()) -> Any:
    """Read any pickle of raylite's, also one from another numpy or in a stored format."""
    view = memoryview(data)
    length = view[-1] if view else _STOP
    if length != _STOP:
        theirs = str(view[-1 - length : -1], "ascii", "replace")
        ours = _own_version()
        if ours is None:
            import numpy

            ours = numpy.__version__[:_LONGEST_VERSION]
        if theirs != ours:
            return _load_from_other_numpy(view, buffers, theirs, ours)
    try:
        return pickle.loads(view, buffers=buffers)
    except (AttributeError, ImportError) as error:
        if not stable_names.may_have_moved(error, view):
            raise
    return stable_names.Unpickler(io.BytesIO(view), buffers=buffers).load()


def _load_from_other_numpy(view: memoryview, buffers: Iterable[Any], theirs: str, ours: str) -> Any:
    try:
        unpickler = _Unpickler(io.BytesIO(view), buffers=buffers)
        unpickler.their_version = theirs
        return unpickler.load()
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        if isinstance(error, ImportError) and not f"{error.name}".startswith("numpy"):
            raise
        raise pickle.UnpicklingError(
            f"A value that was written with numpy {theirs} cannot be read here, with numpy {ours}. "
            f"{type(error).__name__}: {error}\nIf that is about numpy, install one version of it "
            "on both nodes, or send plain arrays or Python's own types."
        ) from error


def reduce(value: Any) -> tuple[Any, ...] | None:
    """Return a form that every numpy reads, for an object whose own form is not one."""
    cls = type(value)
    numpy, random = sys.modules["numpy"], sys.modules.get("numpy.random")
    if isinstance(value, numpy.dtype):
        return (dtype_of, (spell(value),)) if _is_extended(value) else None
    if random is None or getattr(random, cls.__name__, None) is not cls:
        return None
    if cls is random.Generator:
        return cls, (value.bit_generator,)
    if cls is random.RandomState:
        return cls, (value._bit_generator,), value.get_state(legacy=False)
    if cls is random.SeedSequence:
        return _seed_sequence, (value.state,)
    if cls.__name__ in _BIT_GENERATORS:
        return _bit_generator, (cls, value._seed_seq, value.state)
    return None


def make_findable(module: str) -> None:
    """Import the module that a class of numpy 2 claims, or cloudpickle would copy the class."""
    if module in _MOVED and module not in sys.modules:
        __import__(module)


def spell(dtype: Any) -> str:
    """Return the string of a plain dtype. x86_64 and aarch64 mean different things by "<f16"."""
    return "{}/{}/{}".format(dtype.str, *_long_double_bits()) if _is_extended(dtype) else dtype.str


def dtype_of(spelling: str) -> Any:
    import numpy

    name, *theirs = spelling.split("/")
    if theirs and tuple(map(int, theirs)) != (ours := _long_double_bits()):
        raise pickle.UnpicklingError(
            f"A numpy.longdouble has {' significant bits in '.join(theirs)} where this value was "
            f"written, and {ours[0]} in {ours[1]} on this CPU. Convert it to float64 to send it."
        )
    return numpy.dtype(name)


def _is_extended(dtype: Any) -> bool:
    return dtype.char in "gG" and _long_double_bits() != (53, 64)


def _long_double_bits() -> tuple[int, int]:
    """Return the bits in the mantissa of a long double on this CPU, and in the whole number."""
    import numpy

    return numpy.finfo(numpy.longdouble).nmant + 1, 8 * numpy.dtype(numpy.longdouble).itemsize


def _own_version() -> str | None:
    version: str | None = getattr(sys.modules.get("numpy"), "__version__", None)
    return version and version[:_LONGEST_VERSION]


def _is_old() -> bool:
    return f"{_own_version()}".startswith("1.")


def _local_name(module: str) -> str:
    """The name that the numpy here has for a module."""
    package, _, rest = module.partition(".")
    first, dot, rest = rest.partition(".")
    if package == "numpy" and first in ("core", "_core"):
        return f"numpy.{'core' if _is_old() else '_core'}{dot}{rest}"
    return _MOVED.get(module, module) if _is_old() else module


class _Unpickler(stable_names.Unpickler):
    their_version: str

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("numpy", "bool") and _is_old():
            name = "bool_"
        return super().find_class(_local_name(module), name)

    def _import(self, module: str) -> ModuleType:
        """A module of numpy's that is missing here fails only when it is used.

        A function is sent with each submodule that its names could spell, so that `np.sum` and
        `table.dtypes` together bring `numpy.dtypes`.
        """
        try:
            return super()._import(_local_name(module))
        except ModuleNotFoundError:
            if not module.startswith("numpy."):
                raise
            return _Absent(module, self.their_version)


class _Absent(ModuleType):
    def __init__(self, name: str, their_version: str) -> None:
        super().__init__(name)
        self._their_version = their_version

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{self.__name__}.{name} is in numpy {self._their_version}, where this code was sent "
            f"from, but not in numpy {_own_version()} here. Install one version of it on both "
            "nodes."
        )


# Pickles call the functions below, and `dtype_of`, by their names in stable_names.py.


def _seed_sequence(state: dict[str, Any]) -> Any:
    from numpy.random import SeedSequence

    return SeedSequence(**state)


def _bit_generator(cls: Any, seeds: Any, state: dict[str, Any]) -> Any:
    generator = cls(seeds)
    generator.state = state
    return generator
