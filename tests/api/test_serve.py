"""What Serve shares with Ray Serve. Ray starts slowly, so tests share their applications."""

import asyncio
import importlib
import json
import os
import select
import threading
from contextlib import ExitStack, asynccontextmanager, closing

import numpy as np
import pytest
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, WebSocket
from pydantic import BaseModel
from starlette.responses import PlainTextResponse, StreamingResponse
from websockets.sync.client import connect

from api.engine import ENGINE, ray
from support import GLANCE_S, PATIENCE_S, Tally, wait_until
from support.serving import Client

serve = importlib.import_module(f"{ENGINE}.serve")
errors = importlib.import_module(f"{ENGINE}.serve.exceptions")
handles = importlib.import_module(f"{ENGINE}.serve.handle")
light = serve.deployment(ray_actor_options={"num_cpus": 0})


@pytest.fixture(scope="module")
def http(cluster):
    client = Client()
    serve.start(http_options={"port": client.port})
    yield client
    serve.shutdown()


@pytest.fixture
def run(http):
    """Deploys an application that lasts for one test."""
    yield lambda app, route_prefix="/one": serve.run(app, name="one", route_prefix=route_prefix)
    serve.delete("one")


def replica_counts(app, deployment):
    return serve.status().applications[app].deployments[deployment].replica_states


@light
class Adder:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, value, times=1):
        return value + times * self.amount

    async def hold(self, gate, cancellations):
        try:
            await gate.hold_async()
        except asyncio.CancelledError:
            cancellations.add()
            raise


@light
def negate(value):
    return -value


@light
class Front:
    def __init__(self, first, others):
        self.first, self.others = first, others

    async def __call__(self, request):
        kind = request.query_params.get("kind")
        if kind == "error":
            raise ValueError("a secret")
        return {
            "text": "héllo",
            "bytes": b"raw",
            "none": None,
            "json": {"array": np.arange(2), "number": np.float32(0.5), "set": {1}},
            "response": PlainTextResponse("made", 201, {"x-own": "1"}),
            "stream": StreamingResponse(iter(["a", "b"])),
        }[kind]

    async def chain(self, value):
        second, negated = self.others["rest"]
        return await negated.remote(second.remote(value=self.first.remote(value), times=2))

    async def hold_in_child(self, gate, cancellations):
        await self.first.hold.remote(gate, cancellations)

    def hold(self, gate):
        return gate.hold(threading.get_ident())

    def fail(self):
        raise KeyError("missing")

    def count(self, end):
        yield from range(end)
        raise OverflowError

    async def count_async(self, end):
        for number in range(end):
            yield number

    async def context(self):
        context = serve.get_replica_context()
        sibling = await serve.get_deployment_handle("negate").remote(1)
        return context.app_name, context.deployment, context.servable_object is self, sibling


@pytest.fixture(scope="module")
def front(http):
    app = Front.bind(Adder.bind(1), {"rest": [Adder.bind(10), negate.bind()]})
    return serve.run(app, name="graph", route_prefix="/graph")


def test_responses_are_passed_from_one_deployment_to_the_next(front):
    assert isinstance(front, handles.DeploymentHandle)
    assert isinstance(response := front.chain.remote(5), handles.DeploymentResponse)
    assert response.result() == -26
    assert front.options(method_name="chain").remote(ray.put(0)).result() == -21
    assert ray.get(front.chain.remote(1)._to_object_ref_sync()) == -22


def test_a_handle_works_in_a_coroutine_and_in_a_task(front):
    async def gather():
        return await asyncio.gather(*(front.chain.remote(each) for each in range(20)))

    assert asyncio.run(gather()) == [-21 - each for each in range(20)]
    assert ray.get(ray.remote(lambda handle: handle.chain.remote(0).result()).remote(front)) == -21


def test_status_names_every_deployment(front):
    app = serve.status().applications["graph"]
    assert app.status == "RUNNING"
    assert sorted(app.deployments) == ["Adder", "Adder_1", "Front", "negate"]
    assert {each.status.value for each in app.deployments.values()} == {"HEALTHY"}
    assert replica_counts("graph", "Front") == {"RUNNING": 1}
    assert list(serve.status().proxies.values()) == ["HEALTHY"]


def test_handles_are_found_by_name(front):
    assert serve.get_app_handle("graph").context.remote().result() == ("graph", "Front", True, -1)
    assert serve.get_deployment_handle("Adder_1", "graph").remote(0).result() == 10
    with pytest.raises(errors.RayServeException):
        serve.get_app_handle("absent")
    with pytest.raises(KeyError):
        serve.get_deployment_handle("absent", "graph")
    with pytest.raises(errors.RayServeException):
        serve.get_replica_context()


