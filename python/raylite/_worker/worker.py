"""A worker's state, and how it handles the daemon's orders, failures and cancellation."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NoReturn, cast

from setproctitle import setproctitle

from raylite._base.gpus import hides_unassigned, name_gpus, restrict_to, visible_gpu_ids
from raylite._base.green_threads import refuse_green_threads
from raylite._base.limits import explain_refusal
from raylite._base.syscalls import has_unread_output
from raylite._client import serialization
from raylite._client.errors import Packed, pack_task_error, unpack_error
from raylite._client.runtime import Runtime
from raylite._client.tracebacks import print_error
from raylite._client.worker_context import ActorIdentity
from raylite._core.client.execution import Call, DependencyFailed, Executor
from raylite._core.serialization.decoder import decode_plain
from raylite._protocol import requests
from raylite._protocol.runtime_env import SPEC_VARIABLE
from raylite._protocol.specs import Description, JobSettings
from raylite._worker import breakpoints
from raylite._worker.callees import Routine
from raylite._worker.ending import Ending, WorkerEnded, set_handler
from raylite._worker.import_watch import ImportWatch

if TYPE_CHECKING:
    import asyncio
    from queue import SimpleQueue

    from raylite._core.client.client import Client
    from raylite._core.client.refs import ObjectRef

_INTERRUPT = signal.SIGRTMIN + 5
_OUTPUT_WAIT_S = 0.5


class Worker:
    def __init__(self, runtime: Runtime, ref_client: Client | None = None) -> None:
        """`ref_client` owns the refs that tasks use. In local mode it is the driver's client."""
        self.client = runtime.client
        self.ref_client = ref_client or runtime.client
        self.executor = Executor(runtime.client, self, ref_client)
        self.env_vars: dict[str, str] = {}
        self.first_folders: list[str] = []  # The runtime_env's folders, which lead sys.path.
        self.gpu_slots: tuple[int, ...] = ()
        self.gpu_ids: list[Any] = []
        self.group: tuple[bytes, int, bool] | None = None
        self.actor: ActorIdentity | None = None
        self.constructor: Routine | None = None
        self.instance: Any = None
        self.event_loop: asyncio.AbstractEventLoop | None = None
        self.cancel_coroutine: Callable[[Call], None] | None = None
        self.ending = Ending(runtime)
        self.imports = ImportWatch(runtime, self)
        self._runtime = runtime
        self._pid = os.getpid()
        self._label = ""
        self._actor_repr = ""
        self._has_loaded = False
        self._is_exiting = False
        self._to_interrupt: Call | None = None
        runtime.service.handlers["cancel"] = self._cancel
        runtime.service.handlers["stacks"] = lambda: runtime.service.send_stacks(self.event_loop)
        self._catch_interrupts()

    def current_call(self) -> Call | None:
        return cast("Call | None", self.client.current_task())

    def constructing(self, cls: Callable[..., Any]) -> Callable[..., None]:
        """Return a function that makes this actor's instance."""
        assert self.constructor is not None
        description = self.constructor.description

        def construct(*args: Any, **kwargs: Any) -> None:
            if description["is_async"]:
                from raylite._worker import event_loops

                loop = self.new_loop(getattr(cls, "__loop_factory__", None))
                self.instance = event_loops.construct_in_loop(loop, cls, args, kwargs)
                self.event_loop = loop
            else:
                self.instance = cls(*args, **kwargs)
            if any("__repr__" in vars(base) for base in type(self.instance).__mro__[:-1]):
                self._actor_repr = self._describe_actor(warns=True)
                self.show(description["name"])
            self.imports.constructed(type(self.instance))
            if description["is_async"] or description["concurrency"] > 1:
                self.executor.stop_serving()

        return construct

    def _describe_actor(self, warns: bool = False) -> str:
        from raylite._worker.actor_repr import describe

        return describe(self.instance, warns) or self._actor_repr

    def before_loading(self) -> None:
        """A function or class is about to be unpickled."""
        if self._has_loaded:
            self.imports.stop()
            return
        self._has_loaded = True
        if "preload_modules" in (spec := self.env_vars.get(SPEC_VARIABLE, "")):
            from raylite._worker.activation import import_listed

            import_listed(spec)

    def exit_actor(self, reason: str) -> None:
        if (call := self.current_call()) is not None:
            call.has_exited = True
        if not self._is_exiting and self.ending.code is None:
            self._is_exiting = True
            self.client.request(requests.ExitActor(reason, call and call.binary()))

    # Factories of threads, queues and loops. Local mode overrides them, to close what they made.

    def start_thread(self, target: Callable[[], object], name: str | None = None) -> None:
        def run() -> None:
            with suppress(WorkerEnded):
                target()

        refuse_green_threads()
        threading.Thread(target=run, name=name, daemon=True).start()

    def new_queue(self) -> SimpleQueue[Any]:
        from queue import SimpleQueue

        return SimpleQueue()

    def new_loop(self, factory: Any = None) -> asyncio.AbstractEventLoop:
        import asyncio

        loop: asyncio.AbstractEventLoop = (factory or asyncio.new_event_loop)()
        loop.set_exception_handler(self._report_loop_error)
        return loop

    def _report_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not isinstance(context.get("exception"), SystemExit):  # `exit_on` handles SystemExit.
            loop.default_exception_handler(context)

    # Orders from the daemon, and the executor's callbacks.

    def obey(self, order: str, *arguments: Any) -> None:
        loop = self.event_loop
        self.ending.was_ordered |= order == "exit"
        if order == "exit" and loop and hasattr(type(self.instance), "__ray_shutdown__"):
            from asyncio import run_coroutine_threadsafe

            self._shutting_down = run_coroutine_threadsafe(self._shut_down_in_loop(loop), loop)
        else:
            getattr(self, f"_{order}")(*arguments)

    def _begin(self, job: JobSettings, env_vars: dict[str, str], gpus: tuple[int, ...]) -> None:
        self._runtime.job = job
        self.env_vars = env_vars
        variable, ids = self._runtime.node["gpu_variable"], self._runtime.node["gpu_ids"]
        self.gpu_slots = gpus
        self.gpu_ids = name_gpus(gpus, visible_gpu_ids(variable) if variable in env_vars else ids)
        # A submitted job's command that holds no GPU still sees the node's, as in Ray.
        if gpus or (hides_unassigned(env_vars) and "supervises" not in job):
            restrict_to(self.gpu_ids, variable)
        with suppress(OSError):
            os.chdir(job["folder"])
        if "logging" in job:
            from raylite._client.log_handlers import configure

            configure(job["logging"])
        self._watch_imports()
        if self._runtime.node["context"] is not None or "PYTHONPATH" in env_vars:
            from raylite._worker.activation import activate

            self.first_folders = activate(self._runtime, env_vars)

    def _watch_imports(self) -> None:
        self.imports.start()

    def _define(self, definition_id: bytes, description: Description) -> None:
        routine = self.executor.callees[definition_id] = Routine(self, description)
        if routine.kind == "constructor":
            self.constructor = routine

    def _forget(self, definition_id: bytes) -> None:
        self.executor.forget(definition_id)

    def _constrain(self, constraint: tuple[Any, ...] | None) -> None:
        self.group = None if constraint is None else constraint[0]

    def _become(self, *identity: Any) -> None:
        self.actor = ActorIdentity(*identity)

    def _exit(self, code: int = 0) -> NoReturn:
        if self._pid == os.getpid():
            self.ending.begin(code)
        try:  # A forked child has copies of the worker's buffers, and must not write them too.
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)

    def release_user_code(self) -> None:
        if self.event_loop is not None:
            from raylite._worker import event_loops

            event_loops.close_loop(self.event_loop)
        self.shut_down_instance()

    def shut_down_instance(self) -> None:
        """Call the actor's `__ray_shutdown__`, and drop the instance."""
        self.executor.drop_callees()
        instance, self.instance = self.instance, None
        if hasattr(type(instance), "__ray_shutdown__") and self.event_loop is None:
            try:
                instance.__ray_shutdown__()
            except Exception as error:
                print_error(error)

    async def _shut_down_in_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            if isinstance(result := self.instance.__ray_shutdown__(), CoroutineType):
                await result
        except BaseException as error:
            print_error(error)
        loop.call_soon(self._exit)

    def show(self, name: str | None) -> None:
        """Say what runs now: in the process title, and before each line of output."""
        label = name if self.constructor is None else self.constructor.name
        setproctitle(f"raylite::{name or label or 'IDLE'}")
        label = self._actor_repr or label
        if label is not None and label != self._label:
            if has_unread_output() and not _await_output_read():
                self.client.request(requests.DrainOutput())
            self._label = self._runtime.channel.label = label

    def split_result(self, call: Call, result: Any) -> list[Any]:
        count, name = call.callee.result_count, call.name
        if count == 0:
            return []
        if not hasattr(result, "__iter__"):
            raise TypeError(
                f"{name}() has num_returns={count}, so it must return that many values, but it "
                f"returned {result!r:.80}."
            )
        values = list(islice(result, count + 1))
        if len(values) != count:
            given = len(values) if len(values) < count else "more"
            raise ValueError(f"{name}() has num_returns={count}, but it returned {given} values.")
        return values

    def unpicklable_result(self, call: Call, value: Any, error: Exception) -> BaseException:
        return serialization.unpicklable(value, f"the result of {call.name}()", error)

    def handle_failure(self, call: Call, error: BaseException) -> None:
        if isinstance(error, SystemExit) and self.ref_client is self.client:  # Not in local mode.
            error = breakpoints.unless_from_pdb(error)
        if isinstance(error, SystemExit) or self._pid != os.getpid():
            self.exit_on(error)
            return
        if self.ending.code is not None:
            return  # The worker's exit probably caused this error, and will fail the call.
        is_retryable, origin = False, None
        if isinstance(error, DependencyFailed):
            origin = decode_plain(error.args[0])
            error = unpack_error(origin)
        elif call.callee.was_interrupted(call, error):
            error = call.callee.interruption(call).with_traceback(error.__traceback__)
        elif isinstance(error, KeyboardInterrupt) and (limit := explain_refusal(error)):
            # OpenBLAS would wait for its missing thread for ever, in whatever task came next.
            print(f"A library could not start a thread. {limit}", file=sys.stderr, flush=True)
            os._exit(1)
        else:
            is_retryable = call.callee.retries(error)
            self._offer_post_mortem(call, error)
        self.executor.fail(call, *self.pack_error(call, error, origin), is_retryable)

    def _offer_post_mortem(self, call: Call, error: BaseException) -> None:
        breakpoints.after_failure(self._runtime, call, error)

    def pack_error(
        self, call: Call, error: BaseException, origin: Packed | None = None
    ) -> tuple[Any, list[ObjectRef[Any]]]:
        refs: list[ObjectRef[Any]] = []
        packed = pack_task_error(
            error,
            call.name,
            self._runtime.node["ip"],
            lambda value: serialization.dumps(value, refs),
            explain_refusal(error),
            None if self.actor is None else self.actor.actor_id.hex(),
            origin,
            self._actor_repr and self._describe_actor(),
        )
        # The frames hold the arguments, and may be in a cycle with the error.
        traceback.clear_frames(error.__traceback__)
        return packed, refs

    def exit_on(self, error: BaseException) -> None:
        """User code has asked to exit, or a child that it forked has run past its end."""
        if isinstance(error, WorkerEnded):
            raise error
        code = error.code if isinstance(error, SystemExit) else 1
        if self._pid != os.getpid():
            if not isinstance(error, SystemExit):
                print_error(error)
        elif self.actor is not None and not code:
            self.exit_actor("it called sys.exit(0).")
            if self.event_loop is not None or threading.current_thread() is not _main_thread():
                return  # Other calls may finish until the daemon's order to exit comes.
        else:
            print_error(error)
        self._exit(code if isinstance(code, int) else int(code is not None))

    # Cancellation. `_cancel` and `_interrupt` run on the service thread.

    def _cancel(self, task_id: bytes) -> None:
        for call in self.executor.calls_in_progress():
            if call.binary() == task_id and not call.is_cancelled:
                call.is_cancelled = True
                if self.actor is None:
                    self._to_interrupt = call
                    self._runtime.service.repeat = self._interrupt
                elif self.cancel_coroutine is not None:
                    self.cancel_coroutine(call)

    def _catch_interrupts(self) -> None:
        set_handler(_INTERRUPT, self._on_interrupt)
        self.ending.catch_interrupts()

    def _interrupt(self) -> bool:
        # Repeated, because a signal that lands just before a sleep does not end that sleep.
        if self._to_interrupt is None or self._to_interrupt is not self.current_call():
            self._to_interrupt = None
            return False
        signal.pthread_kill(self.ending.main_thread, _INTERRUPT)
        return True

    def _on_interrupt(self, *_: object) -> None:
        # The signal does not name its task, and a later task may be running by now.
        call = self._to_interrupt
        if call is not None and call.is_interruptible:
            self._to_interrupt = None
            self.client.tell(requests.TaskInterrupted(call.binary()))
            raise KeyboardInterrupt


_main_thread = threading.main_thread


def _await_output_read() -> bool:
    """Let the daemon read what was printed so far, so that it goes under the right label.

    Return False on a timeout: the daemon stops reading while the driver or the disk is behind.
    """
    deadline = time.monotonic() + _OUTPUT_WAIT_S
    while has_unread_output():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0001)
    return True
