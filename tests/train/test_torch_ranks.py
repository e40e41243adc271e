"""PyTorch's ranks: their weights, their failures, and where they listen."""

import os
import signal
import threading

import numpy as np
import psutil
import pytest

import raylite
from raylite import train
from raylite.util import collective
from support import wait_until
from support.cluster_fixtures import check_empty, cluster, folder, network  # noqa: F401
from support.training import files_in, fit, rank, report_files

torch = pytest.importorskip("torch", reason="This needs the train extra.")
steps = pytest.importorskip("support.torch_training")
glue = train.torch


def fit_torch(*arguments, **settings):
    return fit(*arguments, trainer=glue.TorchTrainer, **settings)


def listening():
    sockets = psutil.Process().net_connections()
    return sorted({each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN})


@pytest.mark.parametrize("workers", [1, 3])
def test_weights_equal_those_of_serial_training(workers, start):
    start(num_cpus=3)
    result = fit_torch(steps.training(), workers)
    steps.check_equals_serial(result)
    assert type(result.metrics["loss"]) is float


def test_kills_change_no_weight(start, attempts, printed):
    def kill(step):
        if rank() == step % 2 and attempts.add() in (2, 9, 13, 20):
            os.kill(os.getpid(), signal.SIGKILL)

    start()
    disturbed, calm = fit_torch(steps.training(kill)), fit_torch(steps.training())
    weights = [steps.load(each.checkpoint)[1] for each in (disturbed, calm)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert printed.err.count("was lost") == 4
    assert "raised an exception" not in printed.err


def test_ranks_on_two_machines_use_their_nodes_addresses(network, cluster, attempts):  # noqa: F811
    def check(step):
        assert listening() == [raylite.util.get_node_ip_address()]

    class Lose(train.UserCallback):
        def after_report(self, *_):
            if attempts.add() == 2:
                cluster.remove_node(nodes[1], allow_graceful=False)

    nodes = []
    for _ in range(3):
        with network.add_machine().entered():
            nodes.append(cluster.add_node(num_cpus=1, node_ip_address=None))
    raylite.init(nodes[0].get_session_dir_path())
    result = fit_torch(steps.training(check), (2, 3), callbacks=[Lose()])
    steps.check_equals_serial(result)
    assert result.metrics_dataframe["size"].tolist() == [3, 3, 2, 2, 2]

    def add_up(rank):
        collective._network.use_interface_of("127.0.0.1")  # As in a trainer on one machine.
        collective.init_collective_group(2, rank)
        collective.allreduce(value := np.array([rank + 1]))
        return value.item(), listening()

    first, second = (raylite.remote(num_cpus=1)(Member).remote() for _ in range(2))
    answers = raylite.get([first.run.remote(add_up, 0), second.run.remote(add_up, 1)])
    assert sorted(answers) == [(3, ["192.0.2.1"]), (3, ["192.0.2.3"])]


def test_a_run_on_one_machine_listens_on_loopback(network, cluster):  # noqa: F811
    def loop():
        torch.distributed.barrier(torch.distributed.new_group([0, 1]))
        collective.init_collective_group(2, rank())
        assert (listening(), raylite.util.get_node_ip_address()) == (["127.0.0.1"], "192.0.2.1")

    with network.add_machine().entered():
        head = cluster.add_node(num_cpus=2, node_ip_address=None)
    raylite.init(head.get_session_dir_path())
    assert fit_torch(loop).error is None


class Member:
    def run(self, function, *arguments):
        return function(*arguments)


@pytest.mark.parametrize("leaves_group", [False, True])
def test_an_exception_is_not_hidden_by_the_ranks_that_wait(leaves_group, start):
    def loop():
        try:
            steps.training(fail)()
        finally:
            if leaves_group:
                torch.distributed.destroy_process_group()

    def fail(step):
        if (rank(), step) == (1, 6):
            raise FloatingPointError("the loss is NaN")

    start()
    with pytest.raises(train.WorkerGroupError, match=r"(?s)^Rank 1 .*the loss is NaN") as raised:
        fit_torch(loop)
    assert list(raised.value.worker_failures) == [1]


@pytest.mark.parametrize(
    ("reports", "words"), [(True, r"Rank 0 waits in report\(\)"), (False, "Rank 0 has returned")]
)
def test_a_rank_that_steps_alone_is_an_error(reports, words, start):
    def loop():
        model = glue.prepare_model(torch.nn.Linear(1, 1))
        for _ in range(2 + rank()):
            model(torch.ones(1)).backward()
            if reports and rank() == 0:
                train.report({})

    start()
    with pytest.raises(train.WorkerGroupError, match=f"{words}. But rank 1 began") as raised:
        fit_torch(loop)
    assert "model(torch.ones(1))" in str(raised.value)


def test_the_stuck_rank_is_named_and_not_those_that_wait_for_it(start, impatient, gate, printed):
    def read_disk(step):
        if (rank(), step) == (1, 5):
            gate.hold()

    def release():
        wait_until(lambda: "in read_disk" in printed.err and "waits in PyTorch" in printed.err)
        gate.open()

    start()
    (thread := threading.Thread(target=release)).start()
    steps.check_equals_serial(fit_torch(steps.training(read_disk)))
    thread.join()
    assert "s for rank 1. Rank 0 waits in PyTorch." in printed.err


def test_a_loader_keeps_its_sampler_and_its_options(start):
    def loop():
        data = torch.utils.data
        subset = data.SubsetRandomSampler(range(10, 20))
        loader = data.DataLoader(range(99), 2, sampler=subset, collate_fn=list, num_workers=1)
        loader = glue.prepare_data_loader(loader)
        report_files(
            {}, {f"{rank()}.json": [[n for batch in loader for n in batch] for _ in range(2)]}
        )
        with pytest.raises(ValueError, match="batch_sampler"):
            glue.prepare_data_loader(data.DataLoader(range(9), batch_sampler=[[0, 1]]))

    start()
    first, second = files_in(fit_torch(loop).checkpoint).values()
    assert sorted(first[0] + second[0]) == sorted(first[1] + second[1]) == list(range(10, 20))
    assert first[0] + second[0] != first[1] + second[1]


def test_a_users_sampler_is_dealt_out_or_refused(start):
    def loop():
        class Drawing:
            def __init__(self, draw):
                self.draw = draw

            def __iter__(self):
                return iter(self.draw())

            def __len__(self):
                return 8

        def epoch(sampler):
            loader = torch.utils.data.DataLoader(range(16), 4, sampler=sampler)
            return torch.cat(list(glue.prepare_data_loader(loader))).tolist()

        own = torch.Generator().manual_seed(rank())
        drawn = [epoch(Drawing(lambda: np.random.permutation(8)))]
        drawn.append(epoch(torch.utils.data.SubsetRandomSampler(range(8), own)))
        with pytest.raises(ValueError, match="add_dist_sampler=False"):
            epoch(Drawing(lambda: range(rank(), 16, 2)))
        report_files({}, {f"{rank()}.json": drawn})

    def alone():
        glue.prepare_data_loader(torch.utils.data.DataLoader(range(4))).sampler.set_epoch(1)

    start()
    for first, second in zip(*files_in(fit_torch(loop).checkpoint).values(), strict=True):
        assert sorted(first + second) == list(range(8))
    assert fit_torch(alone, 1).error is None


def test_batches_move_to_the_device(monkeypatch, start):
    """The "meta" device stands in for a GPU."""
    loader = torch.utils.data.DataLoader([{"x": (torch.ones(2), "a")}] * 4, batch_size=2)
    moving = glue._OnDevice(loader, torch.device("meta"), True)
    assert [(batch["x"][0].device.type, batch["x"][1]) for batch in moving] == [
        ("meta", ("a", "a"))
    ] * len(moving)
    start()
    monkeypatch.setattr("raylite._training.devices.current", "meta")
    for options in ({}, {"collate_fn": lambda batch: {"id": torch.tensor(batch["id"])}}):
        (batch,) = raylite.data.range(3).iter_torch_batches(**options)
        assert batch["id"].device.type == "meta"


def test_a_gpu_that_pytorch_cannot_use_is_an_error(start):
    if torch.cuda.is_available():
        pytest.skip("This needs a machine with no GPU.")
    start(num_gpus=1)
    with pytest.raises(train.WorkerGroupError, match="cannot use one"):
        fit_torch(lambda: None, 1, scaling={"use_gpu": True})


def test_groups_are_apart_and_take_any_array(start):
    def run(rank, stored):
        collective.init_collective_group(3, rank, group_name="all")
        if rank:
            collective.init_collective_group(2, rank - 1, group_name="pair")
            collective.allreduce(pair := np.array([rank]), "pair")
            assert pair.item() == 3
        with pytest.raises(ValueError, match="read-only"):
            collective.allreduce(stored, "all")
        grid, weight = np.zeros((2, 4), ">f4"), torch.ones(2, 2, requires_grad=True)
        collective.broadcast(grid[:, 1] if rank else stored[:2].astype("f4"), 0, "all")
        collective.allreduce(weight.t()[0], "all")
        collective.allgather(parts := [np.zeros(100_000) for _ in range(3)], stored, "all")
        return (
            grid[:, 1].tolist(),
            weight.tolist(),
            np.sum(parts),
            torch.distributed.is_initialized(),
        )

    start()
    members, ones = [raylite.remote(Member).remote() for _ in range(3)], np.ones(100_000)
    answers = raylite.get([each.run.remote(run, rank, ones) for rank, each in enumerate(members)])
    assert answers[1:] == [([1, 1], [[3, 1], [3, 1]], 300_000, False)] * 2


def test_a_missing_or_dead_member_is_named_and_the_name_serves_again(start):
    def join(rank, **options):
        collective.destroy_collective_group()
        collective.init_collective_group(2, rank, **options)
        collective.barrier()

    start()
    first, second, third = (raylite.remote(Member).remote() for _ in range(3))
    with pytest.raises(TimeoutError, match=r"for the ranks \[1\]"):
        raylite.get(first.run.remote(lambda: join(0, gloo_timeout=200)))
    raylite.get([first.run.remote(join, 0), second.run.remote(join, 1)])
    raylite.kill(second)
    with pytest.raises(RuntimeError, match=r"allreduce\(\) failed on rank 0 of the group"):
        raylite.get(first.run.remote(lambda: collective.allreduce(np.ones(3))))
    raylite.get([first.run.remote(join, 1), third.run.remote(join, 0)])
