"""What each task waits for, in words. `explain`, timeouts and stall reports all come from here."""

from __future__ import annotations

from collections.abc import Callable, Collection

from raylite._base.exits import describe_stop
from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.actors import describe_actor
from raylite._core.scheduler.records import ActorState, Kind, Queue, Record, Task, TaskState, Worker
from raylite._daemon.observe.shortages import Shortage
from raylite._protocol.runtime_env import SPEC_VARIABLE

# `running_tasks`, or a cache of it for many questions about one moment.
Running = Callable[[Worker], Collection[Task]]


def running_tasks(worker: Worker) -> list[Task]:
    """Return the tasks that the worker has begun, or is about to."""
    actor = worker.actor
    tasks = worker.sent.tasks(1 if actor is None else actor.concurrency)
    if actor and actor.definition and actor.definition.description["is_async"]:
        # A get() that does not await stops the event loop, and so every other call.
        return [task for task in tasks if task.awaited and task.awaits_for_certain] or tasks
    return tasks


def title_of(worker: Worker) -> str:
    if worker.actor is not None:
        return f"actor {worker.actor.class_name}"
    task = worker.sent.first()
    return "idle" if task is None else f"task {task.definition.name}"


def is_running(task: Task, running: Running = running_tasks) -> bool:
    return task.worker is not None and task in running(task.worker)


def awaited_by(task: Task) -> list[Record]:
    """Return the objects that a running task is known to wait for."""
    return task.alternatives or ([] if task.awaited is None else [task.awaited])


def is_surely_waiting(task: Task) -> bool:
    """Whether a running task cannot go on until one of the objects that it awaits is ready."""
    return task.alternatives is not None or (task.awaited is not None and task.awaits_for_certain)


def waits_for(task: Task, running: Running = running_tasks) -> list[Task]:
    """Return the tasks of which one, at least, must end before `task` can go on."""
    if task.executing_node is not None:
        return []
    if is_running(task, running):
        producers = [record.task for record in awaited_by(task) if record.task is not None]
        return producers if len(producers) == len(awaited_by(task)) else []
    for record in task.dependencies or ():
        if record.task is not None:
            return [record.task]
    if task.state == TaskState.WAITING:
        first = None if task.task_list is None else task.task_list.first()
        return [] if first is None or first is task else [first]
    if task.worker is not None:
        return list(running(task.worker))
    actor = task.actor
    if actor is None or task.definition.kind == Kind.CONSTRUCTOR:
        return []
    if actor.state == ActorState.STARTING:
        return [] if actor.constructor is None else [actor.constructor]
    calls = [] if actor.worker is None else running(actor.worker)
    return [each for each in calls if each.definition.group == task.definition.group]


def describe_wait(cluster: Cluster, task: Task) -> str:
    name = describe_task(task)
    blockers = waits_for(task)
    blocker = describe_task(blockers[0]) if blockers else "a task of another node"
    if task.executing_node is not None:
        return f"{name} has been sent to the {task.executing_node}."
    if task.worker is not None and is_running(task):
        if not task.worker.pid and SPEC_VARIABLE in dict(task.worker.pool.environment):
            return f"{name} waits for its runtime_env to be set up."
        if not task.worker.has_started:
            return f"{name} waits for its worker to start."
        again = f" (retry {task.retries_used})" if task.retries_used else ""
        blocked = f", and is blocked on the result of {blocker}" if awaited_by(task) else ""
        if stop := describe_stop(task.worker.pid):
            blocked = f", which is {stop}"
        if task.stream is not None and task.stream.permit is not None:
            blocked = ", and is paused until its caller takes more of its items"
        if task.actor is not None and task.definition.kind == Kind.METHOD:
            name += f" of the actor {describe_actor(task.actor)}"
        text = f"{name} is running in pid {task.worker.pid}{again}{blocked}."
        if task.is_cancelled:
            remedy = "kill() ends its actor" if task.actor else "cancel(force=True) ends it"
            text += f" It was cancelled and has not stopped yet; {remedy}."
        return text
    if any(record.task or not record.is_ready for record in task.dependencies or ()):
        return f"{name} waits for an argument, the result of {blocker}."
    if task.state == TaskState.WAITING and not blockers:
        return f"{name} waits for an argument to be copied from another node."
    if task.state == TaskState.WAITING:
        return f"{name} waits behind {blocker}, an earlier call by the same caller."
    if task.actor is not None and task.definition.kind == Kind.METHOD:
        actor = describe_actor(task.actor)
        if task.actor.state == ActorState.STARTING:
            return f"{name} waits for the actor {actor} to start."
        busy_with = blocker if blockers else "other calls"
        return f"{name} waits for the actor {actor}, which is busy with {busy_with}."
    if task.task_list is not None and isinstance(task.task_list.owner, Queue):
        return f"{name} {Shortage(cluster, task.task_list.owner).describe()}"
    return f"{name} is queued behind {blocker if blockers else 'other tasks'}."


def describe_task(task: Task) -> str:
    if task.actor is not None and task.definition.kind == Kind.CONSTRUCTOR:
        return f"The creation of the actor {describe_actor(task.actor)}"
    return f"{task.definition.name}()"
