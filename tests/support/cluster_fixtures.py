"""Clusters for tests. Afterwards their nodes must be empty, and their logs free of tracebacks.

A conftest.py or a test module imports the fixtures that it needs, with those that they depend on.
"""

from contextlib import ExitStack, closing

import pytest

import raylite
from raylite.cluster_utils import Cluster
from support import nodes
from support.commands import Machine
from support.machines import Network
from support.outcomes import HAS_FAILED


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    """The temp folder for every session of the test and for the cluster's token."""
    folder = tmp_path_factory.mktemp("nodes")
    monkeypatch.setenv("RAYLITE_TMPDIR", str(folder))
    for name in ("RAYLITE_TOKEN", "RAYLITE_TOKEN_FILE", "RAYLITE_TLS", "RAYLITE_REDIS_PASSWORD"):
        monkeypatch.delenv(name, raising=False)
    yield folder
    nodes.check_no_tracebacks(folder)


@pytest.fixture
def check_empty(request, folder):
    def check_empty():
        if HAS_FAILED in request.node.stash:  # The traceback of a failure keeps the test's refs.
            for path, text in nodes.daemon_logs(folder).items():
                print(f"{path}:\n{text}")
        else:
            nodes.check_nodes_are_empty(folder)

    return check_empty


@pytest.fixture
def network():
    with closing(Network()) as network:
        yield network


@pytest.fixture
def cluster(check_empty):
    """A `Cluster` with no nodes yet. A test must kill the detached actors that it makes."""
    cluster = Cluster()
    yield cluster
    try:
        check_empty()
    finally:
        raylite.shutdown()
        cluster.shutdown()


@pytest.fixture
def machine(folder, start_python):
    """`machine(name, **variables)` makes a `Machine`. The nameless one shares `folder`."""
    with ExitStack() as cleanup:

        def machine(name="", **variables):
            made = Machine(folder / name, start_python, **variables)
            cleanup.callback(made.close)
            return made

        yield machine
        raylite.shutdown()
