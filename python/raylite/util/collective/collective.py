"""Collective calls among actors or tasks. Each changes its tensor or NumPy array in place."""

from __future__ import annotations

import threading
from importlib.util import find_spec
from typing import Any

from raylite._api.objects import get
from raylite._base.validators import nonempty_text, optional, quantity, require
from raylite.runtime_context import get_runtime_context
from raylite.util.collective import _rendezvous
from raylite.util.collective._group import Group, is_nccl_available
from raylite.util.collective.types import Backend, ReduceOp

__all__ = [
    "allgather",
    "allreduce",
    "barrier",
    "broadcast",
    "create_collective_group",
    "destroy_collective_group",
    "get_collective_group_size",
    "get_rank",
    "gloo_available",
    "init_collective_group",
    "is_group_initialized",
    "nccl_available",
    "recv",
    "reduce",
    "reducescatter",
    "send",
]

_groups: dict[str, Group] = {}
_declared: dict[str, Any] = {}  # The handles that keep this process's declarations alive.
_joining: dict[str, threading.Lock] = {}


def gloo_available() -> bool:
    return find_spec("torch") is not None


def nccl_available() -> bool:
    return gloo_available() and is_nccl_available()


def init_collective_group(
    world_size: int,
    rank: int,
    backend: str | None = None,
    group_name: str = "default",
    gloo_timeout: int | None = None,
) -> None:
    """Join a group, and return once all of its members have.

    Args:
        backend: "gloo" or "nccl". The default is NCCL in a worker that has a GPU.
        gloo_timeout: How many milliseconds to wait for the others. The default is 30 minutes.
    """
    _check(world_size, backend, group_name, gloo_timeout)
    require("rank", rank, (int,), "an integer")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}.")
    with _joining.setdefault(group_name, threading.Lock()):
        if group_name in _groups:
            raise RuntimeError(
                f"This process is in the group {group_name!r} already. Choose another group_name, "
                "or call destroy_collective_group() first."
            )
        _groups[group_name] = Group(group_name, world_size, rank, backend, gloo_timeout)


def create_collective_group(
    actors: list[Any],
    world_size: int,
    ranks: list[int],
    backend: str | None = None,
    group_name: str = "default",
    gloo_timeout: int | None = None,
) -> None:
    """Declare that these actors are a group. Each joins at its first collective call."""
    _check(world_size, backend, group_name, gloo_timeout)
    ids = [actor._ActorHandle__ref.hex() for actor in actors]
    if len({*ids}) != world_size or sorted(ranks) != list(range(len(ids))):
        raise RuntimeError(
            f"A group of {world_size} needs that many actors, and each rank from 0 once, not "
            f"{len({*ids})} actors and the ranks {ranks}."
        )
    actor = _declared[group_name] = _rendezvous.meeting_point(group_name)
    members = dict(zip(ids, ranks, strict=True))
    get(actor.declare.remote(_rendezvous.Declaration(members, backend, gloo_timeout)))


def destroy_collective_group(group_name: str = "default") -> None:
    """Leave a group, or withdraw one that this process has declared."""
    _declared.pop(group_name, None)
    if (group := _groups.pop(group_name, None)) is not None:
        group.close()


def is_group_initialized(group_name: str = "default") -> bool:
    """Return whether this process has joined the group."""
    return group_name in _groups


def get_rank(group_name: str = "default") -> int:
    """Return this process's rank, or -1 if it has not joined."""
    return _groups[group_name].rank if group_name in _groups else -1


def get_collective_group_size(group_name: str = "default") -> int:
    """Return the number of members, or -1 if this process has not joined."""
    return _groups[group_name].world_size if group_name in _groups else -1


def allreduce(tensor: Any, group_name: str = "default", op: ReduceOp = ReduceOp.SUM) -> None:
    """Give every rank the reduction of all ranks' tensors."""
    group = _group(group_name)
    how = _torch_op(group, op)
    group.run("allreduce", lambda out, _: group.process_group.allreduce(out, how), [tensor])


