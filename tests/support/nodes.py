"""Looks into the daemons that have their sessions under a folder."""

from contextlib import ExitStack
from pathlib import Path

from raylite import _lifecycle
from raylite._node import launch
from raylite._system.sessions import Session
from support import leaks

_NOT_LEAKS = ("workers", "sent_bytes")


def counts(session_path):
    """Return one node's answer to the "counts" request."""
    with _lifecycle.visit(Session(str(session_path))) as runtime:
        return runtime.client.request("counts", timeout_s=leaks.PATIENCE_S)


def daemon_logs(folder):
    return {path: path.read_text(errors="replace") for path in Path(folder).rglob("daemon.log")}


def check_no_tracebacks(folder):
    for path, text in daemon_logs(folder).items():
        assert "Traceback" not in text and "Fatal Python error" not in text, f"{path}:\n{text}"


def check_nodes_are_empty(folder):
    """Fail if a running node still has anything but idle workers."""
    sessions = [Session(str(path.parents[1])) for path in daemon_logs(folder)]
    with ExitStack() as visits:
        runtimes = [
            visits.enter_context(_lifecycle.visit(session))
            for session in sessions
            if session.is_live() and launch.node_record(session)
        ]
        leaks.forget_definitions()
        leaks.expect_nothing(
            lambda: {
                (runtime.node["node_id"][:12], name): count
                for runtime in runtimes
                for name, count in runtime.client.request("counts", timeout_s=30).items()
                if count and name not in _NOT_LEAKS
            },
            leaks.PATIENCE_S,
        )
