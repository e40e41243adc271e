"""An error that nobody can read any more is printed, once, with its traceback."""

import os
import re

import pytest

import raylite as ray
from raylite.exceptions import RayError
from raylite.util import state
from support import wait_until


@ray.remote
def fail(text="nobody reads this", kind=ValueError):
    raise kind(text)


@ray.remote
def echo(value):
    return value


@ray.remote
def fail_after_one():
    yield 1
    raise ValueError("nobody reads this")


@ray.remote
class Actor:
    def __init__(self, fails=False):
        if fails:
            raise ValueError("nobody reads this")

    def fail(self):
        raise ValueError("nobody reads this")

    def crash(self):
        os._exit(7)

    def exit(self):
        ray.actor.exit_actor()

    def hold(self, gate):
        gate.hold()


DROPS = {
    "task": lambda: fail.remote(),
    "call": lambda: Actor.remote().fail.remote(),
    "constructor": lambda: Actor.options(name="a", lifetime="detached").remote(True),
    "after_wait": lambda: ray.wait([fail.remote()]),
    "argument": lambda: echo.remote(fail.remote()),
    "no_results": lambda: fail.options(num_returns=0).remote(),
    "stream": lambda: fail_after_one.remote(),
    "dynamic": lambda: fail_after_one.options(num_returns="dynamic").remote(),
    "in_a_task": lambda: ray.get(ray.remote(lambda: fail.remote() and None).remote()),
}


@pytest.mark.parametrize("drop", DROPS)
def test_a_dropped_error_is_printed_once(start, printed, drop):
    start()
    DROPS[drop]()
    wait_until(lambda: "nobody reads this" in printed.err)
    ray.shutdown()
    assert printed.err.count("(raylite)") == 1
    assert re.search(r'test_unread_errors.py", line \d+, in \w+\n +raise', printed.err)


def test_a_dropped_call_that_crashes_its_actor_is_printed(start, printed):
    start()
    Actor.remote().crash.remote()
    wait_until(lambda: "Unhandled error" in printed.err and "exited with code 7" in printed.err)


def test_errors_that_are_read_or_asked_for_are_not_printed(start, printed, gate):
    def read(refs):
        with pytest.raises(RayError):
            ray.get(refs)

    def provoke():
        both = [fail.remote(), fail.remote()]
        ray.wait(both, num_returns=2)
        read(both)
        read(echo.remote(fail.remote()))
        read(list(fail_after_one.remote()))
        assert isinstance(fail.remote().future().exception(), ValueError)
        ray.get(ray.remote(read).remote([fail.remote()]))
        leaver, victim = Actor.remote(), Actor.remote()
        meant = [leaver.exit.remote(), victim.hold.remote(gate), echo.remote(victim.fail.remote())]
        ray.cancel(meant[-1])
        ray.kill(victim)
        ray.wait(meant, num_returns=3)

    start()
    provoke()
    wait_until(lambda: not state.list_objects())
    ray.shutdown()
    assert printed.err == ""


def test_a_task_that_was_cancelled_as_it_ran_is_not_printed(start, printed, tmp_path):
    @ray.remote
    def spin():
        (tmp_path / "running").touch()
        while True:
            pass

    start()
    ref = spin.remote()
    wait_until((tmp_path / "running").exists)
    ray.cancel(ref)
    ray.wait([ref, fail.remote("nobody asked for this", KeyboardInterrupt)], num_returns=2)
    del ref
    wait_until(lambda: not state.list_objects())
    ray.shutdown()
    assert "nobody asked for this" in printed.err and "spin" not in printed.err


def test_many_errors_are_counted_and_not_all_printed(start, printed):
    start()
    refs = [fail.remote(f"number {number}") for number in range(1000)]
    refs += [fail.remote("another kind", KeyError)]
    refs += [fail.options(name=f"task{number}").remote() for number in range(99)]
    ray.wait(refs, num_returns=len(refs))
    while refs:
        refs.pop(0)
        ray.nodes()
    ray.shutdown()
    counted = sum(map(int, re.findall(r"(\d+) in (?:\w+\(\)|others)", printed.err)))
    assert counted + printed.err.count("Traceback") == 1100
    assert printed.err.count("ValueError: number") == printed.err.count("KeyError: ") == 1
    assert len(printed.err.splitlines()) < 200


@pytest.mark.parametrize("prefix", ["RAY", "RAYLITE"])
def test_a_variable_turns_the_reports_off(start, printed, monkeypatch, prefix):
    monkeypatch.setenv(f"{prefix}_IGNORE_UNHANDLED_ERRORS", "1")
    start()
    ray.wait([fail.remote()])
    wait_until(lambda: not state.list_objects())
    ray.shutdown()
    assert printed.err == ""


def test_cancelling_a_task_that_has_failed_reads_its_error(start, printed):
    start()
    ray.cancel(ray.wait([fail.remote("no longer wanted")])[0][0])
    fail.remote(kind=KeyError)
    wait_until(lambda: "nobody reads this" in printed.err)
    assert "no longer wanted" not in printed.err
