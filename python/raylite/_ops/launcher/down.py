"""`raylite down`: stops the cluster's nodes, and leaves what was installed for the next `up`."""

from __future__ import annotations

from contextlib import ExitStack

from raylite._ops.launcher.config import Cluster
from raylite._ops.launcher.host import Host
from raylite._ops.launcher.progress import Progress


def down(cluster: Cluster, workers_only: bool) -> str:
    progress = Progress()
    with ExitStack() as cleanup:

        def host(name: str) -> Host:
            made = Host(cluster, name, progress)
            cleanup.callback(made.connection.close)
            return made

        head = host(cluster.head)
        progress.each([head], lambda _: head.connect(to_change=True))
        # The head also knows the workers that have left the file since the last `up`.
        names = dict.fromkeys([*cluster.workers, *head.record.get("workers", ())])
        progress.each([host(name) for name in names if name != cluster.head], _stop_worker)
        if not workers_only and head.name not in progress.failures:
            progress.each([head], _stop_head)
    progress.raise_failures(
        f"Nodes may still run on {', '.join(sorted(progress.failures))}. The others have stopped."
    )
    if workers_only:
        return f"The workers of the cluster {cluster.name} have stopped."
    return f"The cluster {cluster.name} is down."


def _stop(host: Host) -> None:
    host.begin("Stopping", is_shown=False)
    host.progress.say(host.name, "Stopped" if host.stop_nodes() else "No node was running")


def _stop_worker(host: Host) -> None:
    host.connect(to_change=True)
    _stop(host)
    host.connection.close()


def _stop_head(host: Host) -> None:
    """Remove the journal too, so that the next cluster begins empty."""
    _stop(host)
    host.connection.run("remove the head's journal", f"rm -rf {host.path('journal')}")
