"""Expressions on single tables. tests/api/test_data_expressions.py runs them in datasets."""

import contextlib
import datetime
import itertools
import math
import operator
import random
from decimal import Decimal

import numpy as np
import pytest

pa = pytest.importorskip("pyarrow", reason="This needs the data extra.")

import pyarrow.parquet

import raylite as ray
from raylite.data import _namespaces
from raylite.data.datatype import DataType
from raylite.data.expressions import _parse, col, lit, star, udf
from raylite.util import pickling

A, B = col("a"), col("b")


def compute(expression, **columns):
    """Also check a copy of the expression, on a table that is sliced and in chunks, and on none."""
    table = pa.table(columns)
    result = expression._evaluate(table)
    chunked = pa.concat_tables([table, table.slice(0, 1), table.slice(1)]).slice(len(table))
    again = pickling.loads(pickling.dumps(expression))._evaluate(chunked)
    assert repr(again.to_pylist()) == repr(result.to_pylist())
    assert len(result) == len(table)
    assert len(expression._evaluate(table.filter([False] * len(table)))) == 0
    return result.to_pylist()


OPERATORS = "add sub mul truediv floordiv mod lt le eq ne gt ge"
MATHS = "exp ln log2 log10 sin cos tan asin acos atan"
LIKE_STR = """upper lower title capitalize swapcase strip lstrip rstrip is_alpha is_alnum is_ascii
    is_decimal is_digit is_lower is_numeric is_printable is_space is_title is_upper"""


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_agree_with_python(name):
    function = getattr(operator, name)
    integers, floats = [-7, -2, 1, 3, 2**31, None], [-7.5, 0.1, 1.0, None]
    for lefts, rights in itertools.product([integers, floats], repeat=2):
        pairs = [(a, b) for a in lefts for b in rights if (a, b) != (2**31, 2**31)]
        a, b = map(list, zip(*pairs, strict=True))
        expected = [None if None in pair else function(*pair) for pair in pairs]
        assert repr(compute(function(A, B), a=a, b=b)) == repr(expected)
        for constant in rights[:2]:
            expected = [x and function(x, constant) for x in lefts]
            assert compute(function(A, constant), a=lefts) == expected
            expected = [x and function(constant, x) for x in lefts]
            assert compute(function(constant, A), a=lefts) == expected


