"""Hosts that run a real sshd, and a laptop that launches clusters on them.

Each host has its own network, processes, home and temp folder, so nothing that runs there can
reach anything else on this machine. Keys, known hosts and configuration are all in one folder.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import yaml

import raylite
from support.machines import Network
from support.scripts import Script
from support.waiting import has_exited, wait_until

# Hosts use the system's Python, as real ones do, if that has the version of this build.
PYTHON = shutil.which("python{}.{}".format(*sys.version_info), path="/usr/bin")
PYTHON = PYTHON or os.path.realpath(sys.executable)
SMALL = f"--num-cpus=1 --object-store-memory={2**25}"
_SSHD = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin")
_UNSHARE = "unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"
_SITE = ".local/lib/python{}.{}/site-packages".format(*sys.version_info)
_DEPENDENCIES = "cloudpickle", "hiredis", "numpy", "setproctitle"


def write_wheel(folder, project, version, tag, files, requires=()):
    folder.mkdir(exist_ok=True)
    info = f"{project}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {project}", f"Version: {version}"]
    files = {
        **files,
        f"{info}/METADATA": "\n".join(lines + [f"Requires-Dist: {each}" for each in requires]),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    path = folder / f"{project}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def zip_raylite(folder, **more_modules):
    """Make a wheel of the build that is being tested, without the libraries."""
    package = Path(raylite.__file__).parent
    files = {
        str(path.relative_to(package.parent)): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.suffix in (".py", ".so", ".js", ".css", ".html", ".svg")
        and path.relative_to(package).parts[0] not in ("tune", "rllib")
    }
    files |= {f"raylite/{name}.py": text for name, text in more_modules.items()}
    tag = "cp{0}{1}-cp{0}{1}-linux_{2}".format(*sys.version_info[:2], os.uname().machine)
    return write_wheel(folder, "raylite", raylite.__version__, tag, files, _DEPENDENCIES)


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


class SshHost:
    def __init__(self, site, machine, home):
        self.machine, self.ip = machine, machine.ip
        self.folder = site.folder / self.ip
        self.folder.mkdir()
        # The space is there to catch a path that is not quoted.
        self.home = home or self.folder / "my home"
        self.home.mkdir(exist_ok=True)
        self.public_key = make_key(self.folder / "host_key")
        self._process = None
        users = Path("/etc/passwd").read_text().splitlines()[1:]
        root = f"root:x:0:0::{self.home}:/bin/bash"
        (self.folder / "passwd").write_text("\n".join([root, *users, ""]))
        (self.folder / "sshd_config").write_text(
            f"""
            ListenAddress {self.ip}
            HostKey {self.folder}/host_key
            AuthorizedKeysFile {site.folder}/key.pub
            PidFile none
            StrictModes no
            PasswordAuthentication no
            KexAlgorithms curve25519-sha256
            SetEnv RAYLITE_TMPDIR={self.folder} RAYLITE_INCLUDE_DASHBOARD=0 PIP_NO_INDEX=1
            """
        )

    def provide(self, *projects):
        """Install packages on the host, as a distribution preinstalls them on a board."""
        site = self.home / _SITE
        site.mkdir(parents=True, exist_ok=True)
        for found in map(metadata.distribution, projects):
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(found.locate_file(name))
        return site

    def boot(self, *more_settings):
        script = f"""
            mount -t tmpfs run /run && mkdir /run/sshd
            mount --bind {shlex.quote(str(self.folder))}/passwd /etc/passwd
            exec {_SSHD} -D -e -f {shlex.quote(str(self.folder))}/sshd_config "$@"
        """
        words = [*_UNSHARE, "sh", "-ec", script, "sh", *(f"-o{each}" for each in more_settings)]
        log = self.folder / "sshd.log"
        with self.machine.entered(), log.open("wb") as output:
            self._process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stderr=output)
        wait_until(lambda: "listening" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()

    def processes(self):
        """Map the pid of each of the host's processes, as the test sees it, to its command line."""
        found = {}
        for process in psutil.Process(self._process.pid).children(recursive=True):
            try:
                if process.status() != psutil.STATUS_ZOMBIE:
                    found[process.pid] = " ".join(process.cmdline())
            except psutil.NoSuchProcess:
                continue
        return found

    def daemons(self):
        signs = "raylite::daemon", "raylite._daemon.main"
        return sorted(
            pid for pid, line in self.processes().items() if any(s in line for s in signs)
        )

    def cluster_folder(self, name="test"):
        return self.home / ".raylite/clusters" / name / self.ip

    def lines(self, name):
        path = self.home / name
        return path.read_text().split() if path.exists() else []

    def halt(self):
        """As when the power fails: every process of the host ends."""
        if self._process is not None:
            pids = list(self.processes()) if self._process.poll() is None else []
            self._process.kill()
            self._process.wait()
            self._process = None

            def have_ended():
                for pid in pids[:1]:  # The host's init, which this process has adopted.
                    if has_exited(pid) and psutil.pid_exists(pid):
                        os.waitpid(pid, 0)
                return all(map(has_exited, pids))

            wait_until(have_ended)


