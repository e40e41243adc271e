"""`init` and `shutdown`, and how an address leads to a daemon."""

from __future__ import annotations

import atexit
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from raylite import exceptions
from raylite._base.green_threads import refuse_green_threads
from raylite._base.limits import describe_failure
from raylite._base.notices import say
from raylite._base.sessions import Session, live_sessions, temp_root
from raylite._base.version import __version__
from raylite._client import launch
from raylite._client import runtime as _runtime
from raylite._client.init_options import check_attach_options, check_init_options, wants_dashboard
from raylite._client.options import check_env_vars, is_plain_env
from raylite._client.own_daemon import OwnDaemon
from raylite._client.runtime import Runtime
from raylite._protocol import control
from raylite._protocol.runtime_env import SPEC_VARIABLE

if TYPE_CHECKING:
    from raylite._client.tooled_daemon import TooledDaemon

_TOOL_VARIABLES = "RAYLITE_DAEMON_GDB", "RAYLITE_DAEMON_WRAP", "RAYLITE_DAEMON_PRINT_COMMAND"

# A node to attach to, the head of a cluster with no node here, or None for a new local session.
_Target = Session | tuple[str, int] | None

VISIT_S = 30.0


class RayContext(Mapping[str, Any]):
    """What `init` returns: facts about the session. As a context manager, it shuts down."""

    def __init__(self, runtime: Runtime) -> None:
        self.dashboard_url: str = runtime.node["dashboard_url"]
        self.python_version = "{}.{}.{}".format(*sys.version_info)
        self.ray_version = __version__
        address = runtime.node.get("address") or runtime.session.path
        self.address_info: dict[str, Any] = {
            "address": address,
            "gcs_address": address,
            "node_id": runtime.node["node_id"],
            "node_ip_address": runtime.node["ip"],
            "redis_address": None,
            "session_dir": runtime.session.path,
            "webui_url": self.dashboard_url,
        }

    def __getitem__(self, key: str) -> Any:
        return self.address_info[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.address_info)

    def __len__(self) -> int:
        return len(self.address_info)

    def __repr__(self) -> str:
        return f"RayContext(address={self['address']!r})"

    def __enter__(self) -> RayContext:
        return self

    def __exit__(self, *_: object) -> None:
        shutdown()

    def disconnect(self) -> None:
        shutdown()


def init(
    address: str | None = None,
    *,
    num_cpus: int | None = None,
    num_gpus: int | None = None,
    resources: dict[str, float] | None = None,
    labels: dict[str, str] | None = None,
    object_store_memory: int | None = None,
    local_mode: bool = False,
    ignore_reinit_error: bool = False,
    include_dashboard: bool | None = None,
    log_to_driver: bool | None = None,
    namespace: str | None = None,
    runtime_env: dict[str, Any] | None = None,
    stall_timeout: float | None = None,
    **other_options: Any,
) -> RayContext:
    """Start a node that ends with this program, or attach to one that runs.

    Args:
        address: "local" starts a node. "host:port" or "ray://host:port" names a cluster's head;
            a machine with no node of that cluster needs its token, in the file that
            $RAYLITE_TOKEN_FILE names or in $RAYLITE_TOKEN. "auto" attaches to this user's newest
            node, and a session folder to that one. None means a node started by `raylite start`,
            else "local". $RAYLITE_ADDRESS, or $RAY_ADDRESS, replaces None and "auto".
        num_cpus: By default, what the affinity mask and the cgroup quota allow.
        num_gpus: By default, the visible NVIDIA GPUs.
        resources: Custom resources, by name.
        labels: What `label_selector` chooses nodes by.
        object_store_memory: Bytes of shared memory; by default 30% of what is available. What
            does not fit is spilled to disk.
        local_mode: Runs tasks and actors on threads of this process, so that breakpoints work.
        ignore_reinit_error: Makes a second call do nothing.
        include_dashboard: Serves the dashboard, at `dashboard_host` and `dashboard_port`, until
            this program ends, and prints its link.
        log_to_driver: Whether workers' output is printed here. It is by default.
        namespace: Where this job's named actors live.
        runtime_env: Variables, files and packages for all of this job's tasks and actors; see
            docs/runtime-environments.md.
        stall_timeout: Seconds after which work that cannot go on fails, instead of waiting.
        other_options: Ray's other options; docs/api.md says what becomes of each.
    """
    if (older := other_options.pop("redis_address", None)) is not None:
        if address not in (None, older):
            raise ValueError(
                f"Got both address={address!r} and redis_address={older!r}. Pass only address."
            )
        address = older
    options = {
        "num_cpus": num_cpus,
        "num_gpus": num_gpus,
        "resources": resources,
        "labels": labels,
        "object_store_memory": object_store_memory,
        "local_mode": local_mode,
        "include_dashboard": include_dashboard,
        "log_to_driver": log_to_driver,
        "namespace": namespace,
        "runtime_env": runtime_env,
        "stall_timeout": stall_timeout,
        **other_options,
    }
    check_init_options(options)
    refuse_green_threads()
    with _runtime.lock:
        if is_initialized():
            if not ignore_reinit_error:
                raise RuntimeError(
                    "init() was called twice. Call shutdown() first, or pass "
                    "ignore_reinit_error=True."
                )
        else:
            shutdown()  # What a dead daemon or a fork has left.
            try:
                _runtime.current = _open(address, options)
            except (OSError, RuntimeError) as error:
                if isinstance(error, ConnectionError):
                    raise
                raise exceptions.RaySystemError(describe_failure("start raylite", error)) from error
            if wants_dashboard(options):
                from raylite.dashboard._start import start_for_driver

                start_for_driver(_runtime.current, options)
        return RayContext(_runtime.require())


