"""JSON in each of its layouts is read and written without loss."""

import datetime
import decimal
import json
import random

import numpy as np
import pytest

pa = pytest.importorskip("pyarrow", reason="This needs the data extra.")

from pyarrow.json import ParseOptions

from raylite import data
from support.data_files import (
    files_session,  # noqa: F401
    put,
    tree,
    values,
)

pytestmark = pytest.mark.usefixtures("files_session")

ROWS = [{"a": 1, "b": {"c": ["é ]}", "\u2028"]}}, {"a": None, "b": None}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
MANY = 150_000  # So many rows fill more than one chunk.


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\ufeff\n" + LINES.replace("\n", "\r\n\r\n"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
@pytest.mark.parametrize("lines", [False, True])
def test_layouts(tmp_path, text, lines):
    assert data.read_json(put(tmp_path / "a.json", text), lines=lines).take_all() == ROWS


@pytest.mark.parametrize("layout", [json.dumps, lambda rows: "\n".join(map(json.dumps, rows))])
def test_large_files_with_long_rows_and_late_columns(tmp_path, layout):
    rows = [{"a": "x" * 3_000_000, "n": 0}, *({"a": "[", "n": n} for n in range(MANY))]
    rows.append({"n": 0.5, "late": True})
    found = data.read_json(put(tmp_path / "a.json", layout(rows))).take_all()
    assert [{k: v for k, v in row.items() if v is not None} for row in found] == rows


def test_another_encoding(tmp_path):
    path = put(tmp_path / "a.json", LINES.encode("utf-16"))
    with pytest.raises(ValueError, match=r"a\.json.*encoding='utf-16'"):
        data.read_json(path)
    assert data.read_json(path, encoding="utf-16").take_all() == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n' * MANY + '{"a": oops}\n', f"line {MANY + 1}, at 'oops"),
        ('{"a": 1}\n' * MANY + '{"a": "x"}\n', "'a' has values of several types"),
        ('{"a": 1.5}\n{"a": 9007199254740993}\n', "'a'.*too large an integer"),
        ('[{"a": 1},\n{"a": 2}', "never closed"),
        ('[{"a": 1},\n{"a": ', "line 2"),
        ("[1, 2]", "object for a row"),
        ('{"a": [{"b": 18446744073709551615}]}', "'a'.*explicit_schema"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        data.read_json(put(tmp_path / "bad.json", text)).take_all()


def test_nan_is_null_outside_of_strings(tmp_path):
    path = put(tmp_path / "a.json", json.dumps({"a": [np.nan, -np.inf], "b": "NaN"}))
    assert data.read_json(path).take_all() == [{"a": [None, -np.inf], "b": "NaN"}]


def test_large_integers_and_mixed_types(tmp_path):
    path = put(tmp_path / "a.json", json.dumps([{"a": 1}, {"a": 2**64 - 1}]))
    assert values(data.read_json(path), "a") == [1, 2**64 - 1]
    put(path, json.dumps([{"a": 10**30}, {"a": "x"}, {"a": [1]}, {}]))
    as_text = ParseOptions(pa.schema({"a": pa.string()}))
    found = values(data.read_json(path, parse_options=as_text), "a")
    assert found == [str(10**30), "x", "[1]", None]


def test_an_explicit_schema(tmp_path):
    path = put(tmp_path / "a.json", '{"a": 18446744073709551615, "t": "2024-01-02", "x": 1}')
    schema = pa.schema({"a": pa.uint64(), "t": pa.timestamp("s")})
    dataset = data.read_json(path, parse_options=ParseOptions(schema, False, "ignore"))
    assert dataset.take_all() == [{"a": 2**64 - 1, "t": datetime.datetime(2024, 1, 2)}]


def test_text_that_looks_like_a_date_stays_text(tmp_path):
    row = {"t": "2024-01-02T03:04:05+02:00", "in": [{"d": "2024-01-02"}], "big": 1e30}
    assert data.read_json(put(tmp_path / "a.json", json.dumps(row))).take_all() == [row]


def test_files_are_unified_or_refused(tmp_path):
    put(tmp_path / "1.json", '{"a": 1}')
    put(tmp_path / "2.jsonl", '{"b": "x", "a": 0.5}')
    put(tmp_path / "3.json", "[]")
    put(tmp_path / "4.json", "")
    assert data.read_json(tmp_path).take_all() == [{"a": 1, "b": None}, {"a": 0.5, "b": "x"}]
    put(tmp_path / "5.json", '{"a": "x"}')
    with pytest.raises(ValueError, match=r"5\.json.*'a'"):
        data.read_json(tmp_path)


@pytest.mark.parametrize("lines", [True, False])
def test_no_digit_of_a_float_is_lost(tmp_path, lines):
    draw = random.Random(0)
    floats = [draw.random() * 10.0 ** draw.randint(-300, 300) for _ in range(2000)] + [1.0]
    data.from_arrow(pa.table({"x": floats})).write_json(tmp_path, lines=lines)
    assert values(data.read_json(tmp_path), "x") == floats


def test_values_that_json_lacks(tmp_path):
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[[1, np.nan]]]))
    columns = {
        "nan": [float("inf")],
        "time": pa.array([1], pa.timestamp("ns", "+02:00")),
        "date": [datetime.date(2024, 1, 2)],
        "decimal": [decimal.Decimal("1.10")],
        "bytes": ["é".encode()],
        "tensor": tensor,
    }
    data.from_arrow(pa.table(columns)).write_json(tmp_path, force_ascii=False)
    assert (tmp_path / tree(tmp_path)[0]).read_text("utf-8") == (
        '{"nan":null,"time":"1970-01-01T00:00:00.000000001Z","date":"2024-01-02",'
        '"decimal":"1.10","bytes":"é","tensor":[[1.0,null]]}\n'
    )
    with pytest.raises(ValueError, match="'raw' has bytes"):
        data.from_items([{"raw": b"\xff"}]).write_json(tmp_path)
