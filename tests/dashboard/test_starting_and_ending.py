"""A dashboard lasts as long as its node or driver, and its failure stops neither."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import psutil
import pytest

import raylite
from raylite.dashboard._main import listen
from support import has_exited, wait_until
from support.commands import SMALL, Machine, Started
from support.dashboards import Dashboard

pytest.importorskip("starlette", reason="This needs the dashboard extra.")


@pytest.fixture
def machine(tmp_path, start_python):
    with ExitStack() as cleanup:
        yield lambda name="a", **variables: cleanup.enter_context(
            closing(Machine(tmp_path / name, start_python, **variables))
        )


def test_a_head_serves_it_until_it_is_stopped(machine):
    here = machine(RAYLITE_DASHBOARD_NAMES="proxy.example")
    head = here.start_head("--dashboard-port=0")
    dashboard = Dashboard.named_in(head.output)
    facts = json.loads(here.run("dashboard", "--json").stdout)
    process = psutil.Process(facts["pid"])
    assert facts["link"] == dashboard.link and process.ppid() == head.pid
    assert [each.laddr.ip for each in process.net_connections()] == ["127.0.0.1"]
    assert dashboard.request("/api/history", Host="proxy.example")[0] == 200
    with raylite.init(str(head.session)) as context:
        assert context.dashboard_url == context["webui_url"] == f"127.0.0.1:{dashboard.port}"

    process.kill()
    wait_until(lambda: "`raylite dashboard` starts it again" in head.log)
    again = json.loads(here.run("dashboard", "--json", f"--port={dashboard.port}").stdout)
    assert again["link"] == dashboard.link and dashboard.get("list/jobs")["rows"]

    laptop = machine("b", RAYLITE_TOKEN_FILE=here.token_file)
    command = laptop.begin("dashboard", "--port=0", "--address", head.address)
    own = Dashboard.named_in(command.wait_for("The dashboard is at"))
    assert own.token != dashboard.token and len(own.get("overview")["nodes"]) == 1
    pid = own.find_pid()
    command.process.send_signal(signal.SIGINT)
    command.finish(130)
    assert has_exited(pid)

    here.run("stop")
    assert has_exited(again["pid"])


HEAD = ["start", "--head", "--port=0", "--dashboard-port=0", *SMALL]
STARTS = {
    "start": f"from raylite import _cli; _cli.main({HEAD})",
    "init": "import raylite; raylite.init(num_cpus=0, include_dashboard=True, dashboard_port=0)",
    "Cluster": "import raylite.cluster_utils as c; c.Cluster().add_node(dashboard_port=0)",
}


@pytest.mark.parametrize("is_terminal", [False, True], ids=["file", "terminal"])
@pytest.mark.parametrize("way", STARTS)
def test_only_a_terminal_gets_the_token(machine, way, is_terminal):
    here = machine()
    in_terminal = "import pty, sys; pty.spawn([sys.executable, *sys.argv[1:]])"
    script = here.python(*["-c", in_terminal] * is_terminal, "-c", STARTS[way]).finish()
    output, token = script.stdout + script.stderr, (here.root / "dashboard_token").read_text()
    assert Dashboard.named_in(output).token == token.strip()
    assert (token.strip() in output) == is_terminal


@pytest.mark.parametrize("has_own_terminal", [False, True], ids=["docker run", "docker exec"])
def test_the_terminal_of_pid_1_gets_no_token(machine, has_own_terminal):
    unshare = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs root and util-linux, to make a pid namespace")
    here = machine()
    in_terminal = "-c", "import pty, sys; pty.spawn(sys.argv[1:])"
    command = [sys.executable, *in_terminal] * has_own_terminal
    command += [sys.executable, "-c", STARTS["init"]]
    script = here.python(*in_terminal, *unshare, "sh", "-c", '"$@"; true', "sh", *command).finish()
    token = (here.root / "dashboard_token").read_text().strip()
    assert Dashboard.named_in(script.stdout).token == token
    assert (token in script.stdout) == has_own_terminal


def test_servers_keep_the_token_out_of_their_output_and_logs(machine, tmp_path):
    here = machine()
    service = here.begin(*HEAD, "--block")
    head = Started.by(service)
    laptop = machine("b", RAYLITE_TOKEN_FILE=here.token_file)
    server = laptop.begin("dashboard", "--port=0", "--address", head.address)
    server.wait_for("  It ends with")
    dashboards = [Dashboard.named_in(each.stdout) for each in (service, server)]
    assert all(each.get("overview")["nodes"] for each in dashboards)
    for command, code in ((server, 130), (service, 0)):
        command.process.send_signal(signal.SIGINT)
        command.finish(code)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    having = [p.name for p in files for each in dashboards if each.token.encode() in p.read_bytes()]
    assert having == ["dashboard_token"] * 2


def test_its_failure_is_one_line_and_the_head_goes_on(machine):
    here = machine()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        head = here.start_head(f"--dashboard-port={port}")
        with listen("127.0.0.1", None, port) as moved:  # Only the default port gives way.
            assert moved.getsockname()[1] > port
    (line,) = [line for line in head.output.splitlines() if "ashboard" in line]
    assert f"127.0.0.1:{port}: the port is taken" in line and "raylite dashboard --port" in line

    here.variables["RAYLITE_DASHBOARD_TOKEN_FILE"] = here.token_file
    assert "holds the cluster's token" in here.run("dashboard", "--port=0", code=1).stderr
    del here.variables["RAYLITE_DASHBOARD_TOKEN_FILE"]
    pid = json.loads(here.run("dashboard", "--json", "--port=0").stdout)["pid"]
    os.kill(head.pid, signal.SIGKILL)
    wait_until(lambda: has_exited(pid))
    assert "Traceback" not in head.log


def test_a_head_wants_one_by_default_and_says_how_to_get_the_extra(machine, tmp_path):
    (tmp_path / "uvicorn.py").write_text("raise ModuleNotFoundError(name='uvicorn')")
    path = f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"
    head = machine(PYTHONPATH=path, RAYLITE_INCLUDE_DASHBOARD="").start_head()
    (line,) = [line for line in head.output.splitlines() if "ashboard" in line]
    assert "needs an extra: pip install 'raylite[dashboard]'" in line
    assert not has_exited(head.pid)


def test_init_starts_one_only_if_asked_and_it_ends_with_the_driver(start, start_script, machine):
    context = start()
    assert context.dashboard_url == ""
    source = """
        import sys
        print("url", ray.init(sys.argv[1], include_dashboard=True, dashboard_port=0).dashboard_url)
        input()
    """
    for address in ("local", context["session_dir"]):
        script = start_script(source, address)
        url, dashboard = script.wait_for("url"), Dashboard.named_in(script.stderr)
        assert url == f"127.0.0.1:{dashboard.port}" and dashboard.get("overview")["nodes"]
        pid = dashboard.find_pid()
        script.close()
        wait_until(lambda pid=pid: has_exited(pid))

    here, flags = machine(), ("dashboard", "--address", context["session_dir"])
    dashboard = Dashboard.named_in(here.run(*flags, "--port=0").stdout)
    pid = dashboard.find_pid()
    assert "Stopped" in here.run(*flags, "--stop").stdout and has_exited(pid)
