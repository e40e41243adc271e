"""The dashboard of a cluster with a failed task, a stalled actor and a Tune run.

Names, errors and log lines hold markup, which must reach the reader as text.
"""

import contextlib
import io
import json
import math
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest

import raylite as ray
from raylite import tune
from raylite._client import state_queries
from raylite._protocol import queries
from raylite.cluster_utils import Cluster
from raylite.util.metrics import Counter, Gauge, Histogram
from support import nodes, wait_until
from support.browser import Browser
from support.dashboards import Dashboard

pytest.importorskip("starlette", reason="This needs the dashboard extra.")

MARKUP = "<img src=x onerror=window.ran=1><b>bold"


@ray.remote(name=f"parse{MARKUP}")
def parse():
    print(f"printed {MARKUP}</pre><script>window.ran=1</script>", flush=True)
    raise ValueError(f"bad row {MARKUP}")


@ray.remote(resources={"licence": 1})
class Licensed:
    pass


@ray.remote
class Recorder:
    def run(self, function, *arguments):
        return function(*arguments)


def climb(config):
    for step in range(1, 4):
        tune.report({"score": config["rate"] * step, MARKUP: 1 / step, "lost": math.nan})
    if config["rate"] == 1:
        raise RuntimeError(f"diverged {MARKUP}")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """The driver, and so Tune's controller, is not on the head."""
    folder = tmp_path_factory.mktemp("nodes")
    head = {"temp_dir": str(folder), "node_name": "head", "dashboard_port": 0, "node_timeout": 600}
    head["state_dir"] = str(folder / "tables")
    cluster = Cluster()
    try:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            cluster.add_node(**head)
        other = cluster.add_node(node_name=f"n{MARKUP}", resources={"other": 9})
        ray.init(other.get_session_dir_path(), log_to_driver=False)
        held = [Licensed.options(name=MARKUP).remote(), ray.put(bytes(1 << 20)), parse.remote()]
        ray.wait(held[-1:])
        hung = Recorder.options(num_cpus=0, resources={"other": 1}).remote()
        held += [hung.run.remote(time.sleep, 1000) for _ in range(3)]
        tune.run(
            climb,
            name=f"sweep{MARKUP}",
            config={"rate": tune.grid_search([1, 2, 3]), "note": tune.choice([MARKUP])},
            metric="score",
            mode="max",
            verbose=0,
            raise_on_failed_trial=False,
        )
        dashboard = Dashboard.named_in(said.getvalue())
        yield SimpleNamespace(
            cluster=cluster, other=other, dashboard=dashboard, folder=folder, head=head
        )
    finally:
        ray.shutdown()
        cluster.shutdown()
    nodes.check_no_tracebacks(folder)


@pytest.fixture
def dashboard(world):
    return world.dashboard


@pytest.fixture(scope="module")
def chromium(world, tmp_path_factory):
    with contextlib.closing(Browser(tmp_path_factory.mktemp("profile"))) as browser:
        yield browser


@pytest.fixture
def page(chromium, dashboard):
    """Logged in, at the overview. Afterwards no markup may have come to life."""
    chromium.look(1280, 900)
    chromium.open(dashboard.link)
    chromium.wait_for("Nodes")
    if chromium.text("#live") == "Paused":
        chromium.click("#live")
    yield chromium
    chromium.click("#live")
    chromium.wait_for("Paused", selector="#live")
    assert chromium.run("window.ran") is None
    assert chromium.complaints == []
    assert {url.split("/")[2] for url in chromium.requested} == {f"127.0.0.1:{dashboard.port}"}


def visit(page, tab, *texts):
    page.click("nav a", tab)
    shown = page.wait_for(*texts)
    assert not page.run("document.querySelectorAll('main img, main b, main script').length")
    return shown


def test_the_page_shows_nothing_until_it_has_the_token(chromium, dashboard):
    chromium.open(f"http://127.0.0.1:{dashboard.port}/")
    chromium.wait_for("needs its token", "raylite dashboard")
    for text, result in ("wrong", "is not this dashboard's"), (dashboard.link, "Nodes"):
        chromium.type(text)
        chromium.click("button", "Log in")
        chromium.wait_for(result)


