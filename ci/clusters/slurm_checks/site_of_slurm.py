"""A private Slurm: a login machine with the controller, and three compute machines.

Each machine has its own network, host name and `local` folder. All share `home`.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from raylite._base import cgroups
from support import PATIENCE_S, wait_until
from support.machines import Network

NODES = "n1", "n2", "n3"
CONTROLLERS = "freezer", "memory", "cpuset", "devices"
CONFIGURATION = """
ClusterName=test
SlurmctldHost=login({login})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/local/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/local/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/local/slurmd.pid
ProctrackType=proctrack/{tracking}
TaskPlugin=task/affinity{cgroup_plugin}
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
DefMemPerCPU=500
GresTypes=gpu
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=20
MessageTimeout=30
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def has_cgroups_v1():
    groups = [cgroups.ancestry(controller) for controller in CONTROLLERS]
    return all(each and each[0].version == 1 for each in groups)


class Site(ExitStack):
    def __init__(self, folder, tracking):
        super().__init__()
        self.folder, self.tracking = folder, tracking
        self.home, self.local = folder / "home", folder / "local"
        self.variables = {
            **{name: value for name, value in os.environ.items() if not name.startswith("SLURM")},
            "SLURM_CONF": str(folder / "slurm.conf"),
            "HOME": str(self.home),
            "RAYLITE_TMPDIR": str(self.local),
            "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        }
        self._count = 0

    def start(self):
        network = self.enter_context(closing(Network()))
        self.machines = {name: network.add_machine() for name in ("login", *NODES)}
        for name in ("home", "local", "state", *(f"disks/{each}" for each in self.machines)):
            (self.folder / name).mkdir(parents=True)
        self._configure()
        munge = [f"--{kind}-file={self.local}/munge.{kind}" for kind in ("pid", "seed")]
        munge += [f"--key-file={self.folder}/munge.key", f"--socket={self.local}/munge.socket"]
        for name in self.machines:
            self._serve(name, "munged", "--foreground", "--force", *munge)
            wait_until((self.folder / f"disks/{name}/munge.socket").exists)
        self._serve("login", "slurmctld", "-D")
        for name in NODES:
            self._serve(name, "slurmd", "-D", "-N", name, has_cgroups=self.tracking == "cgroup")
        self.await_idle()

    def await_idle(self):
        wait_until(lambda: self.ask("sinfo", "-h", "-o", "%T %D") == f"idle {len(NODES)}")

    def begin(self, *command, on="login", before="", **variables):
        """Start a command on a machine. Its output goes to a file, which `output()` reads."""
        self._count += 1
        path = self.folder / f"{self._count}-{on}-{command[0]}.out"
        script = f"""
            hostname {on}
            mount --bind {self.folder}/disks/{on} {self.local}
            mount --bind {self.folder}/hosts /etc/hosts
            {before}
            exec {shlex.join(map(str, command))}
        """
        with self.machines[on].entered(), path.open("wb") as file:
            process = subprocess.Popen(
                ["unshare", "--uts", "--mount", "sh", "-ec", script],
                env={**self.variables, **variables},
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        process.output = path.read_text
        return process

    def ask(self, *command, **options):
        process = self.begin(*command, **options)
        process.wait(PATIENCE_S)
        return process.output().strip()

    def leftovers(self):
        """Return what raylite has on any machine's disk or in `home`, and its processes."""
        files = [*self.folder.glob("disks/*/raylite-*/*"), *self.home.glob(".raylite*")]
        processes = []
        for process in psutil.process_iter():  # Only those of this pid namespace.
            with suppress(psutil.Error):
                if re.search(r"raylite(::| slurm|\._)|train\.py", " ".join(process.cmdline())):
                    processes.append(process.cmdline())
        return files + processes

    def _configure(self):
        folder, ips = self.folder, {name: each.ip for name, each in self.machines.items()}
        size = "CPUs=2 Sockets=1 CoresPerSocket=2 RealMemory=4000 Gres=gpu:4"
        text = CONFIGURATION.format(
            folder=folder,
            login=ips["login"],
            tracking=self.tracking,
            cgroup_plugin=",task/cgroup" * (self.tracking == "cgroup"),
            nodes="\n".join(f"NodeName={name} NodeAddr={ips[name]} {size}" for name in NODES),
        )
        (folder / "slurm.conf").write_text(text)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\n")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        for number in range(4):
            os.mknod(folder / f"gpu{number}", 0o20666, os.stat(os.devnull).st_rdev)
        hosts = {"localhost": "127.0.0.1", **ips}
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items()))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

    def _serve(self, machine, *command, has_cgroups=False):
        before = ""
        if has_cgroups:
            # Slurm sees only new children of this process's own cgroups, as if they were the roots.
            mounts = ["mount -t tmpfs none /sys/fs/cgroup"]
            for controller in CONTROLLERS:
                before += f"echo $$ > {self._make_cgroup(controller, machine)}/cgroup.procs\n"
                point = f"/sys/fs/cgroup/{controller}"
                mounts.append(f"mkdir {point}; mount -t cgroup -o {controller} none {point}")
            script = "; ".join([*mounts, f"exec {shlex.join(command)}"])
            command = "unshare", "--cgroup", "sh", "-ec", script
        process = self.begin(*command, on=machine, before=before)
        self.callback(process.wait)
        self.callback(process.kill)

    def _make_cgroup(self, controller, machine):
        parent = Path(cgroups.ancestry(controller)[0].folder)
        folder = parent / f"raylite-slurm-{os.urandom(4).hex()}-{machine}"
        folder.mkdir()
        self.callback(wait_until, lambda: _remove_cgroup(folder))
        for name in ("cpuset.cpus", "cpuset.mems") if controller == "cpuset" else ():
            (folder / name).write_text((parent / name).read_text())
        return folder


def _remove_cgroup(top):
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError, psutil.Error):
            for pid in Path(folder, "cgroup.procs").read_text().split():
                psutil.Process(int(pid)).kill()
            os.rmdir(folder)
    return not top.exists()
