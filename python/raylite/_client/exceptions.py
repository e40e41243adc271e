"""The classes of `raylite.exceptions`, defined in the lowest layer that raises them."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, SupportsIndex

PUBLIC_MODULE = "raylite.exceptions"


def _blank(cls: type[RayError]) -> RayError:
    return cls.__new__(cls)


class RayError(Exception):
    """The base class of every exception in this module."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default passes `args` to the constructor, but here `args` is just the message.
        return _blank, (type(self),), {**vars(self), "args": self.args}


class RayTaskError(RayError):
    """A task or an actor method raised an exception.

    What `get` raises is normally an instance of the original exception's class as well, so
    `except ValueError` catches a remote `ValueError`.

    Attributes:
        function_name: The function or method that raised.
        traceback_str: The remote traceback, which `str()` also returns.
        cause: The original exception.
        pid: The process that ran the task.
        ip: The address of that process's node.
    """

    def __init__(
        self,
        function_name: str,
        traceback_str: str,
        cause: BaseException,
        proctitle: str | None = None,
        pid: int | None = None,
        ip: str | None = None,
        actor_repr: str | None = None,
        actor_id: str | None = None,
    ) -> None:
        super().__init__(function_name, traceback_str, cause)
        self.function_name = function_name
        self.traceback_str = traceback_str
        self.cause = cause
        self.proctitle = proctitle or function_name
        self.pid = pid or os.getpid()
        self.ip = ip or "127.0.0.1"
        self.actor_repr = actor_repr
        self._actor_id = actor_id

    def as_instanceof_cause(self) -> RayTaskError:
        """Return this error as an instance of both `RayTaskError` and its cause's class.

        Returns the error itself if that class cannot be subclassed, or if raising it would
        stop the caller without a traceback, as `SystemExit` and `asyncio.CancelledError` do.
        """
        from raylite._client.errors import combine

        return combine(self) or self

    def __str__(self) -> str:
        return self.traceback_str

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        from raylite._client.errors import reduce_task_error

        return reduce_task_error(self)


class TaskCancelledError(RayError):
    """The task was cancelled before it produced a result.

    Attributes:
        task_id: The task's ID, if known.
        error_message: The details, if any.
    """

    def __init__(self, task_id: Any = None, error_message: str | None = None) -> None:
        if isinstance(task_id, str) and error_message is None:
            task_id, error_message = None, task_id
        task = "The task" if task_id is None else f"Task {task_id}"
        super().__init__(f"{task} was cancelled." if error_message is None else error_message)
        self.task_id = task_id
        self.error_message = error_message


class _DefaultMessageError(RayError):
    _default: str

    def __str__(self) -> str:
        return super().__str__() if self.args else self._default


class _ExplainedError(RayError):
    def __init__(self, error_message: str) -> None:
        Exception.__init__(self, error_message)
        self.error_message = error_message


class WorkerCrashedError(_DefaultMessageError):
    """The process running the task died, and the task has no retries left."""

    _default = "The worker running this task died."


class LocalRayletDiedError(_DefaultMessageError):
    """The daemon of this node died. Call `shutdown` and `init` to start another."""

    _default = "The daemon of this node died."


class NodeDiedError(RayError):
    """The node running the task died or can no longer be reached."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class OutOfMemoryError(RayError):
    """The worker was killed because its node was running out of memory."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class TaskUnschedulableError(_ExplainedError):
    """No node can run the task; `error_message` says what is missing."""


class ActorUnschedulableError(_ExplainedError):
    """No node can host the actor; `error_message` says what is missing."""


class TaskPlacementGroupRemoved(_DefaultMessageError):
    """The task's placement group was removed before the task finished."""

    _default = "This task's placement group was removed."


class ActorPlacementGroupRemoved(_DefaultMessageError):
    """The actor's placement group was removed, which ends the actor."""

    _default = "This actor's placement group was removed."


class RuntimeEnvSetupError(RayError):
    """A worker could not be given the `runtime_env` that the task or actor asked for."""

    def __init__(self, error_message: str | None = None) -> None:
        default = "The runtime environment could not be set up."
        super().__init__(default if error_message is None else error_message)
        self.error_message = error_message


class RayActorError(RayError):
    """An actor could not finish a call: see `ActorDiedError` and `ActorUnavailableError`.

    Attributes:
        actor_id: The actor's ID in hex, if known.
        error_msg: The message.
        may_have_run: False if the call surely never began, so that it can be made elsewhere.
    """

    BASE_ERROR_MSG = "The actor failed before it finished this call."
    may_have_run = True

    def __init__(
        self,
        actor_id: str | None = None,
        error_msg: str = BASE_ERROR_MSG,
        actor_init_failed: bool = False,
        preempted: bool = False,
    ) -> None:
        super().__init__(error_msg)
        self.actor_id = actor_id
        self.error_msg = error_msg
        self._actor_init_failed = actor_init_failed
        self._preempted = preempted

    @property
    def actor_init_failed(self) -> bool:
        """Whether the actor's constructor raised."""
        return self._actor_init_failed

    @property
    def preempted(self) -> bool:
        """Whether the actor's node was taken away by its provider."""
        return self._preempted


