"""The program that every check submits. It describes its cluster, and then obeys its arguments."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@ray.remote
def look():
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES") if ray.get_gpu_ids() else None
    return {"host": socket.gethostname(), "cpus": len(os.sched_getaffinity(0)), "gpus": gpus}


@ray.remote(max_retries=0)
def hog():
    return len([bytearray(b"x") * (20 << 20) for _ in range(100)])


def describe():
    nodes = []
    for node in ray.nodes():
        strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        gpus = node["Resources"].get("GPU", 0)
        seen = ray.get(look.options(scheduling_strategy=strategy, num_gpus=gpus).remote())
        nodes.append({**node["Resources"], **seen, "ip": node["NodeManagerAddress"]})
    return json.dumps(sorted(nodes, key=lambda node: (node["host"], node["gpus"] or "")))


def main(action="exit", argument="0"):
    signals = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: signals.append(signal.Signals(number).name))
    ray.init()
    print("NODES", describe(), flush=True)
    if action == "hold":
        while not (signals or Path(argument).exists()):
            time.sleep(0.05)
        print("GOT", *signals[:1], flush=True)
        print("AGAIN", describe(), flush=True)
    elif action == "hog":
        ray.get(hog.remote())
    elif action == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        sys.exit(int(argument))


main(*sys.argv[1:])
