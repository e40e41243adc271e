"""What each task waits for, in words. `explain`, timeouts and stall reports all come from here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal

from raylite._core.scheduler.actors import describe_actor
from raylite._core.scheduler.records import ActorState, Kind, Queue, TaskState
from raylite._system.memory import format_bytes

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Record, Task, Worker
    from raylite._core.scheduler.scheduler import Scheduler

_SHOWN_STEPS = 8
_FOLLOWED_STEPS = 20_000
_SHOWN_NAMES = 5

# Why a queue's resources are not free: the node lacks them; actors and blocked tasks have them;
# or running tasks do, which will presumably end.
Shortage = Literal["infeasible", "held", "busy"]


def explain(scheduler: Scheduler, record: Record | None) -> str:
    if record is None:
        return "The object is unknown to this node. It belongs to a session that has ended."
    if record.task is None:
        if record.blob is not None and record.blob.block is None:
            return "The object is ready. It is on disk, and is read back on demand."
        return f"The object is ready{', and is an error' if record.is_error else ''}."
    chain: dict[Task, None] = {}
    task: Task | None = record.task
    while task is not None and task not in chain and len(chain) < _FOLLOWED_STEPS:
        chain[task] = None
        task = next(iter(waits_for(task)), None)
    steps = list(chain)
    lines = [describe_wait(scheduler, step) for step in steps[:_SHOWN_STEPS]]
    if len(steps) > _SHOWN_STEPS + 1:
        lines.append(f"{len(steps) - _SHOWN_STEPS - 1} more tasks wait, each for the next.")
    if len(steps) > _SHOWN_STEPS:
        lines.append(describe_wait(scheduler, steps[-1]))
    if task in chain:
        lines.append("That is a cycle: these calls wait for each other.")
    elif task is not None:
        lines.append("The chain goes on from there.")
    return "\n".join(lines)


def running_tasks(worker: Worker) -> list[Task]:
    """Return the tasks that the worker has begun, or is about to."""
    actor = worker.actor
    tasks = worker.sent.tasks(1 if actor is None else actor.concurrency)
    if actor is not None and actor.definition.description["is_async"]:
        # A get() that does not await stops the event loop, and so every other call.
        return [task for task in tasks if task.awaited and task.awaits_for_certain] or tasks
    return tasks


def is_running(task: Task) -> bool:
    return task.worker is not None and task in running_tasks(task.worker)


def waits_for(task: Task) -> list[Task]:
    """Return the tasks of which one, at least, must end before this one can go on."""
    if is_running(task):
        awaited = task.awaited
        return [] if awaited is None or awaited.task is None else [awaited.task]
    for record in task.dependencies or ():
        if record.task is not None:
            return [record.task]
    if task.state == TaskState.WAITING:
        first = None if task.line is None else task.line.first()
        return [] if first is None or first is task else [first]
    if task.worker is not None:
        return running_tasks(task.worker)
    actor = task.actor
    if actor is None or task.definition.kind == Kind.CONSTRUCTOR:
        return []
    if actor.state == ActorState.STARTING:
        return [] if actor.constructor is None else [actor.constructor]
    return [] if actor.worker is None else running_tasks(actor.worker)


def describe_wait(scheduler: Scheduler, task: Task) -> str:
    name = describe_task(task)
    blockers = waits_for(task)
    blocker = describe_task(blockers[0]) if blockers else ""
    if task.worker is not None and is_running(task):
        if not task.worker.has_started:
            return f"{name} waits for its worker to start."
        again = f" (retry {task.retries_used})" if task.retries_used else ""
        blocked = f", and is blocked on the result of {blocker}" if blockers else ""
        if task.actor is not None and task.definition.kind == Kind.METHOD:
            name += f" of the actor {describe_actor(task.actor)}"
        text = f"{name} is running in pid {task.worker.pid}{again}{blocked}."
        if task.is_cancelled:
            remedy = "kill() ends its actor" if task.actor else "cancel(force=True) ends it"
            text += f" It was cancelled and has not stopped yet; {remedy}."
        return text
    if any(record.task is not None for record in task.dependencies or ()):
        return f"{name} waits for an argument, the result of {blocker}."
    if task.state == TaskState.WAITING and blockers:
        return f"{name} waits behind {blocker}, an earlier call by the same caller."
    if task.actor is not None and task.definition.kind == Kind.METHOD:
        actor = describe_actor(task.actor)
        if task.actor.state == ActorState.STARTING:
            return f"{name} waits for the actor {actor} to start."
        return f"{name} waits for the actor {actor}, which is busy with {blocker or 'other calls'}."
    if task.line is not None and isinstance(task.line.owner, Queue):
        return f"{name} {describe_queue(scheduler, task.line.owner)}"
    return f"{name} is queued behind {blocker or 'other tasks'}."


def describe_task(task: Task) -> str:
    if task.actor is not None and task.definition.kind == Kind.CONSTRUCTOR:
        return f"The creation of the actor {describe_actor(task.actor)}"
    return f"{task.definition.name}()"


def describe_worker(worker: Worker) -> str:
    if worker.actor is not None:
        return f"actor {worker.actor.definition.name}"
    task = worker.sent.first()
    if task is None:
        return "idle worker"
    return f"{'blocked task' if worker.is_blocked else 'task'} {task.definition.name}()"


def shortage(scheduler: Scheduler, queue: Queue) -> tuple[Shortage, list[str]] | None:
    """Return why the queue's tasks cannot start, and which resources are short; or None."""
    resources, shape = scheduler.placer.resources, queue.work_class.shape
    if resources.fits(shape):
        return None
    total, free = resources.total(), resources.free()
    if short := _lacking(shape.amounts, total):
        return "infeasible", short
    # With nothing else short, it is GPUs: their free fractions are spread over several.
    short = _lacking(shape.amounts, free) or ["GPU"]
    soon = Counter(free)
    for worker in holders(scheduler, short):
        if worker.is_leaving or not (worker.actor or worker.is_blocked):
            soon.update(_held_by(worker))
    return "held" if soon == Counter(free) or _lacking(shape.amounts, soon) else "busy", short


