"""The cluster's file: the keys of Ray's on-premises launcher, and a few of raylite's own."""

from __future__ import annotations

import ipaddress
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from raylite._base.validators import show
from raylite._ops.launcher import wheels
from raylite._ops.launcher.document import Document, Value
from raylite._ops.launcher.ssh import Login

NAME = r"\w[\w.-]{0,62}"
NAME_RULE = "a name of ASCII letters, digits, dots, dashes and underscores"

_NO_SCALING = "There is no autoscaler: every host in worker_ips is started."
_NO_TYPES = "Hosts have no types. Give resources and labels in the start commands."
_REFUSED = {
    "docker": "raylite runs on the hosts themselves. Remove the section, and install what the "
    "image held with setup_commands.",
    "cluster_synced_files": "Put those files on this machine, and list them in file_mounts.",
    "available_node_types": _NO_TYPES,
    "head_node_type": _NO_TYPES,
    "head_node": _NO_TYPES,
    "worker_nodes": _NO_TYPES,
    "no_restart": "Pass --no-restart to `raylite up`.",
    "coordinator_address": "Name the hosts with head_ip and worker_ips.",
}
_IGNORED = ("upscaling_speed", "idle_timeout_minutes")
_SECTIONS = {
    "provider": "type head_ip external_head_ip worker_ips use_internal_ips coordinator_address",
    "auth": """ssh_user ssh_private_key ssh_public_key ssh_proxy_command
        ssh_port ssh_config ssh_known_hosts ssh_accept_new_host_keys""",
    "raylite": "wheels python extras use_index tls",
}
_TOP = """
    cluster_name provider auth raylite metadata auth_mode min_workers max_workers
    file_mounts file_mounts_sync_continuously rsync_exclude rsync_filter
    initialization_commands setup_commands head_setup_commands worker_setup_commands
    head_start_ray_commands worker_start_ray_commands upscaling_speed idle_timeout_minutes
    docker cluster_synced_files available_node_types head_node_type head_node worker_nodes
    no_restart
"""
_PLACES = dict.fromkeys(_TOP.split(), "at the top level") | {
    key: f"under {section}" for section, keys in _SECTIONS.items() for key in keys.split()
}
_DROPPED_FLAGS = {  # Of `ray start`. The hosts leave them out.
    "--autoscaling-config": "There is no autoscaler: `raylite up` starts the workers itself.",
    "--block": "A start command must return, and the node runs on without it.",
}
# `ray start` or `ray stop` by a path, or under a program that drops the variables by which `ray`
# means raylite. Such a `ray stop` would end the user's Ray clusters.
_REAL_RAY = re.compile(
    r"(?m)^[^#\n]*?(?<![\w.-])("
    r"(?:(?:sudo|doas|su|runuser|ssh|docker|podman|systemd-run|env +-i)\s[^#;&|\n]*?(?<![\w.-])"
    r"|[^\s#]*/(?=ray ))(ray(?:lite)? +(?:start|stop))\b)"
)
_DEFAULT_WHEELS = ("wheelhouse", "dist")


@dataclass(frozen=True)
class Role:
    setup_commands: list[str]
    start_commands: list[str]


@dataclass(frozen=True)
class Cluster:
    path: str
    name: str
    head: str  # The head's address for the workers.
    head_outside: str  # The head's address for the launching machine.
    workers: list[str]
    login: Login
    mounts: dict[str, str]  # Paths on the launching machine, by their paths on the hosts.
    rsync_options: list[str]
    initialization_commands: list[str]
    head_role: Role
    worker_role: Role
    wheels: str | None
    python: str
    extras: list[str]
    uses_index: bool
    uses_tls: bool | None  # None leaves the choice to the start commands.
    warnings: list[str]


def read(path: str, name: str | None, is_for_up: bool, wheel_folder: str | None = None) -> Cluster:
    """Only `up` needs the mounts and wheels to exist, so `down` works after they have gone."""
    document = Document(path)
    top = _section(document.root, _TOP)
    provider, auth, own = (_section(top[key], keys) for key, keys in _SECTIONS.items())
    _note_unused(top, provider)
    head, workers = _hosts(top, provider)
    files = _Files(path)
    head_role, worker_role, initialization = _roles(top)
    if is_for_up and wheel_folder is None:
        wheel_folder = _wheel_folder(own["wheels"], files)
    patterns = {key: [each.text() for each in top[key].items()] for key in top if "rsync" in key}
    return Cluster(
        path=path,
        name=name or top["cluster_name"].matching(NAME, NAME_RULE) or "default",
        head=head,
        head_outside=_host(provider["external_head_ip"]) or head,
        workers=workers,
        login=_login(auth, files),
        mounts=_mounts(top["file_mounts"], files, is_for_up),
        rsync_options=[f"--exclude={pattern}" for pattern in patterns["rsync_exclude"]]
        + [f"--filter=dir-merge,- {file}" for file in patterns["rsync_filter"]],
        initialization_commands=initialization,
        head_role=head_role,
        worker_role=worker_role,
        wheels=wheel_folder,
        python=own["python"].text("the path of a Python on the hosts") or "python3",
        extras=[each.matching(NAME, "an extra, such as tune") for each in own["extras"].items()],
        uses_index=own["use_index"].flag(),
        uses_tls=None if own["tls"].is_empty else own["tls"].flag(),
        warnings=document.finish(),  # Last, so that every mistake has been noted.
    )


