"""Preprocessors. ci/libraries/data also runs the comparisons with scikit-learn."""

import base64
import math
from pathlib import Path

import numpy as np
import pytest

pa = pytest.importorskip("pyarrow", reason="This needs the data extra.")

import pandas as pd

import raylite as ray
from raylite.data import preprocessors as pre
from raylite.data.preprocessor import Preprocessor, PreprocessorNotFittedException

FIXTURE = Path(__file__).parents[1] / "fixtures" / "preprocessor-v1.txt"


@pytest.fixture(scope="module", autouse=True)
def session():
    ray.init("local", num_cpus=2)
    yield
    ray.shutdown()


def dataset(**columns):
    """Each row is a block, so that a None is a column without a type."""
    rows = zip(*columns.values(), strict=True)
    blocks = [pa.Table.from_pylist([dict(zip(columns, row, strict=True))]) for row in rows]
    return ray.data.from_arrow(blocks)


def fitted(preprocessor, **columns):
    """Return the transformed columns, which must be the same for one batch in this process."""
    rows = preprocessor.fit_transform(dataset(**columns)).take_all()
    result = {name: [row[name] for row in rows] for name in rows[0]}
    restored = Preprocessor.deserialize(preprocessor.serialize())
    batch = ray.data.from_arrow(restored.transform_batch(pa.table(columns))).take_all()
    assert repr(batch) == repr(rows)
    return result


@pytest.mark.parametrize(
    ("scaler", "stats", "expected"),
    [
        (pre.StandardScaler, {"mean(x)": -1, "std(x)": 3}, [-1, 1]),
        (pre.MinMaxScaler, {"min(x)": -4, "max(x)": 2}, [0, 1]),
        (pre.MaxAbsScaler, {"abs_max(x)": 4}, [-1, 0.5]),
        (
            pre.RobustScaler,
            {"low_quantile(x)": -2.5, "median(x)": -1, "high_quantile(x)": 0.5},
            [-1, 1],
        ),
    ],
)
def test_scalers_fit_without_missing_values(scaler, stats, expected):
    scaler = scaler(["x"], output_columns=["y"])
    result = fitted(scaler, x=[-4.0, 2.0, None, math.nan])
    assert repr(result["y"]) == repr([*map(float, expected), None, math.nan])
    assert result["x"][0] == -4 and scaler.stats_ == stats


def test_a_constant_column_is_not_blown_up_and_a_tiny_one_is_scaled():
    result = fitted(
        pre.StandardScaler(["a", "b", "c"]), a=[0.1] * 6, b=[0, 2e-12] * 3, c=[None] * 6
    )
    assert result["a"] == pytest.approx([0] * 6) and result["b"] == pytest.approx([-1, 1] * 3)
    assert result["c"] == [None] * 6


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"{kind}Scaler", {}) for kind in ("Standard", "MinMax", "MaxAbs", "Robust")),
        *(("Normalizer", {"norm": norm}) for norm in ("l1", "l2", "max")),
        *(("SimpleImputer", {"strategy": strategy}) for strategy in ("mean", "most_frequent")),
        ("OrdinalEncoder", {}),
    ],
)
def test_results_are_scikit_learns(name, options):
    theirs = pytest.importorskip("sklearn." + ("impute" if "Imputer" in name else "preprocessing"))
    draw = np.random.default_rng(0)
    columns = draw.normal(1e3, 5, 500), draw.integers(-9, 3, 500), draw.random(500) > 0.9
    frame = pd.DataFrame(dict(zip("abc", columns, strict=True))).astype(float).assign(d=0.0)
    frame.iloc[0] = 0
    if "Scaler" in name or "Imputer" in name:
        frame = frame.mask(draw.random(frame.shape) < 0.1)
    ours = getattr(pre, name)(list(frame), **options)
    result = ours.fit_transform(ray.data.from_pandas(frame).repartition(7)).to_pandas()
    expected = getattr(theirs, name)(**options).fit_transform(frame)
    np.testing.assert_allclose(result.to_numpy(float, na_value=np.nan), expected, atol=1e-9)


