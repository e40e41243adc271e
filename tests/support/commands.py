"""Stand-ins for separate machines on loopback: each has its own temp folder and token file."""

import os
import re
import signal
from pathlib import Path
from typing import NamedTuple

from raylite._client import discovery
from support.waiting import has_exited, wait_until

SMALL = "--node-ip-address=127.0.0.1", "--num-cpus=1", f"--object-store-memory={2**25}"


class Started(NamedTuple):
    address: str  # Of the head of this node's cluster.
    pid: int
    session: Path
    output: str

    @classmethod
    def by(cls, command):
        command.wait_for("  Stop it with")
        address, pid = re.search(r" at (\S+) \(pid (\d+)\)", command.stdout).groups()
        logs = Path(command.wait_for("  Its logs:"))
        return cls(address, int(pid), logs.parent, command.stdout + command.stderr)

    @property
    def log(self):
        return (self.session / "logs/daemon.log").read_text()


class Machine:
    def __init__(self, folder, start_python, **variables):
        folder.mkdir(exist_ok=True)
        self.root = folder / f"raylite-{os.geteuid()}"
        self.token_file = self.root / "cluster_token"
        self.variables = {"RAYLITE_TMPDIR": folder, **variables}
        self._start_python = start_python

    def python(self, *arguments, **popen_options):
        env = {**os.environ, **{name: str(value) for name, value in self.variables.items()}}
        return self._start_python(*map(str, arguments), env=env, **popen_options)

    def begin(self, *arguments, **popen_options):
        return self.python("-m", "raylite", *arguments, **popen_options)

    def run(self, *arguments, code=0):
        """Run the `raylite` command to its end."""
        return self.begin(*arguments).finish(code)

    def start_head(self, *flags):
        return Started.by(self.run("start", "--head", "--port=0", *SMALL, *flags))

    def join(self, address, *flags):
        return Started.by(self.run("start", "--address", address, *SMALL, *flags))

    def fail_to_join(self, address, *flags):
        """Start a node that must fail to join and leave no daemon. Return its error message."""
        command = self.run("start", "--address", address, *SMALL, *flags, code=1)
        assert command.stdout == "" and "Traceback" not in command.stderr
        assert not discovery.standalone_sessions(str(self.root))
        return command.stderr

    def close(self):
        sessions = discovery.standalone_sessions(str(self.root))
        pids = [record["pid"] for record in map(discovery.node_record, sessions) if record]
        for pid in reversed(pids):
            if not has_exited(pid):
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)
        wait_until(lambda: all(map(has_exited, pids)))