def _section(value: Value, keys: str) -> dict[str, Value]:
    return value.section(keys.split(), _PLACES)


def _note_unused(top: dict[str, Value], provider: dict[str, Value]) -> None:
    for key, value in (top | provider).items():
        if key == "docker" and all(
            each.is_empty or "image" not in name for name, each in value.pairs().items()
        ):
            continue  # With no image, Ray too runs on the hosts.
        if key in _REFUSED and not value.is_empty:
            value.mistake(f"raylite does not support {key}. {_REFUSED[key]}")
    if ignored := [key for key in _IGNORED if not top[key].is_empty]:
        top[ignored[0]].warn(f"raylite ignores {' and '.join(ignored)}. {_NO_SCALING}")
    if (value := top["file_mounts_sync_continuously"]).flag():
        value.warn(f"raylite ignores {value.name}. `up` and `rsync-up` send the files.")
    if (value := top["auth_mode"]).matching("token|disabled", "token or disabled") == "disabled":
        value.warn("raylite ignores auth_mode: disabled. Nodes always prove the cluster's token.")
    if (value := provider["use_internal_ips"]).flag() and not provider["external_head_ip"].is_empty:
        value.mistake("use_internal_ips contradicts external_head_ip. Remove one.")


def _hosts(top: dict[str, Value], provider: dict[str, Value]) -> tuple[str, list[str]]:
    section, kind = top["provider"], provider["type"].text()
    if not section.is_mapping:
        if section.is_empty:
            section.mistake("There is no provider. Add `provider: {type: local, head_ip: HOST}`.")
        return "", []
    if kind.lower() != "local":
        found = f"{show(kind)}, and raylite makes no machines" if kind else "missing"
        provider["type"].mistake(
            f"The provider's type is {found}. Write `type: local`, and name hosts that exist."
        )
    if provider["head_ip"].is_empty:
        provider["head_ip"].mistake("The provider has no head_ip. Add `head_ip: HOST` to it.")
    head = _host(provider["head_ip"])
    lines = {head: provider["head_ip"].line}
    for value in provider["worker_ips"].items():
        if (host := _host(value)) and host in lines:
            role = "the head, which runs work too" if host == head else f"on line {lines[host]} too"
            value.mistake(f"{host} is {role}. Remove it here.")
        elif host:
            lines[host] = value.line
    workers = list(lines)[1:]
    least, most = top["min_workers"].count(), top["max_workers"].count()
    if most is not None and least is not None and least > most:
        top["min_workers"].mistake(f"min_workers is above max_workers, {most}. Remove both.")
    if most is not None and most < len(workers):
        top["max_workers"].warn(f"max_workers leaves out {', '.join(workers[most:])}.")
        workers = workers[:most]
    if least is not None and least != len(workers):
        top["min_workers"].warn(f"raylite ignores min_workers. {_NO_SCALING}")
    return head, workers


