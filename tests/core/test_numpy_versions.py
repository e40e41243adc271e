"""Numpy's objects are read by other versions of it, or fail with both versions named."""

import pickle
import platform
import sys
import warnings
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from raylite._core.serialization import numpy_versions, pickling
from raylite._core.serialization.decoder import decode
from raylite._core.serialization.encoder import encode
from support import numpy_values

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"


def written_by(version, monkeypatch, value):
    with monkeypatch.context() as patch:
        patch.setattr(np, "__version__", version)
        return encode(value)


@pytest.mark.parametrize("writer", ["numpy-1.value", "numpy-2.value", None])
def test_values_cross(writer):
    data = (FIXTURES / writer).read_bytes() if writer else encode(numpy_values.make())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        values = decode(data)
    numpy_values.check(values)


def test_generators_keep_what_they_share_and_their_seeds():
    bits = np.random.PCG64(7)
    one, other = decode(encode([np.random.Generator(bits), np.random.RandomState(bits)]))
    assert one.bit_generator is other._bit_generator
    assert one.bit_generator._seed_seq.entropy == 7


def test_what_the_reader_lacks_names_both_versions(monkeypatch):
    novelty = type("Novelty", (), {"__module__": "numpy"})
    with monkeypatch.context() as patch:
        patch.setattr(np, "Novelty", novelty, raising=False)
        data = written_by("9.1.0", monkeypatch, novelty())
    with pytest.raises(pickle.UnpicklingError, match="Novelty") as caught:
        decode(data)
    assert f"with numpy 9.1.0 cannot be read here, with numpy {np.__version__}" in str(caught.value)


def test_a_module_that_the_reader_lacks_fails_only_the_code_that_uses_it(monkeypatch):
    novelty = ModuleType("numpy.novelty")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, novelty.__name__, novelty)
        functions = lambda table: np.sum(table or table.novelty), lambda: novelty.thing
        data = written_by("9.1.0", monkeypatch, functions)
    assert b"numpy.novelty" in data
    mentions, uses = decode(data)
    assert mentions([1, 2]) == 3
    with pytest.raises(AttributeError, match=f"numpy 9.1.0.* not in numpy {np.__version__}"):
        uses()


def test_another_missing_module_is_not_blamed_on_numpy():
    with pytest.raises(ModuleNotFoundError, match="absent_module"):
        numpy_versions.loads(b"cabsent_module\nname\n.9.1.0\x05")


def test_only_pickles_with_numpy_have_a_trailer_and_pickle_ignores_it():
    assert pickling.dumps({1, 2}, []).endswith(b".")
    data = pickling.dumps(np.float32(2), [])
    assert data.endswith(numpy_versions.trailer()) and pickle.loads(data) == 2


@pytest.mark.parametrize("dtype", ["g", ">G", [("field", "g")]], ids=str)
def test_a_long_double_is_never_read_in_another_format(dtype):
    if np.dtype("g").itemsize == 8:
        pytest.skip(f"a long double is a double on {platform.machine()}")
    array = np.ones(3, dtype)
    data = encode(array)
    assert decode(data).dtype == array.dtype and (decode(data) == array).all()
    ours = b"/%d/" % (np.finfo("g").nmant + 1)
    with pytest.raises(pickle.UnpicklingError, match=r"has 9+ significant bits .* Convert it"):
        decode(data.replace(ours, b"/" + b"9" * (len(ours) - 2) + b"/"))
