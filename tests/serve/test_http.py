"""Limits, cancellation and errors over HTTP, in a replica's own server and through the proxy."""

import asyncio
import gc
import os
import select
import socket
import ssl
import struct
import subprocess
import time
from contextlib import ExitStack, closing
from http.client import HTTPResponse, HTTPSConnection, IncompleteRead

import numpy as np
import psutil
import pytest
from fastapi import BackgroundTasks, FastAPI, Request, WebSocket
from starlette.responses import StreamingResponse
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from raylite import serve
from raylite._base.limits import raise_descriptor_limit
from support import GLANCE_S, PATIENCE_S, wait_until
from support.deployments import Labelled, light, pids


@light
async def measure(request):
    return len(await request.body())


def answer_to(http, data):
    with http.socket() as sock, closing(HTTPResponse(sock)) as response:
        sock.sendall(data)
        response.begin()
        return response.status


def test_one_application_is_served_by_its_replica_on_loopback(http):
    handle = serve.run(Labelled.bind(""))
    replica = psutil.Process(handle.pid.remote().result())
    with closing(http.connect()) as connection:
        assert http(connection=connection).status == 200
        sockets = replica.net_connections()
        assert connection.sock.getsockname() in [each.raddr for each in sockets]
        assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]


def test_bodies_and_heads_have_limits(start_serve, run):
    http = start_serve(max_body_bytes=1 << 20)
    run(measure.bind())
    with closing(http.connect()) as connection:
        assert http("/", bytes(1 << 20), connection).json() == 1 << 20
        assert (answer := http("/", bytes(3 << 20), connection)).status == 413
        assert "max_body_bytes" in answer.text
        assert http("/", iter([bytes(1 << 18)] * 3), connection).json() == 3 << 18
        assert http("/", iter([bytes(1 << 18)] * 5), connection).status == 413
        assert http("/", b"ab", connection, cookie="c" * 60_000).json() == 2
    assert http(cookie="c" * 70_000).status == 431
    assert answer_to(http, b"GET / HTTP/1.1\r\nhost: a\r\nendless: " + b"c" * 66_000) == 431
    assert answer_to(http, b"nonsense\r\n\r\n") == 400


def test_overload_gets_503_by_default(http, run, gate):
    raise_descriptor_limit()
    run(Labelled.options(max_ongoing_requests=1).bind("done", gate))
    with ExitStack() as stack:
        poll, sockets = select.poll(), {}
        for _ in range(1011):
            sock = stack.enter_context(http.socket())
            sock.sendall(b"GET /hold HTTP/1.1\r\nhost: a\r\n\r\n")
            poll.register(sock, select.POLLIN)
            sockets[sock.fileno()] = sock
        wait_until(lambda: len(poll.poll(0)) == 10)
        assert {sockets[fd].recv(12) for fd, _ in poll.poll(0)} == {b"HTTP/1.1 503"}
    gate.open()
    wait_until(lambda: http().text == "done")


def test_a_client_that_leaves_cancels_its_request(http, run, gate, attempts):
    @light
    async def child():
        try:
            await gate.hold_async()
        finally:
            attempts.add()

    @light
    class Parent:
        def __init__(self, child):
            self.child = child

        async def __call__(self, request):
            if request.url.path == "/quick":
                return "quick"
            self.unawaited = self.child.remote()
            await asyncio.Event().wait()

    run(Parent.options(max_ongoing_requests=1).bind(child.bind()))
    with closing(http.begin()):
        gate.wait_for_arrivals()
        http.begin().close()  # This one leaves while it waits.
        assert http("/-/healthz").status == 200
    assert http("/quick").text == "quick"
    wait_until(lambda: attempts.count == gate.arrivals.count)


def test_waiting_and_running_can_time_out(start_serve, run, gate):
    http = start_serve(request_timeout_s=1.5, queue_timeout_s=0.1)
    run(Labelled.options(max_ongoing_requests=1).bind("done", gate))
    with closing(http.begin("/hold")) as connection:
        gate.wait_for_arrivals()
        answer = http()
        assert connection.getresponse().status == 408
    # On a very slow machine, the first request is gone by then.
    assert answer.text == "done" or (answer.status == 503 and "queue_timeout_s" in answer.text)
    wait_until(lambda: http().text == "done")


