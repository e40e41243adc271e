"""Show a cluster's nodes, the resources in use, its placement groups and what waits."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import Any

from raylite import _lifecycle
from raylite._cli.common import ANSWER_S, add_cluster_flags
from raylite._cluster.addresses import format_address

_BYTE_RESOURCES = ("memory", "object_store_memory")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cluster_flags(parser)


def run(options: dict[str, Any]) -> None:
    target = _lifecycle.find_cluster(options["address"], options["_temp_dir"])
    with _lifecycle.visit(target, options["_temp_dir"], options["token_file"]) as runtime:
        status = runtime.client.request("status", timeout_s=ANSWER_S)
    print(describe(status))


def describe(status: dict[str, Any]) -> str:
    nodes = sorted(status["nodes"], key=lambda node: (not node["Alive"], not node["IsHead"]))
    living = [node for node in nodes if node["Alive"]]
    names = sorted({name for node in living for name in node["Resources"]})
    groups = status["groups"].items()
    sections = {
        f"Nodes ({len(living)} alive)": _table([_node_row(node) for node in nodes]),
        "Resources in use": _table(
            [[name, _use(living, name)] for name in names if not name.startswith("node:")]
        ),
        "Placement groups": _table(
            [_group_row(binary, group) for binary, group in groups if group["state"] != "REMOVED"]
        ),
        "Waiting": [line for text in status["waiting"] for line in text.splitlines()],
    }
    return "\n\n".join(
        "\n  ".join([title, *(lines or ["none"])]) for title, lines in sections.items()
    )


def node_address(node: dict[str, Any]) -> str:
    host, port = node["NodeManagerAddress"], node["NodeManagerPort"]
    return format_address(host, port) if port else str(host)


def _node_row(node: dict[str, Any]) -> list[str]:
    if node["Alive"]:
        state = "draining" if node["IsDraining"] else "head" if node["IsHead"] else "alive"
        shown = [name for name in ("CPU", "GPU") if node["Resources"].get(name)]
        detail = ", ".join(f"{_use([node], name)} {name}" for name in shown)
    else:
        state, detail = "dead", node["DeathReasonMessage"]
    return [node["NodeID"][:12], node_address(node), node["NodeName"], state, detail]


def _group_row(binary: bytes, group: dict[str, Any]) -> list[str]:
    shapes = Counter(
        ", ".join(f"{name}: {_amount(name, amount)}" for name, amount in sorted(bundle.items()))
        for bundle in group["bundles"]
    )
    bundles = " + ".join(f"{count} x {{{shape}}}" for shape, count in shapes.items())
    return [binary.hex()[:12], group["name"] or "-", group["state"], group["strategy"], bundles]


def _use(nodes: list[dict[str, Any]], name: str) -> str:
    total = sum(node["Resources"].get(name, 0) for node in nodes)
    free = sum(node["Available"].get(name, 0) for node in nodes)
    return f"{_amount(name, max(total - free, 0))} of {_amount(name, total)}"


def _amount(name: str, amount: float) -> str:
    if name not in _BYTE_RESOURCES:
        return f"{amount:.4f}".rstrip("0").rstrip(".")
    return f"{amount / 2**30:.1f} GiB" if amount >= 2**30 else f"{amount / 2**20:.0f} MiB"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
