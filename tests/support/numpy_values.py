"""Values of numpy's that must cross between its versions, and between word sizes."""

import numpy as np

RECORD = np.dtype([("time", "<M8[ms]"), ("xy", "<f4", (2,)), ("name", "U3"), ("count", "<i8")])
PADDED = np.dtype({"names": ["a", "b"], "formats": ["u1", "<f8"], "offsets": [0, 8]})


def make():
    generator, legacy = np.random.default_rng([1, 2]), np.random.RandomState(3)
    generator.random(5), legacy.normal()  # normal() leaves a cached Gaussian in the state.
    records = np.array([(1, (1.5, 2.5), "abc", 2**40), (2, (0, -1), "é", -1)], RECORD)
    return {
        "plain": np.arange(6, dtype=np.int64).reshape(2, 3).T,
        "scalars": [np.float32(1.5), np.int64(2**40), np.bool_(True), np.str_("é")],
        "moment": np.datetime64("2020-02-29T12:00", "s"),
        "records": records,
        "record": records[0],
        "recarray": records.view(np.recarray),
        "padded": np.array([(1, 2.5)], PADDED),
        "objects": np.array([None, "a", (1,)], object),
        "masked": np.ma.array([1.0, 2.0], mask=[False, True]),
        "names": [np.bool_, np.float32, np.add, np.sum, np.linalg.norm, np.dtype(">u2")],
        "generator": generator,
        "philox": np.random.Generator(np.random.Philox(4)),
        "legacy": legacy,
        "seeds": np.random.SeedSequence(5).spawn(2)[1],
    }


def check(values):
    """Assert that `values` equal the same values as made by this process."""
    expected = make()
    assert values.keys() == expected.keys()
    for name, ours in expected.items():
        theirs = values[name]
        assert type(theirs) is type(ours), name
        assert _facts(theirs) == _facts(ours), name


def _facts(value):
    if isinstance(value, list):
        return [(type(item), item) for item in value]
    if isinstance(value, (np.random.Generator, np.random.RandomState)):
        return value.normal(size=3).round(9).tolist()
    if isinstance(value, np.random.SeedSequence):
        return value.spawn(1)[0].generate_state(2).tolist()
    return value.dtype, value.shape, repr(value.tolist())
