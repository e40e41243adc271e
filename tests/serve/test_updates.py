"""Updates and changes of scale under traffic: none of them fails a request."""

import asyncio
import os
from contextlib import ExitStack, closing

import pytest

import raylite
from raylite import serve
from raylite.serve.exceptions import DeploymentUnavailableError, RayServeException
from support import wait_until
from support.deployments import Labelled, light, pids, replica_states
from support.serving import repeating


def test_updates_and_changes_of_scale_fail_no_request(http, run):
    handle = run(Labelled.bind("0"))
    with http.traffic() as over_http, repeating(*[lambda: handle.remote().result()] * 2) as calls:
        for label, count in zip("1234", (3, 1, 2, 1), strict=True):
            run(Labelled.options(num_replicas=count, max_ongoing_requests=2).bind(label))
            assert http().text == handle.remote().result() == label
            wait_until(lambda label=label: label in over_http and label in calls)
    assert {*over_http, *calls} <= {*"01234"}


def test_an_idle_connection_outlives_its_replica(http):
    serve.run(Labelled.bind("old"))
    with closing(http.connect()) as connection:
        assert http(connection=connection).status == 200
        address = connection.sock.getsockname()
        serve.run(Labelled.bind("new"))
        wait_until(lambda: replica_states() == {"RUNNING": 1})
        assert connection.sock.getsockname() == address
        assert http(connection=connection).text == "new"


def test_an_old_replica_finishes_its_requests(http, run, gate):
    handle = run(Labelled.bind("old", gate))
    with closing(http.begin("/hold")) as connection:
        held = handle.hold.remote()
        gate.wait_for_arrivals(2)
        run(Labelled.bind("new"))
        assert replica_states() == {"RUNNING": 1, "STOPPING": 1}
        gate.open()
        assert connection.getresponse().read() == b"old"
    assert held.result() != handle.pid.remote().result()


def test_a_request_that_outlasts_the_grace_period_is_told_so(http, gate):
    serve.run(Labelled.options(graceful_shutdown_timeout_s=0.1).bind("old", gate))
    with closing(http.connect()) as connection:
        assert http(connection=connection).status == 200
        connection.request("GET", "/hold")
        gate.wait_for_arrivals()
        serve.delete("default")
        assert connection.getresponse().status == 503


@pytest.mark.parametrize("num_cpus", [0, 2], ids=["with room", "with no room for both"])
def test_a_version_that_cannot_start_leaves_the_old_one_serving(http, num_cpus):
    model = Labelled.options(ray_actor_options={"num_cpus": num_cpus})
    handle = serve.run(model.bind("good"))
    with http.traffic() as over_http, repeating(lambda: handle.remote().result()) as calls:
        with pytest.raises(RuntimeError, match=r"(?s)goes on serving.*in __init__.*no weights"):
            serve.run(model.bind("broken"))
        assert http().text == handle.remote().result() == "good"
        app = serve.status().applications["default"]
        assert app.status == "DEPLOY_FAILED" and "no weights" in app.message
        serve.run(model.bind("better"))
        wait_until(lambda: "better" in over_http and "better" in calls)
    assert {*over_http, *calls} <= {"good", "better"}
    assert serve.status().applications["default"].status == "RUNNING"


def test_a_version_is_tried_even_if_it_scales_to_zero(http):
    model = Labelled.options(autoscaling_config={"min_replicas": 0})
    serve.run(model.bind("good"))
    with pytest.raises(RuntimeError, match="no weights"):
        serve.run(model.bind("broken"))
    assert http().text == "good"


def test_each_version_of_a_graph_calls_its_own_deployments(http):
    @light
    class Front:
        def __init__(self, label, child):
            self.label, self.child = label, child

        async def __call__(self):
            return self.label + await self.child.remote()

    def graph(label, child_label, front="Front", child="Child"):
        leaf = Labelled.options(name=child, num_replicas=2).bind(child_label)
        return Front.options(name=front).bind(label, leaf)

    serve.run(graph("a", "a"))
    with http.traffic() as counts:
        serve.run(graph("b", "b"))
        with pytest.raises(RuntimeError, match="no weights"):
            serve.run(graph("c", "broken"))
        serve.run(graph("d", "d", "NewFront", "NewChild"))
        wait_until(lambda: "dd" in counts)
    assert {*counts} <= {"aa", "bb", "dd"}
    wait_until(lambda: len(serve.status().applications["default"].deployments) == 2)


def test_applications_come_and_go_beside_one_that_has_traffic(http):
    serve.run(Labelled.bind("steady"))
    with http.traffic() as counts:
        for _ in range(2):
            serve.run(Labelled.bind("guest"), name="guest", route_prefix="/guest")
            assert http("/guest").text == "guest"
            serve.delete("guest")
            assert http("/guest").text == "steady"
    assert {*counts} == {"steady"}


