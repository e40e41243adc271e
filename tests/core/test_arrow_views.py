"""A slice of an Arrow array or table sends only the rows that it shows."""

import copyreg
import importlib.util
import pickle

import pytest

from raylite._core.serialization import pickling
from raylite._core.serialization.decoder import decode
from raylite._core.serialization.encoder import encode

pa = pytest.importorskip("pyarrow")

ROWS = 10_000
SMALL_BYTES = 4000


class Label(pa.ExtensionType):
    """It is not registered with pyarrow."""

    def __init__(self, storage):
        super().__init__(storage, "test.label")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, serialized):
        return cls(storage)

    def __arrow_ext_class__(self):
        return LabelArray


class LabelArray(pa.ExtensionArray):
    pass


TEXT = pa.array([None if n % 7 == 3 else f"a text of some length, {n}" for n in range(ROWS)])
NUMBERS = pa.array(range(ROWS))
OFFSETS = pa.array(range(ROWS + 1), pa.int32())
KINDS = pa.array([0, 1] * (ROWS // 2), pa.int8())
MASK = pa.array([n % 5 == 0 for n in range(ROWS)])
LEAVES = {
    "numbers": NUMBERS,
    "flags": pa.array([True, None] * (ROWS // 2)),
    "text": TEXT,
    "string view": TEXT.cast(pa.string_view()),
    "binary view": TEXT.cast(pa.binary()).cast(pa.binary_view()),
    "dictionary": TEXT.dictionary_encode(),
    "ordered dictionary of views": pa.DictionaryArray.from_arrays(
        NUMBERS[::-1].cast("uint32"), TEXT.cast(pa.string_view()), ordered=True
    ),
    "extension": pa.ExtensionArray.from_storage(Label(TEXT.type), TEXT),
}
NESTINGS = {
    "alone": lambda leaf: leaf,
    "list": lambda leaf: pa.ListArray.from_arrays(OFFSETS, leaf, mask=MASK),
    "large list": lambda leaf: pa.LargeListArray.from_arrays(OFFSETS.cast("int64"), leaf),
    "list view": lambda leaf: pa.ListViewArray.from_arrays(OFFSETS[:-1], [1] * ROWS, leaf),
    "fixed-size list": lambda leaf: pa.FixedSizeListArray.from_arrays(leaf, 2),
    "struct": lambda leaf: pa.StructArray.from_arrays([leaf, NUMBERS], "ab", mask=MASK),
    "map": lambda leaf: pa.MapArray.from_arrays(OFFSETS, NUMBERS, leaf),
    "dense union": lambda leaf: pa.UnionArray.from_dense(KINDS, OFFSETS[:-1], [leaf, NUMBERS]),
    "sparse union": lambda leaf: pa.UnionArray.from_sparse(KINDS, [leaf, NUMBERS]),
    "run ends": lambda leaf: pa.RunEndEncodedArray.from_arrays(OFFSETS[1:], leaf),
    "extension": lambda leaf: pa.ExtensionArray.from_storage(
        Label(pa.list_(leaf.type)), pa.ListArray.from_arrays(OFFSETS, leaf)
    ),
}


def through(value, limit_bytes=SMALL_BYTES):
    data = encode(value)
    assert len(data) < limit_bytes
    got = decode(data)
    assert type(got) is type(value)
    return got


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("leaf", LEAVES)
def test_slices_of_every_type(leaf, nesting):
    array = NESTINGS[nesting](LEAVES[leaf])
    for start, count in (0, 10), (2003, 10), (len(array) - 10, 10), (9, 0):
        view = array.slice(start, count)
        got = through(view)
        got.validate(full=True)
        assert got.type == view.type and got.to_pylist() == view.to_pylist()
    assert through(array, 2 * array.get_total_buffer_size() + SMALL_BYTES).equals(array)


def test_a_slice_that_uses_nothing_of_a_child():
    gaps = pa.ListArray.from_arrays([0, 9, 9, 9, ROWS], TEXT)[1:3]
    for view in gaps, NESTINGS["dense union"](TEXT)[1:2]:
        assert through(view).equals(view)


def test_extension_types_deep_inside():
    labels = NESTINGS["extension"](LEAVES["extension"])
    for array in NESTINGS["struct"](labels), pa.DictionaryArray.from_arrays([1, 0], labels):
        assert decode(encode(array)).equals(array)


def test_tables_keep_their_metadata_and_chunks():
    fields = [pa.field("a", "int64", False, {"unit": "m"}), ("a", LEAVES["extension"].type)]
    schema = pa.schema(fields, {"origin": "here"})
    even = pa.concat_tables([pa.table([NUMBERS, LEAVES["extension"]], schema=schema)] * 2)
    uneven = even.set_column(0, schema.field(0), even.column(0).combine_chunks())
    for table in even[ROWS - 5 : ROWS + 5], uneven[ROWS - 5 : ROWS + 5], even[:0], even.select([]):
        got = through(table)
        assert got.equals(table, check_metadata=True) and len(got) == len(table)
        for ours, theirs in zip(got.columns, table.columns, strict=True):
            assert list(map(len, ours.chunks)) == list(map(len, theirs.chunks))
    batch = even.to_batches()[0][9:19]
    assert through(batch).equals(batch, check_metadata=True)


def test_chunked_arrays():
    for chunks in [], [TEXT[:0], TEXT[5:9], TEXT[:2]]:
        got = through(pa.chunked_array(chunks, TEXT.type))
        assert got.type == TEXT.type and got.chunks == chunks
    words = pa.chunked_array([LEAVES["dictionary"][:5], LEAVES["dictionary"][-5:]])
    assert through(words).to_pylist() == words.to_pylist()


def test_indices_change_only_in_a_slice_that_uses_little_of_a_large_dictionary():
    few = pa.DictionaryArray.from_arrays([2, 1, 0] * ROWS, TEXT[:30].to_pylist())[:2]
    assert through(few).equals(few)
    whole = pa.DictionaryArray.from_arrays([9, 8], TEXT)
    assert decode(encode(whole)).equals(whole)


@pytest.mark.parametrize("leaf", ["text", "string view", "dictionary"])
@pytest.mark.parametrize("nesting", ["alone", "list", "struct"])
def test_scalars(leaf, nesting):
    array = NESTINGS[nesting](LEAVES[leaf])
    for scalar in array[2], array[3]:
        got = through(scalar)
        assert got.type == scalar.type and got.as_py() == scalar.as_py()


def test_buffers_are_read_in_place():
    data = encode(pa.table({"a": NUMBERS})[1000:])
    source, column = pa.py_buffer(data), decode(data)["a"].chunk(0)
    assert 0 < column.buffers()[1].address - source.address < len(data) or source.address % 16


def test_a_slice_in_a_function_is_cut_too():
    view = TEXT[9:19]
    data = pickling.dumps(lambda: view, [])
    assert len(data) < SMALL_BYTES and pickle.loads(data)().equals(view)


def test_a_type_too_deep_for_ipc_still_arrives():
    array = NUMBERS[:1]
    for _ in range(70):
        array = pa.ListArray.from_arrays([0, 1], array)
    assert decode(encode(array)).equals(array)


def test_a_reducer_in_copyreg_wins(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, pa.Table, lambda table: (str, ("mine",)))
    assert decode(encode(pa.table({"a": [1]}))) == "mine"


def test_pandas():
    pandas = pytest.importorskip("pandas")
    table = pa.table({"a": NUMBERS, "b": TEXT, "c": NESTINGS["list"](TEXT)})
    for frame in table.to_pandas(types_mapper=pandas.ArrowDtype), table.drop(["c"]).to_pandas():
        view = frame.set_index(frame["b"]).iloc[900:910]
        pandas.testing.assert_frame_equal(through(view, 2 * SMALL_BYTES), view)


def test_chunks_keep_dictionaries_that_differ_only_in_the_sign_of_zero():
    column = pa.chunked_array([pa.array([zero]).dictionary_encode() for zero in (0.0, -0.0)])
    got = decode(encode(pa.table({"zeros": column})))
    assert str(got["zeros"].to_pylist()) == "[0.0, -0.0]"


def test_polars(run_script):
    """In a process of its own, since polars keeps descriptors open."""
    if importlib.util.find_spec("polars") is None:
        pytest.skip("polars is not installed")
    run_script("""
        import sys

        import polars as pl

        from raylite._core.serialization.decoder import decode
        from raylite._core.serialization.encoder import encode

        text = pl.col("text")
        frame = pl.DataFrame({"text": [f"a text of some length, {n}" for n in range(10_000)]})
        frame = frame.with_row_index().with_columns(
            words=text.cast(pl.Categorical),
            lists=pl.concat_list(text),
            arrays=text.reshape((-1, 1)),
            structs=pl.struct(text.cast(pl.Binary), inner=pl.concat_list(text)),
        )
        view = frame[900:910]
        for value in view, *view:
            data = encode(value)
            assert len(data) < 8000 and decode(data).equals(value)
        assert decode(encode(view)).schema == view.schema
        if hasattr(pl, "Map"):
            maps = pl.Series([{"a": "b"}, None], dtype=pl.Map(pl.String, pl.String))
            assert decode(encode(maps.to_frame())).to_series().equals(maps, check_dtypes=True)
        assert "pyarrow" not in sys.modules
    """)


def test_categories_of_a_registered_extension_type_arrive():
    pandas = pytest.importorskip("pandas")
    bins = pa.array(pandas.cut([1, 3], [0, 2, 4]))
    assert decode(encode(bins)).equals(bins)