def is_initialized() -> bool:
    """Return whether this process is connected to a living node."""
    return _runtime.current is not None and not _runtime.current.client.closed


def shutdown(*, wait_for_processes: bool = False) -> None:
    """End this job, and its node if `init` started that. It always waits for the processes."""
    with _runtime.lock:
        runtime = _runtime.current
        if runtime is None or runtime.worker is not None:
            return
        try:
            runtime.leave()
        finally:
            _runtime.current = None
            _close(runtime)


def find_cluster(address: str | None, temp_dir: str | None) -> Session | tuple[str, int]:
    """Return what `visit` needs to reach a running cluster."""
    target = _find(address or "auto", temp_dir)
    if target is None:
        raise ValueError("The address 'local' names no running cluster. Give HOST:PORT or auto.")
    return target


@contextmanager
def visit(
    target: Session | tuple[str, int],
    temp_dir: str | None = None,
    token_file: str | None = None,
    timeout_s: float = VISIT_S,
) -> Iterator[Runtime]:
    """Attach to a cluster in order to ask it things, leaving this program's own link alone."""
    options: dict[str, Any] = {"log_to_driver": False, "is_onlooker": True, "timeout_s": timeout_s}
    cluster = _driver_settings(target, temp_dir, token_file)
    if cluster is not None:  # Apart, or polling would prune the logs of sessions that matter.
        options["_temp_dir"] = f"{temp_root(temp_dir)}/visits"
        cluster["is_onlooker"] = True
    runtime = _connect(target, options, cluster)
    try:
        yield runtime
    finally:
        _close(runtime)


def _close(runtime: Runtime) -> None:
    if runtime.daemon_pid is not None:
        OwnDaemon(runtime, runtime.daemon_pid).close()
        return
    runtime.close()
    if runtime.tool is not None:
        runtime.tool.await_exit()


def _open(address: str | None, options: dict[str, Any]) -> Runtime:
    if options.get("local_mode"):
        from raylite._worker.local.runtime import LocalRuntime, local_options

        return _connect(None, local_options(address, options), None, LocalRuntime)
    target = _find(address, options.get("_temp_dir"))
    if target is not None:
        check_attach_options(options)
    cluster = _driver_settings(target, options.get("_temp_dir"))
    runtime_env = options["runtime_env"] or {}
    if "RAYLITE_JOB_SETTINGS" in os.environ:
        from raylite._client.jobs.inheritance import inherit

        options = {**options, **inherit(target)}
    inherited = options.get("inherited", {})
    if is_plain_env(runtime_env) and SPEC_VARIABLE not in inherited:
        env_vars = {**inherited, **check_env_vars(runtime_env.get("env_vars"))}
        return _connect(target, {**options, "env_vars": env_vars}, cluster)
    from raylite._client.runtime_env.submission import Submission, read_spec

    with Submission() as submission, ExitStack() as undo:
        env_vars = submission.merge(inherited, runtime_env)
        runtime = _connect(target, {**options, "env_vars": env_vars}, cluster)
        undo.callback(_close, runtime)
        submission.upload(runtime)
        if read_spec(env_vars).get("config", {}).get("eager_install") is not False:
            runtime.client.tell("prepare_runtime_env")
        undo.pop_all()
    return runtime


def _driver_settings(
    target: _Target, temp_dir: str | None, token_file: str | None = None
) -> dict[str, Any] | None:
    """With no node here, a daemon with no resources joins the cluster for this program."""
    if not isinstance(target, tuple):
        return None
    return launch.join_settings(temp_root(temp_dir), "driver", target, token_file=token_file)


