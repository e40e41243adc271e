"""Submit a command to a cluster as a job, and follow, stop or list such jobs."""

from __future__ import annotations

import argparse
import codecs
import json
import shlex
import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING, Any

from raylite._base.commands import Failure, add_ignored
from raylite._base.text import clip, safe, safe_in_colour, table
from raylite._cli.common import add_cluster_flags, add_log_flags, json_value
from raylite._protocol import requests
from raylite._protocol.jobs import OUTPUT_HEADING

if TYPE_CHECKING:
    from raylite._client.jobs.link import JobLink
    from raylite._protocol.specs import SubmissionRow

_QUIET_S = 2.0  # A job that starts within this time gets no message about its wait.
_SHOWN_CHARACTERS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    parsers = {}
    for action in (_submit, _status, _logs, _stop, _delete, _list):
        name = action.__name__[1:]
        each = parsers[name] = actions.add_parser(
            name, help=action.__doc__, description=action.__doc__
        )
        each.set_defaults(action=action, parser=each)
        if action not in (_submit, _list):
            each.add_argument("id", metavar="ID")
        add_cluster_flags(each)
        add_ignored(each, "--headers", "--verify")
        add_log_flags(each)

    add = parsers["submit"].add_argument
    add("--submission-id", "--job-id", metavar="ID", help="default: a random one")
    add("--working-dir", metavar="FOLDER", help="send this folder, and run the job in its copy")
    one = parsers["submit"].add_mutually_exclusive_group().add_argument
    one(
        "--runtime-env", metavar="FILE", type=read_runtime_env, help="a runtime_env in YAML or JSON"
    )
    one("--runtime-env-json", dest="runtime_env", metavar="JSON", type=json_value)
    add("--metadata-json", metavar="JSON", type=json_value, help="strings to keep in its record")
    add("--no-wait", action="store_true", help="return at once, and print the job's id")
    add("entrypoint", metavar="-- COMMAND", nargs=argparse.REMAINDER)
    add = parsers["submit"].add_argument_group("what the command itself holds").add_argument
    add("--entrypoint-num-cpus", metavar="N", type=float)
    add("--entrypoint-num-gpus", metavar="N", type=float)
    add("--entrypoint-memory", metavar="BYTES", type=int)
    add("--entrypoint-resources", metavar="JSON", type=json_value)
    add("--entrypoint-label-selector", metavar="JSON", type=json_value)
    parsers["logs"].add_argument("-f", "--follow", action="store_true", help="until the job ends")
    parsers["stop"].add_argument("--no-wait", action="store_true", help="do not wait for its end")
    for name in ("status", "list"):
        parsers[name].add_argument("--json", action="store_true", help="print every field as JSON")


def run(options: dict[str, Any]) -> None:
    from raylite._client.jobs.link import JobError, JobLink

    if options["action"] is _submit:
        options["entrypoint"] = _command_line(options["entrypoint"])
    try:
        link = JobLink(options["address"], options["token_file"], options["_temp_dir"])
        with closing(link):
            options["action"](link, options)
    except JobError as error:
        raise Failure(str(error)) from None


def _submit(link: JobLink, options: dict[str, Any]) -> None:
    """Run a command on the cluster, show its output, and exit with its exit code."""
    runtime_env = options["runtime_env"]
    if options["working_dir"] is not None and isinstance(runtime_env, dict | None):
        runtime_env = {**(runtime_env or {}), "working_dir": options["working_dir"]}
    needs = {
        name.removeprefix("entrypoint_"): value
        for name, value in options.items()
        if name.startswith("entrypoint_")
    }
    given = options["entrypoint"], options["submission_id"], runtime_env, options["metadata_json"]
    name = link.submit(*given, **needs)
    flags = {"address": "--address", "token_file": "--token-file", "_temp_dir": "--temp-dir"}
    words = [word for key, flag in flags.items() if options[key] for word in (flag, options[key])]
    where = shlex.join([*words, name])
    advice = f"  Follow it:  raylite job logs -f {where}\n  Stop it:    raylite job stop {where}"
    if options["no_wait"]:
        _say(f"The job {name} is submitted.\n{advice}")
        print(name)
        return
    _say(f"The job {name} is submitted. It goes on if this command ends.")
    try:
        record = _show_output(link, name, True)
    except (KeyboardInterrupt, ConnectionError):
        _say(f"No longer following the job {name}.\n{advice}")
        raise
    code = record["exit_code"] or 0
    if record["status"] != "SUCCEEDED":
        sys.exit(128 - code if code < 0 else code or 1)


