"""A client whose messages are garbled is ended, with the reason, and the node goes on."""

import os
from pathlib import Path

import pytest

import raylite as ray
from raylite._client import runtime
from raylite.cluster_utils import Cluster
from raylite.exceptions import WorkerCrashedError
from raylite.util import state
from support import wait_until

GARBLING_DRIVER = """
    import sys
    from raylite._client import runtime
    from raylite._core.wire.messages import Message

    class Ping(Message):
        one_too_many: int

    ray.init(sys.argv[1])
    actor = ray.remote(num_cpus=1)(type("Holder", (), {{"ping": lambda _: 1}})).remote()
    ray.get(actor.ping.remote())
    {garble}
    try:
        ray.get(ray.remote(lambda: 1).remote())
    except ray.exceptions.RayError as error:
        print(type(error).__name__)
"""


@ray.remote
def garble(attempts, times):
    if attempts.add() <= times:
        runtime.current.channel.send(99, bytes(16))
    return os.getpid()


def test_a_worker_is_ended_and_its_task_is_retried(start, attempts):
    log = Path(start(num_cpus=1)["session_dir"], "logs/daemon.log")
    assert ray.get(garble.remote(attempts, 1)) != os.getpid()
    with pytest.raises(WorkerCrashedError, match="its messages were garbled"):
        ray.get(garble.options(max_retries=0).remote(attempts, 3))
    wait_until(lambda: log.read_text().count("Malformed frame: its kind is 99.") == 2)


def test_a_users_wrong_value_in_a_request_is_an_error_and_ends_nothing(start):
    start(num_cpus=1)
    kept = ray.put("kept")
    with pytest.raises(TypeError, match="node_id cannot be of type int"):
        state.get_stacks(node_id=5)
    assert ray.get(ray.remote(lambda text: len(text)).remote(kept)) == 4


@pytest.mark.parametrize(
    ("garble", "problem"),
    [
        ("runtime.current.channel.send(1, bytes(8))", "80 bytes announced, 16 left"),
        ("runtime.current.client.tell(Ping(1))", "Ping has 1 fields"),
        ("runtime.current.socket.send(b'a line for some log')", "Malformed value"),
    ],
    ids=["frame", "request", "socket"],
)
def test_a_driver_loses_its_job_and_another_job_goes_on(run_script, garble, problem):
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1})
    try:
        ray.init(cluster.address)
        kept = ray.put("kept")
        script = run_script(GARBLING_DRIVER.format(garble=garble), cluster.address)
        assert "LocalRayletDiedError" in script.stdout
        assert "Ending the job of the driver" in script.stderr and problem in script.stderr
        assert ray.get(ray.remote(lambda value: value).remote(kept)) == "kept"
    finally:
        ray.shutdown()
        cluster.shutdown()
