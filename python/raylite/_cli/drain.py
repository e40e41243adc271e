"""Remove a node from its cluster, once its work is done and its objects have moved."""

from __future__ import annotations

import argparse
from typing import Any

from raylite._base.commands import Failure, add_ignored
from raylite._base.sessions import temp_root
from raylite._cli.common import ANSWER_S, add_cluster_flags
from raylite._cli.inspecting import TIMEOUT_S, find_node, node_address
from raylite._client import connecting, discovery
from raylite._protocol import requests

ALIASES = ("drain-node",)  # Ray's name for this command, whose flags are accepted too.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "node",
        metavar="NODE",
        nargs="?",
        help="the start of its id, its name, or its address (default: this machine's node)",
    )
    add("--node-id", help=argparse.SUPPRESS)
    add_ignored(parser, "--reason", "--reason-message", "--deadline-remaining-seconds")
    add("--force", action="store_true", help="go on even if work on the node would be lost")
    add_cluster_flags(parser)


def run(options: dict[str, Any]) -> None:
    names = {options["node"], options["node_id"]} - {None}
    if len(names) > 1:
        raise ValueError("Name one node, either as NODE or with --node-id.")
    name = names.pop() if names else _own_node_id(options["_temp_dir"])
    target = discovery.find_cluster(options["address"], options["_temp_dir"])
    with connecting.observe(
        target, options["_temp_dir"], options["token_file"], TIMEOUT_S
    ) as runtime:
        node = find_node(name, runtime.client.request(requests.ListNodes(), timeout_s=ANSWER_S))
        label = f"{node['NodeID'][:12]} ({node_address(node)})"
        print(
            f"Draining the node {label}. This waits for the calls that run there, however long "
            "they take, and goes on after Ctrl-C.",
            flush=True,
        )
        refusal = runtime.client.request(requests.DrainNode(node["NodeID"], options["force"]))
    if refusal is not None:
        raise Failure(refusal)
    print(f"The node {label} has left the cluster.")


def _own_node_id(temp_dir: str | None) -> str:
    records = map(discovery.node_record, discovery.standalone_sessions(temp_root(temp_dir)))
    ids = [str(record["node_id"]) for record in records if record.get("role") == "node"]
    if len(ids) != 1:
        raise ValueError(
            f"Name the node to drain: this machine has {len(ids)} besides a head. "
            "`raylite status` lists them all."
        )
    return ids[0]
