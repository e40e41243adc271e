"""The dashboard's page of trainers, in a browser."""

import contextlib
import io
import threading

import pytest

import raylite as ray
from raylite import train
from raylite.cluster_utils import Cluster
from support.browser import Browser
from support.dashboards import Dashboard
from support.training import fit, rank, report_files

pytest.importorskip("starlette", reason="This needs the dashboard extra.")

MARKUP = "<img src=x onerror=window.ran=1><b>bold"


def test_a_run_is_followed_to_its_error(gate, tmp_path):
    def loop():
        for loss in (0.5, float("nan"), 0.125):
            report_files({"loss": loss, MARKUP: 7}, {"state.json": 1})
        gate.hold()
        if rank() == 1:
            raise ValueError(f"bad batch {MARKUP}")
        threading.Event().wait()

    def run():
        with contextlib.suppress(train.TrainingFailedError):
            fit(loop, name=f"run{MARKUP}")

    with contextlib.ExitStack() as cleanup:
        cleanup.callback((cluster := Cluster()).shutdown)
        cleanup.callback(ray.shutdown)
        with contextlib.redirect_stderr(io.StringIO()) as said:
            cluster.add_node(num_cpus=2, temp_dir=str(tmp_path / "nodes"), dashboard_port=0)
        ray.init(cluster.head_node.get_session_dir_path(), log_to_driver=False)
        page = cleanup.enter_context(contextlib.closing(Browser(tmp_path / "profile")))
        page.open(Dashboard.named_in(said.getvalue()).link)
        page.wait_for("Nodes")
        page.click("nav a", "Train")
        page.wait_for("No trainer has run")
        (thread := threading.Thread(target=run)).start()
        page.wait_for(f"run{MARKUP}", "running", "loss 0.125")
        page.click("td a")
        page.wait_for("checkpoint_000003", "loss by report", "Training with 2 workers")
        page.click(".chips button", MARKUP)
        page.wait_for(f"{MARKUP} by report")
        gate.open()
        thread.join()
        page.wait_for("failed", f"bad batch {MARKUP}")
        page.look(360, 740)
        assert page.run("document.documentElement.scrollWidth") <= 360
        assert page.run("window.ran") is None
