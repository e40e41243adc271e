"""Serve as programs and the `raylite serve` command use it, each with a session of its own."""

import json
import os
import signal
import textwrap

import pytest
import yaml

from raylite.serve import _config_file
from support import wait_until
from support.serving import Client

APP = """
    import os, threading
    from fastapi import FastAPI
    from ray import serve

    api = FastAPI()
    api.state.lock = threading.Lock()  # So it cannot be pickled.
    light = serve.deployment(ray_actor_options={"num_cpus": 0})

    @light
    @serve.ingress(api)
    class Greeter:
        def __init__(self, name):
            self.name, self.config = name, None

        def reconfigure(self, config):
            self.config = config["word"]

        @api.get("/")
        def greet(self):
            return [WORD, self.name, self.config, os.getpid()]

    def build(args):
        return Greeter.bind(args["name"])

    app = Greeter.bind("world")
"""


def write_app(folder, word):
    (folder / "new").write_text(f"WORD = {word}\n{textwrap.dedent(APP)}")
    (folder / "new").rename(folder / "greeter.py")


def test_it_runs_with_no_compiled_extra(run_script, tmp_path):
    hidden = tmp_path / "hidden"
    hidden.mkdir()
    (hidden / "sitecustomize.py").write_text(
        "import sys\n"
        "for name in 'uvloop httptools websockets fastapi pydantic'.split():\n"
        "    sys.modules[name] = None\n"
    )
    script = """
        import asyncio, sys
        from raylite import serve
        from support.serving import Client

        @serve.deployment
        async def describe(request):
            return [type(asyncio.get_running_loop()).__module__, len(await request.body())]

        serve.start(http_options={"port": (http := Client()).port})
        serve.run(describe.bind())
        with http.traffic() as counts:
            serve.run(describe.bind())
            assert http("/", bytes(1 << 20)).json() == ["asyncio.unix_events", 1 << 20]
        assert all(isinstance(each, str) for each in counts), counts
        assert http(cookie="c" * 70_000).status == 431

        async def app(scope, receive, send):
            assert scope["type"] == "websocket"
            await receive()
            await send({"type": "websocket.accept"})
            await send({"type": "websocket.send", "text": (await receive())["text"].upper()})
            await send({"type": "websocket.close"})

        serve.run(serve.deployment(serve.ingress(app)()).bind())
        del sys.modules["websockets"]
        from websockets.sync.client import connect

        with connect(f"ws://127.0.0.1:{http.port}/", proxy=None) as socket:
            socket.send("quiet")
            assert socket.recv() == "QUIET"
    """
    path = os.pathsep.join([str(hidden), os.environ["PYTHONPATH"]])
    assert run_script(script, env={**os.environ, "PYTHONPATH": path}).stderr == ""


def test_a_script_with_fastapi_ends_quietly_and_shows_prints_and_unread_errors(run_script):
    script = run_script("""
        import logging
        from fastapi import APIRouter, FastAPI
        from pydantic import BaseModel
        from raylite import serve
        from support import wait_until
        from support.serving import Client

        app, router = FastAPI(), APIRouter(prefix="/v1")

        class Item(BaseModel):
            size: int

        class Base:
            @router.post("/double")
            def double(self, item: "Item"):
                print("doubling")
                logging.getLogger("ray.serve").info("logged")
                return 2 * ray.get(ray.remote(lambda: item.size).remote())

        app.include_router(router)
        Api = serve.deployment(serve.ingress(app)(type("Api", (Base,), {})))
        serve.start(http_options={"port": (http := Client()).port})
        handle = serve.run(Api.bind())
        handle.double.remote(None)
        assert http("/v1/double", {"size": 4}).json() == 8
        ray.shutdown()
        serve.start(proxy_location="Disabled")
        assert serve.run(Api.bind()).double.remote(Item(size=1)).result() == 2
    """)
    assert "(ServeReplica:default:Api pid=" in script.stdout and "doubling" in script.stdout
    assert "logged" in script.stderr and "nothing read its response" in script.stderr
    assert "return 2 * ray.get(" in script.stderr and "raylite/serve" not in script.stderr


def test_run_reloads_and_keeps_the_last_good_version(machine, tmp_path):
    write_app(tmp_path, "'hello'")
    http = Client()
    flags = "--reload", "--app-dir", tmp_path, "--http-port", http.port
    command = machine().begin("serve", "run", "greeter:build", "name=you", *flags)
    wait_until(lambda: "Watching" in command.stderr or command.process.poll() is not None)
    assert f"running at http://127.0.0.1:{http.port}/" in command.stderr
    assert http().json()[:2] == ["hello", "you"]
    write_app(tmp_path, "1 / 0")
    wait_until(lambda: "ZeroDivisionError" in command.stderr)
    assert http().json()[0] == "hello"
    write_app(tmp_path, "'welcome'")
    wait_until(lambda: http().json()[0] == "welcome")
    command.process.send_signal(signal.SIGTERM)
    command.finish()