def test_problems_come_first_and_lead_to_the_traceback_and_log(page, dashboard):
    assert dashboard.token not in page.run("location.href")
    page.run("location.hash = '#/?problems=all'")
    shown = page.wait_for(
        "Licensed", "licence", f"bad row {MARKUP}", selector="main > :first-child"
    )
    page.wait_for("Recorder.run()", "2 calls wait behind it", selector="main > :first-child")
    assert shown.index("Stall") < shown.index("Failure")
    wait_until(lambda: page.run("document.querySelectorAll('.load path[d^=M]').length") == 4 * 2)
    page.wait_for(f"n{MARKUP}", "2 of 2 alive")
    page.run(
        """[...document.querySelectorAll('.problems li')]
        .find((e) => e.innerText.includes('bad row')).querySelector('a').click()"""
    )
    page.wait_for("Traceback", 'raise ValueError(f"bad row', f"printed {MARKUP}</pre><script>")
    page.click("a", "Open")
    page.wait_for("Log of worker", f"printed {MARKUP}")


def test_tables_are_searched_and_lead_to_details(page):
    visit(page, "Tasks", f"parse{MARKUP}", "climb")
    page.type("PARSE<img")
    wait_until(lambda: page.run("document.querySelectorAll('tbody tr').length") == 1)
    assert page.run("document.activeElement.value") == "PARSE<img"
    page.click("button", "finished")
    page.wait_for("No tasks match")

    visit(page, "Actors", "Licensed", MARKUP, "starting")
    page.click("a", "Licensed")
    page.wait_for("What it waits for", "licence")
    visit(page, "Objects", "1 MiB", "(driver)")
    page.click("a", "put")
    page.wait_for("Held by", f"pid {os.getpid()} (driver)")
    visit(page, "Jobs", "running")
    page.click("td a")
    page.wait_for("Failed tasks", f"parse{MARKUP}")
    page.click("dd a")
    page.wait_for(f"n{MARKUP}", "Task rate", "other")
    visit(page, "Logs", "daemon.log")


def test_tune_shows_ranked_trials_and_their_curves(page, dashboard):
    visit(page, "Tune", f"sweep{MARKUP}", "3 of 3", "1 failed")
    page.click("td a")
    page.wait_for("score by iteration", f"diverged {MARKUP}")
    scores = "[...document.querySelectorAll('td:nth-child(3)')].map((cell) => cell.innerText)"
    assert page.run(scores) == ["9", "6", "3"]
    assert page.run("document.querySelectorAll('.curves path[d*=L]').length") == 3
    page.click("button", MARKUP)
    page.wait_for(f"{MARKUP} by iteration", "0.33333")
    page.click("button", "lost")
    page.wait_for("No trial has reported a number")

    (row,) = dashboard.get("experiments")["rows"]
    trials = dashboard.get(f"experiments/{row['id']}")["trials"]
    assert sorted(trial["values"] for trial in trials) == [[1, 2, 3], [2, 4, 6], [3, 6, 9]]


def test_the_timeline_zooms_and_opens_a_task(page):
    visit(page, "Timeline", "tasks and spans", f"parse{MARKUP}")
    # The first opaque pixel of colour is part of a task.
    x, y = page.run(
        """(() => {
        const canvas = document.querySelector('canvas'), box = canvas.getBoundingClientRect();
        const {data} = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
        let i = 0;
        while (data[i + 3] < 200 || Math.abs(data[i] - data[i + 2]) < 50) i += 4;
        return [box.x + (i / 4) % canvas.width, box.y + Math.floor(i / 4 / canvas.width) + 5];
        })()"""
    )
    page.click("button", "+")
    page.click("button", "Back to live")
    page.press_at(x, y)
    page.wait_for("Submitted", "Attempt")


def test_every_page_fits_a_phone_and_has_a_dark_mode(page):
    background = "getComputedStyle(document.documentElement).backgroundColor.match(/\\d+/)[0]"
    assert int(page.run(background)) > 200
    page.look(360, 740, is_dark=True)
    assert int(page.run(background)) < 50
    overflowing = """[...document.querySelectorAll('html, .card, .scroll')]
        .filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.innerText)"""
    for tab in reversed(page.text("nav").split()):
        visit(page, tab, "Problems" if tab == "Overview" else tab)
        assert page.run(overflowing) == []


