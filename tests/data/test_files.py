"""Paths, stores and listing, and the formats for text, bytes, arrays and images."""

import gzip
import traceback

import numpy as np
import pytest

pa = pytest.importorskip("pyarrow", reason="This needs the data extra.")


from raylite import data
from raylite.data.datasource import FileBasedDatasource, FileShuffleConfig, Partitioning
from support.data_files import (
    files_session,  # noqa: F401
    put,
    tree,
    values,
)

pytestmark = pytest.mark.usefixtures("files_session")


def test_spellings_of_a_local_path(tmp_path, monkeypatch):
    path = put(tmp_path / "a b#?%41/é.txt", "x")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = path.parent.name
    spellings = [path, folder, f"./{folder}/", f"~/{folder}", f"file://{path}", f"local://{path}"]
    dataset = data.read_text(spellings, include_paths=True)
    monkeypatch.chdir("/")
    assert dataset.take_all() == [{"text": "x", "path": str(path)}] * len(spellings)


@pytest.mark.parametrize("kind", ["subtree", "fsspec", "fsspec with a URI"])
def test_file_systems(tmp_path, kind):
    if kind == "subtree":
        path, system = "out", pa.fs.SubTreeFileSystem(str(tmp_path), pa.fs.LocalFileSystem())
    else:
        path = "file://" * ("URI" in kind) + str(tmp_path / "out")
        system = pytest.importorskip("fsspec").filesystem("file")
    for count in (9, 4):
        rows = data.range(count).map(lambda row: {**row, "k": row["id"] // 2})
        rows.write_parquet(path, filesystem=system, partition_cols=["k"], mode="overwrite")
    assert values(data.read_parquet(path, filesystem=system), "id") == [0, 1, 2, 3]
    assert {name[:8] for name in tree(tmp_path)} == {"out/k=0/", "out/k=1/"}


def test_what_a_folder_holds_besides_data_is_skipped(tmp_path):
    for name in ("_SUCCESS", ".x", "_log/a", "k=1/_SUCCESS", "k=1/.a.crc", "k=1/_temporary/a"):
        put(tmp_path / name, "skipped")
    for name in ("b", "a/__init__.py", "k=1/a"):
        put(tmp_path / name, name)
    assert values(data.read_text(tmp_path), "text") == ["a/__init__.py", "b", "k=1/a"]


def test_missing_files(tmp_path):
    paths = [put(tmp_path / "a", "x"), tmp_path / "absent"]
    with pytest.raises(FileNotFoundError, match="absent"):
        data.read_text(paths)
    assert data.read_text(paths, ignore_missing_paths=True).count() == 1
    with pytest.raises(ValueError, match="file_extensions=None"):
        data.read_parquet(tmp_path)


def test_a_named_file_is_not_skipped_in_silence(tmp_path):
    paths = [put(tmp_path / name, '{"a": 1}') for name in ("a.json", "b.txt")]
    assert data.read_json(paths[1]).count() == 1
    with pytest.warns(UserWarning, match=r"b\.txt is skipped"):
        assert data.read_json(paths).count() == 1


@pytest.mark.parametrize("uri", ["nosuch://me:s3cret@host/a?token=s3cret", "s3://me:s3c/ret@b/a"])
def test_credentials_are_in_no_message(uri):
    with pytest.raises(ValueError) as caught:
        data.read_csv(uri)
    assert "s3c" not in "".join(traceback.format_exception(caught.value))


def test_folders_as_values(tmp_path):
    put(tmp_path / "2024/cat/a", "x")
    scheme = Partitioning("dir", tmp_path, ["year", "kind"], {"year": int})
    rows = data.read_binary_files(tmp_path, partitioning=scheme).take_all()
    assert rows == [{"bytes": b"x", "year": 2024, "kind": "cat"}]


def test_a_seed_repeats_the_order_of_files(tmp_path):
    names = sorted(put(tmp_path / f"{n:02}", f"{n:02}").name for n in range(30))

    def orders(**options):
        dataset = data.read_text(tmp_path, shuffle=FileShuffleConfig(7, **options))
        return [values(dataset, "text") for _ in range(2)]

    first, second = orders()
    assert sorted(first) == names != first != second
    assert orders() == [first, second]
    assert orders(reseed_after_execution=False) == [first, first]


def test_a_users_format_keeps_its_errors_class(tmp_path):
    class Picky(FileBasedDatasource):
        def _read_stream(self, f, path):
            raise KeyError("missing")

    with pytest.raises(KeyError) as caught:
        data.read_datasource(Picky(put(tmp_path / "odd.txt", ""))).take_all()
    assert "odd.txt" in "".join(traceback.format_exception(caught.value))


def test_text(tmp_path):
    path = put(tmp_path / "a.gz", gzip.compress("\ufeffa\r\n \nb\u2028c\rd".encode()))
    assert values(data.read_text(path), "text") == ["a", "b\u2028c", "d"]
    assert data.read_text(path, drop_empty_lines=False).count() == 4
    lines = [f"line {n}" for n in range(200_000)]
    path = put(tmp_path / "wide", "\n".join(lines).encode("utf-16"))
    assert values(data.read_text(path, encoding="utf-16"), "text") == lines
    with pytest.raises(ValueError, match=r"wide.*encoding="):
        data.read_text(path).take_all()


ARRAY = np.arange(24).reshape(4, 3, 2)


@pytest.mark.parametrize(
    "array", [ARRAY, np.asfortranarray(ARRAY), ARRAY.astype(">f4"), np.array(["a", "é"]), ARRAY[:0]]
)
def test_numpy(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    data.read_numpy(tmp_path).write_numpy(tmp_path / "out", column="data")
    np.testing.assert_equal(values(data.read_numpy(tmp_path), "data"), [*array, *array])


def test_numpy_never_pickles_and_notices_a_short_file(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(ValueError, match=r"a\.npy.*pickled"):
        data.read_numpy(tmp_path).take_all()
    np.save(tmp_path / "a.npy", ARRAY)
    put(tmp_path / "a.npy", (tmp_path / "a.npy").read_bytes()[:-1])
    with pytest.raises(ValueError, match="ends before"):
        data.read_numpy(tmp_path).take_all()
    with pytest.raises(ValueError, match="'x' has nulls, rows of several shapes"):
        data.from_arrow(pa.table({"x": [[1], [1, 2]]})).write_numpy(tmp_path, column="x")


def test_images(tmp_path):
    pytest.importorskip("PIL")
    images = [np.full(shape, 9, "u1") for shape in [(2, 3, 3), (4, 5), (2, 3, 3)]]
    data.from_items([{"pixels": image} for image in images]).write_images(tmp_path, "pixels")
    np.testing.assert_equal(values(data.read_images(tmp_path), "image"), images)
    batch = data.read_images(tmp_path, size=(6, 7), mode="RGB").take_batch(3)
    np.testing.assert_equal(batch["image"], np.full((3, 6, 7, 3), 9))
    put(tmp_path / "bad.png", "%!PS-Adobe-3.0 EPSF-3.0")
    with pytest.raises(ValueError, match=r"bad\.png.*PNG"):
        data.read_images(tmp_path).take_all()
    with pytest.raises(ValueError, match="'id' has int64"):
        data.range(1).write_images(tmp_path, "id", "jpg")
