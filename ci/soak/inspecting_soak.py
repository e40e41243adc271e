"""The commands that look into a cluster, at sizes and waits that are too large for the tests."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import raylite as ray
from raylite._daemon.queries import stack_dumps
from raylite.cluster_utils import Cluster
from raylite.util.state import get_stacks

COMMAND = [sys.executable, "-m", "raylite"]
INSPECTING = "status", "stack", "logs", "list tasks", "summary tasks", "memory", "doctor"
BLOCKS = 80  # Of about 1 MiB, so that the log turns over five times.


def block(number):
    return "".join(f"{number} {line} {'x' * 100}\n" for line in range(10_000))


def descend(depth):
    return sum(map(descend, [depth - 1])) if depth else 0


@ray.remote(num_cpus=0, resources={"far": 0.001})
class Resident:
    def place(self):
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def say(self, text):
        print(text, end="")

    def hold_gil(self):
        ctypes.PyDLL(None).sleep(1000)

    def churn_frames(self):
        while True:
            for depth in range(30):
                exec(f"descend({depth})", {"descend": descend})


def timed(words, code=0):
    started_at = time.monotonic()
    done = subprocess.run([*COMMAND, *words.split()], capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    print(f"  raylite {words}: {time.monotonic() - started_at:.1f} s", flush=True)
    return done.stdout + done.stderr


def follows_rotations_and_the_death_of_a_node(cluster):
    resident = Resident.options(max_restarts=1, max_task_retries=-1).remote()
    node_id, _ = ray.get(resident.place.remote())
    words = ["logs", "--actor", "Resident", "--follow", "--tail", "-1"]
    with subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE, text=True) as follower:
        try:
            for number in range(BLOCKS + 1):
                if number == BLOCKS:
                    (node,) = (each for each in cluster.worker_nodes if each.node_id == node_id)
                    os.kill(node.pid, signal.SIGKILL)
                resident.say.remote(text := block(number))
                assert follower.stdout.read(len(text)) == text
        finally:
            ray.kill(resident)
    assert follower.returncode == 0


def stacks_of_many_that_hold_the_gil(_):
    residents = [Resident.remote() for _ in range(100)]
    ray.get([each.place.remote() for each in residents])
    calls = [each.hold_gil.remote() for each in residents[:20]]
    while sum(row["holds_gil"] for row in get_stacks()) < len(calls):
        pass
    assert "actor Resident (20 alike)" in timed("stack")
    assert not ray.wait(calls, timeout=0)[0]
    for each in residents:
        ray.kill(each)


def a_dump_that_trips_does_not_kill(_):
    """Dump the stacks of a running worker, which the daemon never does, until a dump faults."""
    resident = Resident.remote()
    _, pid = ray.get(resident.place.remote())
    call = resident.churn_frames.remote()
    path, thread_id, _ = stack_dumps._find_dump_file(pid)
    faults = (n for n in range(20_000) if stack_dumps._dump(pid, path, thread_id) == "\0")
    print(f"  a fault at dump {next(faults, None)}")
    assert not ray.wait([call], timeout=0.5)[0] and get_stacks(pid=pid)[0]["threads"]
    ray.kill(resident)


def many_waiting_tasks(_):
    task = ray.remote(lambda: None).options(resources={"unicorn": 1})
    refs = [task.remote() for _ in range(300_000)]
    assert "300,000 waiting" in timed("status")
    for words in INSPECTING[1:]:
        timed(words)
    del refs


def a_paused_head(cluster):
    os.kill(cluster.head_node.pid, signal.SIGSTOP)
    with ThreadPoolExecutor(2) as pool:
        assert all("kill -CONT" in text for text in pool.map(lambda w: timed(w, 1), INSPECTING))


def main():
    with tempfile.TemporaryDirectory() as os.environ["RAYLITE_TMPDIR"]:
        cluster = Cluster(initialize_head=True)
        try:
            for _ in range(2):
                cluster.add_node(resources={"far": 1})
            ray.init(cluster.address, log_to_driver=False)
            for check in (
                follows_rotations_and_the_death_of_a_node,
                stacks_of_many_that_hold_the_gil,
                a_dump_that_trips_does_not_kill,
                many_waiting_tasks,
                a_paused_head,
            ):
                print(check.__name__.replace("_", " "), flush=True)
                check(cluster)
        finally:
            os.kill(cluster.head_node.pid, signal.SIGCONT)
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    main()