def test_an_error_keeps_its_class_and_reaches_the_calls_that_wait_for_it(front):
    with pytest.raises(KeyError, match="missing") as caught:
        front.fail.remote().result()
    assert isinstance(caught.value, ray.exceptions.RayTaskError)
    with pytest.raises(KeyError, match="missing"):
        front.chain.remote(front.fail.remote()).result()
    with pytest.raises(Exception, match="absent"):
        front.absent.remote().result()


def test_generators_stream(front):
    stream = front.options(stream=True).count.remote(3)
    assert [next(stream) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(OverflowError):
        next(stream)

    async def read():
        return [each async for each in front.options(stream=True).count_async.remote(40)]

    assert asyncio.run(read()) == list(range(40))
    with pytest.raises(TypeError, match="stream=True"):
        front.count_async.remote(1).result()
    with pytest.raises(TypeError, match="generator"):
        next(front.options(stream=True).chain.remote(1))


def test_cancelling_reaches_the_requests_that_a_request_has_made(front, gate, attempts):
    response = front.hold_in_child.remote(gate, attempts)
    gate.wait_for_arrivals()
    with pytest.raises(TimeoutError):
        response.result(timeout_s=0.01)
    response.cancel()
    with pytest.raises(errors.RequestCancelledError):
        response.result()
    wait_until(lambda: attempts.count == 1)


def test_a_synchronous_handler_does_not_block_the_others(front, gate):
    held = front.hold.remote(gate)
    gate.wait_for_arrivals()
    assert front.chain.remote(0).result(timeout_s=PATIENCE_S) == -21
    gate.open()
    assert held.result()


@pytest.mark.parametrize(
    ("kind", "status", "text", "content_type"),
    [
        ("text", 200, "héllo", "text/plain; charset=utf-8"),
        ("bytes", 200, "raw", "text/plain"),
        ("none", 200, "", "text/plain"),
        ("json", 200, '{"array":[0,1],"number":0.5,"set":[1]}', "application/json"),
        ("response", 201, "made", "text/plain; charset=utf-8"),
        ("stream", 200, "ab", None),
    ],
)
def test_a_result_becomes_a_response(http, front, kind, status, text, content_type):
    answer = http(f"/graph?kind={kind}")
    assert (*answer[:2], answer.headers.get("content-type")) == (status, text, content_type)


def test_an_error_is_a_500_with_the_requests_id_and_no_details(http, front):
    answer = http("/graph?kind=error", **{"x-request-id": "mine"})
    assert (*answer[:2], answer.headers["x-request-id"]) == (500, "Internal Server Error", "mine")


def test_the_longest_whole_prefix_gets_a_request(http, front, run):
    run(light(lambda: "inner").options(name="inner").bind(), "/graph/inner")
    assert http("/graph/inner/more").text == http("/graph/inner").text == "inner"
    assert http("/graph/innermost?kind=bytes").text == "raw"
    assert http("/graphs").status == 404
    assert http("/-/routes").json().items() >= {"/graph": "graph", "/graph/inner": "one"}.items()
    assert http("/-/healthz")[:2] == (200, "success")
    with pytest.raises(errors.RayServeException, match="graph"):
        serve.run(negate.bind(), name="rival", route_prefix="/graph")
    serve.delete("one")
    assert "one" not in serve.status().applications
    wait_until(lambda: http("/graph/inner?kind=bytes").text == "raw")


def test_fastapi_with_methods_a_lifespan_and_websockets(http, run, tmp_path):
    ends = Tally(tmp_path / "ends")

    class Item(BaseModel):
        size: int

    @asynccontextmanager
    async def lifespan(_):
        yield {"greeting": "hello"}
        ends.add()

    app, router = FastAPI(lifespan=lifespan), APIRouter()

    @app.get("/plain")
    def plain(request: Request):
        return [request.state.greeting, request.scope["root_path"]]

    class Shop:
        def __init__(self, factor):
            self.factor = factor

        @app.post("/items/{count}", status_code=201)
        def order(self, count: int, item: Item, extra: int = Depends(lambda: 1)) -> Item:
            if not count:
                raise HTTPException(418)
            return Item(size=count * item.size * self.factor + extra)

        @router.get("/factor")
        async def get_factor(self):
            return self.factor

        @app.websocket("/echo")
        async def echo(self, socket: WebSocket):
            await socket.accept()
            await socket.send_text(await socket.receive_text() * self.factor)
            await socket.send_bytes(await socket.receive_bytes())
            await socket.close(4001)

        def __del__(self):
            ends.add()

    app.include_router(router, prefix="/nested")
    handle = run(light(serve.ingress(app)(Shop)).bind(2))
    assert http("/one/plain").json() == ["hello", "/one"]
    assert http("/one/items/3", {"size": 5})[:2] == (201, '{"size":31}')
    assert [http(f"/one/items/{n}", {"size": 5}).status for n in ("0", "x")] == [418, 422]
    assert http("/one/nested/factor").json() == handle.get_factor.remote().result() == 2
    operation = http("/one/openapi.json").json()["paths"]["/items/{count}"]["post"]
    assert [each["name"] for each in operation["parameters"]] == ["count"]
    with connect(f"ws://127.0.0.1:{http.port}/one/echo", proxy=None) as socket:
        socket.send("ab"), socket.send(b"\0")
        assert [socket.recv(PATIENCE_S), socket.recv(PATIENCE_S)] == ["abab", b"\0"]
    serve.delete("one")
    assert ends.count == 2


def test_a_function_can_build_any_asgi_application(http, run):
    def build():
        async def app(scope, receive, send):
            while scope["type"] == "lifespan":
                await send({"type": (event := await receive())["type"] + ".complete"})
                if event["type"] == "lifespan.shutdown":
                    return
            await PlainTextResponse(str(os.getpid()))(scope, receive, send)

        return app

    run(light(serve.ingress(build)(type("Empty", (), {}))).bind())
    assert int(http("/one").text) != os.getpid()


def test_a_response_streams_and_a_client_that_leaves_cancels_it(http, run, gate, attempts):
    @light
    async def endless():
        async def pieces():
            try:
                yield "first"
                await gate.hold_async()
            finally:
                attempts.add()

        return StreamingResponse(pieces())

    run(endless.bind())
    with closing(http.begin("/one")) as connection, connection.getresponse() as response:
        assert response.read(5) == b"first"
    wait_until(lambda: attempts.count == 1)


def test_batches_fill_overlap_and_stream(run, gate):
    @light
    class Model:
        @serve.batch(max_batch_size=3, batch_wait_timeout_s=PATIENCE_S, max_concurrent_batches=2)
        async def __call__(self, values, scale):
            await gate.hold_async()
            return [(v * s, len(values)) for v, s in zip(values, scale, strict=True)]

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=PATIENCE_S)
        async def count_all(self, ends):
            for number in range(max(ends)):
                yield [number if number < end else StopIteration for end in ends]

        async def count(self, end):
            async for number in self.count_all(end):
                yield number

        @serve.batch(batch_wait_timeout_s=0)
        async def short(self, values):
            return []

        @serve.batch(max_batch_size=5, batch_wait_timeout_s=GLANCE_S, batch_size_fn=sum)
        async def weigh(self, values):
            return [sum(values)] * len(values)

        async def weigh_all(self, values):
            return await asyncio.gather(*map(self.weigh, values))

    handle = run(Model.options(max_ongoing_requests=10).bind())
    responses = [handle.remote(each, scale=2) for each in range(6)]
    gate.wait_for_arrivals(2)
    gate.open()
    assert [each.result() for each in responses] == [(2 * each, 3) for each in range(6)]
    streams = [handle.options(stream=True).count.remote(end) for end in (1, 3)]
    assert [list(each) for each in streams] == [[0], [0, 1, 2]]
    with pytest.raises(errors.RayServeException):
        handle.short.remote(1).result()
    assert handle.weigh_all.remote([2, 2, 3]).result() == [4, 4, 3]


