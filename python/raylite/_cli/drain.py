"""Remove a node from its cluster, once its work is done and its objects have moved."""

from __future__ import annotations

import argparse
from typing import Any

from raylite import _lifecycle
from raylite._cli.common import ANSWER_S, Failure, add_cluster_flags
from raylite._cli.status import node_address
from raylite._cluster.addresses import parse_address


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("node", metavar="NODE", help="the start of its id, its name, or its address")
    add("--force", action="store_true", help="go on even if work on the node would be lost")
    add_cluster_flags(parser)


def run(options: dict[str, Any]) -> None:
    where = options["_temp_dir"], options["token_file"]
    target = _lifecycle.find_cluster(options["address"], options["_temp_dir"])
    with _lifecycle.visit(target, *where) as runtime:
        node = find_node(options["node"], runtime.client.request("nodes", timeout_s=ANSWER_S))
        facts = runtime.node
    if node["NodeID"] == facts["node_id"] and not node["IsHead"]:
        target = parse_address(facts["address"])  # A node that has left could not answer.
    label = f"{node['NodeID'][:12]} ({node_address(node)})"
    print(f"Draining the node {label}.", flush=True)
    with _lifecycle.visit(target, *where) as runtime:
        refusal = runtime.client.request("drain", node["NodeID"], options["force"])
    if refusal is not None:
        raise Failure(refusal)
    print(f"The node {label} has left the cluster.")


def find_node(text: str, nodes: list[dict[str, Any]]) -> dict[str, Any]:
    living = [node for node in nodes if node["Alive"]]
    found = [
        node
        for node in living
        if text in (node["NodeName"], node["NodeManagerAddress"], node_address(node))
    ] or [node for node in living if text and node["NodeID"].startswith(text.lower())]
    if len(found) == 1:
        return found[0]
    problem = f"{len(found)} nodes match {text!r}" if found else f"No living node matches {text!r}"
    lines = [
        f"  {node['NodeID'][:12]}  {node_address(node)}  {node['NodeName']}"
        for node in found or living
    ]
    raise Failure("\n".join([f"{problem}. Name one of these:", *lines]))
