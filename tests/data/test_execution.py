"""How a pipeline shares CPUs, GPUs and the store, when it stops, and what it shows meanwhile."""

import json
import os
import re
import subprocess
import sys
import time

import numpy as np
import pytest

pytest.importorskip("pyarrow", reason="This needs the data extra.")

import pexpect

import raylite as ray
from raylite import data
from raylite.data.expressions import col
from raylite.util import documents, state
from support import GLANCE_S, Tally, has_exited, wait_until
from support.cgroups import child_cgroup
from support.data_files import values
from support.notebook import notebook  # noqa: F401


class AddOne:
    def __call__(self, row):
        return {"id": row["id"] + 1}


def stages(dataset, capsys):
    dataset.explain()
    return capsys.readouterr().out.partition("Stages:\n")[2].splitlines()


def test_two_pools_and_their_input_share_one_cpu(start):
    start(num_cpus=1)
    rows = data.range(500).map(AddOne, concurrency=4).map(lambda row: row).map(AddOne, num_cpus=1)
    assert values(rows.sort("id"), "id") == list(range(2, 502))


def test_pipelines_that_run_side_by_side_share_one_cpu(start):
    start(num_cpus=1)
    loops = [data.range(50, override_num_blocks=25).map(AddOne).iter_rows() for _ in range(3)]
    assert list(zip(*loops, strict=True)) == [({"id": n + 1},) * 3 for n in range(50)]


@pytest.mark.parametrize("gpus", [1, 2, 3])
def test_stages_that_each_want_every_gpu_share_them_or_take_turns(start, gpus):
    start(num_cpus=4, num_gpus=gpus)

    def on_gpu(rows):
        return rows.map(AddOne, num_gpus=1, concurrency=gpus)

    rows = on_gpu(on_gpu(data.range(100)).map(lambda row: row, num_gpus=1))
    zipped = rows.zip(on_gpu(data.range(100)))
    assert zipped.take_all() == [{"id": n + 2, "id_1": n + 1} for n in range(100)]
    wait_until(lambda: ray.available_resources().get("GPU") == gpus)


def test_a_pool_with_threads_overlaps_its_calls_and_lets_later_stages_run(start, gate):
    start(num_cpus=1, object_store_memory=32 << 20)

    class Expand:
        def __call__(self, _):
            if gate.arrivals.add() == 2:
                gate.open()
            wait_until(gate.opened.exists)
            yield from [{"data": np.zeros((1, 1 << 20), "u1")}] * 40

    threads = data.ActorPoolStrategy(size=1, enable_true_multi_threading=True)
    rows = data.range(2, override_num_blocks=2)
    assert rows.map_batches(Expand, compute=threads, max_concurrency=2).map(dict).count() == 80


def test_a_dataset_runs_inside_a_task_that_holds_the_only_cpu(start):
    start(num_cpus=1)
    total = ray.remote(lambda rows: rows.map(AddOne).sum("id"))
    assert ray.get(total.remote(data.range(10))) == 55


def test_a_pool_grows_while_work_waits_and_ends_with_the_run(start, gate):
    start(num_cpus=4)

    class Meet:
        def __call__(self, row):
            if gate.arrivals.add() >= 3:
                gate.open()
            wait_until(gate.opened.exists)
            return {"pid": os.getpid()}

    pids = set(values(data.range(100).map(Meet, concurrency=(1, 3)), "pid"))
    assert len(pids) == 3
    wait_until(lambda: all(map(has_exited, pids)))


@pytest.mark.parametrize(
    "rows",
    [
        lambda: data.from_items(list(range(8))),
        lambda: data.range(1000).limit(8),
        lambda: data.range(8).random_shuffle(),
        lambda: data.from_items([1] * 4).union(data.from_items([2] * 4)),
    ],
)
def test_a_small_input_reaches_every_cpu(start, gate, rows):
    start(num_cpus=4)

    def meet(row):
        if gate.arrivals.add() == 4:
            gate.open()
        wait_until(gate.opened.exists)
        return row

    assert len(rows().map(meet).take_all()) == 8


@pytest.mark.parametrize("limit", ["concurrency", "resource_limits"])
def test_no_more_tasks_run_than_are_allowed(start, tmp_path, monkeypatch, limit):
    start(num_cpus=4)
    if limit == "resource_limits":
        options = data.ExecutionOptions(resource_limits=data.ExecutionResources(cpu=1))
        monkeypatch.setattr(data.DataContext.get_current(), "execution_options", options)

    def alone(batch):
        (tmp_path / "lock").mkdir()
        np.sort(np.random.rand(300_000))
        (tmp_path / "lock").rmdir()
        return batch

    rows = data.range(40, override_num_blocks=20)
    assert rows.map_batches(alone, concurrency=1 if limit == "concurrency" else None).count() == 40


def test_a_slow_consumer_stops_the_producers(start, attempts):
    start(object_store_memory=32 << 20)

    def expand(_):
        for _ in range(50):
            attempts.add()
            yield {"data": np.zeros((1, 1 << 20), "u1")}

    batches = iter(
        data.range(50, override_num_blocks=50).map_batches(expand).iter_batches(batch_size=1)
    )
    for _ in range(30):
        next(batches)
    time.sleep(GLANCE_S)
    assert attempts.count < 30 + 64


