"""Says why a worker died, from all that is known of it."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING

from raylite._base.exits import describe_exit
from raylite._base.limits import process_limit_reached

if TYPE_CHECKING:
    from raylite._daemon.node import Node
    from raylite._daemon.workers.processes import WorkerProcess

_STDERR_LINES = 20
_STACK_LINES = 30
_NATIVE_CRASH = "Native code crashed. The stack shows which Python call led there."
_ADVICE: dict[int, str] = {
    -signal.SIGSEGV: _NATIVE_CRASH,
    -signal.SIGBUS: _NATIVE_CRASH,
    -signal.SIGFPE: _NATIVE_CRASH,
    -signal.SIGABRT: "Native code called abort(). What it printed before usually says why.",
    -signal.SIGILL: "A library uses instructions that this CPU lacks. Install a build made for it.",
    -signal.SIGKILL: "Neither raylite nor the kernel's OOM killer sent that: another process did.",
    -signal.SIGTERM: "raylite did not send that: another process did.",
}
_EXIT_ADVICE = "Something in it called exit(). To fail a task, raise an exception instead."


def describe_death(node: Node, process: WorkerProcess, code: int | None) -> tuple[str, bool]:
    """Log and return the report, and whether the cause was a lack of memory."""
    worker = process.worker
    stderr = process.streams[1]
    memory_report = process.memory_report
    if memory_report is None and code == -signal.SIGKILL and not process.was_killed:
        memory_report = node.memory.claim_kernel_kill(worker)

    who = f"The worker (pid {worker.pid}, on node {node.ip}, id {node.node_id[:8]})"
    if worker.is_leaving and code == 0 and memory_report is None:
        # As after exit_actor(), whose call never returns. That is no news for the log.
        return f"{who} {describe_exit(code)}, after it had been asked to leave.", False
    if memory_report is not None:
        lines = [f"{who} {memory_report}"]
    elif process.was_disconnected:
        lines = [f"{who} was ended by raylite, because its messages were garbled."]
    elif process.was_killed and code == -signal.SIGKILL:
        why = "its node is stopping" if node.is_stopping else "of kill(), cancel() or its job's end"
        lines = [f"{who} was killed by raylite, because {why}."]
    else:
        advice = "" if code is None else _EXIT_ADVICE if code >= 0 else _ADVICE.get(code, "")
        when = "" if worker.has_started else " before it was ready"
        lines = [f"{who} {describe_exit(code)}{when}. {'' if when else advice}".rstrip()]
        # A library that is refused a thread tends to exit or abort, and to say little.
        if limit := process_limit_reached():
            lines.append(limit)

    printed, stack = _split_stack(stderr.tail.decode(errors="replace").splitlines())
    if stack:
        lines += ["Its Python stack, most recent call first:", *stack[:_STACK_LINES]]
    if printed:
        lines += ["The last lines of its stderr:", *(f"  {x}" for x in printed[-_STDERR_LINES:])]
    lines.append(f"Its log is {stderr.path}.")
    report = "\n".join(lines)
    stderr.log(f"{lines[0]}\n".encode())
    node.output.log(report)
    if not (worker.has_started or worker.is_leaving):
        node.workers.note_refusal(worker, report)
    return report, memory_report is not None


def _split_stack(lines: list[str]) -> tuple[list[str], list[str]]:
    """Separate what the worker printed from the stack that faulthandler added as it died."""
    printed: list[str] = []
    stack: list[str] = []
    target: list[str] | None = None  # Where the frames of the thread being dumped go.
    for line in lines:
        if line.endswith("(most recent call first):"):
            target = stack if line.startswith(("Current thread 0x", "Stack")) else []
            target.clear()
        elif target is not None and line.startswith("  "):
            target.append(line)
        elif line and not line.startswith("Extension modules:"):
            target = None
            printed.append(line)
    return printed, stack
