"""One connection to a host, through the system's `ssh`, which all commands for that host share.

The connection's own command reads a pipe from this process. So the connection ends, and frees
its lock on the host, even if this process is killed.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from typing import IO, Any

from raylite._base.commands import Failure

_CONNECT_S = 15
_LOGIN_S = 60
_CLOSE_S = 2
_MAX_FOLDER_BYTES = 60  # Of the control socket's folder. A socket's whole path has 108 bytes.
_HELLO = "raylite-hello "
_REMEDIES = {
    "HAS CHANGED": "Its host key is not the one on record. If you know why, remove the old one "
    "with `ssh-keygen -R`.",
    "Host key verification failed": "Its host key is unknown. Connect once with ssh and check the "
    "key, or trust keys at first sight with `ssh_accept_new_host_keys: true` under auth.",
    "Permission denied": "Check ssh_user and ssh_private_key under auth. raylite asks for no "
    "password, so add a key that has a passphrase to ssh-agent.",
    "Could not resolve": "Check its name in the file.",
    "Connection refused": "Check that sshd runs there, and ssh_port under auth.",
    "timed out": "Check that it is on, and that a firewall lets ssh through.",
    "No route": "Check that it is on, and its address in the file.",
}


class HostFailure(Failure):
    """What went wrong on one host, and what was printed there."""

    def __init__(self, problem: str, output: str = "") -> None:
        lines = output.strip("\r\n").splitlines()
        super().__init__("\n".join([problem, *(f"  | {line}".rstrip() for line in lines)]))


@dataclass(frozen=True)
class Login:
    user: str
    port: int | None
    key: str | None
    proxy_command: str
    config: str | None
    known_hosts: str | None
    accepts_new_keys: bool

    def command(self) -> list[str]:
        """Return ssh with its options, which win over the user's own configuration of ssh."""
        words = ["ssh"]
        settings: dict[str, object] = {
            "BatchMode": "yes",
            "StrictHostKeyChecking": "accept-new" if self.accepts_new_keys else "yes",
            "UserKnownHostsFile": self.known_hosts and f'"{_literal(self.known_hosts)}"',
            "IdentityFile": self.key and f'"{_literal(self.key)}"',
            "IdentitiesOnly": self.key and "yes",
            "ConnectTimeout": _CONNECT_S,
            "ServerAliveInterval": 10,
            "ServerAliveCountMax": 3,
            "ControlPersist": "no",
            "RemoteCommand": "none",
        }
        for name, value in settings.items():
            words += ["-o", f"{name}={value}"] if value else []
        for flag, given in (("-F", self.config), ("-l", self.user), ("-p", self.port)):
            words += [flag, str(given)] if given else []
        return words


def require_program(name: str, package: str) -> None:
    if shutil.which(name) is None:
        raise Failure(f"This needs the program {name}. Install it: Debian's package is {package}.")


