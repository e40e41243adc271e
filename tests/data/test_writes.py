"""A write to files happens whole or not at all, whatever fails or is killed."""

import os
import signal

import pytest

pa = pytest.importorskip("pyarrow", reason="This needs the data extra.")


from raylite import data
from raylite.data.datasource import BlockBasedFileDatasink, FilenameProvider
from support.data_files import (
    files_session,  # noqa: F401
    put,
    tree,
    values,
)

pytestmark = pytest.mark.usefixtures("files_session")


class Numbered(FilenameProvider):
    def get_filename_for_task(self, write_uuid, task_index):
        return f"{task_index}.csv"


def ids(path):
    return values(data.read_csv(path), "id")


def fail_at_the_end(row):
    return {"id": row["id"] + 0 // (99 - row["id"])}


def test_names_sort_in_the_order_of_rows_and_of_writes(tmp_path):
    data.range(120, override_num_blocks=12).write_csv(tmp_path)
    data.range(3).write_csv(tmp_path)
    assert ids(tmp_path) == [*range(120), 0, 1, 2]


def test_a_task_with_more_than_a_block_writes_several_files_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(data.DataContext.get_current(), "target_max_block_size", 8000)

    def many(_):
        yield from ({"id": range(start, start + 1000)} for start in range(0, 12_000, 1000))

    data.range(1).map_batches(many).write_csv(tmp_path)
    assert len(tree(tmp_path)) > 5
    assert ids(tmp_path) == list(range(12_000))


def test_a_worker_killed_halfway_leaves_no_trace(tmp_path, attempts):
    class Dying(BlockBasedFileDatasink):
        def write_block_to_file(self, block, file):
            numbers = block.to_numpy("id")
            file.write(b"id\n")
            if 0 in numbers and attempts.add() < 3:
                os.kill(os.getpid(), signal.SIGKILL)
            file.write("".join(f"{number}\n" for number in numbers).encode())

    data.range(100, override_num_blocks=4).write_datasink(Dying(tmp_path / "out"))
    assert (attempts.count, len(tree(tmp_path / "out"))) == (3, 4)
    assert ids(tmp_path / "out") == list(range(100))


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_failed_write_changes_nothing(tmp_path, mode):
    failing = data.range(100, override_num_blocks=10).map(fail_at_the_end)
    put(tmp_path / "old/a.csv", "id\n1\n")
    for folder in ("old", "new"):
        with pytest.raises(Exception, match="ZeroDivisionError"):
            failing.write_csv(tmp_path / folder, mode=mode)
    assert tree(tmp_path) == ["old/a.csv"]


def test_a_move_that_fails_is_undone(tmp_path):
    class Refusing(pa.fs.FSSpecHandler):
        def move(self, source, destination):
            if destination.endswith("/2.csv"):
                raise PermissionError("Not this one.")
            super().move(source, destination)

    system = pa.fs.PyFileSystem(Refusing(pytest.importorskip("fsspec").filesystem("file")))
    put(tmp_path / "0.csv", "id\n-1\n")
    with pytest.raises(PermissionError, match="Not this one"):
        data.range(4, override_num_blocks=4).write_csv(
            tmp_path, filesystem=system, filename_provider=Numbered(), mode="overwrite"
        )
    assert (tree(tmp_path), ids(tmp_path)) == (["0.csv"], [-1])


@pytest.mark.parametrize("provider", [None, Numbered()])
def test_overwriting_the_folder_that_is_read(tmp_path, provider):
    data.range(100, override_num_blocks=5).write_csv(tmp_path, filename_provider=provider)
    doubled = data.read_csv(tmp_path).map(lambda row: {"id": row["id"] * 2})
    doubled.write_csv(tmp_path, mode="overwrite", filename_provider=provider)
    assert ids(tmp_path) == list(range(0, 200, 2))


def test_overwriting_deletes_a_link_and_not_what_it_leads_to(tmp_path):
    put(tmp_path / "other/precious", "")
    put(tmp_path / "out/k=1/old.csv", "")
    (tmp_path / "out/link").symlink_to(tmp_path / "other")
    data.range(1).write_csv(tmp_path / "out", mode="overwrite", filename_provider=Numbered())
    assert tree(tmp_path) == ["other/precious", "out/0.csv"]
    assert os.listdir(tmp_path / "out") == ["0.csv"]


def test_what_a_killed_driver_left_is_no_data(tmp_path):
    put(tmp_path / ".unfinished-1/a.csv", "id\n-1\n")
    data.range(2).write_csv(tmp_path, mode="ignore")
    assert ids(tmp_path) == [0, 1]


def test_names_that_collide_are_refused(tmp_path):
    class Constant(FilenameProvider):
        def get_filename_for_task(self, write_uuid, task_index):
            return "same.csv"

    with pytest.raises(ValueError, match="task_index"):
        data.range(4, override_num_blocks=2).write_csv(tmp_path, filename_provider=Constant())
    data.range(1).write_csv(tmp_path, filename_provider=Constant())
    with pytest.raises(FileExistsError, match="write_uuid"):
        data.range(2, override_num_blocks=1).write_csv(tmp_path, filename_provider=Constant())
    assert (tree(tmp_path), ids(tmp_path)) == (["same.csv"], [0])


def test_a_sink_that_hides_its_files_deletes_nothing(tmp_path):
    class Forgetful(BlockBasedFileDatasink):
        def write_block_to_file(self, block, file):
            file.write(b"new")

        def write(self, blocks, ctx):
            super().write(blocks, ctx)

    put(tmp_path / "old", "")
    with pytest.raises(TypeError, match=r"return super\(\).write"):
        data.range(2).write_datasink(Forgetful(tmp_path, mode="overwrite"))
    assert tree(tmp_path) == ["old"]


@pytest.mark.parametrize("kind", ["parquet", "csv", "json"])
def test_python_objects_are_refused_by_name(tmp_path, kind):
    with pytest.raises(ValueError, match="'thing' holds Python objects"):
        getattr(data.from_items([{"thing": Numbered()}]), f"write_{kind}")(tmp_path / "out")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("kind", ["parquet", "csv", "json"])
def test_packed_files_are_read_without_options(tmp_path, kind):
    write = getattr(data.range(3), f"write_{kind}")
    write(tmp_path, arrow_open_stream_args={"compression": "gzip"})
    assert values(getattr(data, f"read_{kind}")(tmp_path), "id") == [0, 1, 2]


def test_bad_targets(tmp_path):
    with pytest.raises(NotADirectoryError, match="Name a folder"):
        data.range(1).write_csv(put(tmp_path / "a.csv", "kept"), mode="overwrite")
    with pytest.raises(FileNotFoundError, match="try_create_dir"):
        data.range(1).write_csv(tmp_path / "absent", try_create_dir=False)
    with pytest.raises(ValueError, match="empty string"):
        data.range(1).write_csv("", mode="overwrite")
    with pytest.raises(ValueError, match="'overwrite'"):
        data.range(1).write_csv(tmp_path, mode="w")
    assert tree(tmp_path) == ["a.csv"]
