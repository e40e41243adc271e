"""Expressions and preprocessors, where Ray Data gives the same results."""

import datetime
import importlib

import numpy as np
import pytest

from api.engine import ENGINE

pa = pytest.importorskip("pyarrow")
data = importlib.import_module(f"{ENGINE}.data")
expressions = importlib.import_module(f"{ENGINE}.data.expressions")
pre = importlib.import_module(f"{ENGINE}.data.preprocessors")
DataType = importlib.import_module(f"{ENGINE}.data.datatype").DataType
col, lit = expressions.col, expressions.lit
pytestmark = pytest.mark.usefixtures("cluster")

TABLE = pa.table(
    {
        "n": [7, 2, None],
        "x": [-7.5, 1.0, 4.0],
        "word": ["ab", " c", "ab"],
        "tags": [["q", "p"], ["p"], ["r"]],
        "point": [{"y": 1}, {"y": 2}, {"y": 3}],
        "when": [datetime.datetime(2020, month, 9) for month in (1, 2, 3)],
    }
)


def test_columns_are_computed():
    @expressions.udf(return_dtype=DataType.float64())
    def shifted(values, by):
        return pa.array(values.to_numpy() + by)

    cases = [
        (1 + col("n") * 2 - lit(3), [12, 2, None]),
        (col("n") // 2 + col("n") % 2, [4, 1, None]),
        (col("x") / 2, [-3.75, 0.5, 2]),
        (col("x") // 2, [-4, 0, 2]),
        (col("x") % 2, [0.5, 1, 0]),
        ((col("n") > 2) | ~(col("x") < 2), [True, False, True]),
        (col("n").not_in([7]), [False, True, True]),
        (col("x").abs().round().cast(DataType.int32()), [8, 1, 4]),
        (col("word").str.strip().str.upper() + "!", ["AB!", "C!", "AB!"]),
        (col("tags").list.sort().list[0], ["p", "p", "r"]),
        (col("point").struct["y"] + col("when").dt.month(), [2, 4, 6]),
        (shifted(col("x"), by=1), [-6.5, 2, 5]),
    ]
    dataset = data.from_arrow(TABLE)
    for number, (expression, _) in enumerate(cases):
        dataset = dataset.with_column(str(number), expression)
    rows = dataset.take_all()
    assert [[row[str(i)] for row in rows] for i in range(len(cases))] == [x for _, x in cases]


def test_rows_are_filtered():
    dataset = data.from_arrow(TABLE).filter(expr="x > -8 and word in ['ab']")
    assert [row["x"] for row in dataset.filter(expr=col("n").is_not_null()).take_all()] == [-7.5]


def test_preprocessors():
    steps = [
        pre.SimpleImputer(["x"], "most_frequent"),
        pre.StandardScaler(["x"], output_columns=["z"]),
        pre.MinMaxScaler(["x"]),
        pre.OrdinalEncoder(["word"], output_columns=["code"]),
        pre.OneHotEncoder(["word"]),
        pre.MultiHotEncoder(["tags"]),
        pre.Concatenator(["x", "z", "code", "word", "tags"], "all", np.float32, flatten=True),
    ]
    columns = {
        "x": [1.0, 5.0, 5.0, 1.0],
        "word": list("baab"),
        "tags": [["q", "p", "q"], ["p"]] * 2,
    }
    rows = pre.Chain(*steps).fit_transform(data.from_arrow(pa.table(columns))).take(2)
    assert [list(row["all"]) for row in rows] == [[0, -1, 1, 0, 1, 1, 2], [1, 1, 0, 1, 0, 1, 0]]
    assert {key: value for step in steps for key, value in step.stats_.items()} == {
        "most_frequent(x)": 1,
        "mean(x)": 3,
        "std(x)": 2,
        "min(x)": 1,
        "max(x)": 5,
        "unique_values(word)": {"a": 0, "b": 1},
        "unique_values(tags)": {"p": 0, "q": 1},
    }
