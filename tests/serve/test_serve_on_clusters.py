"""Serve on several nodes. Each has a network of its own, so that all can listen on one port."""

import contextlib
import io
from pathlib import Path

import pytest

import raylite
from raylite import serve
from support import wait_until
from support.browser import Browser
from support.dashboards import Dashboard
from support.deployments import Labelled, light, replica_states
from support.serving import Client, repeating

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
HEAD = {"port": 7000, "num_cpus": 0, "node_ip_address": None}
Worker = Labelled.options(ray_actor_options={"num_cpus": 1})


class Remote(Client):
    def __init__(self, machine):
        super().__init__(8000)
        self.machine = machine

    def connect(self):
        connection = super().connect()
        create = connection._create_connection

        def create_there(*arguments):
            with self.machine.entered():
                return create(*arguments)

        connection._create_connection = create_there
        return connection


@pytest.fixture
def add_node(network, cluster):
    """Returns the new node, and a client of the port on its loopback."""

    def add_node(machine=None, **options):
        machine = machine or network.add_machine()
        with machine.entered():
            return cluster.add_node(**{"node_ip_address": None, **options}), Remote(machine)

    yield add_node
    serve.shutdown()


def all_proxies_listen(count):
    return list(serve.status().proxies.values()) == ["HEALTHY"] * count


def node_of_replica():
    actors = raylite.util.state.list_actors(filters=[("state", "=", "ALIVE")])
    return next(each.node_id for each in actors if each.name.startswith("SERVE_REPLICA"))


def test_a_drain_fails_no_request(add_node, start_python, gate):
    head, http = add_node(**HEAD)
    first, http_there = add_node()
    raylite.init(head.get_session_dir_path())
    handle = serve.run(Worker.bind("ok", gate))
    second, _ = add_node()
    wait_until(lambda: all_proxies_listen(3))
    with http.traffic() as over_http, repeating(lambda: handle.remote().result()) as calls:
        with contextlib.closing(http_there.begin("/hold")) as connection:
            gate.wait_for_arrivals()
            address = head.get_session_dir_path()
            drain = start_python("-m", "raylite", "drain", first.node_id, "--address", address)
            wait_until(lambda: replica_states() == {"RUNNING": 1, "STOPPING": 1})
            assert http_there("/-/healthz").status == 503
            gate.open()
            assert connection.getresponse().read() == b"ok"
        drain.finish()
    assert {*over_http, *calls} == {"ok"}
    assert node_of_replica() == second.node_id and all_proxies_listen(2)


def test_a_lost_node_fails_only_its_requests(add_node, cluster, gate):
    head, http = add_node(**HEAD)
    lost, _ = add_node()
    raylite.init(head.get_session_dir_path())
    handle = serve.run(Worker.options(max_ongoing_requests=2).bind("ok", gate))
    with contextlib.closing(http.begin("/hold")) as connection:
        begun = handle.hold.remote()
        gate.wait_for_arrivals(2)
        waiting = [handle.remote() for _ in range(3)]
        wait_until(lambda: handle._router._replicas[0].is_reserving)
        cluster.remove_node(lost, allow_graceful=False)
        assert connection.getresponse().status == 500
    with pytest.raises(raylite.exceptions.RayActorError):
        begun.result()
    add_node()
    assert [each.result() for each in waiting] == [http().text] * 3 == ["ok"] * 3
    assert gate.arrivals.count == 2


def test_traffic_goes_on_while_the_head_restarts(add_node, cluster):
    head, http_at_head = add_node(**HEAD)
    (first, http), (_, other_http) = add_node(), add_node(num_cpus=0)
    raylite.init(first.get_session_dir_path())
    handle = serve.run(Worker.bind("old"))
    wait_until(lambda: all_proxies_listen(3))
    pid = handle.pid.remote().result()
    assert other_http().text == "old"
    with contextlib.ExitStack() as stack:
        counts = [
            stack.enter_context(each)
            for each in (
                http.traffic(),
                other_http.traffic(),
                repeating(lambda: handle.remote().result()),
            )
        ]
        cluster.remove_node(head, allow_graceful=False)
        for count in counts:
            wait_until(lambda count=count, before=count["old"]: count["old"] > before + 50)
        add_node(http_at_head.machine, **HEAD)
        wait_until(lambda: all_proxies_listen(3))
        assert http_at_head().text == "old" and handle.pid.remote().result() == pid
        serve.run(Worker.bind("new"))
        wait_until(lambda: all("new" in count for count in counts))
    assert {key for count in counts for key in count} == {"old", "new"}


def test_a_lone_head_that_starts_again_serves_again(add_node, cluster):
    head, http = add_node(**{**HEAD, "num_cpus": 1})
    raylite.init(head.get_session_dir_path())
    serve.run(Worker.bind("kept"))
    raylite.shutdown()
    cluster.remove_node(head, allow_graceful=False)
    head, _ = add_node(http.machine, **{**HEAD, "num_cpus": 1})
    raylite.init(head.get_session_dir_path())
    wait_until(lambda: serve.status().url)
    assert http().text == serve.get_app_handle("default").remote().result() == "kept"


def test_a_stored_journal_of_version_1_serves_again(add_node, tmp_path):
    (state := tmp_path / "state").mkdir(0o700)
    (state / "journal.aof").touch(0o600)
    (state / "journal.aof").write_bytes((FIXTURES / "serve-journal-1.aof").read_bytes())
    head, http = add_node(**HEAD, state_dir=str(state))
    raylite.init(head.get_session_dir_path())
    wait_until(lambda: serve.status().url)
    assert http().text == "Hello, Ada"


def test_the_dashboard_and_prometheus_show_each_deployment(cluster, tmp_path):
    @light
    def failing(request):
        return 1 / int(request.query_params["n"])

    with contextlib.redirect_stderr(io.StringIO()) as said:
        cluster.add_node(dashboard_port=0)
    dashboard, http = Dashboard.named_in(said.getvalue()), Client()
    raylite.init(cluster.address, log_to_driver=False)
    serve.start(http_options={"port": http.port})
    name = "<b>shop</b>"
    serve.run(failing.bind(), name=name)
    assert [http(f"/?n={n}").status for n in (1, 1, 0)] == [200, 200, 500]
    with pytest.raises(RuntimeError):
        serve.run(Labelled.bind("broken"), name="other", route_prefix=None)

    tags = f"application={name},deployment=failing"
    expected = {
        f"ray_serve_deployment_request_counter_total{{{tags}}}": 3,
        f"ray_serve_deployment_error_counter_total{{{tags}}}": 1,
        f"ray_serve_deployment_processing_latency_ms_count{{{tags}}}": 3,
        f"ray_serve_num_http_error_requests_total{{{tags},error_code=500}}": 1,
    }
    wait_until(lambda: dashboard.scrape().items() >= expected.items())
    with contextlib.closing(Browser(tmp_path)) as page:
        page.look(1280, 900)
        page.open(dashboard.link)
        page.wait_for("Nodes")
        page.click("nav a", "Serve")
        page.wait_for(name, "healthy", "1 running", "≤", "failed to deploy", "OSError: no weights")
        cells = "[...document.querySelectorAll('tbody tr')[0].cells].map((c) => c.textContent)"
        assert page.run(cells)[-3:] == ["3", "1", "0"]
        with http.traffic("/?n=1", clients=1):
            wait_until(lambda: page.run(cells)[3] not in ("", "0"))
        assert page.complaints == []
    serve.shutdown()
    assert dashboard.get("serve")["applications"] == {}
