"""Collective calls among actors."""

import importlib

import numpy as np
import pytest

from api.engine import ENGINE, ray

torch = pytest.importorskip("torch", reason="This needs the train extra.")
collective = importlib.import_module(f"{ENGINE}.util.collective")
ReduceOp = importlib.import_module(f"{ENGINE}.util.collective.types").ReduceOp
pytestmark = pytest.mark.usefixtures("cluster")


@ray.remote
class Member:
    def run(self, function, *arguments):
        return function(*arguments)


def on_each(members, function):
    return ray.get([each.run.remote(function, rank) for rank, each in enumerate(members)])


@pytest.fixture(scope="module")
def members(cluster):
    members = [Member.remote() for _ in range(3)]
    on_each(members, lambda rank: collective.init_collective_group(3, rank, backend="gloo"))
    yield members
    for member in members:
        ray.kill(member)


@pytest.fixture(params=["numpy", "torch"])
def make(request):
    kind = np.array if request.param == "numpy" else torch.tensor
    return lambda *values: kind([float(each) for each in values])


def test_members_know_their_group(members):
    def ask(_):
        return (
            (collective.get_rank(), collective.get_collective_group_size()),
            (collective.is_group_initialized("default"), collective.is_group_initialized("other")),
            collective.get_rank("other"),
        )

    assert on_each(members, ask) == [((rank, 3), (True, False), -1) for rank in range(3)]


@pytest.mark.parametrize(("op", "wanted"), [("SUM", 9), ("PRODUCT", 24), ("MIN", 2), ("MAX", 4)])
def test_reductions(members, make, op, wanted):
    def run(rank):
        everywhere, at_one = make(rank + 2), make(rank + 2)
        collective.allreduce(everywhere, op=ReduceOp[op])
        collective.reduce(at_one, dst_rank=1, op=ReduceOp[op])
        return everywhere.tolist() + at_one.tolist()

    assert on_each(members, run) == [[wanted, 2], [wanted, wanted], [wanted, 4]]


def test_broadcast_gather_and_scatter(members, make):
    def run(rank):
        copied, gathered, part = make(rank, -rank), [make(0) for _ in range(3)], make(0)
        collective.broadcast(copied, src_rank=2)
        collective.allgather(gathered, make(10 * rank))
        collective.reducescatter(part, [make(rank + 100 * place) for place in range(3)])
        collective.barrier()
        return copied.tolist(), [each.item() for each in gathered], part.item()

    assert on_each(members, run) == [([2, -2], [0, 10, 20], 3 + 300 * rank) for rank in range(3)]


def test_send_and_recv(members, make):
    def run(rank):
        value = make(rank)
        if rank == 2:
            collective.send(value, dst_rank=0)
        elif rank == 0:
            collective.recv(value, src_rank=2)
        return value.item()

    assert on_each(members, run) == [2, 1, 2]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: collective.allreduce([1.0]), RuntimeError),
        (lambda: collective.allreduce(np.ones(1), "other"), RuntimeError),
        (lambda: collective.broadcast(np.ones(1), src_rank=3), ValueError),
        (lambda: collective.send(np.ones(1), dst_rank=0), RuntimeError),
        (lambda: collective.allgather([np.ones(1)], np.ones(1)), RuntimeError),
        (lambda: collective.init_collective_group(3, 0, backend="gloo"), RuntimeError),
    ],
)
def test_mistakes_are_refused(members, call, error):
    with pytest.raises(error):
        ray.get(members[0].run.remote(call))


def test_a_declared_group_forms_at_its_first_call():
    def run(_):
        value = np.array([collective.is_group_initialized("declared") + 1.0])
        collective.allreduce(value, "declared")
        rank = collective.get_rank("declared")
        collective.barrier("declared")
        collective.destroy_collective_group("declared")
        return value.item(), rank, collective.is_group_initialized("declared")

    pair = [Member.remote() for _ in range(2)]
    collective.create_collective_group(pair, 2, [1, 0], backend="gloo", group_name="declared")
    assert on_each(pair, run) == [(2, 1, False), (2, 0, False)]