def test_deploy_status_and_shutdown_on_a_cluster(machine, tmp_path):
    def deploy(*applications, code=0):
        top = {"http_options": {"port": http.port}, "applications": list(applications)}
        (path := tmp_path / "serve.yaml").write_text(yaml.safe_dump(top))
        return here.run("serve", "deploy", path, code=code)

    def greeter(**options):
        source = {"import_path": "greeter:app", "runtime_env": {"working_dir": str(project)}}
        return {"name": "a", **source, "deployments": [{"name": "Greeter", **options}]}

    here, http = machine(), Client()
    (project := tmp_path / "project").mkdir()
    write_app(project, "'hello'")
    here.start_head()
    deploy(greeter(user_config={"word": 1}), {**greeter(), "name": "b", "route_prefix": "/b"})
    *answer, pid = http().json()
    assert answer == ["hello", "world", 1] and http("/b/").json()[2] is None

    deploy(greeter(user_config={"word": 2}, max_ongoing_requests=9))
    assert http().json()[2:] == [2, pid] and http("/-/routes").json() == {"/": "a"}
    assert "KeyError: 'word'" in deploy(greeter(user_config={}), code=1).stderr
    status = yaml.safe_load(here.run("serve", "status").stdout)["applications"]["a"]
    assert status["status"] == "DEPLOY_FAILED" and http().json()[2:] == [2, pid]

    write_app(project, "'edited'")
    deploy(greeter(user_config={"word": 2}, num_replicas=2))
    assert http().json()[:3] == ["edited", "world", 2]
    status = json.loads(here.run("serve", "status", "--json", "--name", "a").stdout)
    assert status["deployments"]["Greeter"]["replica_states"]["RUNNING"] == 2

    refused = here.begin("serve", "shutdown")
    refused.resume()
    assert "Nothing was deleted" in refused.finish(1).stderr
    here.run("serve", "shutdown", "--yes")
    with pytest.raises(ConnectionRefusedError):
        http()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("import_path: a:b", "a list named `applications`"),
        ("applications: [{name: a}]", "needs an import_path"),
        ("applications: [{import_path: app.py}]", "like `module:app`"),
        ("applications: [{import_path: 'a:b', route_prefx: /}]", "Did you mean 'route_prefix'"),
        ("applications: [{import_path: 'a:b'}, {import_path: 'a:b', name: b}]", "route_prefix '/'"),
        ("applications: [{import_path: 'a:b', deployments: [{name: a, num_replicas: x}]}]", "'x'"),
        ("{applications: [], http_options: {port: '80'}}", "port must be a whole number"),
        ("{applications: [], grpc_options: {grpc_servicer_functions: [a.b]}}", "no gRPC"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, capsys, text, problem):
    from raylite._cli import main

    (path := tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "deploy", str(path)])
    assert problem in (error := capsys.readouterr().err) and str(path) in error


def test_a_file_may_name_the_location_among_its_http_options(tmp_path):
    (path := tmp_path / "serve.yaml").write_text(
        "{http_options: {location: HeadOnly}, applications: []}"
    )
    assert _config_file.read(str(path)).http_options.location == "HeadOnly"


def test_a_module_that_is_imported_late_counts_as_the_applications_source(run_script, tmp_path):
    (tmp_path / "early.py").touch()
    run_script("""
        import pathlib, early
        from raylite.serve._config_file import _digest

        late = pathlib.Path(early.__file__).with_name("late.py")
        late.write_text("version = 1")
        before = _digest([])
        assert _digest([]) == before
        late.write_text("version = 2")
        assert _digest([]) != before
    """)


def test_an_ingress_has_the_globals_of_its_program(run_script, tmp_path):
    (tmp_path / "keyed.py").write_text(
        "import os, fastapi, raylite as ray\n"
        "ray.init('local', num_cpus=2)\n"
        "KEY = os.urandom(8)\n"
        "@ray.serve.deployment\n"
        "@ray.serve.ingress(fastapi.FastAPI())\n"
        "class Keyed:\n"
        "    def key(self): return KEY\n"
    )
    run_script("""
        import keyed

        ray.serve.start(proxy_location="Disabled")
        assert ray.serve.run(keyed.Keyed.bind()).key.remote().result() == keyed.KEY
    """)


def test_a_module_may_call_init_and_run_as_it_is_imported(machine, tmp_path):
    write_app(tmp_path, "'hello'")
    with (tmp_path / "greeter.py").open("a") as file:
        file.write("import ray; ray.init(); serve.run(app)")
    here, http = machine(), Client()
    here.start_head()
    here.run("serve", "start", "--http-port", str(http.port))
    here.run("serve", "deploy", "greeter:app", "--working-dir", tmp_path)
    assert http().json()[0] == "hello"
    here.run("serve", "shutdown", "--yes")


def test_replicas_that_find_no_cpu_are_named_with_the_remedy(start_script):
    script = start_script("""
        ray.init("local", num_cpus=1)
        ray.serve.start(proxy_location="Disabled")
        ray.serve.run(ray.serve.deployment(name="many", num_replicas=2)(lambda: 1).bind())
    """)
    wait_until(lambda: "ray_actor_options={'num_cpus': 0}" in script.stderr)
    assert "many" in script.stderr
    script.process.send_signal(signal.SIGINT)
    script.finish(-signal.SIGINT)
