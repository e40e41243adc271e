"""`raylite up` and its family, against real sshd servers. ci/clusters/launcher has slower cases.

The tests share one cluster, which the last takes down.
"""

import os
import signal
from types import SimpleNamespace

import pytest

from support import has_exited, wait_until
from support.ssh_hosts import PYTHON, SMALL, Site, write_wheel

ODD = "it's a $(touch hit) `file`; *"
SCRIPT = """
import sys, ray

@ray.remote
def where():
    import helper
    return helper.WORD, ray.util.get_node_ip_address()

ray.init()
ips = sorted(node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"])
print(ray.get([where.options(resources={f"node:{ip}": 0.1}).remote() for ip in ips]), sys.argv[1:])
sys.exit(3)
"""


def plant_ray(host):
    """A stand-in for an installed Ray, which leaves a file if its program is run."""
    scripts = host.provide() / "ray/scripts"
    scripts.mkdir(parents=True)
    (scripts.parent / "__init__.py").touch()
    (scripts / "scripts.py").write_text("def main(): open('real_ray', 'a').write('ran ')")
    program = host.home / "conda/ray"
    program.parent.mkdir()
    program.write_text(f"#!{PYTHON}\nfrom ray.scripts.scripts import main\nmain()\n")
    program.chmod(0o755)
    # As conda's, this part is for interactive shells alone.
    (host.home / ".bashrc").write_text(
        '[[ $- == *i* ]] || return\necho Welcome\nactivate() { PATH="$HOME/conda:$PATH"; }\n'
    )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    try:
        head, worker = site.add_host(), site.add_host()
        stranger = site.add_host(is_known=False)
        plant_ray(head)
        plant_ray(worker)
        project = site.folder / ODD
        (project / ".git").mkdir(parents=True)
        for name in ("needs.txt", "train.py", ".git/HEAD", "big.bin"):
            (project / name).write_text("1\n")
        (project / ".gitignore").write_text("*.bin\n")
        wheels = site.wheel.parent
        write_wheel(wheels, "helper", "1", "py3-none-any", {"helper.py": "WORD = 'hello'"})
        write_wheel(wheels, *site.wheel.name.split("-")[:2], "cp311-cp311-linux_s390x", {})
        keys = {
            "file_mounts": {f"~/{ODD}": ODD},
            "rsync_exclude": ["**/.git"],
            "rsync_filter": [".gitignore"],
            "initialization_commands": ["ray stop; echo init >>ran"],
            "setup_commands": [
                "activate && ray stop && nohup ray stop; echo first >>ran; sleep 1000 &",
                'python -m zipfile -e "$RAYLITE_WHEELS"/helper* "$VIRTUAL_ENV"/lib/*/site-*',
                "cat ./*/needs.txt >>ran",
            ],
            "head_setup_commands": ['cat "$RAYLITE_TOKEN_FILE"'],
            "worker_setup_commands": ["echo worker >>ran"],
        }
        site.describe(head, worker, stranger, **keys)
        first = site.run("up", "--verbose", code=1)
        site.describe(head, worker, **keys)
        yield SimpleNamespace(**locals())
    finally:
        site.close()


@pytest.fixture
def leaks_nothing():
    """The hosts' processes come and go. The module is checked as a whole."""


def test_a_host_with_an_unknown_key_is_named_and_the_rest_come_up(cluster):
    said = cluster.first.stderr
    assert f"1 of 3 hosts failed: {cluster.stranger.ip}. " in said
    assert f"is up at {cluster.head.ip}:6379: 2 nodes, 2 CPUs." in said
    assert "Its host key is unknown" in said and "| Host key verification failed." in said
    assert not (cluster.stranger.home / ".raylite").exists()
    assert said.count("ignores --autoscaling-config") == 1
    assert cluster.head.lines("ran") == ["init", "first", "1"]
    assert cluster.worker.lines("ran") == ["init", "first", "1", "worker"]


def test_each_host_gets_the_mounts_and_the_wheels_that_fit(cluster):
    for host in (cluster.head, cluster.worker):
        assert sorted(os.listdir(host.home / ODD)) == [".gitignore", "needs.txt", "train.py"]
        sent = sorted(os.listdir(host.cluster_folder() / "wheels"))
        assert sent == ["helper-1-py3-none-any.whl", cluster.site.wheel.name]
    assert not list(cluster.site.folder.rglob("hit"))