def holders(scheduler: Scheduler, names: list[str]) -> list[Worker]:
    workers = sorted(scheduler.placer.workers, key=lambda worker: worker.number)
    return [worker for worker in workers if any(name in _held_by(worker) for name in names)]


def describe_queue(scheduler: Scheduler, queue: Queue) -> str:
    """Return the rest of a sentence whose subject is one of the queue's tasks."""
    needs = _format(queue.work_class.shape.amounts) or "no resources"
    found = shortage(scheduler, queue)
    if found is None:
        return f"needs {needs}, which is free, and waits for a worker."
    kind, short = found
    resources = scheduler.placer.resources
    total, free = resources.total(), resources.free()
    has = ", ".join(
        f"{_amount(name, total.get(name, 0))} ({_amount(name, free.get(name, 0))} free)"
        for name in queue.work_class.shape.amounts
    )
    if kind == "infeasible":
        return (
            f"needs {needs}, and no node has that much: this one has {has}. Ask for less, or "
            f"give init() more {' and '.join(short)}."
        )
    groups: dict[str, list[int]] = {}
    for worker in holders(scheduler, short):
        held = {name: amount for name, amount in _held_by(worker).items() if name in short}
        groups.setdefault(f"{describe_worker(worker)} holds {_format(held)}", []).append(worker.pid)
    held_by = "; ".join(
        f"{what} (pid {pids[0]})"
        if len(pids) == 1
        else f"{what} ({len(pids)} times: pids {_some(pids)})"
        for what, pids in list(groups.items())[:_SHOWN_NAMES]
    )
    remedy = (
        "It starts when one of those ends."
        if kind == "busy"
        else "Those will not let go by themselves: end an actor, ask for less, or give init() more."
    )
    return f"needs {needs}. This node has {has}: {held_by}. {remedy}"


def _held_by(worker: Worker) -> dict[str, float]:
    amounts = {} if worker.lease is None else worker.lease.work_class.shape.amounts
    return {k: v for k, v in amounts.items() if not (k == "CPU" and worker.is_blocked)}


def _lacking(needs: dict[str, float], amounts: Mapping[str, float]) -> list[str]:
    return [name for name, need in needs.items() if round(need - amounts.get(name, 0), 4) > 0]


def _amount(name: str, amount: float) -> str:
    return f"{format_bytes(amount)} of {name}" if "memory" in name else f"{amount:g} {name}"


def _format(amounts: dict[str, float]) -> str:
    return " and ".join(_amount(name, amount) for name, amount in amounts.items())


def _some(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts[:_SHOWN_NAMES] + ["..."] * (len(texts) > _SHOWN_NAMES))
