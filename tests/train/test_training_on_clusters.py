"""Runs whose nodes come and go."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import raylite
from raylite import train
from support import wait_until
from support.cluster_fixtures import check_empty, cluster, folder  # noqa: F401
from support.training import count_to, files_in, fit, rank, report_files, steps_in


@pytest.fixture
def nodes(cluster):  # noqa: F811
    """The head has no CPU, so every rank is away from the driver."""
    cluster.add_node(num_cpus=0)
    cluster.connect()
    return cluster


def node_id():
    return raylite.get_runtime_context().get_node_id()


class At(train.UserCallback):
    """Does each action once, after the report of its step."""

    def __init__(self, actions):
        self.actions = actions

    def after_report(self, run_context, metrics, checkpoint):
        self.actions.pop(metrics[0]["step"], lambda: None)()


def test_ranks_go_by_node_and_large_shards_travel_both_ways(nodes, folder):  # noqa: F811
    def save():
        context = train.get_context()
        place = [context.get_node_rank(), context.get_local_rank(), context.get_local_world_size()]
        report_files({}, {f"{rank()}.json": [place, str(rank()) * (12 << 20)]})

    def load():
        checkpoint = train.get_checkpoint()
        assert "results" not in checkpoint.path
        shards = files_in(checkpoint)
        assert all(shards[f"{each}.json"][1] == str(each) * (12 << 20) for each in range(4))

    for _ in range(2):
        nodes.add_node(num_cpus=2, object_store_memory=16 << 20)
    saved = files_in(fit(save, 4, name="run").checkpoint)
    places = [saved[f"{each}.json"][0] for each in range(4)]
    assert places == [[0, 0, 2], [0, 1, 2], [1, 0, 2], [1, 1, 2]]
    fit(load, 4, name="run")
    assert list(folder.rglob("train/*")) == []


def test_a_run_waits_for_a_lost_nodes_replacement(nodes, printed):
    first, _ = nodes.add_node(num_cpus=1), nodes.add_node(num_cpus=1)
    with ThreadPoolExecutor(1) as pool:
        no_failure = train.FailureConfig(max_failures=0)
        losing = [At({1: lambda: nodes.remove_node(first, allow_graceful=False)})]
        run = pool.submit(fit, count_to(5), callbacks=losing, failure_config=no_failure)
        wait_until(lambda: "could not start" in printed.err or run.done())
        nodes.add_node(num_cpus=1)
        assert files_in(run.result().checkpoint)["0.json"] == [[step, 2] for step in range(5)]
    assert "was lost" in printed.err


def test_a_range_shrinks_after_a_loss_and_grows_at_a_checkpoint(nodes):
    def add():
        nodes.add_node(num_cpus=5)
        wait_until(lambda: raylite.available_resources().get("CPU") == 5)

    _, lost = nodes.add_node(num_cpus=2), nodes.add_node(num_cpus=1)
    actions = {1: lambda: nodes.remove_node(lost, allow_graceful=False), 4: add}
    result = fit(count_to(8), (1, 4), callbacks=[At(actions)])
    assert [size for _, size in files_in(result.checkpoint)["0.json"]] == [3, 3, 2, 2, 2, 2, 4, 4]
    assert steps_in(result) == list(range(8))


def test_a_function_that_cannot_resume_is_not_restarted_to_grow(nodes):
    def loop():
        for step in range(4):
            report_files({"step": step, "size": train.get_context().get_world_size()}, {"a": 1})

    def add():
        nodes.add_node(num_cpus=1)
        wait_until(lambda: raylite.available_resources().get("CPU") == 1)

    nodes.add_node(num_cpus=1)
    assert fit(loop, (1, 2), callbacks=[At({0: add})]).metrics_dataframe["size"].tolist() == [1] * 4


def test_a_run_does_not_grow_at_its_last_checkpoint(nodes):
    def loop():
        assert train.get_checkpoint() is None
        train.report({"step": 0})
        report_files({"step": 1}, {"a": 1})

    def add():
        nodes.add_node(num_cpus=1)
        wait_until(lambda: raylite.available_resources().get("CPU") == 1)

    nodes.add_node(num_cpus=1)
    assert fit(loop, (1, 2), callbacks=[At({0: add})]).metrics == {"step": 1}


def test_datasets_outlive_the_node_with_the_spare_cpus(nodes):
    pytest.importorskip("pyarrow", reason="This needs the data extra.")

    def read(step):
        assert sum(1 for _ in train.get_dataset_shard().iter_rows()) == 50

    nodes.add_node(num_cpus=2, labels={"trains": "yes"})
    spare = nodes.add_node(num_cpus=2)
    result = fit(
        count_to(5, read),
        scaling={"label_selector": {"trains": "yes"}},
        datasets={"rows": raylite.data.range(100).map(dict)},
        callbacks=[At({1: lambda: nodes.remove_node(spare, allow_graceful=False)})],
    )
    assert steps_in(result) == list(range(5))


def test_labels_choose_the_nodes(nodes):
    def loop():
        report_files({}, {f"{rank()}.json": node_id()})

    a, b = (nodes.add_node(num_cpus=2, labels={"zone": zone}).node_id for zone in "ab")
    by_rank = {"label_selector": [{"zone": "b"}, {"zone": "a"}, {"zone": "b"}]}
    chosen = files_in(fit(loop, 3, scaling=by_rank).checkpoint)
    assert chosen == {"0.json": b, "1.json": a, "2.json": b}
    wait_until(lambda: raylite.available_resources().get("CPU") == 4)
    ranged = fit(loop, (1, 4), scaling={"label_selector": {"zone": "a"}})
    assert files_in(ranged.checkpoint) == {"0.json": a, "1.json": a}


def test_a_killed_driver_leaves_nothing_and_its_run_goes_on(nodes, start_script, folder):  # noqa: F811
    nodes.add_node(num_cpus=2)
    source = """
        import sys, threading
        from support.training import count_to, fit

        def hang(step):
            if step == 2:
                print("hanging")
                threading.Event().wait()

        ray.init(sys.argv[1])
        fit(count_to(4, hang), name="run")
    """
    fit(count_to(1), name="run")
    script = start_script(source, nodes.address)
    script.wait_for("(loop rank 1")
    script.close()
    assert steps_in(fit(count_to(4), name="run")) == [0, 1, 2, 3]
    assert list(folder.rglob("train/*")) == []