def test_multiplexed_models_are_cached_and_the_oldest_is_dropped(http, run):
    @light
    class Models:
        def __init__(self):
            self.loads = []

        @serve.multiplexed(max_num_models_per_replica=2)
        async def get(self, model_id):
            self.loads.append(model_id)
            return model_id.upper()

        async def __call__(self, *_):
            return [await self.get(serve.get_multiplexed_model_id()), "".join(self.loads)]

    handle = run(Models.bind())
    answers = [handle.options(multiplexed_model_id=each).remote().result() for each in "abacab"]
    assert answers[2] == ["A", "ab"] and answers[-1] == ["B", "abcb"]
    assert http("/one", serve_multiplexed_model_id="a").json() == ["A", "abcb"]


def test_requests_beyond_the_limits_are_dropped(http, run, gate):
    @light
    async def slow(*_):
        return await gate.hold_async("done")

    handle = run(slow.options(max_ongoing_requests=2, max_queued_requests=1).bind())
    running = []
    for count in (1, 2):
        running.append(handle.remote())
        gate.wait_for_arrivals(count)
    queued = handle.remote()
    with pytest.raises(TimeoutError):
        queued.result(timeout_s=GLANCE_S)
    with pytest.raises(errors.BackPressureError):
        handle.remote().result()
    with ExitStack() as stack:
        connections = []

        def one_is_dropped():
            connections.append(stack.enter_context(closing(http.begin("/one"))))
            return select.select([each.sock for each in connections], [], [], GLANCE_S)[0]

        wait_until(one_is_dropped)
        assert gate.arrivals.count == 2
        gate.open()
        assert {each.getresponse().status for each in connections} == {200, 503}
    assert [each.result() for each in (*running, queued)] == ["done"] * 3


