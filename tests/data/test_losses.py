"""With workers, actors and nodes killed, each row comes out exactly once."""

import os
import random
import signal

import numpy as np
import pytest

pytest.importorskip("pyarrow", reason="This needs the data extra.")

import raylite as ray
from raylite import data
from support.cluster_fixtures import check_empty, cluster, folder  # noqa: F401

ROWS = 200_000


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(data.DataContext.get_current(), "target_max_block_size", 200_000)


def ids(dataset):
    return np.concatenate([batch["id"] for batch in dataset.iter_batches(batch_size=None)])


def dying(attempts, at):
    """Return a function that passes batches on, but is killed at these calls."""

    def pass_on(batch):
        if attempts.add() in at:
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    return pass_on


def as_class(fn):
    return type("Operator", (), {"__call__": staticmethod(fn)})


@pytest.mark.parametrize("wrap", [lambda fn: fn, as_class], ids=["tasks", "actors"])
def test_a_worker_killed_between_the_blocks_of_a_task(start, attempts, wrap):
    start()

    def with_text(batch):  # Of a length that differs in a rerun.
        return {**batch, "text": ["x" * random.randrange(20) for _ in batch["id"]]}

    rows = data.range(ROWS).repartition(2).materialize()
    kill = dying(attempts, {40, 90, 170})
    rows = rows.map_batches(wrap(lambda batch: with_text(kill(batch))), batch_size=1000)
    assert np.array_equal(ids(rows), np.arange(ROWS))
    assert attempts.count > ROWS // 1000 + 3


def test_a_rerun_that_gives_other_rows_is_an_error(start, attempts):
    start()

    def unsteady(batch):
        is_first = attempts.add() == 1
        for _ in range(3):
            yield {
                "id": np.arange(100_000 if is_first else 30_000, dtype="i8" if is_first else "i2")
            }
        if is_first:
            os.kill(os.getpid(), signal.SIGKILL)
        for number in range(30):
            yield {"id": np.full(30_000, number, "i2")}

    with pytest.raises(RuntimeError, match="gave other rows than the first time"):
        data.range(1).map_batches(unsteady).materialize()


@pytest.mark.parametrize("wrap", [lambda fn: fn, as_class], ids=["tasks", "actors"])
def test_a_function_that_always_crashes_ends_in_an_error(start, wrap):
    start()
    with pytest.raises(ray.exceptions.RayError, match=r"(?s)Map.*(SIGKILL|signal 9)"):
        data.range(1).map(wrap(lambda _: os.kill(os.getpid(), signal.SIGKILL))).take_all()


PIPELINES = {
    "map": (lambda rows: rows, np.arange(ROWS)),
    "sort": (lambda rows: rows.random_shuffle().sort("id", descending=True), np.arange(ROWS)[::-1]),
    "groupby": (lambda rows: rows.union(rows).groupby("id").count(), np.arange(ROWS)),
    "join": (lambda rows: rows.join(data.range(ROWS), "left_semi", 2).sort("id"), np.arange(ROWS)),
}


@pytest.mark.parametrize("wrap", [lambda fn: fn, as_class], ids=["tasks", "actors"])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_node_killed_with_the_blocks_that_it_made(cluster, name, wrap):  # noqa: F811
    cluster.add_node(num_cpus=0)
    nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
    cluster.connect()
    data.DataContext.get_current().target_max_block_size = 2_000_000
    build, expected = PIPELINES[name]
    padded = wrap(lambda batch: {**batch, "padding": np.zeros((len(batch["id"]), 10))})
    rows = data.range(ROWS, override_num_blocks=12).map_batches(padded, concurrency=2)
    seen = []
    for batch in build(rows).iter_batches(batch_size=None):
        seen.append(batch["id"].copy())
        if len(seen) == 1:
            cluster.remove_node(nodes[0], allow_graceful=False)
    del batch
    assert np.array_equal(np.concatenate(seen), expected)
