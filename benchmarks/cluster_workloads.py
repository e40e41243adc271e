"""The process that measures one column for cluster.py."""

import importlib
import json
import multiprocessing
import socket
import sys
import time
from pathlib import Path

import numpy
from engines import Raylite
from workloads import FLOATS_PER_MB, actor_calls, batches, check, filled, measure_rates, successor

TRANSFER_MB = 1000
STORE_BYTES = 2_500_000_000
WORKLOADS = {
    "Remote round trips/s": lambda engine: batches(engine, successor, 1),
    "Remote empty tasks/s": lambda engine: batches(engine, successor, 500),
    "Remote actor round trips/s": actor_calls,
}
TRANSFER_TITLE = "MB/s in a 1 GB transfer"
TITLES = [*WORKLOADS, TRANSFER_TITLE]


class TwoNodes(Raylite):
    """A head with no CPUs, which has the driver, and a node with all of them."""

    def __init__(self, module, cpus):
        ray = self._ray = importlib.import_module(module)
        self._cluster = importlib.import_module(f"{module}.cluster_utils").Cluster()
        self._cluster.add_node(num_cpus=0, object_store_memory=STORE_BYTES, include_dashboard=False)
        # With one node to choose from, the driver cannot attach to the wrong one.
        ray.init(self._cluster.address)
        self._cluster.add_node(num_cpus=cpus, object_store_memory=STORE_BYTES, resources={"far": 1})
        self.gather = ray.get
        self.actor_options = {"num_cpus": 0, "resources": {"far": 0.01}}

        def node_id():
            return ray.get_runtime_context().get_node_id()

        check(self.gather(self.task(node_id)()) != node_id(), True)

    def transfer(self, value):
        ref = self.task(filled)(TRANSFER_MB * FLOATS_PER_MB, value)
        self._ray.wait([ref], fetch_local=False)
        return timed(lambda: self.gather(ref), value)

    def close(self):
        self._ray.shutdown()
        self._cluster.shutdown()


class PlainTcp:
    """Another process sends an array from its memory, into a buffer that is used again."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            self._sender = multiprocessing.Process(target=send_arrays, args=[server.getsockname()])
            self._sender.start()
            self._socket, _ = server.accept()
        self._array = numpy.empty(TRANSFER_MB * FLOATS_PER_MB)

    def transfer(self, value):
        self._socket.sendall(bytes([value]))
        self._socket.recv(1)  # The array is ready.
        return timed(self._receive, value)

    def _receive(self):
        self._socket.sendall(b".")
        rest = self._array.data.cast("B")
        while rest:
            count = self._socket.recv_into(rest)
            check(count > 0, True)
            rest = rest[count:]
        return self._array

    def close(self):
        self._socket.close()
        self._sender.join()


def send_arrays(address):
    with socket.create_connection(address) as sock:
        while value := sock.recv(1):
            array = filled(TRANSFER_MB * FLOATS_PER_MB, value[0])
            sock.sendall(b".")
            sock.recv(1)
            sock.sendall(array.data)


def timed(fetch, value):
    """Return the MB a second at which `fetch` brings an array."""
    started = time.perf_counter()
    array = fetch()
    elapsed_s = time.perf_counter() - started
    check((array.size, array.min(), array.max()), (TRANSFER_MB * FLOATS_PER_MB, value, value))
    return TRANSFER_MB / elapsed_s


def main(name, cpus, windows, window_s, report):
    engine = PlainTcp() if name == "tcp" else TwoNodes(name, cpus)
    try:
        rates = {} if name == "tcp" else measure_rates(engine, WORKLOADS, windows, window_s)
        # The first one warms up.
        rates[TRANSFER_TITLE] = [engine.transfer(value) for value in range(1, windows + 2)][1:]
    finally:
        engine.close()
    Path(report).write_text(json.dumps(rates))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