def test_a_sorts_input_does_not_wait_for_an_earlier_task(start, gate):
    start(object_store_memory=32 << 20)

    def expand(batch):
        if batch["id"][0] == 0:
            gate.hold()
        yield from [{"id": batch["id"], "data": np.zeros((1, 1 << 20), "u1")}] * 40
        gate.open()

    assert data.range(2, override_num_blocks=2).map_batches(expand).sort("id").count() == 80


def test_a_limit_stops_the_work_before_it(start, attempts):
    start()
    endless = data.range(10**11)
    assert endless.map(lambda row: {"n": attempts.add()}).take(3)
    assert attempts.count == 3
    assert values(endless.filter(lambda row: row["id"] % 1000 == 0).limit(2), "id") == [0, 1000]


@pytest.mark.parametrize("kind", ["task", "actor"])
def test_leaving_a_loop_cancels_what_still_runs(start, gate, kind):
    start()

    def first_only(row):
        return gate.hold(row) if row["id"] else row

    fn = first_only if kind == "task" else type("Pool", (), {"__call__": staticmethod(first_only)})
    for _ in data.range(8).repartition(8).materialize().map(fn, concurrency=2).iter_rows():
        gate.wait_for_arrivals()
        break
    wait_until(lambda: not state.list_tasks(filters=[("state", "=", "RUNNING")]))


def test_a_later_tasks_error_does_not_wait_for_an_earlier_task(start, gate):
    start()
    rows = data.range(2, override_num_blocks=2)
    with pytest.raises(ray.exceptions.UserCodeException, match="ZeroDivisionError"):
        rows.map(lambda row: 1 / 0 if row["id"] else gate.hold(row)).take_all()


def test_a_constructors_error_has_its_traceback(start):
    start()

    class Model(AddOne):
        def __init__(self):
            open("absent-weights")  # noqa: SIM115

    with pytest.raises(ray.exceptions.RayActorError, match=r'(?s)Map\(Model\).*open\("absent-w'):
        data.range(2).map(Model).take_all()


