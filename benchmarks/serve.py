"""Requests a second and p99 of Serve, beside bare uvicorn, FastAPI, LitServe and Ray Serve.

    make bench-serve [BENCH="--rounds 3 --seconds 5 ROW ..."]

wrk keeps 32 connections busy. Each server is one process or replica, with no access log, and is
started anew for each round. The rounds are interleaved, and the table has their medians.
"""

import argparse
import importlib
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial

import psutil

BODY, ANSWER = '{"input": 4}', {"output": 16}
UNITS_MS = {"us": 0.001, "ms": 1, "s": 1000}


async def plain_app(scope, receive, send):
    value = json.loads((await receive())["body"])["input"]
    body = json.dumps({"output": value**2}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def fastapi_app():
    from fastapi import FastAPI
    from pydantic import BaseModel

    class Query(BaseModel):
        input: int

    app = FastAPI()

    @app.post("/predict")
    async def predict(query: Query):
        return {"output": query.input**2}

    return app


def under_uvicorn(app, port):
    import uvicorn

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error", lifespan="off")


def under_litserve(port):
    import litserve
    from serve_litserve import Square

    server = litserve.LitServer(Square(), accelerator="cpu")
    server.run("127.0.0.1", port, log_level="error", generate_client_file=False)


def under_serve(engine, kind, port):
    serve = importlib.import_module(f"{engine}.serve")
    deployment = serve.deployment(
        max_ongoing_requests=100,
        ray_actor_options={"num_cpus": 0},
        logging_config={"enable_access_log": False},
    )

    async def square(value):
        return value**2

    class Front:
        def __init__(self, model=None):
            self.model = model

        async def __call__(self, request):
            value = (await request.json())["input"]
            return {"output": await self.model.remote(value) if self.model else value**2}

    importlib.import_module(engine).init("local", include_dashboard=False)
    serve.start(http_options={"port": port})
    if kind == "forwarded":
        serve.run(deployment(square).bind(), name="other", route_prefix="/other")
    if kind == "fastapi":
        serve.run(deployment(serve.ingress(fastapi_app)(type("Api", (), {}))).bind())
    else:
        serve.run(deployment(Front).bind(deployment(square).bind() if kind == "graph" else None))
    signal.pause()


def on(engine, kind):
    return partial(under_serve, engine, kind)


ROWS = {
    "uvicorn": ("Bare uvicorn", partial(under_uvicorn, plain_app)),
    "plain": ("A deployment", on("raylite", "plain")),
    "forwarded": ("The same, beside a second application", on("raylite", "forwarded")),
    "graph": ("A deployment that calls another", on("raylite", "graph")),
    "uvicorn-fastapi": ("FastAPI under uvicorn", lambda port: under_uvicorn(fastapi_app(), port)),
    "fastapi": ("FastAPI as an ingress", on("raylite", "fastapi")),
    "litserve": ("LitServe", under_litserve),
    "ray": ("A deployment on Ray Serve", on("ray", "plain")),
}


@contextmanager
def serving(row):
    """Yield the URL of a new server, once it has given the right answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/predict"
    request = urllib.request.Request(url, BODY.encode(), {"content-type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, __file__, row, f"--port={port}"]
        env = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0"}
        server = psutil.Popen(command, stdout=log, stderr=log, env=env)
        try:
            deadline = time.monotonic() + 120
            while True:
                with suppress(OSError):
                    assert json.load(opener.open(request)) == ANSWER
                    break
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"The server for {row} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield url
        finally:
            processes = [server, *server.children(recursive=True)] if server.poll() is None else []
            if processes:
                server.send_signal(signal.SIGINT)
            for process in psutil.wait_procs(processes, timeout=10)[1]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def load(url, seconds):
    """Return the requests a second, and p99 in milliseconds."""
    with tempfile.NamedTemporaryFile("w") as script:
        script.write(
            f"wrk.method, wrk.body = 'POST', '{BODY}'\n"
            "wrk.headers['content-type'] = 'application/json'\n"
        )
        script.flush()
        command = ["wrk", "-t1", "-c32", f"-d{seconds}s", "--latency", "-s", script.name, url]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert not re.search("Non-2xx|Socket errors", report), report
    amount, unit = re.search(r"99%\s+([\d.]+)(\w+)", report).groups()
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1]), float(amount) * UNITS_MS[unit]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of: {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--port", type=int, help="only run the row's server, on this port")
    options = parser.parse_args()
    if options.port:
        return ROWS[options.rows[0]][1](options.port)
    results = {row: [] for row in options.rows or ROWS}
    for _ in range(options.rounds):
        for row, figures in results.items():
            with serving(row) as url:
                load(url, 1)
                figures.append(load(url, options.seconds))
    print("| Server | Requests a second | p99, ms |\n|---|--:|--:|")
    for row, figures in results.items():
        rates, tails = zip(*figures, strict=True)
        rate = statistics.median(rates)
        spread = (max(rates) - min(rates)) / 2 / rate
        print(f"| {ROWS[row][0]} | {rate:,.0f} ±{spread:.0%} | {statistics.median(tails):.3g} |")


if __name__ == "__main__":
    main()
