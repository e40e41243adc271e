"""Ends a client that has sent what no raylite sends, so that the node and other jobs go on."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from raylite._core.scheduler.records import Process, Worker

if TYPE_CHECKING:
    from raylite._daemon.node import Node


def disconnect_garbled(node: Node, process: Process, problem: str) -> None:
    """It ends in a turn of its own, since the server may be reading its last frames already."""
    what = "worker" if isinstance(process, Worker) else "job of the driver"
    text = (
        f"Ending the {what} with pid {process.pid}, whose messages to the daemon are garbled. "
        f"{problem} Native code in it may have written over raylite's memory, or its raylite "
        "differs from the node's."
    )
    if isinstance(process, Worker):
        node.workers.processes[process].was_disconnected = True
        node.report(process.pool.job, text)
        node.loop.later(0, partial(_end_worker, node, process))
    else:
        node.output.log(text)
        node.outbox.notify(process, "report", text)
        node.drivers.link_of(process).peer.channel.publish()  # It may close before the next flush.
        node.loop.later(
            0, partial(node.drivers.drop, process, "Its driver's messages were garbled.")
        )


def _end_worker(node: Node, worker: Worker) -> None:
    if worker in node.workers.processes:
        node.scheduler.end_worker(worker, True)
