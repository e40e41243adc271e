"""Brings a host's files, Python and packages to what the file asks, doing only what is not done.

The host's record holds a digest of each step that has succeeded. A command's digest covers all
the earlier commands, so after a change or a failure the work goes on from that point.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import threading
from functools import cache
from typing import Any

from raylite._base.text import safe
from raylite._ops.launcher import rsync, wheels
from raylite._ops.launcher.host import Host
from raylite._ops.launcher.ssh import HostFailure

_reading = (
    threading.Lock()
)  # One host's thread reads the files, and other threads reuse the digests.


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def abridge(command: str) -> str:
    """Return a command's first line, without the passwords that URLs and variables may hold."""
    first, newline, _ = command.partition("\n")
    first = re.sub(r"(?<=://)[^\s/]*@", "***@", first)
    first = re.sub(r"(?i)((?:password|token|secret|key)=)\S+", r"\1***", first)
    return safe(f"{first[:77]}..." if newline or len(first) > 80 else first)


def prepare(host: Host, runs_setup: bool, may_replace_raylite: bool) -> None:
    cluster = host.cluster
    if cluster.mounts:
        host.begin("Comparing file_mounts", is_shown=False)
        if count := rsync.copy_mounts(host):
            host.progress.say(host.name, f"Sent {count} file{'s' * (count > 1)}")
    if runs_setup:
        _run_commands(host, "initialization", cluster.initialization_commands, None)
    facts = _choose_python(host)
    if cluster.wheels is not None:
        _install(host, cluster.wheels, facts, may_replace_raylite)
    if runs_setup:
        role = cluster.head_role if host.is_head else cluster.worker_role
        _run_commands(host, "setup", role.setup_commands, facts["environment"])


def _run_commands(host: Host, kind: str, commands: list[str], basis: object) -> None:
    digests = []
    for command in commands:
        with _reading:
            basis = digest(basis, command, _inputs(command, tuple(host.cluster.mounts.items())))
        digests.append(basis)
    for number, command in enumerate(commands, 1):
        if digests[number - 1] not in host.record.get(kind, ()):
            host.note(**{kind: digests[: number - 1]}, is_stale=True)
            host.begin(f"Running {kind} command {number} of {len(commands)}: {abridge(command)}")
            host.step(f"The {kind} command `{abridge(command)}`", command, kind != "setup")
            host.note(**{kind: digests[:number]})


@cache
def _inputs(command: str, mounts: tuple[tuple[str, str], ...]) -> list[str]:
    """The digests of the mounted files that a command names, such as requirements.txt."""
    words = set(re.findall(r"[^\s/'\"=;&|<>()]+", command))
    found = []
    for there, here in mounts:
        found += [here] if os.path.basename(there) in words and not os.path.isdir(here) else []
        for folder, inner, names in os.walk(here) if os.path.isdir(here) else ():
            inner[:] = sorted(name for name in inner if name != ".git")
            found += [os.path.join(folder, name) for name in sorted(words.intersection(names))]
        found += [here] if there.endswith("/") and os.path.basename(here) in words else []
    return [_file_digest(path) for path in found if os.path.isfile(path)]


@cache
def _file_digest(path: str) -> str:
    state = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()[:32]


def _choose_python(host: Host) -> dict[str, Any]:
    host.begin("Looking at Python", is_shown=False)
    name = host.cluster.python
    python = shlex.quote(host.resolve(name) if "/" in name else name)
    missing = (
        f"There is no {name}. Install it in initialization_commands, or name another as `python`, "
        "under `raylite` in the cluster's file."
    )
    command = (
        f"command -v {python} >/dev/null || {{ echo {shlex.quote(missing)}; exit 127; }}\n"
        f"{python} {host.path('bootstrap.py')} choose"
    )
    facts: dict[str, Any] = host.step("The check of Python", command, is_bare=True)
    if facts["environment"] != host.record.get("environment"):
        host.note(environment=facts["environment"], wheel=None, is_stale=True)
    return facts


def _install(host: Host, folder: str, facts: dict[str, Any], may_replace: bool) -> None:
    cluster = host.cluster
    tags = host.ask("The check of pip", "tags")
    if not (files := wheels.choose(folder, tags)):
        raise HostFailure(
            f"No wheel of raylite in {folder} fits this host, whose best tag is {tags[0]}. Add one "
            f"for its Python and architecture. There are: {wheels.describe(folder)}."
        )
    with _reading:
        digests = {file: _file_digest(os.path.join(folder, file)) for file in files}
    sent = host.record.get("sent", {})
    if sent != digests:  # Setup commands may need the other wheels, even if raylite's is old.
        new = [file for file in files if sent.get(file) != digests[file]]
        host.begin(f"Sending {len(new)} wheel{'s' * (len(new) != 1)}", is_shown=bool(new))
        old = [host.path(f"wheels/{file}") for file in sent if file not in digests]
        host.connection.run("remove old wheels", f"rm -f {' '.join(old)}")
        for file in new:
            host.upload(os.path.join(folder, file), f"{host.folder}/wheels/{file}")
        host.note(sent=digests)

    wanted = digest(digests[files[0]], sorted(cluster.extras))
    if facts["has_raylite"] and host.record.get("wheel") == wanted:
        return
    if facts["has_raylite"] and not may_replace:
        host.progress.say(host.name, f"{files[0]} waits for a run without --no-restart")
        return
    host.begin(f"Installing {files[0]}")
    host.note(wheel=None, is_stale=True)
    wheel = f"{host.folder}/wheels/{files[0]}"
    extras = f"[{','.join(cluster.extras)}]" if cluster.extras else ""
    pip = ["pip", "install", "--disable-pip-version-check", "--no-input", "--no-compile"]
    pip += [f"--find-links={host.folder}/wheels", *["--no-index"] * (not cluster.uses_index)]
    try:
        if facts["has_raylite"]:  # pip would keep another build of the same version.
            host.ask("pip", *pip, "--force-reinstall", "--no-deps", wheel)
        host.ask("pip", *pip, wheel + extras)
    except HostFailure as error:
        if cluster.uses_index or "No matching distribution" not in str(error):
            raise
        raise HostFailure(
            f"A package that raylite needs is missing. Put its wheel in {folder}, install it in "
            "initialization_commands, or let pip download it with `use_index: true` under "
            f"`raylite`. {error}"
        ) from None
    host.note(wheel=wanted)
