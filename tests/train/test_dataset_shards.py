"""Each row reaches one rank in each epoch, and all ranks take as many steps."""

import pytest

import raylite
from raylite import train
from support.training import files_in, fit, rank, report_files

pytest.importorskip("pyarrow", reason="This needs the data extra.")
pytestmark = pytest.mark.usefixtures("session")

WAYS = [
    {"batch_size": 4},
    {"batch_size": 1},
    {"batch_size": None},
    {"batch_size": 4, "local_shuffle_buffer_size": 8},
    {"batch_size": 4, "drop_last": True},
]


def batches_by_rank(datasets, ways=WAYS, **settings):
    """Three workers take all the CPUs, so the datasets' tasks get one only if Train leaves it."""

    def loop():
        seen = {
            name: [[batch["id"].tolist() for batch in shard.iter_batches(**way)] for way in ways]
            for name, shard in ((name, train.get_dataset_shard(name)) for name in names)
        }
        report_files({}, {f"{rank()}.json": seen})

    names = list(datasets)
    files = files_in(fit(loop, 3, datasets=datasets, **settings).checkpoint)
    return [files[f"{each}.json"] for each in range(3)]


def test_no_row_is_lost_and_no_rank_has_a_batch_more():
    sizes = [3, 11, 12, 13, 14, 192, 193, 1000]
    ranks = batches_by_rank({str(n): raylite.data.range(n).map(dict) for n in sizes})
    for size in sizes:
        for number, way in enumerate(WAYS):
            epochs = [seen[str(size)][number] for seen in ranks]
            rows = sorted(row for batches in epochs for batch in batches for row in batch)
            assert len(set(map(len, epochs))) == 1, (size, way)
            if way.get("drop_last"):
                assert {len(batch) for batches in epochs for batch in batches} <= {4}
                assert len(set(rows)) == len(rows) == size // 12 * 12
            else:
                assert rows == list(range(size)), (size, way)


def test_the_deal_does_not_depend_on_the_blocks():
    """A cluster that has lost a node cuts a dataset into fewer blocks."""
    datasets = {str(n): raylite.data.range(2000, override_num_blocks=n) for n in (1, 3, 50)}
    for seen in batches_by_rank(datasets, [{"batch_size": 32}]):
        assert seen["1"] == seen["3"] == seen["50"]


def test_a_rank_that_loops_more_often_is_an_error():
    def loop():
        for _ in range(2 - rank()):
            next(iter(train.get_dataset_shard().iter_batches()))
        train.report({})

    with pytest.raises(train.WorkerGroupError, match="2 loops over the dataset 'a', and rank 1 "):
        fit(loop, datasets={"a": raylite.data.range(8)})


def test_the_remainder_can_be_dropped():
    config = train.DataConfig(drop_remainder=True)
    ranks = batches_by_rank({"a": raylite.data.range(14)}, WAYS[:1], dataset_config=config)
    assert [seen["a"][0] for seen in ranks] == [[[0, 1, 2, 3]], [[4, 5, 6, 7]], [[8, 9, 10, 11]]]


def test_a_wrong_name_and_a_failing_function_are_the_error():
    rows = {"train": raylite.data.range(9).map(lambda row: 1 / 0)}
    with pytest.raises(train.WorkerGroupError, match=r"no dataset 'trian'\. Did you mean 'train'"):
        fit(lambda: train.get_dataset_shard("trian"), datasets=rows)
    with pytest.raises(train.WorkerGroupError, match="ZeroDivisionError"):
        fit(lambda: list(train.get_dataset_shard().iter_rows()), datasets=rows)
