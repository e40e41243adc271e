"""What the death of a replica, a proxy or the controller costs."""

import asyncio
import json
import os
import signal
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from websockets.sync.client import connect

import raylite
from raylite import serve
from raylite.exceptions import RayActorError
from raylite.experimental.internal_kv import _internal_kv_get, _internal_kv_put
from raylite.serve import _checkpoint
from raylite.serve.exceptions import DeploymentUnavailableError
from support import PATIENCE_S, has_exited, wait_until
from support.deployments import Labelled, light, pids, replica_states
from support.serving import free_port, repeating


def kill(prefix):
    (pid,) = pids(prefix)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: has_exited(pid))
    return pid


def test_a_killed_replica_fails_only_what_it_had_begun(http, gate):
    handle = serve.run(Labelled.options(max_ongoing_requests=2).bind("", gate))
    responses = [handle.hold.remote() for _ in range(6)]
    gate.wait_for_arrivals(2)
    pid = kill("SERVE_REPLICA")
    responses.append(handle.hold.remote())
    gate.open()
    for response in responses[:2]:
        with pytest.raises(RayActorError):
            response.result()
    assert pid not in [response.result() for response in responses[2:]]
    assert gate.arrivals.count == 7
    assert serve.status().applications["default"].status == "RUNNING"


def test_calls_that_a_stopped_replica_had_not_read_go_to_another(http, attempts):
    @light
    class Counting:
        async def __call__(self):
            return attempts.add()

        async def items(self):
            yield attempts.add()

    handle = serve.run(Counting.bind())
    (pid,) = pids("SERVE_REPLICA")
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    response, stream = handle.remote(), handle.options(stream=True).items.remote()
    os.kill(pid, signal.SIGKILL)
    assert sorted([response.result(), *stream]) == [1, 2]


def test_the_port_stays_open_while_the_only_replica_restarts(http, run, gate):
    run(Labelled.bind("alive", gate))
    with closing(http.begin("/hold")) as connection:
        gate.wait_for_arrivals()
        kill("SERVE_REPLICA::default")
        assert http().text == "alive"
        with suppress(ConnectionError):  # If the replica itself had the connection.
            assert connection.getresponse().status == 500
    assert gate.arrivals.count == 1


def test_a_frozen_replica_is_replaced(http):
    handle = serve.run(Labelled.options(health_check_timeout_s=1).bind("alive"))
    os.kill(pid := handle.pid.remote().result(), signal.SIGSTOP)
    assert http().text == handle.remote().result() == "alive"
    assert has_exited(pid)


def test_a_deployment_that_cannot_restart_says_why_and_recovers(http, tmp_path):
    weights = tmp_path / "weights"

    @light
    class Loader:
        def __init__(self):
            self.text = weights.read_text()

        def __call__(self):
            return self.text

    weights.write_text("first")
    handle = serve.run(Loader.bind())
    weights.unlink()
    kill("SERVE_REPLICA")
    with pytest.raises(DeploymentUnavailableError, match="FileNotFoundError"):
        handle.remote().result()
    assert (answer := http()).status == 503 and "weights" not in answer.text
    app = serve.status().applications["default"]
    assert app.status == "UNHEALTHY" and "FileNotFoundError" in app.deployments["Loader"].message
    (tmp_path / "new").write_text("second")
    (tmp_path / "new").rename(weights)
    wait_until(lambda: http().text == "second")


def test_traffic_needs_no_controller_and_a_restarted_one_goes_on(http):
    handle = serve.run(Labelled.options(num_replicas=2).bind("old"))
    replicas = pids("SERVE_REPLICA")
    with http.traffic() as over_http, repeating(lambda: handle.remote().result()) as calls:
        (pid,) = pids("SERVE_CONTROLLER")
        os.kill(pid, signal.SIGSTOP)
        before = over_http["old"], calls["old"]
        wait_until(lambda: over_http["old"] > before[0] + 20 and calls["old"] > before[1] + 20)
        os.kill(pid, signal.SIGKILL)
        assert replica_states() == {"RUNNING": 2} and pids("SERVE_REPLICA") == replicas
        serve.run(Labelled.bind("new"))
        wait_until(lambda: "new" in over_http and "new" in calls)
    assert {*over_http, *calls} == {"old", "new"}


def test_an_update_survives_the_controller(http, gate):
    @light
    class Slow:
        def __init__(self):
            gate.hold()

        def __call__(self):
            return "new"

    serve.run(Labelled.bind("old"))
    serve.run_many([serve.RunTarget(Slow.bind())], wait_for_applications_running=False)
    gate.wait_for_arrivals()
    kill("SERVE_CONTROLLER")
    assert http().text == "old"
    gate.open()
    wait_until(lambda: http().text == "new")
    assert gate.arrivals.count == 1


def test_a_new_proxy_gets_the_socket_back_from_a_replica(start_serve):
    http = start_serve(port=free_port())
    serve.run(Labelled.bind("old"))
    with repeating(lambda: http().text) as counts:
        pid = kill("SERVE_PROXY")
        wait_until(lambda: pids("SERVE_PROXY") - {pid})
        serve.run(Labelled.bind("new"))
        wait_until(lambda: "new" in counts)
    assert {*counts} <= {"old", "new"}


