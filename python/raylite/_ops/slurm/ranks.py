"""What one Slurm task does. Rank 0 starts the head and runs the command, and other ranks join."""

from __future__ import annotations

import fcntl
import glob
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from raylite import exceptions
from raylite._base import addresses
from raylite._base.commands import Failure
from raylite._base.memory import format_bytes
from raylite._base.notices import say
from raylite._base.sessions import Session, temp_root
from raylite._base.tokens import head_token
from raylite._client import connecting, launch, node_settings
from raylite._client.job_inheritance import FILE_VARIABLE, lead_to, lifeline
from raylite._ops.slurm import barrier
from raylite._ops.slurm.rendezvous import Rendezvous
from raylite._ops.slurm.step import Step
from raylite._protocol import requests
from raylite._protocol.settings import ClusterSettings

_ANSWER_S = 30.0
_ENDING = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
_WARNING = signal.SIGUSR1, signal.SIGUSR2  # What `--signal` and `scancel --signal` often send.
_CANNOT_START = OSError, ValueError, exceptions.RayError


class Rank:
    def __init__(self, step: Step, settings: dict[str, Any], options: dict[str, Any]) -> None:
        """`options` are those of `init`, and `settings` the command's other flags."""
        self._step = step
        self._settings = settings
        self._options = options
        self._cleanup = ExitStack()

    def run(self, command: list[str]) -> int:
        """Return the command's exit code in rank 0, and 0 elsewhere, so that srun passes it on."""
        _handle(_ENDING, lambda number, _: sys.exit(128 + number))
        _handle(_WARNING, signal.SIG_IGN)  # Inherited by the daemon, which Slurm may signal too.
        base = temp_root(self._options["_temp_dir"])
        self._rendezvous = Rendezvous(self._step, self._settings["shared_dir"], base)
        with self._cleanup:
            try:
                self._cleanup.callback(self._rendezvous.withdraw)
                self._root = self._cleanup.enter_context(_own_folder(base, self._step))
                return self._follow() if self._step.rank else self._lead(command)
            finally:
                _handle(_ENDING + _WARNING, signal.SIG_IGN)

    def _lead(self, command: list[str]) -> int:
        step, settings = self._step, self._settings
        token, token_file = head_token(self._root, f"{self._root}/cluster_token")
        ip = self._ip() or addresses.default_ip()
        step.ask_for_totals()
        all_ranks = barrier.Barrier(step, self._rendezvous, settings["timeout"], settings["tls"])
        try:
            cluster, _ = node_settings.head_settings(
                self._root,
                port=0,
                tls=settings["tls"],
                token_file=token_file,
                node_timeout=settings["node_timeout"],
            )
            session, address = self._start_node(cluster, ip)
        except _CANNOT_START:
            if step.rank_count > 1:
                self._cleanup.callback(all_ranks.release)
                with suppress(Failure):
                    all_ranks.wait(ip, token, None)
            raise
        if step.rank_count > 1:
            self._cleanup.callback(all_ranks.release)
            all_ranks.wait(ip, token, address)
        say(_describe(session, address))
        return _run_command(command, session)

    def _follow(self) -> int:
        step, timeout_s = self._step, self._settings["timeout"]
        contents = barrier.await_rendezvous(step, self._rendezvous, timeout_s)
        step.totals, problem = contents["totals"], None
        if step.has_node and contents["head"] is not None:
            try:
                self._join(contents)
            except _CANNOT_START as error:
                problem = str(error)
        # The socket closes only as this process exits, which tells rank 0 that cleanup is done.
        fd = barrier.report(step, contents, problem, timeout_s, self._settings["tls"]).detach()
        _handle(_ENDING, signal.SIG_IGN)  # The command may need this node to save its work.
        with suppress(OSError):
            os.read(fd, 1)
        return 0

    def _join(self, contents: dict[str, Any]) -> None:
        token_file = f"{self._root}/cluster_token"
        with open(os.open(token_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(bytes.fromhex(contents["token"]))
        head = addresses.parse_address(contents["head"])
        tls = self._settings["tls"]
        cluster = node_settings.join_settings(
            self._root, "node", head, tls=tls, token_file=token_file
        )
        self._start_node(cluster, self._ip())

    def _ip(self) -> str | None:
        if self._settings["interface"] is not None:
            return addresses.interface_ip(self._settings["interface"])
        return "127.0.0.1" if self._step.has_one_machine else None

    def _start_node(self, cluster: ClusterSettings, ip: str | None) -> tuple[Session, str]:
        self._step.take_all_cpus()
        own = {"_temp_dir": self._root, "_node_ip_address": ip}
        options = self._step.node_options({**self._options, **own})
        self._cleanup.callback(self._keep_logs)
        pid, session, welcome = launch.start_node(options, cluster, ends_with_us=True)
        self._cleanup.callback(launch.await_exit, pid, session)
        self._cleanup.callback(os.kill, pid, signal.SIGTERM)
        return session, str(welcome["address"])

    def _keep_logs(self) -> None:
        logs, step = f"{self._root}/session_latest/logs", self._step
        if self._settings["keep_logs"] is not None and os.path.isdir(logs):
            target = f"{self._settings['keep_logs']}/{step.id}-rank{step.rank}-{step.machine}"
            try:
                shutil.copytree(logs, target, dirs_exist_ok=True)
            except OSError as error:
                say(f"Cannot keep the logs in {target}: {error}")


@contextmanager
def _own_folder(base: str, step: Step) -> Iterator[str]:
    """A temp folder that no other job's `init` or `raylite stop` looks in.

    The folder is locked while in use, so an unlocked one is a killed job's and is removed.
    """
    for old in glob.glob(f"{glob.escape(base)}/slurm-*-rank*"):
        with suppress(OSError), _locked(old) as fd:
            if os.fstat(fd).st_uid == os.geteuid():
                _remove(old)
    draft, path = tempfile.mkdtemp(dir=base), f"{base}/slurm-{step.name}-rank{step.rank}"
    with _locked(draft):
        os.rename(draft, path)
        try:
            yield path
        finally:
            _remove(path)


@contextmanager
def _locked(folder: str) -> Iterator[int]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield fd
    finally:
        os.close(fd)


def _remove(root: str) -> None:
    for path in glob.glob(f"{glob.escape(root)}/session_2*"):
        Session(path).remove_spill()
    shutil.rmtree(root, ignore_errors=True)


def _describe(session: Session, address: str) -> str:
    with connecting.observe(session) as runtime:
        nodes = runtime.client.request(requests.ListNodes(), timeout_s=_ANSWER_S)
    cpus, gpus, memory, store = (
        sum(node["Resources"].get(name, 0) for node in nodes)
        for name in ("CPU", "GPU", "memory", "object_store_memory")
    )
    return (
        f"The cluster at {address} has {len(nodes)} node{'s' * (len(nodes) > 1)}: {cpus:g} CPU, "
        f"{gpus:g} GPU, {format_bytes(memory + store)}. To look at it, on {nodes[0]['NodeName']}: "
        f"raylite status --temp-dir {os.path.dirname(session.path)}"
    )


def _run_command(command: list[str], session: Session) -> int:
    variables = {name: value for name, value in os.environ.items() if name != FILE_VARIABLE}
    lead_to(session, variables)
    early: list[int] = []
    _handle(_ENDING + _WARNING, lambda number, _: early.append(number))
    has_terminal = os.isatty(0)  # Under `srun --pty`, the command must stay in the foreground.
    try:
        process = subprocess.Popen(
            command, env=variables, start_new_session=not has_terminal, preexec_fn=lifeline()
        )
    except OSError as error:
        say(f"Cannot run {command[0]}: {error.strerror}. Check its name, mode and PATH.")
        return 127 if isinstance(error, FileNotFoundError) else 126
    _handle(_ENDING + _WARNING, lambda number, _: process.send_signal(number))
    if has_terminal:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the command by itself.
    for number in early:
        process.send_signal(number)
    code = process.wait()
    return 128 - code if code < 0 else code


def _handle(numbers: tuple[int, ...], handler: Callable[[int, Any], Any] | int) -> None:
    for number in numbers:
        signal.signal(number, handler)
