"""An actor on a board streams its readings to this program, which prints their averages.

raylite start --head                                     # on the PC
raylite start --address PC:6379 --token-file token       # on each board
python examples/board_readings.py --arch armv7l          # on the PC
"""

import argparse
import os
import socket
import time
from pathlib import Path

import numpy as np

import raylite as ray


@ray.remote
class Sensor:
    """Reads the board's load and temperature. Put your own GPIO or I2C calls in `sample`."""

    def __init__(self):
        self.thermometer = next(Path("/sys/class/thermal").glob("thermal_zone*/temp"), None)

    def describe(self):
        return f"{socket.gethostname()} ({ray.get_runtime_context().get_node_labels()['arch']})"

    def sample(self):
        celsius = int(self.thermometer.read_text()) / 1000 if self.thermometer else np.nan
        return os.getloadavg()[0], celsius

    # If the reader falls this many batches behind, the board waits instead of filling its memory.
    @ray.method(_generator_backpressure_num_objects=8)
    def stream(self, batches, rate_hz):
        for _ in range(batches):
            rows = []
            for _ in range(10):
                rows.append(self.sample())
                time.sleep(1 / rate_hz)
            yield np.array(rows, np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", help="of the board (default: any node but this one, else this)")
    parser.add_argument("--batches", type=int, default=10, help="of ten readings (default: 10)")
    parser.add_argument("--rate", type=float, default=20, help="readings a second (default: 20)")
    options = parser.parse_args()
    if not options.rate > 0:
        parser.error(f"--rate must be above 0, not {options.rate:g}")

    ray.init()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    boards = [node for node in nodes if options.arch in (None, node["Labels"]["arch"])]
    if not boards:
        present = ", ".join(sorted({node["Labels"]["arch"] for node in nodes}))
        parser.error(f"no node is {options.arch}: the cluster has {present}")
    here = ray.get_runtime_context().get_node_id()
    board = min(boards, key=lambda node: node["NodeID"] == here)

    # A sensor is wired to one board, so the actor is pinned to that node.
    sensor = Sensor.options(label_selector={"ray.io/node-id": board["NodeID"]}).remote()
    print(f"Reading from {ray.get(sensor.describe.remote())}")
    for number, ref in enumerate(sensor.stream.remote(options.batches, options.rate), 1):
        load, celsius = ray.get(ref).mean(axis=0)
        heat = "no thermometer" if np.isnan(celsius) else f"{celsius:.1f} °C"
        print(f"batch {number}: load {load:.2f}, {heat}", flush=True)


if __name__ == "__main__":
    main()