def test_a_stream_ends_with_its_reader(http, attempts):
    @light
    class Endless:
        async def items(self):
            try:
                while True:
                    yield await asyncio.sleep(0.001)
            finally:
                attempts.add()

    @raylite.remote
    class Reader:
        def read(self, handle):
            self.stream = handle.options(stream=True).items.remote()
            next(self.stream)

    handle = serve.run(Endless.bind())
    next(handle.options(stream=True).items.remote())
    wait_until(lambda: attempts.count == 1)
    reader = Reader.remote()
    raylite.get(reader.read.remote(handle))
    raylite.kill(reader)
    wait_until(lambda: attempts.count == 2)


def test_a_blocked_event_loop_fails_the_health_check(http, gate, printed):
    @light
    class Blocking:
        async def __call__(self):
            gate.hold()

        def check_health(self):
            pass

    options = {"health_check_timeout_s": 0.5, "graceful_shutdown_timeout_s": 0}
    response = serve.run(Blocking.options(**options).bind()).remote()
    wait_until(lambda: "blocked the event loop" in printed.err)
    wait_until(lambda: replica_states("Blocking").get("RUNNING"))
    gate.open()
    with suppress(RayActorError):
        response.result()


def test_a_new_controller_adopts_the_replicas_of_one_that_was_killed_for_good(http):
    serve.run(Labelled.bind("old"))
    replicas = pids("SERVE_REPLICA")
    raylite.kill(raylite.get_actor("SERVE_CONTROLLER_ACTOR", "serve"))
    wait_until(lambda: not serve.status().applications)
    assert http().text == "old"
    serve.start(http_options={"port": 0})
    assert serve.get_app_handle("default").pid.remote().result() in replicas
    serve.run(Labelled.bind("new"))
    assert http().text == "new"


@pytest.fixture
def forwarding(start_serve):
    """A client of a fixed port, on which the proxy forwards whatever is deployed at /."""
    http = start_serve(port=free_port())
    serve.run(Labelled.bind("other"), name="other", route_prefix="/other")
    return http


def kill_proxy(http):
    kill("SERVE_PROXY")
    with closing(http.connect()) as connection:
        wait_until(lambda: http.ask_again(connection, "/other") == "other")


def test_a_dead_proxys_silent_requests_give_up_their_slots(forwarding, gate):
    serve.run(Labelled.options(max_ongoing_requests=1).bind("free", gate))
    with closing(forwarding.begin("/hold")):
        gate.wait_for_arrivals()
        kill_proxy(forwarding)
    assert forwarding().text == "free"


def test_a_dead_proxys_websocket_never_reads_a_later_ones_messages(forwarding, gate, attempts):
    async def echo(scope, receive, send):
        if scope["type"] != "websocket":
            return
        try:
            await receive()
            await send({"type": "websocket.accept"})
            if scope["path"] == "/first":
                await gate.hold_async()
            while "text" in (message := await receive()):
                await send({"type": "websocket.send", "text": message["text"]})
        finally:
            attempts.add()

    serve.run(light(serve.ingress(echo)(type("Echo", (), {}))).bind())
    url = f"ws://127.0.0.1:{forwarding.port}"
    with connect(f"{url}/first", proxy=None):
        gate.wait_for_arrivals()
        kill_proxy(forwarding)
    with connect(f"{url}/second", proxy=None) as second:
        gate.open()
        wait_until(lambda: attempts.count == 1)
        for text in "abcd":
            second.send(text)
            assert second.recv(PATIENCE_S) == text


def test_a_death_that_a_handler_returns_is_not_its_own(http, attempts):
    @light
    def caught():
        attempts.add()
        error = RayActorError()
        error.may_have_run = False
        return error

    handle = serve.run(caught.bind())
    for _ in range(2):
        assert isinstance(handle.remote().result(timeout_s=PATIENCE_S), RayActorError)
    assert attempts.count == 2


def test_a_checkpoint_of_format_1_opens_whole(session):
    stored = (Path(__file__).parents[1] / "fixtures/serve-checkpoint-1.json").read_text()
    _internal_kv_put("checkpoint", stored, namespace="serve")
    _checkpoint.Checkpoint(0.0).save()
    saved = json.loads(_internal_kv_get("checkpoint", namespace="serve"))
    _checkpoint.erase()
    assert saved == {**json.loads(stored), "incarnation": 2}


def test_state_of_another_format_is_named_and_shutdown_clears_it(start_serve):
    _internal_kv_put("checkpoint", '{"format": 2}', namespace="serve")
    with pytest.raises(RayActorError, match=r"has format 2.*serve.shutdown\(\)"):
        start_serve()
    serve.shutdown()
    assert start_serve()("/-/healthz").status == 200


def test_shutdown_ends_the_replicas_of_a_killed_controller(http):
    serve.run(Labelled.bind(""))
    raylite.kill(raylite.get_actor("SERVE_CONTROLLER_ACTOR", "serve"))
    wait_until(lambda: not pids("SERVE_CONTROLLER"))
    serve.shutdown()
    wait_until(lambda: not pids("SERVE_"))
