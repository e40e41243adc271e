"""What `raylite doctor` finds in a cluster: on each node's machine, and between the nodes."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import raylite
from raylite._base.checkup import Finding, word_bits
from raylite._base.memory import format_bytes
from raylite._base.text import counted, duration
from raylite._cli import inspecting
from raylite._client import state_queries
from raylite._client.runtime import Runtime
from raylite._protocol import queries, requests

Node = dict[str, Any]
Placed = tuple[Node | None, Finding]  # A finding with no node is about the whole cluster.

_PAYLOAD_BYTES = 256 << 10  # Too large for a message, so it goes from store to store.
_SKEW_S = 2.0
_DIALS_SHARE = 0.8
_LIBRARIES = ("numpy", "cloudpickle")
_SKEW = {
    "raylite": ("warning", "Install one raylite everywhere, and start the nodes again."),
    "Python": ("note", "Patch versions may differ. Use one if results must match exactly."),
    "numpy": ("warning", "Plain arrays cross, but other pickles may not. Install one everywhere."),
    "cloudpickle": ("warning", "Functions may fail to load. Install one version everywhere."),
    "word size": ("note", "Keep objects that 32-bit nodes read small, and name arrays' dtypes."),
}


class _Unusable(str):
    """Stands for the version of a library that cannot be imported, and says why."""


def versions() -> dict[str, str]:
    import platform
    from importlib import import_module

    found = {"raylite": raylite.__version__, "Python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            found[name] = import_module(name).__version__
        except Exception as error:
            found[name] = _Unusable(f"unusable ({error})")
    return {**found, "word size": f"{word_bits()}-bit"}


def check_libraries(found: dict[str, str]) -> Finding:
    if broken := [name for name in _LIBRARIES if isinstance(found[name], _Unusable)]:
        message = " ".join(f"{name} is {found[name]}." for name in broken)
        remedy = f"`pip install --force-reinstall {' '.join(broken)}`"
        return Finding("versions", "error", message, remedy)
    shown = ", ".join(f"{name} {found[name]}" for name in found if name != "word size")
    return Finding("versions", "ok", f"{shown}.")


def label(node: Node) -> str:
    return f"{node['NodeID'][:12]} ({node['NodeName']})"


def examine_cluster(runtime: Runtime, own: dict[str, str], options: dict[str, Any]) -> list[Placed]:
    nodes, timeout_s = inspecting.all_nodes(options), options["timeout"]
    living = [node for node in nodes if node["Alive"]]
    ask = partial(state_queries.ask, runtime, timeout_s=timeout_s)
    asked_at = time.time()
    ((machines, gaps), answered_at), (dials, _), tasks = inspecting.together(
        lambda: (ask(queries.CheckMachine()), time.time()),
        partial(ask, queries.CheckLinks(timeout_s * _DIALS_SHARE)),
        partial(_run_tasks, living, timeout_s),
    )
    findings: list[Placed] = [(None, each) for each in _members(nodes)]
    reports = {"this machine": own}
    for node in living:
        key = node["NodeID"]
        if key not in machines:
            remedy = "Run `raylite doctor` on its machine, and read its logs/daemon.log."
            gap = gaps.get(key, "It has left the cluster.")
            findings.append((node, Finding("daemon", "error", gap, remedy)))
            continue
        found = [Finding(*each) for each in machines[key]["findings"]]
        found += _clock(machines[key]["time"], asked_at, answered_at)
        if len(living) > 1:
            found += _reach(node, living, dials)
        finding, their_versions = tasks[key]
        if their_versions is not None:
            reports[label(node)] = their_versions
            found.append(check_libraries(their_versions))
        findings += [(node, each) for each in (*found, finding)]
    return findings + [(None, each) for each in _skew(reports)]


def _members(nodes: list[Node]) -> Iterator[Finding]:
    living = [node for node in nodes if node["Alive"]]
    places = {(node["NodeManagerHostname"], node["NodeName"]) for node in living}
    yield Finding("nodes", "ok", f"{counted(len(living), 'node')} alive.")
    for node in nodes:
        reason = node["DeathReasonMessage"]
        is_back = (node["NodeManagerHostname"], node["NodeName"]) in places
        if not (node["Alive"] or is_back or node["WasDrained"]):
            remedy = "Read logs/daemon.log on its machine, and start it again if it is wanted."
            level = "note" if node["DeathReason"] == requests.EXPECTED_TERMINATION else "warning"
            yield Finding("nodes", level, f"The node {label(node)} is dead: {reason}.", remedy)


def _clock(theirs: float, asked_at: float, answered_at: float) -> Iterator[Finding]:
    skew_s = theirs - min(max(theirs, asked_at), answered_at)
    if abs(skew_s) > _SKEW_S:
        way = "ahead of" if skew_s > 0 else "behind"
        message = (
            f"Its clock is {duration(abs(skew_s))} {way} this machine's, so its logs and its part "
            "of the timeline are out of step."
        )
        yield Finding("clock", "warning", message, "Run `timedatectl set-ntp true` on both.")


def _reach(node: Node, living: list[Node], dials: dict[str, Any]) -> Iterator[Finding]:
    outcomes = dials.get(node["NodeID"]) or {}
    others = [each for each in living if each is not node]
    tried = [each for each in others if each["NodeID"] in outcomes]
    failed = [each for each in tried if outcomes[each["NodeID"]]["problem"]]
    for other in failed:
        outcome = outcomes[other["NodeID"]]
        back = (dials.get(other["NodeID"]) or {}).get(node["NodeID"])
        if back is None:
            effect = ""
        elif node["IsHead"] or other["IsHead"]:
            effect = " They may depend on a link that was opened earlier."
        else:
            effect = " Their traffic may go through the head, which is slower."
        address = outcome["address"]
        message = f"It cannot reach {label(other)} at {address}: {outcome['problem']}.{effect}"
        flag = "--port" if other["IsHead"] else "--node-manager-port"
        remedy = (
            f"Open {address} to {node['NodeManagerAddress']} in the firewall ({flag} fixes the "
            "port), or start that node with a --node-ip-address that this one can reach."
        )
        if back is None:
            remedy = "That node did not answer the doctor either. Look at it first."
        yield Finding("reach", "warning", message, remedy)
    if len(tried) < len(others):
        message = f"It had no time to dial {counted(len(others) - len(tried), 'node')}."
        yield Finding("reach", "warning", message, "Run this again with a longer --timeout.")
    elif not failed:
        yield Finding("reach", "ok", f"It reaches {counted(len(others), 'other node')} directly.")


def _run_tasks(nodes: list[Node], timeout_s: float) -> dict[str, tuple[Finding, Any]]:
    from raylite.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def raylite_doctor(data: bytes) -> tuple[int, bytes, dict[str, str]]:
        return zlib.crc32(data), data[::-1], versions()

    payload, started_at = os.urandom(_PAYLOAD_BYTES), time.monotonic()
    task, argument = raylite.remote(raylite_doctor), raylite.put(payload)
    refs = {
        node["NodeID"]: task.options(
            name="raylite-doctor",
            num_cpus=0,  # The task need not wait for the node's other work.
            max_retries=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        ).remote(argument)
        for node in nodes
        if not node["IsDraining"]
    }
    draining = Finding("task", "note", "It is being drained, so no task ran.", "Let that finish.")
    outcomes: dict[str, tuple[Finding, Any]] = {n["NodeID"]: (draining, None) for n in nodes}
    judge = partial(_judge, payload=payload, deadline=started_at + timeout_s)
    if refs:
        judged = inspecting.together(*(partial(judge, ref) for ref in refs.values()))
        outcomes.update(zip(refs, judged, strict=True))
    return outcomes


def _judge(ref: Any, payload: bytes, deadline: float) -> tuple[Finding, Any]:
    try:
        checksum, data, found = raylite.get(ref, timeout=max(deadline - time.monotonic(), 1))
    except raylite.exceptions.GetTimeoutError as error:
        remedy = "If the node is only busy, raise --timeout. `raylite status` shows what waits."
        return Finding("task", "error", f"A task did not end in time. {error}", remedy), None
    except Exception as error:
        remedy = "Mend what this names. `raylite logs daemon.log --node NODE` may have more."
        return Finding("task", "error", f"A task failed. {error}", remedy), None
    if (checksum, data) != (zlib.crc32(payload), payload[::-1]):
        remedy = "Test the machine's memory, and start the cluster without --no-tls."
        return Finding("task", "error", "A task's data arrived changed.", remedy), found
    message = f"A task ran, and {format_bytes(len(payload))} went there and back intact."
    return Finding("task", "ok", message), found


def _skew(reports: dict[str, dict[str, str]]) -> Iterator[Finding]:
    is_even = len(reports) > 1
    for name, (level, remedy) in _SKEW.items():
        places: dict[str, list[str]] = {}
        for place, found in reports.items():
            places.setdefault(found.get(name, "unknown"), []).append(place)
        if len(places) > 1:
            is_even = False
            parts = [f"{version} on {_some(where)}" for version, where in places.items()]
            yield Finding("version skew", level, f"{name} is {'; '.join(parts)}.", remedy)
    if is_even:
        nodes = counted(len(reports) - 1, "node")
        yield Finding("version skew", "ok", f"This machine and {nodes} have the same versions.")


def _some(places: list[str]) -> str:
    return ", ".join(places[:3]) + (f" and {len(places) - 3} more" if len(places) > 3 else "")