def test_ordinal_and_label_encoders():
    encoder = pre.OrdinalEncoder(["word", "tags"])
    result = fitted(encoder, word=["b", "a", "b"], tags=[[5, 3], [], [5]])
    assert result == {"word": [1, 0, 1], "tags": [[1, 0], [], [1]]}
    assert encoder.stats_["unique_values(word)"] == {"a": 0, "b": 1}
    unseen = encoder.transform_batch(pa.table({"word": ["c"], "tags": [[4]]}))
    assert unseen.to_pylist() == [{"word": None, "tags": [None]}]
    assert fitted(pre.OrdinalEncoder(["x"], encode_lists=False), x=[[2], [1, 3]]) == {"x": [1, 0]}

    labels = pre.LabelEncoder("y", output_column="code")
    assert fitted(labels, y=["no", "yes", "no"])["code"] == [0, 1, 0]
    decoded = labels.inverse_transform(dataset(code=[1.0, 0.0]))
    assert [row["y"] for row in decoded.take_all()] == ["yes", "no"]


def test_vector_encoders_keep_the_most_frequent_and_then_the_smallest():
    encoder = pre.OneHotEncoder(["x"], max_categories={"x": 2})
    assert fitted(encoder, x=["c", "b", "c", "a"]) == {"x": [[0, 1], [0, 0], [0, 1], [1, 0]]}
    tags = [["b", "a", "b"], [], ["c"]]
    assert fitted(pre.MultiHotEncoder(["x"]), x=tags) == {"x": [[1, 2, 0], [0, 0, 0], [0, 0, 1]]}


def test_categories_are_the_same_in_every_block():
    sizes = pd.CategoricalDtype(["S", "M", "L"], ordered=True)
    encoder = pre.Categorizer(["a", "size"], dtypes={"size": sizes})
    rows = dataset(a=["y", None, "x"], size=["L", "S", "XL"])
    result = encoder.fit_transform(rows)
    for batch in result.iter_batches(batch_size=None, batch_format="pandas"):
        assert batch["a"].cat.categories.tolist() == ["x", "y"] and batch["size"].dtype == sizes
    assert [list(row.values()) for row in result.take_all()] == [
        ["y", "L"],
        [None, "S"],
        ["x", None],
    ]


def test_imputer():
    assert fitted(pre.SimpleImputer(["x"]), x=[1, None, 2]) == {"x": [1.0, 1.5, 2.0]}
    frequent = pre.SimpleImputer(["x"], "most_frequent")
    assert fitted(frequent, x=["b", None, None, None, "a"]) == {"x": list("baaaa")}
    assert frequent.transform_batch(pa.table({"y": [0]})).to_pylist() == [{"y": 0, "x": "a"}]
    constant = pre.SimpleImputer(["x"], "constant", 0)
    for kind in pa.int8(), pa.float32():
        table = pa.table({"x": pa.array([1, None], kind)})
        assert constant.transform_batch(table)["x"] == pa.chunked_array([[1, 0]], kind)


def test_a_chain_from_raw_columns_to_a_models_input():
    chain = pre.Chain(
        pre.SimpleImputer(["age"]),
        pre.MinMaxScaler(["age"]),
        pre.OneHotEncoder(["town"]),
        pre.Concatenator(["town", "age"], "x", np.float32, flatten=True),
    )
    rows = dataset(age=[10, None, 30], town=["b", "a", "b"], y=[0, 1, 2])
    batch = chain.fit_transform(rows).take_batch()
    expected = [[0, 1, 0], [1, 0, 0.5], [0, 1, 1]]
    assert list(batch) == ["y", "x"] and batch["x"].dtype == np.float32
    assert batch["x"].tolist() == expected

    frame = pd.DataFrame({"age": [10, None, 30], "town": list("bab"), "y": 0}, index=[7, 8, 9])
    result = chain.transform_batch(frame)
    assert np.stack(result["x"]).tolist() == expected and result.index.tolist() == [7, 8, 9]
    assert frame["age"].isna().any() and list(result) == ["y", "x"]
    assert (
        chain.transform_batch({k: v.to_numpy() for k, v in frame.items()})["x"].tolist() == expected
    )
    assert len(chain.transform_batch(frame.head(0))) == 0


def test_a_later_fit_leaves_an_earlier_dataset_alone_and_a_failed_one_changes_nothing():
    scaler = pre.MaxAbsScaler(["x"])
    first = scaler.fit_transform(dataset(x=[2]))
    with pytest.warns(UserWarning, match="fitted already"):
        scaler.fit(dataset(x=[4]))
        with pytest.raises(ray.exceptions.RayTaskError, match="'x' holds string"):
            scaler.fit(dataset(x=["4"]))
    assert first.take_all() == [{"x": 1}] and scaler.stats_ == {"abs_max(x)": 4}


