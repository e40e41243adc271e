"""Why a queue's tasks cannot start: what they need, what each node has, and who holds it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from raylite._base.memory import format_bytes
from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.records import Member, Queue, Worker
from raylite._daemon.member.feasibility import allowed_sites

_SHOWN = 5

# Why work cannot start. "infeasible": no node has the resources. "held": actors and blocked tasks
# hold them. "busy": running tasks hold them, and will presumably end.
Kind = Literal["infeasible", "held", "busy"]
_KINDS: tuple[Kind, ...] = ("busy", "held", "infeasible")
_REMEDIES = {
    "busy": "It starts when one of those ends.",
    "held": "Those will not let go by themselves: end an actor, ask for less, or {}.",
}


class Holder(NamedTuple):
    """A set of workers that are alike and hold resources. A view carries it as a plain tuple."""

    site: Any
    description: str
    amounts: dict[str, float]  # The resources of each worker.
    pids: list[int]
    will_end: bool


class _Site(NamedTuple):
    kind: Kind
    member: Member
    name: Any
    short: list[str]
    holders: list[Holder]


def describe_worker(worker: Worker) -> str:
    if worker.actor is not None:
        return f"actor {worker.actor.class_name}"
    task = worker.sent.first()
    if task is None:
        return "idle worker"
    return f"{'blocked task' if worker.is_blocked else 'task'} {task.definition.name}()"


def own_holders(cluster: Cluster) -> list[Holder]:
    names = {site: name for name, site in cluster.bus.me.sites.items()}
    groups: dict[Any, Holder] = {}
    for worker in cluster.scheduler.local.workers:
        if worker.lease is None or worker.site not in names:
            continue
        shape = worker.lease.scheduling_class.shape
        amounts = {k: v for k, v in shape.amounts.items() if not (k == "CPU" and worker.is_blocked)}
        will_end = worker.is_leaving or not (worker.actor or worker.is_blocked)
        if worker.actor is not None and amounts.keys() == {"CPU"}:
            will_end |= worker.actor.definition.description.get("lends_idle_cpus", False)
        holder = Holder(names[worker.site], describe_worker(worker), amounts, [], will_end)
        key = holder.site, holder.description, tuple(amounts.items()), will_end
        if amounts:
            groups.setdefault(key, holder).pids.append(worker.pid)
    bundles = [
        Holder(None, f"placement group {name[0].hex()[:8]}", site.total(), [0], False)
        for name, site in cluster.bus.me.sites.items()
        if name is not None
    ]
    return [*groups.values(), *bundles]


class Shortage:
    """A snapshot of the sites where a kind of work may run. `kind` is None if the work fits."""

    def __init__(self, cluster: Cluster, queue: Queue) -> None:
        self._cluster = cluster
        self._scheduling_class = scheduling_class = queue.scheduling_class
        self._needs = scheduling_class.shape.amounts
        self._sites: list[_Site] = []
        self.kind: Kind | None = None
        self._is_held_back = queue.is_held_back
        if queue.is_held_back:
            self.kind = "busy"
            return
        for member, sites in allowed_sites(cluster.bus, scheduling_class).items():
            for name, resources in sites.items():
                if resources.fits(scheduling_class.shape):
                    return
                self._sites.append(self._look(member, name))
        self._sites.sort(key=lambda site: _KINDS.index(site.kind))
        self.kind = self._sites[0].kind if self._sites else "infeasible"

    def own_pids(self) -> list[int]:
        """Return the processes on this node that hold what is short."""
        if self._is_held_back:
            return [each.pid for each in self._busy_workers() if not each.is_blocked]
        own = [site for site in self._sites if site.member is self._cluster.bus.me]
        return [pid for site in own for holder in site.holders for pid in holder.pids if pid]

    def may_end_with_tasks(self) -> bool:
        """Whether the work's placement group has no place, while tasks run that may make room."""
        group = (self._scheduling_class.constraint or (None,))[0]
        if self._sites or group is None:
            return False
        members = self._cluster.bus.living()
        return any(holder.will_end for member in members for holder in self._holders(member))

    def _holders(self, member: Member) -> Iterable[Holder]:
        is_own = member is self._cluster.bus.me
        return own_holders(self._cluster) if is_own else map(Holder._make, member.holders)

    def _busy_workers(self) -> list[Worker]:
        workers = self._cluster.scheduler.local.workers
        return [each for each in workers if each.pid and each.sent.count]

    def describe(self) -> str:
        """Return the rest of a sentence whose subject is a task or an actor."""
        needs = _format(self._needs) or "no resources"
        if self._is_held_back:
            return (
                f"needs {needs}, which is free, but the node has {len(self._busy_workers())} "
                "workers whose tasks do not end, and adds more only slowly. If those tasks wait "
                "for an object, pass its ref as an argument instead, so that they start when it "
                "is ready. If they must all run at once, make them actors."
            )
        if self.kind is None:
            return (
                f"needs {needs}, which is free. It waits for a worker, or for older work that is "
                "saving up those resources."
            )
        if not self._sites:
            return f"needs {needs} {self._describe_constraint()}"
        is_alone = len(self._sites) == 1 and self._sites[0].member is self._cluster.bus.me
        is_alone &= self._sites[0].name is None
        shown = [self._describe_site(site, is_alone) for site in self._sites[:_SHOWN]]
        if len(self._sites) > _SHOWN:
            shown.append(f"{len(self._sites) - _SHOWN} more have no room either")
        is_local = (
            self._cluster.bus.me.facts["role"] == "head" and not self._cluster.bus.me.facts["port"]
        )
        more = "give init() more" if is_local else "add a node with more"
        if self.kind != "infeasible":
            return f"needs {needs}. {'. '.join(shown)}. {_REMEDIES[self.kind].format(more)}"
        return (
            f"needs {needs}, and no node has that much: {'; '.join(shown)}. Ask for less, or "
            f"{more} {' and '.join(self._sites[0].short)}."
        )

    def _look(self, member: Member, name: Any) -> _Site:
        resources = member.sites[name]
        if short := _lacking(self._needs, resources.total()):
            return _Site("infeasible", member, name, short, [])
        # If no total is short, the GPUs are: their free fractions are spread over several devices.
        short = _lacking(self._needs, resources.free()) or ["GPU"]
        holders = [
            holder
            for holder in self._holders(member)
            if holder.site == name and any(each in holder.amounts for each in short)
        ]
        soon: Counter[str] = Counter(resources.free())
        ending = [holder for holder in holders if holder.will_end]
        for holder in ending:
            soon.update({k: v * len(holder.pids) for k, v in holder.amounts.items()})
        # A node's holders are reported a moment after its resources.
        is_busy = not holders or (ending and not _lacking(self._needs, dict(soon)))
        return _Site("busy" if is_busy else "held", member, name, short, holders)

    def _describe_site(self, site: _Site, is_alone: bool) -> str:
        total, free = site.member.sites[site.name].total(), site.member.sites[site.name].free()
        has = ", ".join(
            f"{_amount(name, total.get(name, 0))} ({_amount(name, free.get(name, 0))} free)"
            for name in self._needs
        )
        who = str(site.member) if site.name is None else f"bundle {site.name[1]} on {site.member}"
        if self.kind == "infeasible":
            return f"{'this one' if is_alone else who} has {has}"
        held_by = "; ".join(
            f"{holder.description} holds "
            f"{_format({k: v for k, v in holder.amounts.items() if k in site.short})}"
            f"{_describe_pids(holder.pids)}"
            for holder in site.holders[:_SHOWN]
        )
        subject = "This node" if is_alone else f"The {who}"
        return f"{subject} has {has}{': ' if held_by else ''}{held_by}"

    def _describe_constraint(self) -> str:
        group, selector, _ = self._scheduling_class.constraint or (None, (), None)
        if group is not None:
            return (
                f"in the placement group {group[0].hex()}, which has no place yet. Its bundles "
                "must fit in what the nodes have free: see `raylite status`."
            )
        terms = [
            f"{key} {'absent' if negated else 'present'}"
            if values is None
            else f"{key} {'not ' * negated}in ({', '.join(values)})"
            for key, negated, values in selector
        ]
        labelled = f" with {' and '.join(terms)}" if terms else ""
        return f"on a node{labelled}, and there is none. It starts when one joins."


def _lacking(needs: dict[str, float], amounts: dict[str, float]) -> list[str]:
    return [name for name, need in needs.items() if round(need - amounts.get(name, 0), 4) > 0]


def _amount(name: str, amount: float) -> str:
    return f"{format_bytes(amount)} of {name}" if "memory" in name else f"{amount:g} {name}"


def _format(amounts: dict[str, float]) -> str:
    return " and ".join(_amount(name, amount) for name, amount in amounts.items())


def _describe_pids(pids: list[int]) -> str:
    if len(pids) == 1:
        return f" (pid {pids[0]})" if pids[0] else ""
    return f" ({len(pids)} times: pids {_some(pids)})"


def _some(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts[:_SHOWN] + ["..."] * (len(texts) > _SHOWN))