def _status(link: JobLink, options: dict[str, Any]) -> None:
    """Say how a job is doing, or how it ended."""
    from raylite.job_submission._details import details_of

    record = link.record(options["id"])
    print(json.dumps(details_of(record).dict(), indent=2) if options["json"] else _describe(record))


def _logs(link: JobLink, options: dict[str, Any]) -> None:
    """Print a job's output."""
    _show_output(link, options["id"], options["follow"])


def _stop(link: JobLink, options: dict[str, Any]) -> None:
    """End a job, and every process that it has started."""
    from raylite._client.jobs.link import POLL_S

    link.stop(options["id"])
    record, started_at, has_said = link.record(options["id"]), time.monotonic(), False
    while record["end_time"] is None and not options["no_wait"]:
        if not has_said and time.monotonic() - started_at > _QUIET_S:
            has_said = True
            _say(f"Waiting for the job to end. It is killed after {record['grace_s']:g} s.")
        time.sleep(POLL_S)
        record = link.record(record["submission_id"])
    print(_describe(record))


def _delete(link: JobLink, options: dict[str, Any]) -> None:
    """Remove a job that has ended: its record, its logs and its files."""
    link.delete(options["id"])
    print(f"The job {options['id']} is deleted.")


def _list(link: JobLink, options: dict[str, Any]) -> None:
    """List the submitted jobs, oldest first."""
    from raylite.job_submission._details import details_of

    records = link.ask(requests.ListSubmissions())
    if options["json"]:
        print(json.dumps([details_of(record).dict() for record in records], indent=2))
    elif records:
        heading = ["ID", "STATUS", "EXIT", "SUBMITTED", "TIME", "NODE", "COMMAND"]
        print("\n".join(table([heading, *map(_row, records)])))
    else:
        print("No job has been submitted.")


def _row(record: SubmissionRow) -> list[str]:
    start_s = record["start_time"] / 1000
    end_s = time.time() if record["end_time"] is None else record["end_time"] / 1000
    minutes, seconds = divmod(max(round(end_s - start_s), 0), 60)
    return [
        record["submission_id"],
        record["status"],
        "-" if record["exit_code"] is None else str(record["exit_code"]),
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(start_s)),
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
        record["node_ip"] or "-",
        clip(record["entrypoint"], _SHOWN_CHARACTERS),
    ]


def _show_output(link: JobLink, name: str, follows: bool) -> SubmissionRow:
    from raylite._client.jobs.link import JobError

    started_at, said = time.monotonic(), None
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    try:
        for record, data in link.output(name, follows):
            if sys.stdout.isatty():
                sys.stdout.write(safe_in_colour(decode(data)))
            else:
                sys.stdout.buffer.write(data)
            sys.stdout.flush()
            is_late = record["status"] == "PENDING" and time.monotonic() - started_at > _QUIET_S
            if is_late and record["message"] != said:
                _say(said := record["message"])
    except JobError as error:
        if not follows:
            raise
        record = link.record(name)  # The output is gone, but the job's outcome is known.
        _say(str(error))
    if follows:
        _say(_describe(record).partition(f" {OUTPUT_HEADING}\n")[0])
    return record


def _describe(record: SubmissionRow) -> str:
    return safe(f"{record['submission_id']}: {record['status']}. {record['message']}", "\n\t")


def _say(text: str) -> None:
    print(safe(text, "\n\t"), file=sys.stderr, flush=True)


def _command_line(words: list[str]) -> str:
    """A single argument is a line for the shell, so that it can have pipes."""
    words = words[words[:1] == ["--"] :]
    if not words:
        raise ValueError("Give the command after --, as in: raylite job submit -- python train.py")
    return words[0] if len(words) == 1 else shlex.join(words)


def read_runtime_env(path: str) -> Any:
    from raylite._base import yaml_files

    try:
        documents = yaml_files.load(yaml_files.read(path, "runtime_env file"), path, "launcher")
    except (ValueError, ImportError) as error:
        hint = " For JSON itself, use --runtime-env-json." * path.lstrip().startswith("{")
        raise argparse.ArgumentTypeError(f"{error}{hint}") from None
    if len(documents) > 1:
        raise argparse.ArgumentTypeError(f"{path} has several documents. Merge them into one.")
    return documents[0] if documents else None
