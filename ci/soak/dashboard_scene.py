"""Screenshots and timings of the dashboard, on a cluster of three nodes on loopback.

`pictures FOLDER` saves each page at a desktop's and a phone's width, light and dark.
`speed` runs a million tasks, and fails if a page then takes more than two seconds.
"""

import contextlib
import io
import math
import random
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import psutil

import raylite as ray
from raylite import tune
from raylite.cluster_utils import Cluster
from raylite.util.metrics import Counter, Gauge, Histogram
from support.browser import Browser
from support.dashboards import Dashboard

TABS = "jobs", "actors", "tasks", "objects", "timeline", "data", "tune", "serve", "logs", "metrics"
ROWS = Counter("rows_read", "Rows read from each table.", ("table",))
SECONDS = Histogram("shard_seconds", "Time for one shard.", [0.01, 0.1, 1])


@ray.remote
def load_shard(seconds):
    time.sleep(seconds)
    ROWS.inc(1000, {"table": random.choice(["orders", "users"])})
    SECONDS.observe(seconds)
    return np.ones(200_000)


@ray.remote
def featurize(shard):
    with ray.profile("normalize"):
        time.sleep(0.02)
    return float(np.sort(shard).sum())


@ray.remote
def parse_row(row):
    print(f"Parsing {row!r}")
    return float(row.split(",")[1])


@ray.remote
def nothing():
    pass


@ray.remote(num_gpus=1)
class Trainer:
    pass


def train(config):
    for step in range(1, 61):
        loss = 0.1 + abs(math.log10(config["lr"]) + 2) / 6 + math.exp(-step * config["lr"] ** 0.5)
        if config["lr"] > 0.5 and step > 12:
            raise FloatingPointError("The loss has diverged.")
        tune.report({"loss": loss * random.gauss(1, 0.02), "accuracy": 1 / (1 + loss)})


def pictures(dashboard, browser, folder):
    folder.mkdir(parents=True, exist_ok=True)
    rates = tune.grid_search([1e-4, 3e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.03, 0.06, 0.1, 0.2, 0.9])
    options = {"metric": "loss", "mode": "min", "verbose": 0, "raise_on_failed_trial": False}
    tune.run(
        train, name="lr-sweep", config={"lr": rates, "width": tune.choice([64, 128])}, **options
    )
    began, held, trainer, failed = time.monotonic(), [], None, None
    while (elapsed := time.monotonic() - began) < 125:
        count = round(9 + 7 * math.sin(elapsed / 9))
        shards = [
            load_shard.options(scheduling_strategy="SPREAD").remote(0.1 * random.random())
            for _ in range(count)
        ]
        ray.get([featurize.remote(shard) for shard in shards])
        held = [*held, *shards[:1]][-round(70 + 50 * math.sin(elapsed / 20)) :]
        dashboard.get(f"history?since={round(time.time() * 1000)}")
        time.sleep(0.3)
        if elapsed > 100 and trainer is None:
            trainer, failed = Trainer.remote(), parse_row.remote("1042,n/a")
    Gauge("shards_held", "Shards in the store.").set(len(held))
    experiment = dashboard.get("experiments")["rows"][0]["id"]
    pages = {"overview": "", **{tab: tab for tab in TABS}, "experiment": f"tune/{experiment}"}
    pages["task"] = f"tasks/{failed.hex()}"
    pages["actor"] = f"actors/{dashboard.get('list/actors')['rows'][0]['actor_id']}"
    pages["node"] = f"nodes/{ray.get_runtime_context().get_node_id()}"
    looks = {"light": (1200, 720), "dark": (1200, 900, True), "phone": (390, 1300)}
    for name, path in pages.items():
        for look, settings in looks.items():
            browser.look(*settings)
            show(browser, path)
            browser.screenshot(folder / f"{name}-{look}.png")


def show(browser, path):
    """Return the milliseconds from asking for a page until it has been drawn."""
    return browser.run(
        f"""new Promise((resolve) => {{
        const [main, began] = [document.querySelector('main'), performance.now()];
        const watch = new MutationObserver(() => main.ariaBusy || (watch.disconnect(),
            requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - began)))));
        watch.observe(main, {{attributes: true}});
        history.replaceState(null, '', '#/{path}');
        dispatchEvent(new Event('hashchange'));
        }})"""
    )


def speed(dashboard, browser):
    server = psutil.Process(dashboard.find_pid())
    for _ in range(100):
        ray.get([nothing.remote() for _ in range(10_000)])
    assert dashboard.get("overview")["tasks"]["nothing"] == {"FINISHED": 1_000_000}
    slowest_ms = 0
    for path in ("", "tasks", "tasks?state=FAILED", "tasks?search=absent", "objects", "timeline"):
        times_ms = [show(browser, path) for _ in range(5)]
        assert browser.run("document.getElementById('alert').hidden")
        slowest_ms = max(slowest_ms, median_ms := statistics.median(times_ms))
        print(f"#/{path:22}{median_ms:6.0f} ms  ({min(times_ms):.0f} to {max(times_ms):.0f})")
    scrapes = timeit.repeat(lambda: dashboard.request("/metrics"), number=1, repeat=5)
    print(f"/metrics{1000 * statistics.median(scrapes):22.0f} ms")

    counter, tags = Counter("calls"), {"table": "orders"}
    for name, call in {
        "inc()": counter.inc,
        "inc(1, tags)": lambda: ROWS.inc(1, tags),
        "observe(0.5)": lambda: SECONDS.observe(0.5),
    }.items():
        seconds = min(timeit.repeat(call, timer=time.thread_time, number=100_000))
        print(f"{name:24}{10 * seconds:6.2f} µs")
    show(browser, "")
    print(f"CPU, overview open {cpu_percent(server, 20):10.2f} %")
    browser.open("about:blank")
    time.sleep(12)
    print(f"CPU, nobody looking{cpu_percent(server, 60):10.2f} %")
    print(f"Memory{server.memory_info().rss / 2**20:23.0f} MiB")
    assert slowest_ms < 2000


def cpu_percent(process, seconds):
    def used_ns():
        stats = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        return {path: int(path.read_text().split()[0]) for path in stats}

    before = used_ns()
    time.sleep(seconds)
    return sum(ns - before.get(path, 0) for path, ns in used_ns().items()) / 1e7 / seconds


def main():
    with contextlib.ExitStack() as cleanup:
        cluster = Cluster()
        cleanup.callback(cluster.shutdown)
        with contextlib.redirect_stderr(io.StringIO()) as said:
            cluster.add_node(node_name="alpha", dashboard_port=0)
        for name in ("beta", "gamma"):
            cluster.add_node(node_name=name)
        ray.init(cluster.address, log_to_driver=False)
        dashboard = Dashboard.named_in(said.getvalue())
        browser = Browser(cleanup.enter_context(tempfile.TemporaryDirectory()))
        cleanup.callback(browser.close)
        browser.open(dashboard.link)
        browser.wait_for("Nodes")
        match sys.argv[1:]:
            case ["pictures", folder]:
                pictures(dashboard, browser, Path(folder))
            case ["speed"]:
                speed(dashboard, browser)
            case _:
                sys.exit(__doc__)
        assert browser.complaints == []


if __name__ == "__main__":
    main()
