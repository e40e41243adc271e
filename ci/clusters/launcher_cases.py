"""What `raylite up` does about changes, faults and odd hosts. ci/clusters/launcher runs these."""

import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from importlib import metadata
from pathlib import Path

import cloudpickle
import pytest
from packaging.requirements import Requirement

from support import PATIENCE_S, has_exited, wait_until
from support.ssh_hosts import PYTHON, SMALL, Site, make_key, write_wheel, zip_raylite

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.close()


def failures(command):
    """What the report says of each host."""
    return dict(part.split(": ", 1) for part in command.stderr.split("\n\n")[1:])


def test_only_nodes_that_are_lost_or_changed_are_started_again(site):
    hosts = head, one, two = [site.add_host() for _ in range(3)]
    (site.folder / "needs.txt").write_text("1")
    keys = {
        "file_mounts": {"in/": "needs.txt"},
        "setup_commands": ["echo a >>ran", "cat in/needs.txt >>ran"],
    }
    site.describe(*hosts, **keys)
    assert "3 nodes" in site.run("up").stdout

    def restarted(*flags, count=3):
        before = [host.daemons() for host in hosts]
        assert f": {count} nodes" in site.run("up", *flags).stdout
        return [host for host, pids in zip(hosts, before, strict=True) if host.daemons() != pids]

    one.halt()
    one.boot()
    assert restarted() == [one]
    os.kill(two.daemons()[0], signal.SIGSTOP)
    assert restarted() == [two]
    os.kill(head.daemons()[0], signal.SIGKILL)
    wait_until(lambda: not head.daemons())
    assert restarted() == [head]
    assert all(host.lines("ran") == ["a", "1"] for host in hosts)

    (site.folder / "needs.txt").write_text("22")
    zip_raylite(site.wheel.parent, news="")
    assert restarted("--no-restart") == []
    assert restarted() == hosts and one.lines("ran") == ["a", "122"]
    site.run("exec", "--node-ip", one.ip, "--", "python", "-c", "import raylite.news")
    assert restarted("--restart-only") == hosts and one.lines("ran") == ["a", "122"]

    command = "echo b >>more; echo The cause >&2; test -e mended"
    keys["worker_setup_commands"] = ["echo a >>more", command]
    site.describe(*hosts, **keys)
    (one.home / "mended").touch()
    pids = two.daemons()
    said = f"The setup command `{command}` exited with 1.\n  | The cause\n"
    assert failures(site.run("up", code=1)) == {two.ip: said} and two.daemons() == pids
    (two.home / "mended").touch()
    assert restarted() == [two] and two.lines("more") == ["a", "b", "b"]
    (head.cluster_folder() / "token").unlink()
    assert restarted() == hosts and one.lines("more") == ["a", "b"]

    keys["worker_start_ray_commands"] = [
        f'ray start --address "$RAYLITE_HEAD_ADDRESS" {SMALL} --block'
    ]
    site.describe(head, one, **keys)
    assert restarted(count=2) == [one, two] and two.daemons() == []
    site.run("down", "--workers-only")
    assert head.daemons() and not one.daemons()

    os.kill(pid := head.daemons()[0], signal.SIGSTOP)
    assert "--restart-only" in failures(site.run("up", code=1))[head.ip]
    assert head.daemons() == [pid] and not one.daemons()
    os.kill(pid, signal.SIGCONT)
    one.halt()
    assert list(failures(site.run("down", code=1))) == [one.ip] and not head.daemons()