def test_errors_are_logged_and_not_sent(http, run, printed):
    @light
    async def failing(request):
        async def pieces():
            yield "begun"
            raise ValueError("late secret")

        return StreamingResponse(pieces()) if request.url.path == "/late" else object()

    run(failing.bind())
    assert http("/", **{"x-request-id": "mine"})[:2] == (500, "Internal Server Error")
    with pytest.raises((IncompleteRead, ConnectionError)):
        http("/late")
    wait_until(lambda: "cannot be sent as JSON" in printed.err and "late secret" in printed.err)
    assert "'mine' (GET '/')" in printed.err


def test_fastapi_keeps_its_background_tasks_websockets_and_overload(http, run, gate, attempts):
    app = FastAPI(debug=True)

    @app.middleware("http")
    async def wrap(request, call_next):
        return await call_next(request)

    @light
    class Child:
        async def __call__(self, request=None):
            return await (request.json() if request else gate.hold_async())

    @light
    @serve.ingress(app)
    class Api:
        def __init__(self, child):
            self.child = child

        @app.post("/passed")
        async def passed(self, request: Request):
            return await asyncio.gather(self.child.remote(request), self.child.remote(request))

        @app.get("/later")
        async def later(self, tasks: BackgroundTasks):
            async def finish():
                await gate.hold_async()
                attempts.add()

            tasks.add_task(finish)

        @app.get("/flood")
        async def flood(self):
            self.held = [self.child.remote() for _ in range(3)]
            await self.held[-1]

        @app.websocket("/socket")
        async def socket(self, socket: WebSocket):
            await socket.accept()
            async for text in socket.iter_text():
                await socket.send_text(str(1 / int(text)))
            attempts.add()

    run(Api.bind(Child.options(max_ongoing_requests=1, max_queued_requests=1).bind()))
    assert http("/passed", {"a": 1}).json() == [{"a": 1}] * 2
    assert http("/passed", b"not JSON")[:2] == (500, "Internal Server Error")
    assert http("/flood").status == 503
    assert http("/later").json() is None
    with connect(f"ws://127.0.0.1:{http.port}/socket", proxy=None) as websocket:
        websocket.send("4")
        assert websocket.recv(PATIENCE_S) == "0.25"
    wait_until(lambda: attempts.count == 1)
    with connect(f"ws://127.0.0.1:{http.port}/socket", proxy=None) as websocket:
        websocket.send("0")
        with pytest.raises(ConnectionClosed, match="1011"):
            websocket.recv(PATIENCE_S)
    gate.open()
    wait_until(lambda: attempts.count == 2)


def test_a_slow_reader_holds_a_stream_back(http, run, attempts):
    @light
    def large():
        for _ in range(2000):
            attempts.add()
            yield bytes(1 << 18)

    run(large.bind())
    with closing(http.begin()) as connection, connection.getresponse() as response:
        assert len(response.read(1 << 18)) == 1 << 18
        time.sleep(GLANCE_S)
        assert attempts.count < 300


def test_a_request_goes_to_the_replica_that_has_its_model(http, run):
    @light
    class Models:
        @serve.multiplexed
        async def get(self, model_id):
            return f"{model_id} {os.getpid()}"

        async def __call__(self):
            return await self.get(serve.get_multiplexed_model_id())

    handle = run(Models.options(num_replicas=2).bind())
    homes = {each: handle.options(multiplexed_model_id=each).remote().result() for each in "ab"}
    assert len({each.split()[1] for each in homes.values()}) == 2
    serve.run(light(lambda: None).bind(), name="third", route_prefix=None)  # Spreads the table.
    for each in "ab" * 10:
        assert http(serve_multiplexed_model_id=each).text == homes[each]


