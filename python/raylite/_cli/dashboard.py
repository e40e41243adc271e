"""Print the link that logs in to the dashboard, and start the dashboard if there is none.

On a machine with a node, or with a program that runs raylite, the dashboard lasts as long as that.
Elsewhere, give --address: it is then served from this machine until Ctrl-C. With the file of
`raylite up`, --port of this machine leads to the head's dashboard through ssh, until Ctrl-C.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from typing import Any

from raylite._base.commands import Failure, add_ignored
from raylite._cli.common import ANSWER_S, add_cluster_flags
from raylite._cli.launcher import add_name_flag
from raylite._client import connecting, discovery
from raylite._client.init_options import check_init_options
from raylite._protocol import requests

_JSON_FIELDS = "link", "host", "port", "token", "token_file", "pid"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="CLUSTER.yaml", nargs="?", help="make a tunnel to this cluster's head")
    add_name_flag(parser)
    add_ignored(parser, "--remote-port")  # The head reports its own port.
    add_ignored(parser, "--no-config-cache", has_value=False)
    add(
        "--host",
        "--dashboard-host",
        dest="dashboard_host",
        metavar="IP",
        help="where to listen (default: 127.0.0.1, which only this machine reaches)",
    )
    add(
        "-p",
        "--port",
        "--dashboard-port",
        dest="dashboard_port",
        metavar="PORT",
        type=int,
        help="default: the first free one from 8265; 0 for any",
    )
    add("--stop", action="store_true", help="end the dashboard, and leave the node running")
    add("--json", action="store_true", help=f"print {', '.join(_JSON_FIELDS)} as JSON")
    add_cluster_flags(parser)


def run(options: dict[str, Any]) -> None:
    from raylite._client import dashboard

    check_init_options({name: options[name] for name in ("dashboard_host", "dashboard_port")})
    if options["file"] or options["cluster_name"]:
        from raylite._ops.launcher.commands import run_dashboard

        return run_dashboard(options)
    target = discovery.find_cluster(options["address"], options["_temp_dir"])
    is_remote = isinstance(target, tuple)
    if is_remote and options["stop"]:
        raise Failure("This machine has no node of that cluster. Run it where the dashboard is.")
    with connecting.observe(target, options["_temp_dir"], options["token_file"]) as runtime:
        if options["stop"]:
            had_one = runtime.client.request(requests.StopDashboard(), timeout_s=ANSWER_S)
            text = "Stopped the dashboard." if had_one else "The node has no dashboard."
            print(json.dumps({"stopped": had_one}) if options["json"] else text)
            return
        try:
            facts = dashboard.start(runtime, options)
        except dashboard.Unavailable as error:
            raise Failure(error) from None
        if options["json"]:
            print(json.dumps({name: facts[name] for name in _JSON_FIELDS}), flush=True)
        else:
            end = "Ctrl-C" if is_remote else "its node, or `raylite dashboard --stop`"
            # Served from here, the output may be a service's log, which must not get the token.
            link = dashboard.link_for(sys.stdout, facts) if is_remote else facts["link"]
            print(f"The dashboard is at {link}")
            print(f"  Its token:    is in {facts['token_file']}, for Prometheus at /metrics")
            print(f"  It ends with: {end}", flush=True)
        while is_remote:
            time.sleep(1)
            runtime.client.request(
                requests.Ping()
            )  # Raises if the daemon, and so the dashboard, has gone.
