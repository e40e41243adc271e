"""Datasets in S3, on a server on loopback."""

import os
import traceback

import pytest

pa = pytest.importorskip("pyarrow", reason="This needs the data extra.")


from raylite import data
from support.data_files import (
    files_session,  # noqa: F401
    values,
)
from support.s3 import KEY_ID, S3

pytestmark = pytest.mark.usefixtures("files_session")

pytest.importorskip("moto")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
pa.fs.ensure_s3_initialized()  # Its descriptors last as long as the process, and are no leak.


@pytest.fixture(scope="module")
def s3(module_leaks_nothing):
    server = S3()
    yield server
    server.close()


@pytest.mark.parametrize("kind", ["parquet", "csv", "json"])
def test_overwriting_what_is_read(s3, kind):
    uri, read = s3.uri(f"bucket/a b/{kind}"), getattr(data, f"read_{kind}")
    getattr(data.range(50, override_num_blocks=5), f"write_{kind}")(uri)
    getattr(read(uri).filter(lambda row: row["id"] < 9), f"write_{kind}")(uri, mode="overwrite")
    with pytest.raises(Exception, match="ZeroDivisionError"):
        getattr(read(uri).map(lambda _: 1 / 0), f"write_{kind}")(uri, mode="overwrite")
    assert values(read(uri), "id") == list(range(9))
    assert values(read(f"s3://bucket/a b/{kind}", filesystem=s3.filesystem()), "id") == [*range(9)]
    assert not any(name.startswith(".") for name in s3.files(f"bucket/a b/{kind}"))


def test_partitions(s3):
    rows = [{"n": 0, "k": "a/b c"}, {"n": 1, "k": None}]
    for _ in range(2):
        data.from_items(rows).write_parquet(
            s3.uri("bucket/p"), partition_cols=["k"], mode="overwrite"
        )
    assert data.read_parquet(s3.uri("bucket/p/")).sort("n").take_all() == rows


def test_credentials_are_in_no_message(s3):
    data.range(1).write_csv(s3.uri("bucket/text"))
    dataset = data.read_csv(s3.uri("bucket/text"), include_paths=True)
    said = [dataset, dataset.take_all(), dataset.input_files(), dataset.stats()]
    for attempt in (
        lambda: data.read_csv(s3.uri("bucket/absent")),
        lambda: data.read_numpy(s3.uri("bucket/text"), file_extensions=None).take_all(),
        lambda: data.range(1).write_csv(s3.uri("absent/out")),
    ):
        with pytest.raises((OSError, ValueError), match="s3://") as caught:
            attempt()
        said += traceback.format_exception(caught.value)
    assert KEY_ID not in str(said) and "s3cret" not in str(said)
