"""A host, and the cluster's folder on it: ~/.raylite/clusters/CLUSTER/HOST.

The host's own name is in that path because hosts may share a home.
"""

from __future__ import annotations

import json
import posixpath
import shlex
import subprocess
from collections import deque
from collections.abc import Mapping
from typing import Any

from raylite._ops.launcher.config import Cluster
from raylite._ops.launcher.progress import Progress
from raylite._ops.launcher.ssh import Connection, HostFailure

END = "raylite-exit-code "  # Starts the last line of a step's output.
REPLY = "raylite-reply "  # Starts a line of JSON, by which a step returns a value.

_RECORD_VERSION = 1
_SHOWN_LINES = 40
_LOCK_S = 3  # A connection that has just ended may still hold the lock on its host.


class Host:
    def __init__(self, cluster: Cluster, name: str, progress: Progress) -> None:
        self.cluster = cluster
        self.name = name
        self.is_head = name == cluster.head
        self.progress = progress
        self.connection = Connection(cluster.login, cluster.head_outside if self.is_head else name)
        self.home = self.folder = self.token = ""
        self.is_prepared = False
        self.record: dict[str, Any] = {}  # What `up` has done on this host.

    def connect(self, to_change: bool = False) -> None:
        """Open the connection and read the host's record. `to_change` takes the host's lock."""
        self.begin("Connecting", is_shown=False)
        # The colons of an IPv6 address would split the path in PATH.
        place = f".raylite/clusters/{self.cluster.name}/{self.name.replace(':', '_')}"
        script = 'hello="free $HOME"'
        if to_change:
            script += (
                f'; umask 077; mkdir -p "$HOME"/{shlex.quote(place)} || exit'
                f'; exec 9>"$HOME"/{shlex.quote(place)}/lock; tries={_LOCK_S}'
                "; while command -v flock >/dev/null && ! flock -n 9; do tries=$((tries - 1))"
                '; [ $tries -lt 0 ] && hello="busy $HOME" && break; sleep 1; done'
            )
        verdict, _, self.home = self.connection.open(script).partition(" ")
        if verdict == "busy":
            raise HostFailure(
                "Another `raylite up` or `down` is at work there. Wait for it to end."
            )
        self.folder = posixpath.join(self.home, place)
        answer = self.connection.run(
            f"read {self.folder}",
            f"cd {self.path()} 2>/dev/null || exit 0\n[ -x run ] && printf yes\necho\n"
            'for file in token record; do printf "%s\\n" "$(cat $file 2>/dev/null)"; done',
        )
        is_prepared, self.token, record, *_ = [*answer.split("\n"), "", ""]
        self.is_prepared = bool(is_prepared)
        self.progress.hide(self.token)
        try:
            found = json.loads(record)
        except ValueError:  # With no record, everything is done again.
            return
        if isinstance(found, dict) and found.get("version") == _RECORD_VERSION:
            self.record = found

    def path(self, name: str = "") -> str:
        """A path in the cluster's folder, quoted for the shell."""
        return shlex.quote(f"{self.folder}/{name}")

    def resolve(self, path: str) -> str:
        """Make absolute a path that may start at the home folder."""
        if path == "~" or path.startswith("~/"):
            return self.home + path[1:]
        return posixpath.join(self.home, path)

    def begin(self, step: str, is_shown: bool = True) -> None:
        self.progress.begin(self.name, step, is_shown)

    def write(self, files: Mapping[str, str]) -> None:
        """Write files atomically and privately, with their contents in no command line."""
        lines = ["umask 077", f"cd {self.path()}", "mkdir -p bin lib"]
        for name, text in files.items():
            lines.append(f"printf %s {shlex.quote(text)} >{name}.new")
            lines += [f"chmod 700 {name}.new"] if text.startswith("#!") else []
            move = f"mv -f {name}.new {name}"
            # The next run rewrites other files, but a lost token would lock running nodes out.
            lines += ["sync token.new", move, "sync ."] if name == "token" else [move]
        self.connection.run(f"write to {self.folder}", "\n".join(lines))

    def note(self, **changes: Any) -> None:
        record = {**self.record, **changes, "version": _RECORD_VERSION}
        if record != self.record:
            self.write({"record": json.dumps(record)})
            self.record = record

    def upload(self, source: str, target: str) -> None:
        place, folder = shlex.quote(target), shlex.quote(posixpath.dirname(target))
        with open(source, "rb") as file:
            script = f"mkdir -p {folder}; cat >{place}.part; mv -f {place}.part {place}"
            self.connection.run(f"write {target}", script, file)

    def wrap(self, kind: str, command: str) -> str:
        """Return a line that runs a command as the cluster's, until this connection ends."""
        return f"cd && exec {self.path('run')} {kind} {shlex.quote(command)} {self.connection.pid}"

    def step(self, title: str, command: str, is_bare: bool = False) -> Any:
        """Run a command as the file's commands run, and return the command's reply, if any.

        Args:
            title: Names the command at the start of an error message.
            is_bare: Leaves the cluster's Python out of PATH.
        """
        script = self.wrap("bare" if is_bare else "step", command) + "\n"
        lines: deque[str] = deque(maxlen=_SHOWN_LINES)
        code = reply = None
        pipe = subprocess.PIPE
        with self.connection.start(
            "exec sh -s", stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT
        ) as process:
            try:
                with process.stdin:
                    process.stdin.write(script.encode(errors="surrogateescape"))
                for data in process.stdout:
                    line = data.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
                    if line.startswith(END):
                        code = int(line[len(END) :])
                        break
                    if line.startswith(REPLY):
                        reply = json.loads(line[len(REPLY) :])
                    elif line.strip():
                        lines.append(self.progress.output(self.name, line))
            except BrokenPipeError:
                pass
            if code is not None:
                process.terminate()  # Something in the background may hold the output open.
        if code is None:
            self.connection.check_is_alive(process.returncode)
            raise HostFailure(
                f"{title} did not finish. The host needs bash, and login files that start no other "
                "shell; --use-normal-shells skips those.",
                "\n".join(lines),
            )
        if code:
            is_cut = len(lines) == _SHOWN_LINES
            rest = f" All its output is in {self.folder}/step.log." * is_cut
            raise HostFailure(f"{title} exited with {code}.{rest}", "\n".join(lines))
        return reply

    def ask(self, title: str, *arguments: str) -> Any:
        """Run an action of `bootstrap` with the cluster's Python."""
        return self.step(title, self._action(*arguments))

    def stop_nodes(self) -> bool:
        """Stop the cluster's nodes on this host, and return whether any was running."""
        if not self.is_prepared:
            return False
        self.note(nodes=None)
        # With no raylite installed, the listing fails and `ray stop` has nothing to do.
        return bool(self.step("`raylite stop`", f"{self._action('ids')} 2>/dev/null; ray stop"))

    def _action(self, *arguments: str) -> str:
        return f'"$(<{self.path("python")})" {self.path("bootstrap.py")} {shlex.join(arguments)}'