def test_https_and_a_root_path(start_serve, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
    http = start_serve(ssl_keyfile=key, ssl_certfile=certificate, root_path="/outer")
    context = ssl.create_default_context(cafile=certificate)
    for _ in range(2):
        serve.run(light(lambda request: request.scope["root_path"]).bind(), route_prefix="/inner")
        with closing(HTTPSConnection("127.0.0.1", http.port, context=context)) as connection:
            assert http("/inner/x", connection=connection).text == "/outer/inner"


def test_a_port_that_is_taken_and_other_options_are_named(start_serve, tmp_path):
    is_taken = pytest.raises(RuntimeError, match=r"cannot listen on 127\.0\.0\.1:\d+: Address")
    with socket.create_server(("127.0.0.1", 0)) as taken, is_taken:
        start_serve(port=taken.getsockname()[1])
    with pytest.raises(RuntimeError, match="No such file"):
        start_serve(ssl_keyfile=tmp_path / "absent", ssl_certfile=tmp_path / "absent")
    start_serve()
    with pytest.raises(serve.exceptions.RayServeException, match=r"'host': '127\.0\.0\.1'"):
        start_serve(host="localhost")
    with pytest.raises(ValueError, match="gRPC"):
        serve.start(grpc_options={"port": 9000})


def test_a_timed_out_thread_is_answered_at_once_and_keeps_its_slot(start_serve, gate):
    http = start_serve(request_timeout_s=1)
    handle = serve.run(light(lambda: gate.hold("done")).options(max_ongoing_requests=1).bind())
    assert http().status == 408
    gate.wait_for_arrivals()
    with pytest.raises(TimeoutError):
        (response := handle.remote()).result(timeout_s=GLANCE_S)
    assert gate.arrivals.count == 1
    gate.open()
    assert response.result() == "done"


def test_connections_that_stall_are_closed(http):
    @light
    class Impatient:
        def __init__(self):
            from raylite.serve import _exchange, _server

            _server.HEAD_S = _server.STALL_S = _exchange.STALL_S = 1

        async def __call__(self, request):
            return await request.body() or bytes(64 << 20)

    replica = serve.run(Impatient.bind()) and psutil.Process(*pids("SERVE_REPLICA"))
    with http.socket() as silent, http.socket() as partial, http.socket() as deaf:
        partial.sendall(b"GET / HTTP/1.1\r\n")
        deaf.sendall(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n")
        assert answer_to(http, b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\na") == 408
        assert silent.recv(1) == partial.recv(1) == b""
        wait_until(lambda: "ESTABLISHED" not in [each.status for each in replica.net_connections()])


def test_connections_that_are_reset_leave_nothing_behind(http, printed):
    @light
    class Counting:
        async def __call__(self):
            return "ok"

        async def count(self):
            gc.collect()
            return sum(type(each).__name__ == "RequestResponseCycle" for each in gc.get_objects())

    handle = serve.run(Counting.bind())
    for number in range(50):
        with http.socket() as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.sendall(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n")
            assert number % 2 or sock.recv(1)
    wait_until(lambda: handle.count.remote().result() < 5)
    assert "ASGI" not in printed.err


def test_a_head_request_ends_an_endless_stream(http, run):
    @light
    async def ticks():
        while True:
            yield "tick"
            await asyncio.sleep(0.01)

    run(ticks.options(max_ongoing_requests=1).bind())
    with closing(http.connect()) as connection:
        for _ in range(3):
            connection.request("HEAD", "/")
            response = connection.getresponse()
            assert (response.status, response.read()) == (200, b"")


def test_a_mounted_debug_application_sends_no_traceback(http):
    outer, inner = FastAPI(), FastAPI(debug=True)
    inner.get("/x")(lambda: {}["a secret"])
    outer.mount("/v1", inner)
    serve.run(light(serve.ingress(outer)(type("Mounted", (), {}))).bind())
    assert http("/v1/x")[:2] == (500, "Internal Server Error")


def test_a_keys_password_is_refused_without_being_shown():
    with pytest.raises(ValueError, match="journal would keep it") as caught:
        serve.start(http_options={"ssl_keyfile_password": "hunter2"})
    assert "hunter2" not in str(caught.value)


def test_numpys_numbers_can_be_keys_in_json(http):
    serve.run(light(lambda: [{np.int64(1): np.float32(2)}]).bind())
    assert http().json() == [{"1": 2}]