def test_connections_spread_to_replicas_that_autoscaling_adds(http):
    config = {"max_replicas": 2, "target_ongoing_requests": 0.1, "upscale_delay_s": 0}
    serve.run(Labelled.options(autoscaling_config={**config, "metrics_interval_s": 0.1}).bind(""))
    with http.traffic("/pid", clients=8) as counts:
        wait_until(lambda: len(counts) > 1)
    assert {*counts} == {*map(str, pids("SERVE_REPLICA"))}


def test_a_full_replica_passes_requests_to_another(http, gate):
    serve.run(Labelled.options(num_replicas=3, max_ongoing_requests=1).bind("done", gate))
    connections = [http.begin("/hold") for _ in range(4)]
    gate.wait_for_arrivals(3)
    assert gate.arrivals.count == 3
    gate.open()
    for connection in connections:
        with closing(connection):
            assert connection.getresponse().read() == b"done"


def test_a_deleted_application_fails_the_calls_that_wait_and_later_ones(http, gate):
    handle = serve.run(Labelled.options(max_ongoing_requests=1).bind("", gate))
    running, waiting = handle.hold.remote(), handle.hold.remote()
    gate.wait_for_arrivals()
    serve.delete("default", _blocking=False)
    for response in (waiting, handle.remote()):
        with pytest.raises(DeploymentUnavailableError, match="deleted"):
            response.result()
    gate.open()
    assert running.result() != os.getpid()
    assert serve.run(Labelled.bind("again")) and handle.remote().result() == "again"
    serve.shutdown()
    with pytest.raises(RayServeException, match="not running"):
        handle.remote()
    with pytest.raises(ConnectionRefusedError):
        http()


def test_refs_among_the_arguments_stay_alive_and_launchers_do_not(http):
    @light
    class Weighted:
        def __init__(self, weights):
            self.size = len(raylite.get(weights))

        def __call__(self):
            return self.size

    for size in (1 << 20, 2 << 20):
        model = Weighted.options(autoscaling_config={"min_replicas": 0})
        assert serve.run(model.bind(raylite.put(bytes(size)))).remote().result() == size
    wait_until(lambda: len(pids("SERVE_LAUNCHER")) == 1)


def test_requests_that_wait_in_an_old_replica_outlast_its_time_to_stop(http, gate):
    @light
    async def slow(request):
        if request.url.path == "/hold":
            await gate.hold_async()
        await asyncio.sleep(0.1)
        return "done"

    app = slow.options(max_ongoing_requests=1, graceful_shutdown_timeout_s=3).bind()
    serve.run(app)
    with ExitStack() as cleanup:
        waiting = [cleanup.enter_context(closing(http.begin("/hold"))) for _ in range(90)]
        gate.wait_for_arrivals()
        gate.open()
        serve.run(app)
        assert [each.getresponse().read() for each in waiting] == [b"done"] * 90


def test_a_connection_whose_body_was_not_read_survives_an_update(http):
    serve.run(Labelled.bind("old"))
    old = pids("SERVE_REPLICA")
    with closing(http.connect()) as connection:
        assert http(body=b"{}", connection=connection).text == "old"
        serve.run(Labelled.bind("new"))
        wait_until(lambda: not pids("SERVE_REPLICA") & old)
        assert http.ask_again(connection) == "new"


@pytest.mark.parametrize("state", ["None", "threading.Lock()"], ids=["pickled", "imported"])
def test_a_replica_starts_with_the_ingress_as_it_was_deployed(run_script, tmp_path, state):
    (tmp_path / "model.py").write_text(
        "from fastapi import FastAPI\n"
        "from raylite import serve\n"
        "import threading\n"
        "api = FastAPI()\n"
        f"api.state.kept = {state}\n"
        "@serve.deployment\n"
        "@serve.ingress(api)\n"
        "class Model:\n"
        "    def __init__(self): self.word = 'deployed'\n"
        "    def say(self): return self.word\n"
    )
    run_script("""
        import importlib, pathlib, sys
        sys.dont_write_bytecode = True
        import model, pytest

        ray.init("local", num_cpus=1)  # So the old replica stops to make room, and starts again.
        ray.serve.start(proxy_location="Disabled")
        handle = ray.serve.run(model.Model.bind())
        path = pathlib.Path(model.__file__)
        path.write_text(path.read_text().replace("'deployed'", "1 / 0"))
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            ray.serve.run(importlib.reload(model).Model.bind())
        assert handle.say.remote().result() == "deployed"
    """)