def test_user_config_async_init_and_a_new_version(http, run):
    @light
    class Configured:
        async def __init__(self, prefix):
            self.prefix = prefix

        def reconfigure(self, config):
            self.config = config

        def __call__(self):
            return [self.prefix, self.config, os.getpid()]

    handle = run(Configured.options(user_config={"a": 1}, num_replicas=2).bind("old"))
    assert handle.remote().result()[:2] == ["old", {"a": 1}]
    pids = set()
    wait_until(lambda: pids.add(handle.remote().result()[2]) or len(pids) == 2)
    run(Configured.options(user_config=[2]).bind("new"))
    wait_until(lambda: handle.remote().result()[:2] == http("/one").json()[:2] == ["new", [2]])


def test_a_replica_that_fails_its_health_check_is_replaced(run):
    @light
    class Fragile:
        is_broken = False

        def check_health(self):
            assert not self.is_broken

        def __call__(self, breaks):
            self.is_broken |= breaks
            return os.getpid()

    handle = run(Fragile.options(health_check_period_s=0.05).bind())
    pid = handle.remote(True).result()
    wait_until(lambda: handle.remote(False).result() != pid)


def test_a_constructors_error_is_raised_and_shown(run):
    @light
    class Broken:
        def __init__(self):
            raise OSError("no weights")

    with pytest.raises(RuntimeError, match="Broken"):
        run(Broken.options(max_constructor_retry_count=1).bind())
    app = serve.status().applications["one"]
    assert app.status == app.deployments["Broken"].status == "DEPLOY_FAILED"
    assert "no weights" in app.deployments["Broken"].message


def test_autoscaling_goes_up_and_down_to_zero(run, gate):
    config = {
        "min_replicas": 0,
        "max_replicas": 2,
        "target_ongoing_requests": 1,
        "metrics_interval_s": 0.1,
        "look_back_period_s": 0.3,
        "upscale_delay_s": 0,
        "downscale_delay_s": 0.2,
    }

    @light
    async def elastic():
        return await gate.hold_async(os.getpid())

    handle = run(elastic.options(autoscaling_config=config, max_ongoing_requests=1).bind())
    assert replica_counts("one", "elastic") == {}
    responses = [handle.remote() for _ in range(3)]
    gate.wait_for_arrivals(2)
    gate.open()
    assert len({each.result() for each in responses}) == 2
    wait_until(lambda: replica_counts("one", "elastic") == {})
    assert handle.remote().result()


def test_replicas_get_their_resources_and_runtime_env(run):
    def describe():
        return ray.get_runtime_context().get_assigned_resources(), os.environ["COLOUR"]

    options = {"resources": {"widget": 1}, "runtime_env": {"env_vars": {"COLOUR": "red"}}}
    handle = run(serve.deployment(describe, ray_actor_options=options).bind(), None)
    assert handle.remote().result() == ({"CPU": 1, "widget": 1}, "red")


@pytest.mark.parametrize(
    "options",
    [
        {"num_replicas": 0},
        {"max_ongoing_requests": 0},
        {"max_queued_requests": 0},
        {"num_replicas": 2, "autoscaling_config": {"max_replicas": 3}},
        {"autoscaling_config": {"min_replicas": 3, "max_replicas": 2}},
        {"ray_actor_options": {"max_restarts": 1}},
    ],
    ids=json.dumps,
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError):
        serve.deployment(**options)(lambda: None)


def test_a_deployment_shows_its_options_and_cannot_be_called():
    changed = Adder.options(name="other", num_replicas=3, user_config={"a": 1})
    assert (changed.name, changed.num_replicas, changed.user_config) == ("other", 3, {"a": 1})
    assert (Adder.name, Adder.max_ongoing_requests, Adder.max_queued_requests) == ("Adder", 5, -1)
    assert isinstance(Adder, serve.Deployment) and isinstance(Adder.bind(1), serve.Application)
    with pytest.raises(RuntimeError):
        Adder()
    with pytest.raises(TypeError):
        serve.batch(lambda values: values)
