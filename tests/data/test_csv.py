"""CSV as people save it gives the right table, or a message with the option that does."""

import datetime
import gzip

import pytest

pa = pytest.importorskip("pyarrow", reason="This needs the data extra.")

from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, WriteOptions

from raylite import data
from support.data_files import (
    files_session,  # noqa: F401
    put,
    tree,
    values,
)

pytestmark = pytest.mark.usefixtures("files_session")

ROWS = [{"name": "Zoë", "price": 1.5}, {"name": "Al", "price": 20.0}]
TEXT = "name,price\nZoë,1.5\nAl,20\n"
MANY = 200_000  # So many rows fill more than Arrow's first block.


@pytest.mark.parametrize(
    "text", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.strip(), f"\n{TEXT}\n\n"]
)
def test_harmless_differences(tmp_path, text):
    assert data.read_csv(put(tmp_path / "a.csv", text)).take_all() == ROWS


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (TEXT.replace(",", ";"), "delimiter=';'", {"parse_options": ParseOptions(delimiter=";")}),
        (
            TEXT.replace(",", "\t"),
            r"delimiter='\\t'",
            {"parse_options": ParseOptions(delimiter="\t")},
        ),
        ("Prices\n" + TEXT, "skip_rows", {"read_options": ReadOptions(skip_rows=1)}),
        ("Prices,\n" + TEXT, "skip_rows", {"read_options": ReadOptions(skip_rows=1)}),
        *(
            (TEXT.encode(name), "encoding=", {"read_options": ReadOptions(encoding=name)})
            for name in ("utf-16", "utf-16-be", "cp1252")
        ),
    ],
)
def test_the_message_names_the_option_that_reads_the_file(tmp_path, content, message, options):
    path = put(tmp_path / "odd.csv", content)
    with pytest.raises(ValueError, match=f"odd.csv.*{message}"):
        data.read_csv(path).take_all()
    assert data.read_csv(path, **options).take_all() == ROWS


def test_decimal_commas(tmp_path):
    path = put(tmp_path / "a.csv", "name;price\nZoë;1,5\nAl;20\n")
    with pytest.raises(ValueError, match="delimiter=';'"):
        data.read_csv(path)
    with pytest.raises(ValueError, match=r"'price'.*'1,5'.*decimal_point"):
        data.read_csv(path, parse_options=ParseOptions(delimiter=";"))
    comma = ConvertOptions(decimal_point=",")
    assert (
        data.read_csv(path, parse_options=ParseOptions(delimiter=";"), convert_options=comma).take(
            2
        )
        == ROWS
    )


@pytest.mark.parametrize("code", ["007", "-01", "0x1A", "+4917612345678", "9" * 20, "2" + "0" * 22])
def test_codes_stay_text(tmp_path, code):
    assert values(data.read_csv(put(tmp_path / "a.csv", f"a\n1\n{code}\n")), "a") == ["1", code]


def test_types(tmp_path):
    text = "i,f,b,d,s,n\n0,0.5,true,2024-01-31,NA,\n,-1e3,,,x,\n9007199254740993, 2,false,,,\n"
    dataset = data.read_csv(put(tmp_path / "a.csv", text))
    assert [list(row.values()) for row in dataset.take_all()] == [
        [0, 0.5, True, datetime.date(2024, 1, 31), "NA", None],
        [None, -1000.0, None, None, "x", None],
        [9007199254740993, 2.0, False, None, "", None],
    ]


def test_given_types_and_columns(tmp_path):
    options = ConvertOptions(column_types={"a": "int8"}, include_columns=["b", "a"])
    dataset = data.read_csv(put(tmp_path / "a.csv", "a,b,c\n007,007,1\n"), convert_options=options)
    assert dataset.take_all() == [{"b": "007", "a": 7}]
    assert options.column_types == {"a": pa.int8()}


def test_newlines_in_quotes_in_a_large_file(tmp_path):
    path = put(tmp_path / "a.csv.gz", gzip.compress(b"a,b\n" + b'1,"x\n2,y"\n' * MANY))
    assert data.read_csv(path).groupby("b").count().take_all() == [{"b": "x\n2,y", "count()": MANY}]


def test_a_quote_that_is_never_closed_hides_no_rows(tmp_path):
    with pytest.raises(ValueError, match="quote is never closed"):
        data.read_csv(put(tmp_path / "a.csv", 'a,b\n1,"x\n2,y\n3,z\n')).take_all()
    assert values(data.read_csv(put(tmp_path / "b.csv", 'a,b\n1,"x\n"\n')), "b") == ["x\n"]


def test_columns_widen_late_in_a_file(tmp_path):
    path = put(tmp_path / "a.csv", "a,b\n" + "1234567,\n" * MANY + "0.5,007\n")
    rows = data.read_csv(path).take_all()
    assert (rows[0], rows[-1]) == ({"a": 1234567, "b": None}, {"a": 0.5, "b": "007"})


@pytest.mark.parametrize("late", ["007", "unknown"])
def test_text_late_among_numbers_is_refused(tmp_path, late):
    path = put(tmp_path / "a.csv", "a\n" + "1234567\n" * MANY + f"{late}\n1\n")
    with pytest.raises(ValueError, match=f"a.csv.*'a'.*row {MANY + 1} .*'{late}'.*column_types"):
        data.read_csv(path).count()
    as_text = ConvertOptions(column_types={"a": "string"})
    assert values(data.read_csv(path, convert_options=as_text), "a")[-2] == late


def test_files_with_other_columns_and_types_are_unified(tmp_path):
    put(tmp_path / "1.csv", "a,b,t\n1,12,true\n")
    put(tmp_path / "2.csv", "c,b,a,t\nx,007,0.5,5\n")
    put(tmp_path / "3.csv", "")
    put(tmp_path / "4.csv", "a,b\n")
    assert data.read_csv(tmp_path).take_all() == [
        {"a": 1.0, "b": "12", "t": "true", "c": None},
        {"a": 0.5, "b": "007", "t": "5", "c": "x"},
    ]


def test_a_header_alone_gives_the_columns(tmp_path):
    dataset = data.read_csv(put(tmp_path / "a.csv", "a,b\n"))
    assert (dataset.count(), dataset.columns()) == (0, ["a", "b"])


def test_bad_rows_are_named_or_skipped(tmp_path):
    path = put(tmp_path / "a.csv", "a,b\n1,2\n3\n4,5\n")
    with pytest.raises(ValueError, match=r"a\.csv.*Row #3.*invalid_row_handler"):
        data.read_csv(path).take_all()
    skip = ParseOptions(invalid_row_handler=lambda row: "skip")
    assert values(data.read_csv(path, parse_options=skip), "a") == [1, 4]


def test_write_options(tmp_path):
    rows = data.from_items([{"a": 1, "b": 0.1 + 0.2}])
    options = WriteOptions(include_header=False, delimiter=";")
    rows.write_csv(tmp_path / "1", write_options=options)
    rows.write_csv(tmp_path / "2", include_header=False, delimiter=";")
    assert {(tmp_path / name).read_text() for name in tree(tmp_path)} == {"1;0.30000000000000004\n"}


def test_the_nulls_of_a_lone_column_are_not_lost(tmp_path):
    data.from_arrow(pa.table({"a": [1, None, 3]})).write_csv(tmp_path)
    assert values(data.read_csv(tmp_path), "a") == [1, None, 3]


def test_lists_are_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="'tags'"):
        data.from_items([{"tags": [1]}]).write_csv(tmp_path)