class Site:
    def __init__(self, folder):
        """Skips the test if this machine lacks what the hosts need, such as sshd."""
        for program, package in ((_SSHD, "openssh-server"), (shutil.which("rsync"), "rsync")):
            if not program:
                pytest.skip(f"needs {package}")
        if (Path(PYTHON).parents[1] / "conda-meta").exists():
            pytest.skip("needs a Python that is not conda's, which the launcher would install into")
        if not any(metadata.distributions(name="pip")):
            pytest.skip("needs pip")
        self.network = Network()
        if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
            self.network.close()
            pytest.skip("cannot make namespaces for mounts and processes")
        self.folder = folder
        self.file = folder / "cluster.yaml"
        self.known_hosts = folder / "known hosts"
        self.laptop = self.network.add_machine()
        self.hosts = []
        make_key(folder / "key")
        self.known_hosts.touch()
        (folder / "ssh_config").write_text("GlobalKnownHostsFile none\nIdentityAgent none\n")
        self.wheel = zip_raylite(folder / "wheelhouse")

    def add_host(self, is_known=True, home=None, packages=_DEPENDENCIES):
        host = SshHost(self, self.network.add_machine(), home)
        self.hosts.append(host)
        host.provide("pip", *packages)
        host.boot()
        if is_known:
            self.trust(host)
        return host

    def trust(self, host):
        with self.known_hosts.open("a") as file:
            file.write(f"{host.ip} {host.public_key}")

    def describe(self, head, *workers, provider=(), auth=(), raylite=(), **keys):
        """Write the cluster's file. Its start commands are those of Ray's defaults."""
        hosts = {"head_ip": head.ip, "worker_ips": [worker.ip for worker in workers]}
        login = {"ssh_user": "root", "ssh_private_key": "key", "ssh_config": "ssh_config"}
        content = {
            "cluster_name": "test",
            "provider": {"type": "local", **hosts, **dict(provider)},
            "auth": {**login, "ssh_known_hosts": self.known_hosts.name, **dict(auth)},
            "raylite": {"python": PYTHON, **dict(raylite)},
            "head_start_ray_commands": [
                "ray stop",
                f"ulimit -c 0; ray start --head --port=6379 {SMALL} --autoscaling-config=~/x.yaml",
            ],
            "worker_start_ray_commands": [
                "ray stop",
                f"ray start --address=$RAY_HEAD_IP:6379 {SMALL}",
            ],
            **keys,
        }
        self.file.write_text(yaml.safe_dump(content))

    def begin(self, command, *arguments):
        words = "-m", "raylite", command, self.file, *map(str, arguments)
        with self.laptop.entered():
            return Script(words, Path(tempfile.mkdtemp(dir=self.folder)), cwd=self.folder)

    def run(self, command, *arguments, code=0):
        """Run `raylite COMMAND cluster.yaml ARGUMENTS` to its end."""
        script = self.begin(command, *arguments)
        script.process.stdin.close()
        script.finish(code)
        assert "Traceback" not in script.stderr, script.stderr
        return script

    def close(self):
        for host in self.hosts:
            host.halt()
        self.network.close()