def reduce(
    tensor: Any, dst_rank: int = 0, group_name: str = "default", op: ReduceOp = ReduceOp.SUM
) -> None:
    """Give one rank the reduction of all ranks' tensors. Those of the others stay as they are."""
    group = _group(group_name)
    how = group.check_rank("dst_rank", dst_rank), _torch_op(group, op)

    def start(outputs: list[Any], inputs: list[Any]) -> Any:
        # Gloo also uses the other ranks' tensors for partial results.
        return group.process_group.reduce(outputs[0] if outputs else inputs[0].clone(), *how)

    group.run("reduce", start, *_roles(tensor, is_written=dst_rank == group.rank))


def broadcast(tensor: Any, src_rank: int = 0, group_name: str = "default") -> None:
    """Give every rank the tensor of one."""
    group = _group(group_name)
    source = group.check_rank("src_rank", src_rank)

    def start(outputs: list[Any], inputs: list[Any]) -> Any:
        return group.process_group.broadcast((outputs or inputs)[0], source)

    group.run("broadcast", start, *_roles(tensor, is_written=source != group.rank))


def allgather(tensor_list: list[Any], tensor: Any, group_name: str = "default") -> None:
    """Fill `tensor_list` with each rank's tensor."""
    group = _group(group_name)

    def start(outputs: list[Any], inputs: list[Any]) -> Any:
        return group.process_group.allgather([outputs], inputs)

    group.run("allgather", start, group.check_list(tensor_list), [tensor])


def reducescatter(
    tensor: Any, tensor_list: list[Any], group_name: str = "default", op: ReduceOp = ReduceOp.SUM
) -> None:
    """Fill rank r's `tensor` with the reduction of all ranks' `tensor_list[r]`."""
    group = _group(group_name)
    how = _torch_op(group, op)

    def start(outputs: list[Any], inputs: list[Any]) -> Any:
        return group.process_group.reduce_scatter(outputs[0], inputs, how)

    group.run("reducescatter", start, [tensor], group.check_list(tensor_list))


def send(tensor: Any, dst_rank: int, group_name: str = "default") -> None:
    """Send a tensor to another rank, which calls `recv`."""
    group = _group(group_name)
    peer = _peer(group, "dst_rank", dst_rank)
    group.run("send", lambda _, inputs: group.process_group.send(inputs, peer, 0), (), [tensor])


def recv(tensor: Any, src_rank: int, group_name: str = "default") -> None:
    """Fill a tensor with the one that another rank sends."""
    group = _group(group_name)
    peer = _peer(group, "src_rank", src_rank)
    group.run("recv", lambda outputs, _: group.process_group.recv(outputs, peer, 0), [tensor])


def barrier(group_name: str = "default") -> None:
    """Return once every rank has called this."""
    group = _group(group_name)
    group.run("barrier", lambda *_: group.process_group.barrier())


def _group(name: str) -> Group:
    with _joining.setdefault(name, threading.Lock()):
        if name not in _groups:
            declared, me = _rendezvous.declaration_of(name), get_runtime_context().get_actor_id()
            if declared is None or me not in declared.ranks:
                raise RuntimeError(
                    f"This process is in no group {name!r}. Call init_collective_group() here, or "
                    "create_collective_group() with this actor."
                )
            size, rank = len(declared.ranks), declared.ranks[me]
            _groups[name] = Group(name, size, rank, declared.backend, declared.timeout_ms)
        return _groups[name]


def _check(world_size: int, backend: str | None, group_name: str, timeout_ms: int | None) -> None:
    nonempty_text("group_name", group_name)
    require("world_size", world_size, (int,), "an integer")
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}.")
    optional(quantity)("gloo_timeout", timeout_ms)
    if backend is not None:
        Backend(backend)


def _peer(group: Group, name: str, rank: int) -> int:
    if group.check_rank(name, rank) == group.rank:
        raise RuntimeError(f"{name} is {rank}, this process's own. Name another rank.")
    return int(rank)


def _roles(tensor: Any, is_written: bool) -> tuple[list[Any], list[Any]]:
    return ([tensor], []) if is_written else ([], [tensor])


def _torch_op(group: Group, op: ReduceOp) -> Any:
    require("op", op, (ReduceOp,), "a ReduceOp of raylite.util.collective.types")
    return getattr(group.torch.distributed.ReduceOp, op.name)
