"""Serve under wrk, under KServe, and in the examples. ci/libraries/serve runs this."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import raylite
from raylite import serve
from support import has_exited, wait_until
from support.cluster_fixtures import check_empty, cluster, folder, machine, network  # noqa: F401
from support.deployments import Labelled, light, pids
from support.serving import Client

EXAMPLES = Path(__file__).parents[2] / "examples"
CONNECTIONS = 32

pytestmark = pytest.mark.timeout(600)


@contextmanager
def wrk(port, connections=CONNECTIONS):
    """Yield a dict, which afterwards has the counts of requests and of each kind of failure."""
    command = ["wrk", "-t1", f"-c{connections}", "-d1h", "--timeout=60s"]
    process = subprocess.Popen([*command, f"http://127.0.0.1:{port}/"], stdout=subprocess.PIPE)
    counts = {}
    try:
        wait_until(lambda: psutil.Process(process.pid).num_fds() >= connections / 2)
        yield counts
    finally:
        process.send_signal(signal.SIGINT)
        report = process.communicate()[0].decode()
    for name in ("connect", "read", "write", "timeout", "3xx responses:"):
        counts[name] = int(found[1]) if (found := re.search(rf"{name} (\d+)", report)) else 0
    counts["failed"] = sum(counts.values())
    counts["requests"] = int(re.search(r"(\d+) requests in", report)[1])
    print(counts)


@pytest.fixture(params=["direct", "forwarded"])
def http(request):
    raylite.init("local", num_cpus=2)
    serve.start(http_options={"port": (client := Client()).port})
    if request.param == "forwarded":
        serve.run(Labelled.bind("other"), name="other", route_prefix="/other")
    yield client
    serve.shutdown()
    raylite.shutdown()


def is_whole(count):
    states = serve.status().applications["default"].deployments["Labelled"].replica_states
    return states == {"RUNNING": count}


@pytest.mark.parametrize("num_cpus", [0, 1], ids=["with room", "with no room"])
def test_ten_rolling_updates_fail_no_request(http, num_cpus):
    model = Labelled.options(num_replicas=2, ray_actor_options={"num_cpus": num_cpus})
    serve.run(model.bind("first"))
    with wrk(http.port) as counts:
        for number in range(10):
            serve.run(model.bind(str(number)))
            assert http().text == str(number)
    assert counts["failed"] == 0 and counts["requests"] > 1000


def test_killed_replicas_fail_only_what_was_in_flight(http):
    serve.run(Labelled.options(num_replicas=2).bind("ok"))
    with wrk(http.port) as counts:
        for _ in range(5):
            time.sleep(1)  # Of load.
            os.kill(pid := min(pids("SERVE_REPLICA::default")), signal.SIGKILL)
            wait_until(lambda pid=pid: len(pids("SERVE_REPLICA::default") - {pid}) == 2)
            wait_until(lambda: is_whole(2))
    # A replica has its connections' requests. Behind the proxy, it has only those that it runs.
    is_direct = len(serve.status().applications) == 1
    assert counts["failed"] <= 5 * (CONNECTIONS if is_direct else 5) and not counts["connect"]
    assert counts["requests"] > 1000


def test_a_killed_node_fails_only_what_was_in_flight(network, cluster):  # noqa: F811
    def add_node(**options):
        with (host := network.add_machine()).entered():
            return cluster.add_node(node_ip_address=None, **options), host

    (head, front), (lost, _), _ = add_node(num_cpus=0), add_node(), add_node()
    raylite.init(head.get_session_dir_path())
    serve.run(Labelled.options(num_replicas=2, ray_actor_options={"num_cpus": 1}).bind("ok"))
    with front.entered():
        load = wrk(8000)
        counts = load.__enter__()
    try:
        add_node()
        before = pids("SERVE_REPLICA")
        time.sleep(1)
        cluster.remove_node(lost, allow_graceful=False)
        wait_until(lambda: pids("SERVE_REPLICA") - before and is_whole(2))
        time.sleep(1)
    finally:
        load.__exit__(None, None, None)
    serve.shutdown()
    assert counts["failed"] == counts["3xx responses:"] <= 5 and counts["requests"] > 1000


def test_memory_stays_flat_under_overload(http):
    @light
    async def slow():
        await asyncio.sleep(0.5)

    def measure():
        with wrk(http.port, connections=2000) as counts:
            time.sleep(3)
            members = pids("SERVE_REPLICA::default") | pids("SERVE_PROXY")
            used = sum(psutil.Process(pid).memory_full_info().uss for pid in members)
        assert counts["3xx responses:"] == counts["failed"] > 1000
        return used >> 20

    serve.run(slow.bind())
    _, first, *_, last = [measure() for _ in range(10)]
    print(f"{first} MiB, then {last}")
    assert last < first + 10


def test_kserve_serves_a_handle_unchanged(start_script):
    http = Client()
    script = start_script(f"""
        ray.compat.install()
        import kserve
        from kserve.ray import RayModel
        from ray import serve

        @serve.deployment(num_replicas=2)
        class Doubler(kserve.Model):
            def __init__(self):
                super().__init__("doubler")

            def load(self):
                self.ready = True

            async def predict(self, payload, headers=None):
                return {{"predictions": [2 * each for each in payload["instances"]]}}

        serve.start(proxy_location="Disabled")
        model = RayModel("doubler", serve.run(Doubler.bind()))
        model.load()
        kserve.ModelServer(http_port={http.port}, enable_grpc=False).start([model])
    """)
    wait_for_server(http, script, "/v1/models/doubler")
    answer = http("/v1/models/doubler:predict", {"instances": [1, 2]})
    assert answer.json() == {"predictions": [2, 4]}
    assert http("/v2/models/doubler").json()["name"] == "doubler"
    script.process.send_signal(signal.SIGINT)
    wait_until(lambda: has_exited(script.pid))


def wait_for_server(http, command, path):
    def answers():
        assert command.process.poll() is None, command.stdout + command.stderr
        with suppress(ConnectionError):
            return http(path).status == 200

    wait_until(answers, 300)


@contextmanager
def example(machine, *arguments):  # noqa: F811
    http = Client()
    flags = "--app-dir", EXAMPLES, "--http-port", http.port
    command = machine().begin("serve", "run", *arguments, *flags)
    wait_until(lambda: "is running" in command.stderr or command.process.poll() is not None, 300)
    assert "is running" in command.stderr, command.stderr
    yield http, psutil.Process(command.pid)
    command.process.send_signal(signal.SIGINT)
    command.finish()


def test_the_embeddings_are_batched_and_equal_the_models_own(machine):  # noqa: F811
    import tqdm
    from sentence_transformers import SentenceTransformer

    tqdm.tqdm.monitor_interval = 0  # Or it would leave a thread.
    texts = [f"{count} cats sleep on the mat." for count in range(64)]
    with example(machine, "serve_embeddings:app") as (http, _), ThreadPoolExecutor(32) as threads:
        answers = list(threads.map(lambda text: http("/embed", {"text": text}).json(), texts))
        assert http("/embed", {"text": None}).status == 422
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    expected = model.encode(texts, normalize_embeddings=True)
    assert np.allclose([each["embedding"] for each in answers], expected, atol=1e-4)
    assert max(each["batch_size"] for each in answers) > 1


def test_the_served_policy_balances_the_pole_with_numpy_alone(machine, tmp_path):  # noqa: F811
    import gymnasium

    subprocess.run([sys.executable, EXAMPLES / "serve_policy.py", tmp_path / "policy"], check=True)
    env = gymnasium.make("CartPole-v1")
    with example(machine, "serve_policy:build", f"folder={tmp_path}/policy") as (http, command):
        observation, steps, has_ended = env.reset(seed=0)[0], 0, False
        while not has_ended:
            action = http("/", {"observation": observation.tolist()}).json()["action"]
            observation, _, is_over, is_cut, _ = env.step(action)
            steps, has_ended = steps + 1, is_over or is_cut
        assert http("/", {"observation": [1]}).status == 400
        maps = [each.path for child in command.children(True) for each in child.memory_maps()]
    assert steps >= 400 and not any("torch" in path for path in maps)
