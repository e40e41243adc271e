"""What each command does with its options, which `raylite._cli.launcher` has parsed."""

from __future__ import annotations

import os
import re
import shlex
import signal
import sys
from collections.abc import Callable
from typing import Any

from raylite._base.commands import Failure, warn
from raylite._ops.launcher import config, remote, rsync, ssh, wheels
from raylite._ops.launcher.config import Cluster
from raylite._ops.launcher.down import down
from raylite._ops.launcher.host import Host
from raylite._ops.launcher.preparation import abridge
from raylite._ops.launcher.up import Choices, up

Options = dict[str, Any]


def read_cluster(options: Options, is_for_up: bool = False) -> Cluster:
    path, name, folder = options["file"], options["cluster_name"], options.get("wheels")
    if re.match(r"\w+://", path):
        raise ValueError(f"{path} is a URL. Download the file, read it, and give its path.")
    if name is not None and not re.fullmatch(config.NAME, name, re.ASCII):
        raise ValueError(f"--cluster-name must be {config.NAME_RULE}, not {name!r}.")
    try:
        if folder is not None and (problem := wheels.problem_with(folder)):
            raise ValueError(problem)
        cluster = config.read(path, name, is_for_up, folder)
    except ModuleNotFoundError as error:  # The `launcher` extra is missing.
        raise ValueError(str(error)) from None
    for text in cluster.warnings if is_for_up else ():
        warn(text)
    if not options.get("check"):
        ssh.require_program("ssh", "openssh-client")
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Runs cleanups.
    return cluster


def run_up(options: Options) -> None:
    if options["redo_setup"] and options["restart_only"]:
        raise ValueError("--restart-only runs no setup. Leave it out, since --redo-setup restarts.")
    cluster = read_cluster(options, is_for_up=True)
    if (most := options["max_workers"]) is not None:
        if most < 0:
            raise ValueError(f"--max-workers must be 0 or more, not {most}.")
        del cluster.workers[most:]
    if options["check"]:
        print(_describe(cluster))
        return
    choices = Choices(
        no_restart=options["no_restart"],
        restart_only=options["restart_only"],
        redo_setup=options["redo_setup"],
        use_login_shells=not options["use_normal_shells"],
        show_output=options["verbose"],
    )
    print(up(cluster, choices))
    file = shlex.quote(cluster.path) + f" -n {cluster.name}" * bool(options["cluster_name"])
    print(f"  Run a script:  raylite submit {file} script.py")
    print(f"  Open a shell:  raylite attach {file}")
    print(f"  Watch it:      raylite dashboard {file}")
    print(f"  Stop it with:  raylite down {file}")


def _describe(cluster: Cluster) -> str:
    sections = {
        "Cluster": [cluster.name],
        "Head": list(dict.fromkeys([cluster.head, cluster.head_outside])),
        "Workers": cluster.workers,
        "User": [cluster.login.user or "as ssh chooses"],
        "Mounts": [f"{here} -> {there}" for there, here in cluster.mounts.items()],
        "Initialization": list(map(abridge, cluster.initialization_commands)),
        "Python": [cluster.python],
        "Wheels": [cluster.wheels or "none, so the hosts or their setup must provide raylite"],
    }
    for name, role in (("Head", cluster.head_role), ("Worker", cluster.worker_role)):
        sections[f"{name} setup"] = list(map(abridge, role.setup_commands))
        sections[f"{name} start"] = list(map(abridge, role.start_commands))
    return "\n".join(
        f"{'' if index else title + ':':<16}{line}"
        for title, lines in sections.items()
        for index, line in enumerate(lines)
    )


def run_down(options: Options) -> None:
    if options["keep_min_workers"]:
        raise ValueError("There is no autoscaler to keep workers for. Use `up --max-workers N`.")
    cluster = read_cluster(options)
    if not options["yes"] and os.isatty(0):
        what = "the workers of " * options["workers_only"]
        print(
            f"Stop {what}the cluster {cluster.name}, with all work there? [y/N] ",
            end="",
            flush=True,
        )
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Failure("Nothing was stopped.")
    print(down(cluster, options["workers_only"]))