def test_failed_blocks_are_skipped_only_as_far_as_allowed(start, monkeypatch, capsys):
    start()
    monkeypatch.setattr(data.DataContext.get_current(), "max_errored_blocks", 1)
    rows = data.range(4, override_num_blocks=4)
    assert values(rows.map(lambda row: {"id": 6 // row["id"]}), "id") == [6, 3, 2]
    assert "goes on without the rest of a block" in capsys.readouterr().err
    with pytest.raises(ray.exceptions.UserCodeException):
        rows.map(lambda row: {"id": 6 // (row["id"] % 2)}).take_all()


def test_listed_exceptions_are_retried(start, tmp_path):
    start()
    for number, wrap in enumerate([lambda fn: fn, lambda fn: type("Pool", (), {"__call__": fn})]):
        attempts = Tally(tmp_path / str(number))
        flaky = wrap(lambda *_, attempts=attempts: {"n": 1 // (attempts.add() > 2)})
        assert data.range(1).map(flaky, retry_exceptions=[ArithmeticError]).take_all() == [{"n": 1}]


def test_neighbours_share_tasks_unless_their_resources_differ(start, capsys):
    start()
    rows = (
        data.range(100, override_num_blocks=4)
        .map(dict)
        .filter(expr=col("id") > 1)
        .map(dict, num_cpus=2)
        .map(AddOne)
    )
    assert [name.count("->") for name in stages(rows.select_columns("id"), capsys)] == [2, 0, 1]
    rows.materialize()
    assert re.search(r"Map\(AddOne\): \d+ tasks on \d actors? took .* 98 rows", rows.stats())


def test_columns_and_filters_reach_the_source(start):
    start()
    asked = []

    class Source(type(data.range(1)._node.source)):
        def _narrowed(self, columns, predicate):
            asked.append((columns, predicate is not None))
            return data.range(10)._node.source

    rows = data.read_datasource(Source(10, None))
    rows.with_column("twice", col("id") * 2).groupby("twice").count().materialize()
    rows.filter(expr="id > 2").sort("id").count()
    rows.with_column("id", col("id") - 5).filter(expr="id > 2").count()
    rows.limit(5).filter(expr="id > 2").count()
    assert asked == [(["id"], False), (["id"], True), (["id"], False), (["id"], False)]


def test_a_seed_gives_one_order_whatever_the_blocks(start, monkeypatch):
    start()

    def drawn(blocks, seed):
        rows = data.range(5000, override_num_blocks=blocks).random_sample(0.5, seed=seed)
        return values(rows.random_shuffle(seed=seed), "id")

    first = drawn(1, 7)
    monkeypatch.setattr(data.DataContext.get_current(), "target_max_block_size", 3000)
    assert drawn(9, 7) == first != drawn(9, 8)
    assert 2300 < len(set(first)) == len(first) < 2700
    assert abs(np.corrcoef(first, range(len(first)))[0, 1]) < 0.1
    unseeded = data.range(100).random_shuffle()
    assert unseeded.take_all() != unseeded.take_all()


@pytest.mark.parametrize("equal", [False, True])
def test_the_parts_of_a_split_may_be_read_in_any_order_and_again(start, equal):
    start()
    parts = data.range(1001, override_num_blocks=17).streaming_split(3, equal=equal)
    next(iter(parts[1].iter_rows()))
    for part in parts[0], parts[2]:
        assert len(list(part.iter_rows())) == 333 + (part is parts[0] and not equal)
    read = [[row["id"] for row in part.iter_rows()] for part in reversed(parts)]
    assert list(map(len, read)) == ([333] * 3 if equal else [333, 334, 334])
    assert len({number for part in read for number in part}) == sum(map(len, read))


def test_parts_that_leave_an_epoch_early_free_its_gpu_for_the_next(start):
    start(num_gpus=1)

    @ray.remote(num_cpus=0)
    def first_rows(part):
        return [next(iter(part.iter_rows())) for _ in range(3)], part.stats()

    parts = data.range(10**5, override_num_blocks=500).map(AddOne, num_gpus=1).streaming_split(2)
    for rows, stats in ray.get(list(map(first_rows.remote, parts))):
        assert rows[0] == rows[1] == rows[2] and "Map(AddOne)" in stats
    wait_until(lambda: ray.available_resources().get("GPU") == 1)


def test_stages_that_take_turns_stop_at_a_limit(start, attempts):
    start(num_gpus=1)
    rows = data.range(64, override_num_blocks=64).filter(lambda _: attempts.add(), num_gpus=1)
    rows = rows.map(AddOne, num_gpus=1).filter(lambda row: row["id"] > 2)
    assert rows.take(2) == [{"id": 3}, {"id": 4}] and attempts.count < 32


def test_a_writers_error_is_never_skipped(start, monkeypatch, tmp_path):
    start()
    monkeypatch.setattr(data.DataContext.get_current(), "max_errored_blocks", -1)
    (rows := data.range(3)).write_parquet(tmp_path)
    assert "made 3 rows" in rows.stats()
    with pytest.raises(ValueError, match="'x'"):
        rows.map(lambda _: {"x": object()}).write_parquet(tmp_path, mode="overwrite")
    assert values(data.read_parquet(tmp_path), "id") == [0, 1, 2]


def test_every_part_of_a_split_gets_the_error(start):
    start()
    for part in data.range(4).map(lambda row: 1 / 0).streaming_split(2):
        with pytest.raises(ray.exceptions.UserCodeException, match="division by zero"):
            list(part.iter_rows())


def test_ten_times_the_store_goes_through_a_map_a_sort_and_a_group_by(start_python):
    with child_cgroup("memory", 600 << 20) as group:
        soak = os.path.join(os.path.dirname(__file__), "..", "support", "data_bounds.py")
        start_python(soak, "--store-mb", "48", preexec_fn=group.enter).finish()


WATCHED = """
import json, time
import raylite as ray
from raylite.util import documents

def until_published(row):
    while not documents.read("data"):
        time.sleep(0.02)
    return row

ray.init(num_cpus=1)
ray.data.range(12).map(until_published).materialize()
"""


def test_a_terminal_shows_a_bar_for_each_stage():
    shown = pexpect.run(f"{sys.executable} -c '{WATCHED}'", timeout=120, dimensions=(20, 120))
    assert re.search(
        r"100%.* 4/4 tasks, 12 rows, ReadRange->Map\(until_published\)", shown.decode()
    )


def test_a_log_gets_no_bars():
    assert not subprocess.run(
        [sys.executable, "-c", WATCHED], capture_output=True, check=True
    ).stderr


def test_a_notebook_shows_a_bar(notebook):  # noqa: F811
    assert re.search(r"100%.*12 rows, .*Map\(until_published\)", notebook.run(WATCHED).stderr)
    notebook.run("ray.shutdown()")


def test_the_dashboard_is_told_how_a_run_ended(start):
    start()
    rows = data.range(1).map(lambda row: wait_until(lambda: documents.read("data")) and 1 / 0)
    rows.set_name("nightly")
    with pytest.raises(ray.exceptions.UserCodeException):
        rows.take_all()
    summary = json.loads(documents.read("data")[0].summary)
    assert (summary["name"], summary["state"]) == ("nightly", "failed")
    assert "division by zero" in summary["error"]


def test_a_caught_error_is_not_followed_by_those_of_the_other_tasks(run_script):
    script = run_script("""
        ray.init(num_cpus=2)
        for _ in range(20):
            try:
                ray.data.range(8).map(lambda row: 1 / 0).take_all()
            except ray.exceptions.UserCodeException:
                pass
    """)
    assert not script.stderr


def test_on_one_node_a_pool_ends_with_its_stage(start):
    start()

    class Pid:
        def __call__(self, _):
            return {"pid": os.getpid()}

    rows = data.range(4).map(Pid).sort("pid")
    assert rows.filter(lambda row: wait_until(lambda: has_exited(row["pid"]))).count() == 4