def test_each_kind_of_failure_names_its_remedy(site):
    head, off, silent, changed, odd_shell, no_start = (site.add_host() for _ in range(6))
    bare = site.add_host(packages=())
    off.halt()
    site.network.cut(silent.machine)
    other_key = make_key(site.folder / "other")
    site.known_hosts.write_text(site.known_hosts.read_text().replace(changed.public_key, other_key))
    (odd_shell.home / ".bash_profile").write_text("exec sh\n")
    (no_start.home / "idle").touch()
    start = f"test -e idle || ray start --address $RAY_HEAD_IP:6379 {SMALL}"
    site.describe(
        *site.hosts, auth={"ssh_accept_new_host_keys": True}, worker_start_ray_commands=start
    )
    done = site.run("up", code=1)
    signs = {
        off.ip: "Check that sshd runs",
        silent.ip: "Check that it is on",
        changed.ip: "not the one on record",
        odd_shell.ip: "--use-normal-shells",
        no_start.ip: "left no node running",
        bare.ip: "use_index: true",
    }
    assert failures(done).keys() == signs.keys() and ": 1 node, 1 CPU." in done.stderr
    assert all(signs[ip] in text for ip, text in failures(done).items()), done.stderr
    assert "s so far)" in done.stderr

    site.describe(head, odd_shell)
    site.network.heal()
    assert "2 nodes" in site.run("up", "--use-normal-shells").stdout
    site.describe(head, auth={"ssh_private_key": "other"})
    assert "Check ssh_user and ssh_private_key" in site.run("exec", "true", code=1).stderr
    site.describe(head, raylite={"python": "python2.1"})
    assert "There is no python2.1" in site.run("up", code=1).stderr
    site.describe(head)
    site.wheel.rename(str(site.wheel).replace(os.uname().machine, "armv6l"))
    assert re.search(r"No wheel .* best tag is cp3.*armv6l", site.run("up", code=1).stderr)
    assert "was never up" in site.run("exec", "-n", "other", "true", code=1).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_hosts_work_at_once_and_an_interrupted_run_is_taken_up_again(site, number):
    hosts = site.add_host(), site.add_host()
    site.describe(*hosts, initialization_commands=["echo a >>ran", "test -e go || sleep 3000"])
    first = site.begin("up")

    def sleepers():
        return [p for host in hosts for p, line in host.processes().items() if line == "sleep 3000"]

    wait_until(lambda: len(sleepers()) == 2)
    assert site.run("up", code=1).stderr.count(": Another `raylite up`") == 4
    first.process.send_signal(number)
    assert "Traceback" not in first.finish(130 if number == signal.SIGINT else -number).stderr
    wait_until(lambda: not sleepers())
    for host in hosts:
        (host.home / "go").touch()
    assert "2 nodes" in site.run("up").stdout and hosts[1].lines("ran") == ["a"]


def test_hosts_may_share_a_home_and_an_environment_and_lie_behind_a_gateway(site):
    head = site.add_host()
    worker = site.add_host(home=head.home, is_known=False)
    worker.machine.drop(site.laptop)
    make = f"{PYTHON} -m venv --system-site-packages --without-pip env"
    with (site.folder / "ssh_config").open("a") as file:
        file.write(f"Host front\nHostName {head.ip}\n")
    login = f"-F ssh_config -i key -o 'UserKnownHostsFile=\"known hosts\"' root@{head.ip}"
    keys = {
        "provider": {"head_ip": "front"},
        "auth": {"ssh_proxy_command": f"ssh {login} -W %h:%p", "ssh_accept_new_host_keys": True},
        "initialization_commands": f"flock . sh -c 'test -e env || {make}'",
        "head_start_ray_commands": f". env/bin/activate && ray start --head {SMALL} --temp-dir=t",
    }
    site.describe(head, worker, **keys)
    said = site.run("up", code=1).stderr
    assert f"write `python: {head.home}/env/bin/python`" in said and "no head to join" in said
    site.describe(head, worker, raylite={"python": "~/env/bin/python", "tls": True}, **keys)
    assert f"up at {head.ip}:6379: 2 nodes" in site.run("up").stdout
    assert worker.ip in site.known_hosts.read_text()
    assert (
        f"{head.home}/env "
        in site.run(
            "exec", "--", "raylite", "run", "-c", "import sys, ray; print(sys.prefix, '')"
        ).stdout
    )
    assert "Nodes (2 alive)" in site.run("exec", "--stop", "ray status").stdout
    assert not head.daemons() and not worker.daemons()


def test_two_clusters_share_a_host_and_setup_may_install_raylite(site):
    head = site.add_host()
    site.wheel.parent.rename(site.folder / "elsewhere")
    start = f"ray stop; ray start --head --port=0 {SMALL}"
    site.describe(head, head_start_ray_commands=start, worker_start_ray_commands=[])
    assert "raylite is not installed" in site.run("up", code=1).stderr
    site.run("up", "--wheels", "elsewhere")
    first = head.daemons()
    write_wheel(site.folder / "elsewhere", "helper", "1", "py3-none-any", {"helper.py": ""})
    site.describe(
        head,
        file_mounts={"wheels": "elsewhere"},
        setup_commands="pip install --no-index wheels/*.whl",
        head_start_ray_commands=f"{start} --labels=is=second",
        worker_start_ray_commands=[],
    )
    code = "import ray, helper; ray.init(); print(ray.nodes()[0]['Labels']['is'])"
    done = site.run("exec", "-n", "second", "--start", "--stop", "--", "python", "-c", code)
    assert done.stdout == "second\n" and head.daemons() == first