def test_ray_itself_never_runs(cluster):
    assert cluster.head.lines("real_ray") == cluster.worker.lines("real_ray") == []
    cluster.site.run("exec", "PYTHONPATH= conda/ray")  # The stand-in would have told.
    assert cluster.head.lines("real_ray") == ["ran"]


def test_the_token_is_private(cluster):
    files = [host.cluster_folder() / "token" for host in (cluster.head, cluster.worker)]
    (token,) = {file.read_text().strip() for file in files}
    assert len(token) == 64 and [file.stat().st_mode & 0o777 for file in files] == [0o600] * 2
    assert f"[{cluster.head.ip}] | ***\n" in cluster.first.stderr  # A setup command printed it.
    assert token not in cluster.first.stdout + cluster.first.stderr
    assert token not in str([cluster.head.processes(), cluster.worker.processes()])


def test_links_are_encrypted_by_default(cluster):
    plain = f"raylite start --no-tls --address {cluster.head.ip}:6379 {SMALL}"
    assert "TLS is on there but not here" in cluster.site.run("exec", plain, code=1).stderr


def test_a_second_run_sends_what_differs_and_restarts_nothing(cluster):
    hosts = cluster.head, cluster.worker
    before = [(host.daemons(), host.lines("ran")) for host in hosts]
    assert [len(daemons) for daemons, _ in before] == [1, 1]
    (cluster.project / "train.py").write_text("22")
    again = cluster.site.run("create_or_update")
    assert "2 nodes, 2 CPUs. Nothing was restarted." in again.stdout
    assert "Installing" not in again.stderr and again.stderr.count("Sent 1 file\n") == 2
    assert [(host.daemons(), host.lines("ran")) for host in hosts] == before
    assert (cluster.worker.home / ODD / "train.py").read_text() == "22"


def test_submit_runs_a_script_for_ray_with_its_arguments(cluster):
    (cluster.site.folder / "my job.py").write_text(SCRIPT)
    done = cluster.site.run("submit", "my job.py", "a", "--", "--stop", ODD, code=3)
    results = [("hello", cluster.head.ip), ("hello", cluster.worker.ip)]
    assert done.stdout == f"{results} {['a', '--stop', ODD]}\n"


def test_exec_keeps_the_streams_apart_and_ends_with_its_caller(cluster):
    running = cluster.site.begin("exec", "read -r; echo err >&2; echo $RAY_HEAD_IP; sleep 2000")
    running.resume()
    running.wait_for(cluster.head.ip)
    pid = wait_until(
        lambda: [pid for pid, line in cluster.head.processes().items() if line == "sleep 2000"]
    )[0]
    wait_until(lambda: running.stderr)
    assert (running.stdout, running.stderr) == (f"{cluster.head.ip}\n", "err\n")
    running.process.send_signal(signal.SIGINT)
    running.finish(130)
    wait_until(lambda: has_exited(pid))


def test_attach_gives_a_shell_of_the_cluster(cluster):
    shell = cluster.site.begin("attach", "--node-ip", cluster.worker.ip)
    shell.process.stdin.write(b"activate; type -t ray; command -v python; exit 4\n")
    shell.process.stdin.flush()
    assert shell.finish(4).stdout.endswith(
        f"function\n{cluster.worker.cluster_folder()}/venv/bin/python\n"
    )


def test_files_go_up_and_come_down(cluster):
    cluster.site.run("rsync-up", f"{ODD}/train.py", f"~/new/{ODD}.py", "--all-nodes")
    assert (cluster.worker.home / f"new/{ODD}.py").exists()
    (cluster.head.home / "new/result").write_text("42")
    cluster.site.run("rsync_down", "new/", "fetched/here")
    assert (cluster.site.folder / "fetched/here/result").read_text() == "42"
    assert not list(cluster.site.folder.rglob("hit"))


def test_down_stops_only_the_nodes_of_its_cluster(cluster):
    head, worker = cluster.head, cluster.worker
    ours = head.daemons()
    cluster.site.run("exec", f"python -m raylite start --head --port=0 {SMALL}")
    assert (head.cluster_folder() / "journal").exists()
    assert cluster.site.run("down").stdout == "The cluster test is down.\n"
    assert worker.daemons() == [] and len(head.daemons()) == 1 and head.daemons() != ours
    assert not (head.cluster_folder() / "journal").exists()