def run_exec(options: Options) -> None:
    if not (words := options["words"]):
        raise ValueError("Give a command, as in: raylite exec cluster.yaml 'raylite status'.")
    _run(options, lambda _: words[0] if len(words) == 1 else shlex.join(words))


def run_submit(options: Options) -> None:
    script = options["script"]
    if not os.path.isfile(script):
        raise ValueError(f"There is no script {script}. Give a file of this machine.")
    arguments = [*shlex.split(options["args"] or ""), *options["words"]]

    def send(host: Host) -> str:
        target = f"{host.home}/{os.path.basename(script)}"
        host.upload(script, target)
        return f"PYTHONUNBUFFERED=1 {shlex.join(['raylite', 'run', target, *arguments])}"

    _run(options, send)


def run_attach(options: Options) -> None:
    program = options.pop("program")
    if options["new"] and not program:
        raise ValueError("--new applies only with --tmux or --screen.")
    if program:
        _run(options, lambda host: remote.attached(host, program, options["new"]))
    else:
        _run(options, remote.shell)


def _run(options: Options, make_command: Callable[[Host], str]) -> None:
    program, extra = options.get("program"), options.get("extra_screen_args")
    if extra is not None and program != "screen":
        raise ValueError("--extra-screen-args applies only with --screen.")
    if program and options["port_forward"]:
        raise ValueError(f"With --{program} this returns at once. Forward the port with `attach`.")
    cluster = read_cluster(options, is_for_up=options["start"])
    try:
        if options["start"]:
            print(up(cluster, Choices(no_restart=True)), file=sys.stderr)
        with remote.connected(cluster, options["node_ip"]) as host:
            remote.forward_ports(host, options["port_forward"] or ())
            command = make_command(host)
            if program:
                command = remote.detached(host, program, command, extra)
            options["exit_code"] = remote.execute(host, command)
        if program and not options["exit_code"]:
            print(f"It runs in {program}. See it with: raylite attach {cluster.path} --{program}")
    finally:
        if options.get("stop"):
            print(down(cluster, workers_only=False), file=sys.stderr)


def run_rsync_up(options: Options) -> None:
    _rsync(options, is_down=False)


def run_rsync_down(options: Options) -> None:
    _rsync(options, is_down=True)


def _rsync(options: Options, is_down: bool) -> None:
    source, target, name = options["source"], options["target"], options["node_ip"]
    if source is not None and not (source and target):
        raise ValueError("Give both SOURCE and TARGET, or neither to copy the file_mounts.")
    if name and options.get("all_nodes"):
        raise ValueError("Pass either --node-ip or --all-nodes.")
    if source and not is_down and not os.path.lexists(os.path.expanduser(source)):
        raise ValueError(f"This machine has no {source}. Correct the path.")
    cluster = read_cluster(options, is_for_up=not source)
    if not (source or cluster.mounts):
        raise ValueError(f"{cluster.path} has no file_mounts. Give SOURCE and TARGET.")
    ssh.require_program("rsync", "rsync")

    def copy(host: Host) -> None:
        host.begin("Copying", is_shown=False)
        if not source:
            count = rsync.copy_mounts(host, is_down)
        elif is_down:
            count = rsync.fetch(host, source, os.path.expanduser(target))
        else:
            count = rsync.send(host, os.path.expanduser(source), target)
        verb = "Fetched" if is_down else "Sent"
        host.progress.say(host.name, f"{verb} {count} file{'s' * (count != 1)}")

    is_for_all = options.get("all_nodes") or not (is_down or source or name)
    remote.on_hosts(cluster, None if is_for_all else name or cluster.head, copy)


def run_dashboard(options: Options) -> None:
    if not options["file"]:
        raise ValueError("--cluster-name applies only with a cluster's file. Give that too.")
    for name in ("dashboard_host", "stop", "json", "address", "token_file", "_temp_dir"):
        if options[name]:
            flag = "--" + name.removeprefix("dashboard").strip("_").replace("_", "-")
            raise ValueError(
                f"{flag} does not apply to a tunnel. Leave it out, or use it on the head: "
                f"raylite exec {options['file']} 'raylite dashboard {flag} ...'."
            )
    with remote.connected(read_cluster(options)) as host:
        remote.tunnel(host, options["dashboard_port"])