def test_large_integers_stay_exact_and_meet_floats():
    large = 2**62 + 1
    assert compute(A // 3, a=[large, None]) == [large // 3, None]
    assert compute(A % 10, a=[-large]) == [-large % 10]
    assert compute(A / 2, a=[large]) == compute(A * 0.5, a=[large]) == [large / 2]
    assert compute(A > 0.5, a=[large]) == [True]
    hashes = pa.array([2**64 - 1], pa.uint64())
    assert compute(A % 10, a=hashes) == [5]
    assert compute((A > 0) & (A == 2**64 - 1), a=hashes) == [True]
    assert compute(A + 100, a=pa.array([100], pa.int8())) == [200]


@pytest.mark.parametrize("expression", [A - 1, A + A, A * 2, A**2, -A, abs(A), A // -1], ids=repr)
def test_an_overflow_is_an_error(expression):
    with pytest.raises(OverflowError, match=r"col\('a'\).*cast"):
        compute(expression, a=[-(2**63)])


def test_division_by_zero():
    assert compute(A / 0, a=[1, -1]) == [math.inf, -math.inf]
    for expression in A // B, A % B:
        with pytest.raises(ZeroDivisionError, match=r"col\('b'\)"):
            compute(expression, a=[1], b=[0])
        assert compute(expression, a=[None, 0], b=[0, 1]) == [None, 0]


def test_nulls_follow_sql():
    flags = [True, False, None]
    assert compute(A & B, a=flags, b=[None] * 3) == [None, False, None]
    assert compute(A | B, a=flags, b=[None] * 3) == [True, None, None]
    assert compute(~A, a=flags) == [False, True, None]
    assert compute(A.is_null(), a=[math.nan, None]) == [False, True]
    assert compute(A.is_in({1, 2}), a=[1, 3, None]) == [True, False, False]
    assert compute(A.not_in([1, None]), a=[1, 3, None]) == [False, True, False]
    assert compute(A.is_in([]), a=["x"]) == [False]


def test_a_column_of_only_none_gives_nulls():
    for expression in A.str.upper(), A + "x", A // 2, A.list[0], A.dt.year(), A.struct["x"], ~A:
        assert compute(expression, a=[None, None]) == [None, None]
    assert compute(A.is_in(["x"]), a=[None]) == [False]


def test_constants_fill_a_column():
    day = datetime.date(2020, 1, 2)
    for value in 1, "x", None, [1, 2], {"k": 1}, day, Decimal("1.5"), np.float32(2), 2**63:
        assert compute(lit(value), a=[1, 2]) == [value, value]
    assert compute(lit(7) // 2, a=[1, 2]) == [3, 3]
    assert compute(np.int64(2) * A, a=[4]) == [8]
    assert lit(np.eye(2))._evaluate(pa.table({"a": [1]})).type.shape == [2, 2]


def test_strings_in_any_encoding():
    words = ["ab", None]
    for kind in pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string()):
        expression = ("<" + A).str.upper() + A
        assert compute(expression, a=pa.array(words, kind)) == ["<ABab", None]


WHEN = datetime.datetime(2021, 3, 4, 5, 36, 7)
LISTS = [[3, None, 1], [], None, [2]]
MAPS = pa.array([[("k", 1), ("l", 2)], None, [("m", 3)]], pa.map_(pa.string(), pa.int64()))
METHODS = [
    *(
        (getattr(A.str, ours)(), [" Éa b "], [getattr(" Éa b ", ours.replace("_", ""))()])
        for ours in LIKE_STR.split()
    ),
    (A.str.len(), ["é"], [1]),
    (A.str.byte_len(), ["é"], [2]),
    (A.str.strip("x"), ["xax"], ["a"]),
    (A.str.reverse(), ["aé"], ["éa"]),
    (A.str.contains("A.", ignore_case=True), ["a.", "ab"], [True, False]),
    (A.str.starts_with("a") & A.str.ends_with("c"), ["abc", "ab"], [True, False]),
    (A.str.match("a%") | A.str.match_regex("^x+$"), ["ab", "xx", "b"], [True, True, False]),
    (A.str.find("b") + A.str.find_regex("c|d"), ["abc"], [3]),
    (A.str.count("a") + A.str.count_regex("[ab]"), ["aab"], [5]),
    (A.str.slice(1, -1), ["éabc"], ["ab"]),
    (A.str.replace(".", "-").str.replace_regex("[0-9]", "#"), ["a.1"], ["a-#"]),
    (A.str.replace_slice(0, 1, "xy"), ["ab"], ["xyb"]),
    (A.str.split(","), ["a,b"], [["a", "b"]]),
    (A.str.split_regex("[,;]"), ["a;b"], [["a", "b"]]),
    (A.str.split_whitespace(), ["a  b"], [["a", "b"]]),
    (A.str.extract("(?P<n>[0-9]+)").struct["n"], ["a12", "b"], ["12", None]),
    (A.str.repeat(2), ["ab"], ["abab"]),
    (A.str.lpad(2, "0").str.rpad(3).str.center(5, "*"), ["1"], ["*01 *"]),
    (A.str.pad(3, fillchar="0", side="left"), ["1"], ["001"]),
    (A.list.len(), LISTS, [3, 0, None, 1]),
    (A.list[0], LISTS, [3, None, None, 2]),
    (A.list.get(-2), LISTS, [None, None, None, None]),
    (A.list[-1], LISTS, [1, None, None, 2]),
    (A.list[1:], LISTS, [[None, 1], [], None, []]),
    (A.list.sort(), LISTS, [[1, 3, None], [], None, [2]]),
    (A.list.sort("descending", "at_start"), LISTS, [[None, 3, 1], [], None, [2]]),
    (A.list.flatten(), [[[1], None, [2, 3]], None, [[]], [[4]]], [[1, 2, 3], None, [], [4]]),
    (A.arr.to_list(), pa.array([[1], None, [2]], pa.list_(pa.int8(), 1)), [[1], None, [2]]),
    (A.list[1], pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(2)), [0, 1]),
    (A.map.keys(), MAPS, [["k", "l"], None, ["m"]]),
    (A.map.values(), MAPS, [[1, 2], None, [3]]),
    (A.struct.field("x") + A.struct.field_by_index(1), [{"x": 1, "y": 2}, None], [3, None]),
    *(
        (getattr(A.dt, part)(), [WHEN], [getattr(WHEN, part)])
        for part in ("year", "month", "day", "hour", "minute", "second")
    ),
    (A.dt.strftime("%Y/%m"), [WHEN], ["2021/03"]),
    (A.dt.floor("day"), [WHEN], [datetime.datetime(2021, 3, 4)]),
    (A.dt.ceil("month"), [WHEN], [datetime.datetime(2021, 4, 1)]),
    (A.dt.round("hour"), [WHEN], [datetime.datetime(2021, 3, 4, 6)]),
    (A + datetime.timedelta(1) > WHEN, [WHEN], [True]),
    (A.round(), [0.5, 1.5, -2.6], [0, 2, -3]),
    (A.round(1), [0.26], [0.3]),
    (A.ceil() + A.floor() + A.trunc() + A.sign(), [-1.5], [-5]),
    (A.power(2).negate().abs(), [3], [9]),
    (A.is_nan() | A.is_inf() | ~A.is_finite(), [math.nan, math.inf, 1], [True, True, False]),
    (A.cast(DataType.int32()), ["12"], [12]),
    (A.cast(pa.int8(), safe=False), [1.9], [1]),
    (A.cast(DataType.float64()), [2**60 + 1], [2.0**60]),
    (A.cast(DataType(str)), [1], ["1"]),
    (A.cast(DataType.temporal("date32")), ["2021-03-04"], [WHEN.date()]),
    (star(), [1], [{"a": 1}]),
]


@pytest.mark.parametrize(("expression", "values", "expected"), METHODS, ids=lambda x: f"{x}"[:40])
def test_methods(expression, values, expected):
    assert compute(expression, a=values) == expected


def test_every_method_of_a_namespace_has_a_case():
    text = " ".join(repr(expression) for expression, _, _ in METHODS)
    for namespace, methods in _namespaces._METHODS.items():
        assert [name for name in methods if f".{namespace}.{name}(" not in text] == []


@pytest.mark.parametrize("name", MATHS.split())
def test_maths(name):
    expected = getattr(math, name.replace("ln", "log"))(0.5)
    assert compute(getattr(A, name)(), a=[0.5]) == [pytest.approx(expected)]


def test_names_columns_and_text():
    expression = ((A + 1) * B).str.pad(3, side="left").alias("c")
    assert repr(expression) == "((col('a') + 1) * col('b')).str.pad(3, side='left').alias('c')"
    assert (expression.name, A.name, (A + 1).name) == ("c", "a", None)
    assert (expression._columns(), lit(1)._columns()) == ({"a", "b"}, set())
    assert star().struct["a"]._columns() is None
    assert len(repr(A.is_in(range(10_000)))) < 60


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: A > 1 and B > 1, TypeError, "Write &"),
        (lambda: 1 < A < 3, TypeError, "chained"),
        (lambda: compute(col("x") + 1, a=[1]), KeyError, r"'x'.*\['a'\]"),
        (lambda: compute(A + 1, a=["x"]), TypeError, "string and int64.*cast"),
        (lambda: compute(A.cast(DataType.int64()), a=["x"]), ValueError, r"cast\(int64.*'x'"),
        (lambda: compute(A.cast(DataType.int64()), a=[1.5]), ValueError, "1.5"),
        (lambda: A.is_in("abc"), TypeError, "a list of constants"),
        (lambda: A.is_in(B), TypeError, "a list of constants"),
        (lambda: A.str.startswith("a"), AttributeError, "starts_with"),
        (lambda: A.str.contains(B), TypeError, "udf"),
        (lambda: A.list["x"], TypeError, "index"),
        (lambda: A.cast("int"), TypeError, r"DataType.int64\(\)"),
        (lambda: col(0), TypeError, "string"),
        (lambda: udf(lambda a: a), TypeError, "return_dtype="),
    ],
)
def test_a_mistake_is_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_a_udf_gets_arrays_and_constants_and_gives_its_declared_type():
    @udf(return_dtype=DataType.int16())
    def scale(values, *, by, plus):
        return values.to_numpy() * by + plus.to_numpy()

    expression = scale(A + 1, by=lit(2), plus=B)
    assert compute(expression + 1, a=[1], b=[10]) == [15]
    assert expression._evaluate(pa.table({"a": [1], "b": [1]})).type == pa.int16()
    assert expression._columns() == {"a", "b"}
    with pytest.raises(TypeError, match=r"scale\(.*int16"):
        compute(expression, a=[1], b=[0.5])
    with pytest.raises(ValueError, match="1 values for 2 rows"):
        compute(udf(int)(lambda values: values[:1])(A), a=[1, 2])
    with pytest.raises(TypeError, match="whole columns"):
        compute(udf(int)(len)(A), a=[1, 2])