def test_ipv6_another_port_an_index_and_a_home_that_keeps_its_mode(site):
    hosts = [
        site.add_host(is_known=False, packages=("numpy", "hiredis", "setproctitle")) for _ in "ab"
    ]
    addresses = ["2001:db8::2", "2001:db8::3"]
    site.laptop.run("ip address add 2001:db8::1/64 dev eth0 nodad")
    # An index in a folder, whose only project is the one that the hosts lack.
    package = Path(cloudpickle.__file__).parent
    files = {f"cloudpickle/{path.name}": path.read_bytes() for path in package.glob("*.py")}
    wheel = write_wheel(site.folder / "cloudpickle", "cloudpickle", "99", "py3-none-any", files)
    (wheel.parent / "index.html").write_text(
        f'<!DOCTYPE html><a href="{wheel.name}">{wheel.name}</a>'
    )
    for host, address in zip(hosts, addresses, strict=True):
        host.halt()
        host.machine.run(f"ip address add {address}/64 dev eth0 nodad")
        host.boot(f"ListenAddress=[{address}]:2222")
        (host.home / ".profile").write_text(
            "unset PIP_NO_INDEX\n"
            f"export PIP_CONFIG_FILE=/dev/null PIP_INDEX_URL={site.folder.as_uri()}"
        )
    (site.folder / "open").mkdir()
    (site.folder / "open").chmod(0o777)
    (site.folder / "open/tool").touch(0o755)
    keys = {
        "provider": {"head_ip": addresses[0], "worker_ips": addresses[1:]},
        "file_mounts": {"~": "open"},
        "head_start_ray_commands": f"ray start --head {SMALL}",
        "worker_start_ray_commands": [],
        "raylite": {"use_index": True},
    }
    # The user's own configuration does not turn off the check of host keys.
    with (site.folder / "ssh_config").open("a") as file:
        file.write("StrictHostKeyChecking no\n")
    site.describe(*hosts, auth={"ssh_port": 2222}, **keys)
    assert "host key is unknown" in site.run("up", code=1).stderr
    mode = hosts[0].home.stat().st_mode
    site.describe(*hosts, auth={"ssh_port": 2222, "ssh_accept_new_host_keys": True}, **keys)
    assert f"up at [{addresses[0]}]:6379: 2 nodes" in site.run("up").stdout
    assert f"  {addresses[1]}  " in site.run("exec", "ray status").stdout  # The node's name.
    assert hosts[0].home.stat().st_mode == mode and os.access(hosts[1].home / "tool", os.X_OK)
    (site.folder / "open/more").touch()
    assert site.run("rsync-up").stderr.count("Sent 1 file") == 2
    (hosts[0].home / "tool").write_text("new")
    site.describe(*hosts, auth={"ssh_port": 2222}, **{**keys, "file_mounts": {"tool": "open/tool"}})
    site.run("rsync-down")
    assert (site.folder / "open/tool").read_text() == "new"


def test_no_program_is_given_the_token(site):
    hosts = site.add_host(), site.add_host()
    site.describe(*hosts)
    trace = site.folder / "trace"
    strace = ["strace", "-f", "-v", "-s100000", "-etrace=execve", "-A", "-o", trace]
    servers = [f"-p{next(iter(host.processes()))}" for host in hosts]
    with subprocess.Popen([*strace, *servers], stderr=subprocess.PIPE) as tracer:
        try:
            assert all(b"attached" in tracer.stderr.readline() for _ in hosts)
            threading.Thread(target=tracer.stderr.read).start()
            with site.laptop.entered():
                command = [*strace, sys.executable, "-m", "raylite", "up", "-v", site.file]
                done = subprocess.run(command, capture_output=True, text=True, check=True)
        finally:
            tracer.terminate()
    token = (hosts[1].cluster_folder() / "token").read_text().strip()
    calls = trace.read_text(errors="replace")  # Each exec, with its arguments and variables.
    assert calls.count("raylite._daemon.main") >= 2 and "ControlMaster=yes" in calls
    assert token not in calls + done.stdout + done.stderr


