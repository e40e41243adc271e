"""The public exception classes: their bases, constructors and pickles."""

import pickle

import pytest

from raylite import exceptions as exc

CLASSES = [
    cls for name, cls in vars(exc).items() if isinstance(cls, type) and not name.startswith("_")
]
NEED_MORE = (exc.RayTaskError, exc.RayActorError, exc.ObjectReconstructionFailedError)


@pytest.mark.parametrize("cls", [cls for cls in CLASSES if cls not in NEED_MORE])
def test_a_message_alone_is_kept_through_pickling(cls):
    error = cls("what happened")
    copy = pickle.loads(pickle.dumps(error))
    assert str(error) == str(copy) == "what happened"
    assert type(copy) is cls and vars(copy) == vars(error)
    assert isinstance(error, exc.RayError) and cls.__doc__


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (exc.TaskCancelledError(task_id=7), {"task_id": 7, "error_message": None}),
        (exc.RayActorError("ab", preempted=True), {"actor_id": "ab", "preempted": True}),
        (exc.ActorDiedError(), {"cause": None, "actor_init_failed": False}),
        (exc.ActorUnavailableError("m", actor_id=b"\xab"), {"actor_id": "ab"}),
        (exc.OwnerDiedError("ab", None, ""), {"object_ref_hex": "ab", "call_site": ""}),
        (exc.ObjectReconstructionFailedError("ab", reason_message="r"), {"reason_message": "r"}),
        (exc.RaySystemError(client_exc="c", traceback_str="t"), {"client_exc": "c"}),
        (exc.OutOfMemoryError(message="m"), {"message": "m"}),
        (exc.ActorAlreadyExistsError(error_message="m"), {"error_message": "m"}),
        (exc.RuntimeEnvSetupError(), {"error_message": None}),
        (exc.WorkerCrashedError(), {}),
    ],
)
def test_rays_constructor_arguments(error, attributes):
    copy = pickle.loads(pickle.dumps(error))
    assert str(copy) == str(error) != ""
    assert {name: getattr(copy, name) for name in attributes} == attributes


@pytest.mark.parametrize(
    ("cls", "base"),
    [
        (exc.GetTimeoutError, TimeoutError),
        (exc.ActorDiedError, exc.RayActorError),
        (exc.ActorUnavailableError, exc.RayActorError),
        (exc.OwnerDiedError, exc.ObjectLostError),
        (exc.ActorAlreadyExistsError, ValueError),
        (exc.ReferenceCountingAssertionError, AssertionError),
    ],
)
def test_bases(cls, base):
    assert issubclass(cls, base)


def test_task_error_takes_on_its_causes_class():
    error = exc.RayTaskError("f", "trace", KeyError("k"), pid=3, ip="10.0.0.1")
    assert not isinstance(pickle.loads(pickle.dumps(error)), KeyError)
    both = error.as_instanceof_cause()
    assert isinstance(both, KeyError) and isinstance(both, exc.RayTaskError)
    assert (str(both), both.function_name, both.pid, both.ip) == ("trace", "f", 3, "10.0.0.1")
    assert both.cause is error.cause and both.as_instanceof_cause() is both


def test_actor_death_from_a_constructor():
    cause = exc.RayTaskError("A.__init__", "trace", KeyError("k"), actor_id="ab")
    error = pickle.loads(pickle.dumps(exc.ActorDiedError.from_task_error(cause)))
    assert error.actor_init_failed and error.actor_id == "ab" and "trace" in str(error)
    assert error.cause.cause.args == ("k",)
