"""The dashboard's page of datasets, in a browser."""

import contextlib
import io
import threading

import pytest

import raylite as ray
from raylite.cluster_utils import Cluster
from support import wait_until
from support.browser import Browser
from support.dashboards import Dashboard

pytest.importorskip("starlette", reason="This needs the dashboard extra.")
pytest.importorskip("pyarrow", reason="This needs the data extra.")

MARKUP = "<img src=x onerror=window.ran=1><b>bold"


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster()
    try:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            cluster.add_node(num_cpus=2, temp_dir=str(tmp_path / "nodes"), dashboard_port=0)
        cluster.dashboard = Dashboard.named_in(said.getvalue())
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_a_run_is_followed_to_its_error(cluster, gate, tmp_path):
    def parse(batch):
        if batch["id"][0] == 30:
            gate.hold()
            raise ValueError(f"bad row {MARKUP}")
        return batch

    def run():
        with contextlib.suppress(ray.exceptions.RayTaskError):
            dataset.materialize()

    ray.init(cluster.head_node.get_session_dir_path(), log_to_driver=False)
    dataset = ray.data.range(40, override_num_blocks=4).map_batches(parse)
    dataset.set_name(f"rows{MARKUP}")
    with contextlib.closing(Browser(tmp_path / "profile")) as page:
        page.open(cluster.dashboard.link)
        page.wait_for("Nodes")
        page.click("nav a", "Data")
        page.wait_for("No dataset has run")
        (thread := threading.Thread(target=run)).start()
        page.wait_for(f"rows{MARKUP}", "running", "3 of 4 tasks")
        page.click("td a")
        page.wait_for("Stages", "MapBatches(parse)", "30")
        gate.open()
        thread.join()
        page.wait_for("failed", f"bad row {MARKUP}")
        page.look(360, 740)
        assert page.run("document.documentElement.scrollWidth") == 360
        assert page.run("window.ran") is None and page.complaints == []
    status, _, text = cluster.dashboard.request("/api/datasets/ff")
    assert status == 404 and "No run of a dataset" in text


def test_a_run_whose_program_was_killed_is_abandoned(cluster, start_script):
    def states():
        return [row["state"] for row in cluster.dashboard.get("datasets")["rows"]]

    source = """
        import sys, time
        ray.init(sys.argv[1])
        ray.data.range(1).map(lambda row: time.sleep(1000)).materialize()
    """
    script = start_script(source, cluster.head_node.get_session_dir_path())
    wait_until(lambda: states() == ["running"])
    script.close()
    wait_until(lambda: states() == ["abandoned"])