class Terminal:
    def __init__(self, site, command, *arguments):
        self.fd, theirs = pty.openpty()
        self.text = ""
        words = [
            "setsid",
            "--ctty",
            sys.executable,
            "-m",
            "raylite",
            command,
            site.file,
            *arguments,
        ]
        with site.laptop.entered():
            self.process = subprocess.Popen(
                words,
                stdin=theirs,
                stdout=theirs,
                stderr=theirs,
                env={**os.environ, "TERM": "xterm"},
            )
        os.close(theirs)

    def expect(self, text, answer=""):
        while text not in self.text:
            assert select.select([self.fd], [], [], PATIENCE_S)[0], self.text
            self.text += os.read(self.fd, 4096).decode(errors="replace")
        self.text = self.text.partition(text)[2]
        os.write(self.fd, answer.encode())
        return self

    def finish(self):
        code = self.process.wait(PATIENCE_S)
        os.close(self.fd)
        return code


def test_terminals_and_tunnels(site):
    head = site.add_host()
    (head.home / ".bashrc").write_text("PS1='ready> '\nexport TMUX_TMPDIR=~ SCREENDIR=/run/s\n")
    site.describe(head)
    site.run("up")
    shell = Terminal(site, "attach").expect("ready> ", "echo $((6 * 7)); sleep 999\n")
    shell.expect("42\r")
    wait_until(lambda: "sleep 999" in head.processes().values())
    os.write(shell.fd, b"\x03")
    shell.expect("ready> ", "ray status\n").expect("Nodes (1 alive)", "exit 5\n")
    assert shell.finish() == 5
    waiting = Terminal(site, "exec", "python -c 'print(6 * 7); input()'").expect("42\r", "\x03")
    assert waiting.expect("KeyboardInterrupt").finish() == 130

    for program in ("--tmux", "--screen"):
        site.run("exec", program, f"ray status | grep alive; touch ./{program}")
        wait_until((head.home / program).exists)
        shell = Terminal(site, "attach", program).expect("Nodes (1 alive)")
        assert shell.expect("ready>", "exit\n").finish() == 0

    server = site.begin("exec", "-p", 8000, "python -um http.server --bind 127.0.0.1 8000")
    server.wait_for("Serving")
    assert b".bashrc" in fetch(site, "http://127.0.0.1:8000/")
    assert "port 8000" in site.run("exec", "-p", 8000, "true", code=1).stderr
    server.process.send_signal(signal.SIGINT)
    server.finish(130)

    assert Terminal(site, "down").expect("[y/N]", "n\n").finish() == 1 and head.daemons()
    (pid,) = head.daemons()
    assert Terminal(site, "down").expect("[y/N]", "y\n").finish() == 0 and has_exited(pid)


def fetch(site, url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with site.laptop.entered(), opener.open(urllib.request.Request(url, headers=headers)) as page:
        return page.read()


def test_the_dashboard_is_reached_through_a_tunnel(site):
    head = site.add_host()
    site.describe(head)
    site.run("up")
    assert "extras: [dashboard]" in site.run("dashboard", code=1).stderr
    head.provide(*with_requirements("prometheus-client", "starlette", "uvicorn"))
    with site.laptop.entered():
        taken = socket.create_server(("127.0.0.1", 8265))
    with taken:
        assert "port 8265" in site.run("dashboard", "-p", 8265, code=1).stderr
        tunnel = site.begin("dashboard")
        url, token = tunnel.wait_for("The dashboard is at").split("#token=")
    assert b"raylite" in fetch(site, f"{url}metrics", token) and ":8265" not in url
    with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
        fetch(site, f"{url}metrics")
    refusal.value.close()
    head.halt()
    assert "connection was lost" in tunnel.finish(1).stderr
    head.boot()
    assert "No node is running" in site.run("dashboard", code=1).stderr


def with_requirements(*projects):
    for project in projects:
        yield project
        for each in map(Requirement, metadata.requires(project) or ()):
            if each.marker is None or each.marker.evaluate({"extra": ""}):
                yield from with_requirements(each.name)