def _connect(
    target: _Target,
    options: dict[str, Any],
    cluster: dict[str, Any] | None,
    kind: type[Runtime] = Runtime,
) -> Runtime:
    tool = None
    with ExitStack() as undo:
        if isinstance(target, Session):
            pid, sock, session = None, _dial(target), target
        elif tool := _daemon_tool(options):
            undo.callback(tool.await_exit)
            pid, (sock, session) = None, tool.start(options, cluster)
        else:
            pid, sock, session = launch.start_daemon(options, is_standalone=False, cluster=cluster)
            undo.callback(launch.await_exit, pid, session)
        undo.enter_context(sock)
        if "timeout_s" in options:
            launch.expect_answer(sock, session, options["timeout_s"], pid)
        welcome, fds = launch.await_welcome(sock, session, cluster is not None, pid)
        with ExitStack() as undo_descriptors:
            undo_descriptors.callback(control.close_all, fds)
            _check_python(welcome)
            runtime = kind(sock, welcome, fds)
            undo_descriptors.pop_all()
        runtime.daemon_pid, runtime.tool = pid, tool
        undo.callback(runtime.close)
        try:
            runtime.service.start()
        except (
            RuntimeError
        ) as error:  # Explained now, while the daemon still counts against limits.
            raise exceptions.RaySystemError(describe_failure("start raylite", error)) from error
        runtime.join(_job_settings(options), options.get("timeout_s"))
        undo.pop_all()
    return runtime


def _daemon_tool(options: dict[str, Any]) -> TooledDaemon | None:
    if "is_onlooker" in options or not any(map(os.environ.get, _TOOL_VARIABLES)):
        return None
    from raylite._client.tooled_daemon import from_environment

    return from_environment()


def address_from_environment() -> str | None:
    return os.environ.get("RAYLITE_ADDRESS") or os.environ.get("RAY_ADDRESS") or None


def _find(address: str | None, temp_dir: str | None) -> _Target:
    if address is None or address == "auto":
        address = address_from_environment() or address
    if address == "local":
        return None
    if address is not None and address != "auto":
        if not isinstance(address, str):
            raise TypeError(f"address must be a string, not {address!r}.")
        if os.path.isabs(address):
            return Session(address)
        from raylite._base.addresses import parse_address

        head = parse_address(address)
        return launch.local_node(temp_root(temp_dir), head) or head
    root = temp_root(temp_dir)
    standalone = launch.standalone_sessions(root)
    if address is None:
        return standalone[0] if standalone else None
    sessions = standalone or live_sessions(root)
    if not sessions:
        raise ConnectionError(
            f"No raylite node of this user is running in {root}. Start one with "
            "`raylite start --head`, or give the address of a head."
        )
    return sessions[0]


def _dial(session: Session) -> socket.socket:
    try:
        return session.connect()
    except (FileNotFoundError, NotADirectoryError, ConnectionError, PermissionError) as error:
        raise ConnectionError(
            f"No raylite node of this user answers in {session.path} ({error.strerror}). Start "
            "one with `raylite start --head`."
        ) from None


def _check_python(welcome: dict[str, Any]) -> None:
    ours = "{}.{}".format(*sys.version_info)
    if welcome["python"] != ours:
        raise ConnectionError(
            f"The node runs Python {welcome['python']} and this program {ours}, and functions "
            "cannot pass between those. Use one version, or pass address='local'."
        )


def _job_settings(options: dict[str, Any]) -> dict[str, Any]:
    namespace, stall_timeout = options.get("namespace"), options.get("stall_timeout")
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        folder = "/"
    return {
        "namespace": os.urandom(16).hex() if namespace is None else namespace,
        "log_to_driver": options["log_to_driver"] is None or bool(options["log_to_driver"]),
        "stall_timeout": None if stall_timeout is None else float(stall_timeout),
        "env_vars": options.get("env_vars", {}),
        "folder": folder,
        "entrypoint": " ".join(sys.orig_argv)[:500].encode(errors="replace").decode(),
        "submission_id": os.environ.get("RAYLITE_JOB_SUBMISSION_ID"),
        "local_mode": bool(options.get("local_mode")),
        "ignores_unhandled_errors": any(
            os.environ.get(f"{prefix}_IGNORE_UNHANDLED_ERRORS", "0") not in ("", "0")
            for prefix in ("RAYLITE", "RAY")
        ),
        "is_onlooker": "is_onlooker" in options,  # It only asks things, and so hinders no drain.
        **({"submission": options["submission"]} if "submission" in options else {}),
    }


def _shut_down_at_exit() -> None:
    try:
        shutdown()
    except (exceptions.RaySystemError, KeyboardInterrupt) as error:
        from raylite._core.client.interpreter import fail_at_exit

        say(str(error) or "Interrupted while shutting down. Some output may be only in the logs.")
        fail_at_exit()


atexit.register(_shut_down_at_exit)