def test_subclasses():
    class Centre(Preprocessor):
        def __init__(self, column):  # As many do, it leaves out `super().__init__()`.
            self.column = column

        def _fit(self, ds):
            self.stats_ = {"mean": ds.mean(self.column)}
            return self

        def _transform_pandas(self, df):
            df[self.column] -= self.stats_["mean"]
            return df

    class Double(Preprocessor):
        _is_fittable = False

        def _transform_numpy(self, batch):
            return {name: 2 * values for name, values in batch.items()}

    class Clipped(pre.MaxAbsScaler):
        def _transform_pandas(self, df):
            return super()._transform_pandas(df).clip(lower=0)

    chain = pre.Chain(Centre("x"), Double(), Clipped(["x"]))
    with pytest.raises(PreprocessorNotFittedException, match="Call fit"):
        chain.transform(dataset(x=[1.0]))
    assert chain.fit_transform(dataset(x=[1.0, 5.0])).take_all() == [{"x": 0}, {"x": 1}]
    restored = Preprocessor.deserialize(chain.serialize())
    assert restored.transform_batch(pd.DataFrame({"x": [4.0]}))["x"].tolist() == [0.5]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: pre.StandardScaler("x"), "a list"),
        (lambda: pre.StandardScaler(["x"], ["y", "z"]), "one for each"),
        (lambda: pre.RobustScaler(["x"], (25, 75)), "fractions"),
        (lambda: pre.OneHotEncoder(["x"], max_categories={"y": 1}), "'y'"),
        (lambda: pre.SimpleImputer(["x"], "median"), "'median'"),
        (lambda: pre.SimpleImputer(["x"], "constant"), "fill_value"),
        (lambda: fitted(pre.StandardScaler(["y"]), x=[1]), r"no column 'y'.*\['x'\]"),
        (lambda: fitted(pre.LabelEncoder("x"), x=[1.0, math.nan]), "SimpleImputer"),
        (lambda: fitted(pre.SimpleImputer(["x"]), x=[None]), "only missing"),
        (lambda: fitted(pre.SimpleImputer(["x"], "constant", "?"), x=[1]), "cannot fill"),
        (lambda: fitted(pre.Concatenator(["x", "y"]), x=[1], y=[[1]]), "flatten=True"),
        (lambda: fitted(pre.Concatenator(["x", "y"]), x=[1]), "Concatenator.*no column 'y'"),
        (lambda: fitted(pre.Concatenator(["x"], dtype=int), x=[None]), "missing values"),
        (lambda: Preprocessor.deserialize(b"CPKL:\x80"), "Ray wrote"),
        (lambda: Preprocessor.deserialize("raylite-preprocessor:2:"), "Upgrade"),
        (lambda: Preprocessor.deserialize(FIXTURE.read_text()[:200]), "whole"),
    ],
)
def test_a_mistake_is_named(mistake, words):
    with pytest.raises((ValueError, ray.exceptions.RayTaskError), match=words):
        mistake()


def all_in_one():
    """The fixture is what `serialize` gave for this in version 1."""
    scalers = pre.StandardScaler, pre.MinMaxScaler, pre.MaxAbsScaler, pre.RobustScaler
    encoders = pre.OrdinalEncoder, pre.OneHotEncoder, pre.MultiHotEncoder
    steps = [kind(["x"], output_columns=[kind.__name__]) for kind in (*scalers, pre.Normalizer)]
    steps += [kind(["y"], output_columns=[kind.__name__]) for kind in encoders]
    joined = [step.output_columns[0] for step in steps]
    chain = pre.Chain(
        pre.SimpleImputer(["x"]),
        *steps,
        pre.LabelEncoder("y", output_column="label"),
        pre.Categorizer(["y"]),
        pre.Concatenator(joined, dtype="float32", flatten=True),
    )
    return chain.fit(dataset(x=[1, 2, None, 7], y=list("abca")))


def test_version_1_is_read_and_names_no_private_module():
    fresh, table = all_in_one(), pa.table({"x": [None, 3], "y": ["c", "a"]})
    text = FIXTURE.read_text()
    for saved in text, text.encode("utf-8-sig"), text.strip() + "\r\n":
        assert Preprocessor.deserialize(saved).transform_batch(table) == fresh.transform_batch(
            table
        )
    assert {type(step).__name__ for step in (fresh, *fresh.preprocessors)} == set(pre.__all__)
    pickle = base64.b64decode(fresh.serialize().split(":")[2])
    assert b"._" not in pickle and b"pandas" not in pickle