def test_copies_of_a_udf_share_one_instance_of_its_class():
    @udf(return_dtype=DataType.int64())
    class Counter:
        def __init__(self, start):
            self.calls = itertools.count(start)

        def __call__(self, values):
            return [next(self.calls)] * len(values)

    table, expression = pa.table({"a": [0]}), Counter(5)(A)
    copies = [pickling.loads(pickling.dumps(expression)) for _ in range(3)]
    assert [each._evaluate(table).to_pylist() for each in copies] == [[5], [6], [7]]
    assert Counter(5)(A)._evaluate(table).to_pylist() == [5]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" a > 1 and b in ['x']", (A > 1) & B.is_in(["x"])),
        ("not a or b not in (-1, 2)", ~A | B.not_in([-1, 2])),
        ("-1 < a % 2 <= b", (lit(-1) < A % 2) & (A % 2 <= B)),
        ("(a > 1) & ~is_null(b)", (A > 1) & ~B.is_null()),
        ("a is None or b != None", A.is_null() | B.is_not_null()),
        ("sepal.length == 'a and b'", col("sepal.length") == "a and b"),
    ],
)
def test_text_is_parsed(text, expected):
    assert repr(_parse(text)) == repr(expected)


@pytest.mark.parametrize(
    "text", ["", "a = 1", "a > 1 & b < 2", "a in b", "a in [b]", "print(1)", "a[0]", "f(a).b.c > 1"]
)
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="Cannot read the expression"):
        _parse(text)