class ActorDiedError(RayActorError):
    """The actor's process ended before it finished the call.

    Attributes:
        cause: The `RayTaskError` from the actor's constructor if that raised, otherwise None.
    """

    BASE_ERROR_MSG = "The actor died before it finished this call."

    def __init__(self, cause: RayTaskError | str | None = None) -> None:
        self.cause = cause if isinstance(cause, RayTaskError) else None
        if self.cause is None:
            super().__init__(None, self.BASE_ERROR_MSG if cause is None else str(cause))
        else:
            message = f"The actor died because its constructor raised.\n{cause}"
            super().__init__(self.cause._actor_id, message, actor_init_failed=True)

    @staticmethod
    def from_task_error(task_error: RayTaskError) -> ActorDiedError:
        """Return the error for an actor whose constructor failed with `task_error`."""
        return ActorDiedError(task_error)


class ActorUnavailableError(RayActorError):
    """The actor cannot be reached now but may return. The call may or may not have run."""

    def __init__(self, error_message: str, actor_id: bytes | None = None) -> None:
        super().__init__(None if actor_id is None else actor_id.hex(), error_message)


class ActorAlreadyExistsError(ValueError, _ExplainedError):
    """A live actor in the namespace already has the requested name."""

    def __init__(self, error_message: str) -> None:
        _ExplainedError.__init__(self, error_message)


class ActorHandleNotFoundError(ValueError, _ExplainedError):
    """The handle names no actor of this session, for example because it predates `init`."""

    def __init__(self, error_message: str) -> None:
        _ExplainedError.__init__(self, error_message)


class AsyncioActorExit(RayError):
    """Unwinds the coroutine of an async actor that called `exit_actor`."""


class PendingCallsLimitExceeded(RayError):
    """An actor has more calls waiting than its `max_pending_calls` allows."""


class GetTimeoutError(RayError, TimeoutError):
    """`get` ran out of time. The task goes on, and its result can still be fetched."""


class TaskTimeoutError(RayError, TimeoutError):
    """A task ran for longer than its `timeout` option allows, and was stopped."""


class ObjectStoreFullError(_DefaultMessageError):
    """The object store has no room for a value and cannot make any."""

    _default = "The object store is full. Drop references or raise object_store_memory."


class OutOfDiskError(_DefaultMessageError):
    """The disk that objects spill to is full."""

    _default = "The disk that objects spill to is full."


class PlasmaObjectNotAvailable(RayError):
    """An object did not reach the local store in time."""


class ObjectLostError(RayError):
    """No copy of the object is left.

    Attributes:
        object_ref_hex: The object's ID in hex, or "" if unknown.
        owner_address: The address of the object's owner, if known.
        call_site: Where the reference was created, or "" if unknown.
    """

    _fate = "is lost: no copy of it is left"

    def __init__(
        self, object_ref_hex: str, owner_address: bytes | None = None, call_site: str | None = None
    ) -> None:
        if owner_address is None and call_site is None:
            message, object_ref_hex = object_ref_hex, ""
        else:
            message = f"Object {object_ref_hex} {self._fate}."
            if call_site:
                message += f" It was created at {call_site}."
        Exception.__init__(self, message)
        self.object_ref_hex = object_ref_hex
        self.owner_address = owner_address
        self.call_site = call_site or ""


class OwnerDiedError(ObjectLostError):
    """The process that kept the object's record died, and the object with it."""

    _fate = "is lost because its owner died"


class ObjectFetchTimedOutError(ObjectLostError):
    """The object exists on another node but could not be copied here in time."""

    _fate = "could not be fetched in time"


class ObjectFreedError(ObjectLostError):
    """The object was freed on request while references to it remained."""

    _fate = "was freed on request"


class ReferenceCountingAssertionError(ObjectLostError, AssertionError):
    """The object was freed although a reference to it was still in use."""

    _fate = "was freed while still referenced"


class ObjectReconstructionFailedError(ObjectLostError):
    """The object is lost and running its task again did not bring it back.

    Attributes:
        reason: A code for why not, if known.
        reason_message: The same in words.
    """

    _fate = "is lost and could not be rebuilt"

    def __init__(
        self,
        object_ref_hex: str,
        reason: Any = None,
        reason_message: str | None = None,
        owner_address: bytes | None = None,
        call_site: str = "",
    ) -> None:
        super().__init__(object_ref_hex, owner_address, call_site)
        if reason_message:
            self.args = (f"{self} {reason_message}",)
        self.reason = reason
        self.reason_message = reason_message


class ObjectRefStreamEndOfStreamError(RayError):
    """A streaming generator has no further results."""


class OufOfBandObjectRefSerializationException(RayError):
    """An `ObjectRef` was pickled where its references cannot be counted. The spelling is Ray's."""


class RaySystemError(RayError):
    """raylite itself failed, as opposed to the code it was running.

    Attributes:
        client_exc: What went wrong.
        traceback_str: Where, if known.
    """

    def __init__(self, client_exc: object, traceback_str: str | None = None) -> None:
        super().__init__(f"{client_exc}\n{traceback_str}" if traceback_str else str(client_exc))
        self.client_exc = client_exc
        self.traceback_str = traceback_str


class StreamingGeneratorReplayInconsistentError(RaySystemError):
    """A retried generator task yielded a different number of results than its first run."""


class RpcError(RayError):
    """A request to another process failed; `rpc_code` is its status code, if it has one."""

    def __init__(self, message: str, rpc_code: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.rpc_code = rpc_code


class AuthenticationError(RayError, ConnectionError):
    """A node refused the connection because the credentials were missing or wrong."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class UserCodeException(RayError):
    """Marks a failure as coming from user code that a library called."""


class UnserializableException(RayError):
    """Stands in for a remote exception of which only the traceback could be read."""

    def __init__(self, original_stack_trace: str) -> None:
        super().__init__(original_stack_trace)