def _host(value: Value) -> str:
    expected = "one host's name or IP address"
    text = value.text(expected)
    try:
        return str(ipaddress.ip_address(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        pass
    if "@" in text:
        hint = "Give the user as ssh_user, under auth."
    elif re.search(r"[\s,;]", text):
        hint = "Write several as a list: [10.0.0.6, 10.0.0.7]."
    elif re.fullmatch(r".+:\d+", text):
        hint = "Give ssh's port as ssh_port, under auth, and raylite's in the start commands."
    elif re.fullmatch(r"[\d.]+", text):
        hint = "An address has four numbers up to 255, with no leading zeros."
    elif re.fullmatch(r"YOUR_\w+|WORKER_NODE_\w+", text):
        hint = "Replace this placeholder."
    elif text and not re.fullmatch(r"\w[\w.-]{0,252}", text, re.ASCII):
        hint = "Write it as in 10.0.0.5 or node1.example."
    else:
        return text
    value.mistake(f"{value.name} must be {expected}, not {show(text)}. {hint}")
    return ""


class _Files:
    def __init__(self, path: str) -> None:
        self.folder = os.path.dirname(os.path.abspath(path))

    def find(self, value: Value, must_exist: bool = True) -> str | None:
        """A relative path starts at the working directory, as in Ray, or else beside the file."""
        if not (text := os.path.expanduser(value.text("a path"))):
            return None
        places = [os.path.abspath(text), os.path.normpath(os.path.join(self.folder, text))]
        if found := next(filter(os.path.exists, places), None):
            return found
        if must_exist:
            tried = " or ".join(dict.fromkeys(places))
            value.mistake(f"This machine has no {tried}. Correct the path of {value.name}.")
        return None


def _login(auth: dict[str, Value], files: _Files) -> Login:
    expected = "a port from 1 to 65535"
    if (port := auth["ssh_port"].count(expected)) is not None and not 0 < port < 65536:
        auth["ssh_port"].mistake(f"ssh_port must be {expected}, not {port}.")
    user = auth["ssh_user"].matching(r"\w[\w.@\\-]*\$?", "a user's name, such as ubuntu")
    if user == "YOUR_USERNAME":
        auth["ssh_user"].mistake("ssh_user is a placeholder. Give your name on the hosts.")
    if (key := files.find(auth["ssh_private_key"])) and key.endswith(".pub"):
        auth["ssh_private_key"].mistake("ssh_private_key names a public key. Remove the .pub.")
    accepts_new = auth["ssh_accept_new_host_keys"].flag()
    known_hosts = files.find(auth["ssh_known_hosts"], must_exist=not accepts_new)
    if known_hosts is None and (text := auth["ssh_known_hosts"].text("a path")):
        known_hosts = os.path.join(files.folder, os.path.expanduser(text))  # ssh creates the file.
    return Login(
        user=user,
        port=port,
        key=key,
        proxy_command=auth["ssh_proxy_command"].text("a command"),
        config=files.find(auth["ssh_config"]),
        known_hosts=known_hosts,
        accepts_new_keys=accepts_new,
    )


def _mounts(value: Value, files: _Files, must_exist: bool) -> dict[str, str]:
    mounts = {}
    for there, here in value.pairs().items():
        if here.is_empty or not there:
            here.mistake("A mount needs two paths. Write `PATH_ON_THE_HOSTS: PATH_HERE`.")
        elif re.match(r"~[^/]|\$", there):
            here.mistake(f"No shell expands {show(there)}. Start it with ~/ or with /.")
        elif found := files.find(here, must_exist):
            mounts[there] = found
    return mounts


def _roles(top: dict[str, Value]) -> tuple[Role, Role, list[str]]:
    commands = {
        key: [text for value in top[key].items() if (text := _command(value))]
        for key in top
        if key.endswith("_commands")
    }
    head, worker = (
        Role(
            commands["setup_commands"] + commands[f"{role}_setup_commands"],
            commands[f"{role}_start_ray_commands"] or [f"raylite start {flags}"],
        )
        for role, flags in (("head", "--head"), ("worker", '--address "$RAYLITE_HEAD_ADDRESS"'))
    )
    return head, worker, commands["initialization_commands"]


def _command(value: Value) -> str:
    """bash judges the syntax. What a command does, such as its flags, is judged on the host."""
    text = value.text("a command")
    if bash := shutil.which("bash"):
        done = subprocess.run(
            [bash, "-n", "-O", "extglob"], input=text, capture_output=True, errors="replace"
        )
        if done.returncode:
            problem = re.sub(r"^.*?line \d+: ", "", done.stderr.partition("\n")[0])
            value.mistake(
                f"bash cannot read this command: {problem}. Check its quotes and brackets."
            )
    if re.search(r"\\[ \t]+\n", text):
        value.mistake("A backslash here is followed by spaces, so it joins no lines. Remove them.")
    if found := _REAL_RAY.search(text):
        value.mistake(
            f"`{found[1]}` could run Ray itself, or nodes that `raylite down` would not find. "
            f"Write plain `{found[2]}`."
        )
    for flag, reason in _DROPPED_FLAGS.items():
        if re.search(rf"\bray(lite)? start\b.*\s{flag}\b", text, re.DOTALL):
            value.warn(f"raylite ignores {flag}. {reason}")
    return text


def _wheel_folder(value: Value, files: _Files) -> str | None:
    if value.is_empty:
        folders = [os.path.join(files.folder, name) for name in _DEFAULT_WHEELS]
        return next((folder for folder in folders if not wheels.problem_with(folder)), None)
    if (folder := files.find(value)) and (problem := wheels.problem_with(folder)):
        value.mistake(problem)
    return folder