def filters_and_their_table():
    draw = random.Random(0)
    numbers = [-1, 0, 1, 300, 2**24 + 1, 0.1, 1.0, math.nan, 2**62]
    kinds = {
        "int8": (pa.int8(), [-1, 0, 1], numbers),
        "int64": (pa.int64(), [-1, 1, 2**24 + 1, 2**62], numbers),
        "uint64": (pa.uint64(), [0, 1, 2**64 - 1], numbers[1:]),
        "float32": (pa.float32(), [0.1, 1.0, -0.0, math.nan], numbers),
        ".float": (pa.float64(), [0.1, 1.0, -0.0, math.nan], numbers),
        "text": (pa.string(), ["a", "b", "é"], ["a", "b", "c"]),
        "coded": (pa.dictionary(pa.int32(), pa.string()), ["a", "b"], ["a", "c"]),
        "time": (pa.timestamp("ns"), [WHEN, WHEN.replace(year=2000)], [WHEN, WHEN.date()]),
        "flag": (pa.bool_(), [True, False], [True, False]),
    }
    columns = {n: pa.array(draw.choices([*v, None], k=60), t) for n, (t, v, _) in kinds.items()}
    table = pa.table({**columns, "row": range(60)})

    def leaves():
        for name, (_, _, constants) in kinds.items():
            yield col(name).is_null()
            for constant in constants:
                yield col(name).is_in([constant])
                yield operator.lt(lit(constant), col(name))
                for function in operator.eq, operator.ne, operator.lt, operator.ge:
                    yield function(col(name), constant)

    tests = [*leaves(), *(~each for each in leaves())]
    tests += [~(draw.choice(tests) | ~draw.choice(tests)) & draw.choice(tests) for _ in range(100)]
    return tests, table


def test_pyarrow_keeps_the_same_rows_or_refuses():
    tests, table = filters_and_their_table()
    compared = 0
    for test in tests:
        expected = table["row"].filter(test._evaluate(table))
        with contextlib.suppress(TypeError, pa.ArrowInvalid):
            assert table.filter(test.to_pyarrow())["row"] == expected, test
            compared += 1
    assert compared > len(tests) / 2
    with pytest.raises(TypeError, match="no exact equivalent"):
        (A / 2 > 1).to_pyarrow()


def test_a_filter_on_parquet_keeps_the_same_rows(start, tmp_path):
    """Row groups of two often have one value, and their statistics leave out NaN."""
    tests, table = filters_and_their_table()
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    start()
    dataset = ray.data.read_parquet(tmp_path / "a.parquet")
    for test in random.Random(0).sample(tests, 150):
        rows = dataset.filter(expr=test).select_columns(["row"]).take_all()
        assert rows == table.select(["row"]).filter(test._evaluate(table)).to_pylist(), test


def test_types():
    assert DataType.list(DataType.from_numpy("int8")).to_arrow_dtype() == pa.list_(pa.int8())
    assert DataType.struct([("x", DataType.bool())]).is_struct_type()
    assert DataType.tensor((2,), DataType.float32()).to_arrow_dtype().shape == [2]
    assert DataType.temporal("timestamp", tz="UTC") == DataType(pa.timestamp("us", "UTC"))
    assert DataType.float32().to_numpy_dtype() == np.float32
    assert DataType(int).is_integer_type() and not DataType(dict).is_numerical_type()
    assert len({DataType.int64(), DataType.int64(), DataType(int), DataType.from_numpy(int)}) == 3