def test_all_data_needs_the_token_which_is_not_the_clusters(world, dashboard):
    cluster_token = (world.folder / "cluster_token").read_text().strip()
    paths = ["overview", "history", "list/tasks", "item/tasks/0", "logs", "log", "timeline"]
    for path in ["/metrics", *(f"/api/{p}" for p in [*paths, "experiments", "metrics", "nothing"])]:
        for given in (None, "Bearer é", f"Basic {dashboard.token}", f"Bearer {cluster_token}"):
            status, _, text = dashboard.request(path, Authorization=given)
            assert status == 401 and "raylite dashboard" in text
    assert (world.folder / "dashboard_token").stat().st_mode & 0o777 == 0o600
    status, headers, _ = dashboard.request("/", Authorization=None)
    assert status == 200 and "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]


def test_other_hosts_origins_and_methods_are_refused(dashboard):
    for host in ("localhost:1234", "127.0.0.1:1234", "[::1]:1234"):  # As through a tunnel.
        assert dashboard.request("/api/history", Host=host, Origin=f"http://{host}")[0] == 200
    for host in ("rebound.example", "127.0.0.1.example:8265", "localhost@rebound.example"):
        for path in ("/", "/api/history"):
            status, _, text = dashboard.request(path, Host=host)
            assert status == 403 and "RAYLITE_DASHBOARD_NAMES" in text
    for origin in ("http://rebound.example", "http://127.0.0.1:1", "null"):
        assert dashboard.request("/api/history", Origin=origin)[0] == 403
    for method in ("POST", "PUT", "DELETE", "OPTIONS"):
        assert dashboard.request("/api/history", method)[0] == 405


def test_no_route_leaves_the_log_folder(world, dashboard):
    session = Path(world.cluster.head_node.get_session_dir_path())
    outside = session / "outside"
    outside.write_text("not for the page")
    (session / "logs/link.log").symlink_to(outside)
    (session / "logs/inside.log").write_text("one\ntwo\nthree\n")
    assert dashboard.get("log?filename=inside.log&lines=2")["text"] == "two\nthree\n"
    for name in ("../outside", str(outside), "link.log", "..", "inside.log\0", "./../outside"):
        for path in (
            *(
                f"/api/log?{key}={quote(name)}"
                for key in ("filename", "submission_id", "worker_id")
            ),
            f"/static/{quote(name)}",
            f"/static/{quote(name, safe='')}",
        ):
            status, _, text = dashboard.request(path)
            assert status in (400, 404) and "not for the page" not in text, path


def test_a_bad_query_is_named(dashboard):
    for path, code, words in [
        ("list/tasks?limit=-1", 400, "'-1'"),
        ("list/tasks?location=disk", 400, "'location'"),
        ("list/cats", 404, "There are: jobs"),
        ("item/tasks/ff", 404, "No task with the id ff"),
        ("experiments/ff", 404, "No experiment"),
        ("timeline?limit=0", 400, "limit"),
        ("logs?node_id=ff", 404, "ff"),
    ]:
        status, _, text = dashboard.request(f"/api/{path}")
        assert status == code and words in json.loads(text)["error"], text


def test_prometheus_gets_the_clusters_figures(world, dashboard):
    wait_until(lambda: dashboard.scrape()["raylite_problems{kind=stall}"] == 2)
    found = dashboard.scrape()
    node = f"node_id={world.other.node_id},node_name=n{MARKUP}"
    assert found[f"raylite_node_store_used_bytes{{{node}}}"] >= 1 << 20
    assert found[f"raylite_node_resource_capacity{{{node},resource=other}}"] == 9
    assert found[f"raylite_tasks{{name=parse{MARKUP},state=FAILED}}"] == 1
    assert found["raylite_nodes{state=ALIVE}"] == 2 and found["raylite_silent_nodes{}"] == 0