class Connection:
    def __init__(self, login: Login, address: str) -> None:
        self.address = address
        self.pid = 0  # Of a process on the host that lives as long as this connection.
        self._login = login
        self._guard = threading.Lock()
        self._folder = ""
        self._master: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def open(self, script: str) -> str:
        """Connect, and run a line of `sh` that sets $hello, which is returned.

        The descriptors that the line opens stay open for as long as the connection does.
        """
        script += f'; echo; echo "{_HELLO}$$ $hello"; exec cat >/dev/null'
        proxy = self._login.proxy_command
        with self._guard:
            self._check_is_open()
            is_short = len(os.fsencode(tempfile.gettempdir())) < _MAX_FOLDER_BYTES - 20
            self._folder = tempfile.mkdtemp(prefix="raylite-", dir=None if is_short else "/tmp")
            command = [*self._login.command(), *(["-o", f"ProxyCommand={proxy}"] if proxy else [])]
            command += ["-o", "ClearAllForwardings=yes", "-o", "ControlMaster=yes", *self._socket]
            with open(f"{self._folder}/errors", "wb") as errors:
                master = self._master = subprocess.Popen(
                    [*command, "-T", "--", self.address, f"exec sh -c {shlex.quote(script)}"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    start_new_session=True,  # Ctrl-C must end the commands, not the connection.
                )
        assert master.stdout is not None
        timer = threading.Timer(_LOGIN_S, master.terminate)
        timer.start()
        try:
            with master.stdout:
                for line in master.stdout:
                    if line.startswith(_HELLO.encode()):
                        _, pid, hello = os.fsdecode(line).rstrip("\n").split(" ", 2)
                        self.pid = int(pid)
                        return hello
            is_late = timer.finished.is_set()
        finally:
            timer.cancel()
        master.wait()
        said = self._errors()
        remedy = next((text for sign, text in _REMEDIES.items() if sign in said), "")
        if is_late:
            remedy = f"The login took over {_LOGIN_S} s. Check that plain ssh gets a shell there."
        raise HostFailure(f"Cannot log in with ssh. {remedy}".rstrip(), said)

    @property
    def _socket(self) -> list[str]:
        return ["-S", _literal(f"{self._folder}/socket")]

    @property
    def client(self) -> list[str]:
        """An `ssh` command that uses this connection, and fails once the connection has ended."""
        self._check_is_open()
        settings = "ControlMaster=no", "ProxyCommand=false", "ClearAllForwardings=yes"
        options = [word for each in (*settings, "LogLevel=ERROR") for word in ("-o", each)]
        return [*self._login.command(), *options, *self._socket]

    def start(self, command: str, has_terminal: bool = False, **popen: Any) -> Any:
        words = [*self.client, "-t" if has_terminal else "-T", "--", self.address, command]
        return subprocess.Popen(words, **popen)

    def run(self, purpose: str, script: str, source: IO[bytes] | None = None) -> str:
        """Return what a script of `sh` prints. With no `source`, the script goes by stdin."""
        script = f"echo {_HELLO}\nset -e\n{script}\n"
        command = "exec sh -s" if source is None else f"exec sh -c {shlex.quote(script)}"
        pipe = subprocess.PIPE
        with self.start(command, stdin=source or pipe, stdout=pipe, stderr=pipe) as process:
            output, errors = process.communicate(None if source else os.fsencode(script))
        if process.returncode:
            self.check_is_alive(process.returncode)
            raise HostFailure(f"Cannot {purpose}.", errors.decode(errors="replace"))
        return os.fsdecode(output).partition(f"{_HELLO.strip()}\n")[2]

    def check_is_alive(self, exit_code: int) -> None:
        """Raise if the connection has ended. An exit code of 255 may be a command's, or ssh's."""
        self._check_is_open()
        if exit_code == 255 and self._control("check").returncode:
            raise HostFailure("The ssh connection was lost. Run the command again.", self._errors())

    def forward(self, port: int, host: str, host_port: int) -> bool:
        """Forward a loopback port to `host`. Return whether the local port was free."""
        target = f"[{host}]" if ":" in host else host
        return not self._control(
            "forward", "-L", f"127.0.0.1:{port}:{target}:{host_port}"
        ).returncode

    def host_name(self) -> str:
        """Return the name or address that ssh dials, with any alias resolved."""
        done = subprocess.run(
            [*self._login.command(), "-G", "--", self.address], capture_output=True
        )
        settings = (line.partition(" ") for line in os.fsdecode(done.stdout).splitlines())
        return next((value for name, _, value in settings if name == "hostname"), self.address)

    def wait(self) -> HostFailure:
        assert self._master is not None
        self._master.wait()
        return HostFailure("The ssh connection was lost.", self._errors())

    def close(self) -> None:
        """End the connection and the commands that use it. Any thread may call this."""
        with self._guard:
            master, self._master, self._is_closed = self._master, None, True
            if master is not None:
                assert master.stdin is not None
                master.stdin.close()
                master.terminate()
                try:
                    master.wait(_CLOSE_S)
                except subprocess.TimeoutExpired:
                    master.kill()
                    master.wait()
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _control(self, *words: str) -> subprocess.CompletedProcess[bytes]:
        command = ["ssh", "-F", os.devnull, *self._socket, "-O", *words, "--", self.address]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise HostFailure("The command was interrupted.")

    def _errors(self) -> str:
        self._check_is_open()
        with open(f"{self._folder}/errors", errors="replace") as file:
            return file.read()


def _literal(path: str) -> str:
    return path.replace("%", "%%")