def test_users_metrics_are_summed_and_outlive_workers_and_nodes(world, dashboard):
    rows = Counter("rows", "Rows read.", ("table",)).set_default_tags({"table": MARKUP})
    depth, seconds = Gauge("depth"), Histogram("seconds", boundaries=[10, 1])

    def record(value):
        rows.inc(value)
        depth.set(value)
        seconds.observe(value)

    def totals():
        found = dashboard.scrape()
        buckets = [found[f"ray_seconds_bucket{{le={end}}}"] for end in ("1.0", "10.0", "+Inf")]
        assert found["ray_seconds_sum{}"] == found[f"ray_rows_total{{table={MARKUP}}}"]
        return found["ray_seconds_sum{}"], found["ray_depth{}"], buckets

    extra = world.cluster.add_node(resources={"extra": 1})
    near, far = (Recorder.options(resources={name: 1}).remote() for name in ("other", "extra"))
    ray.get([near.run.remote(record, 1), far.run.remote(record, 5)])
    assert totals() == (6, 6, [1, 2, 2])

    with pytest.raises(ray.exceptions.RayActorError):  # Nothing can have read this one before.
        ray.get(near.run.remote(lambda: (record(20), os.kill(os.getpid(), signal.SIGKILL))))
    assert totals() == (26, 5, [1, 2, 3])

    ray.get(far.run.remote(record, 100))
    world.cluster.remove_node(extra)
    wait_until(lambda: dashboard.scrape()["raylite_nodes{state=DEAD}"])
    assert totals() == (126, 100, [1, 2, 4])
    record(2)
    assert totals() == (128, 2, [1, 3, 5])
    depth.set(math.nan)
    assert math.isnan(totals()[1])


def test_too_many_series_are_counted_together_and_odd_names_do_no_harm(dashboard):
    visits = Counter("visits", tag_keys=("user",))
    with pytest.warns(UserWarning, match="do not use ids as tags"):
        for user in range(1500):
            visits.inc(tags={"user": str(user)})
    Gauge("visits_total", tag_keys=("a.b", "le")).set(7, {"a.b": 'x"\n\udc80', "le": ""})
    found = dashboard.scrape()
    series = {name: value for name, value in found.items() if name.startswith("ray_visits_total{")}
    assert len(series) == 1001 and sum(series.values()) == 1500
    assert series["ray_visits_total{overflow=true}"] == 500
    assert found['ray_visits_total_gauge{a_b=x"\n\\udc80,tag_le=}'] == 7


def test_a_silent_node_is_named_and_hides_no_other(world, dashboard):
    ray.get(Recorder.options(resources={"node:__internal_head__": 0.1}).remote().run.remote(int))
    os.kill(world.other.pid, signal.SIGSTOP)
    try:
        answer = dashboard.get("list/workers")
    finally:
        os.kill(world.other.pid, signal.SIGCONT)
    (gap,) = answer["gaps"]
    assert "did not answer" in gap and world.other.node_id[:8] in gap
    assert {row["node_id"] for row in answer["rows"]} == {world.cluster.head_node.node_id}


def test_a_new_head_gets_the_levels_and_counts_from_zero(world):
    """It comes last, since it replaces the head."""
    level, count = Gauge("level"), Counter("count")
    level.set(4)
    count.inc(3)
    assert world.dashboard.scrape()["ray_count_total{}"] == 3
    cluster, port = world.cluster, int(world.cluster.address.rpartition(":")[2])
    cluster.remove_node(cluster.head_node, allow_graceful=False)
    count.inc(2)
    # This has the node send its changes, as it does by itself every few seconds.
    state_queries.ask(
        ray._client.runtime.current, queries.SendMetrics(), node_id=world.other.node_id, timeout_s=1
    )
    with contextlib.redirect_stderr(io.StringIO()) as said:
        cluster.add_node(**world.head, port=port)
    dashboard = Dashboard.named_in(said.getvalue())
    assert dashboard.token == world.dashboard.token
    wait_until(lambda: dashboard.scrape().get("ray_count_total{}") == 2)
    assert dashboard.scrape()["ray_level{}"] == 4
