"""Cancellation reaches a task wherever it waits, and never reaches another."""

import itertools
import os
import random
import signal
import socket
import threading
import time

import pytest

import raylite as ray
from api.support import UNSATISFIABLE, Counter, call, echo
from raylite.exceptions import TaskCancelledError
from support import PATIENCE_S, wait_until

WAITS = {
    "sleep": lambda: time.sleep(600),
    "lock": lambda: threading.Event().wait(),
    "socket": lambda: (pair := socket.socketpair()) and pair[0].recv(1),
    "get": lambda: ray.get(echo.options(resources=UNSATISFIABLE).remote(1)),
    "loop": lambda: [None for _ in itertools.count() if False],
}


@pytest.mark.parametrize("kind", WAITS)
def test_cancel_interrupts_one_long_wait_and_spares_the_worker(start, gate, kind):
    start(num_cpus=1)
    wait = WAITS[kind]
    pid = ray.get(call.remote(os.getpid))
    ref = call.remote(lambda: (gate.arrivals.add(), wait()))
    gate.wait_for_arrivals()
    ray.cancel(ref)
    with pytest.raises(TaskCancelledError):
        ray.get(ref, timeout=PATIENCE_S)
    assert ray.get(call.remote(os.getpid)) == pid


def test_a_child_submitted_before_the_interrupt_is_cancelled_and_one_after_it_is_not(
    start, gate, attempts
):
    start()
    mailbox = Counter.remote([])

    def parent():
        held = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        gate.hold()
        mailbox.add.remote([echo.options(resources=UNSATISFIABLE).remote(1)])
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, held)
            time.sleep(600)
        finally:
            call.remote(attempts.add)

    ref = call.remote(parent)
    gate.wait_for_arrivals()
    ray.cancel(ref)
    ray.nodes()
    gate.open()
    wait_until(lambda: attempts.count == 1)
    with pytest.raises(TaskCancelledError, match="its parent was cancelled"):
        ray.get(ray.get(mailbox.add.remote([])), timeout=PATIENCE_S / 2)


def test_force_ends_a_task_that_keeps_the_gil(start, gate):
    start(num_cpus=1)
    ref = call.remote(lambda: (gate.arrivals.add(), sum(itertools.repeat(0))))
    behind = echo.options(max_retries=0).remote(1)
    gate.wait_for_arrivals()
    ray.cancel(ref)
    assert "has not stopped yet; cancel(force=True)" in ray.explain(ref)
    ray.cancel(ref, force=True)
    with pytest.raises(TaskCancelledError):
        ray.get(ref, timeout=PATIENCE_S)
    assert ray.get(behind) == 1


@pytest.mark.parametrize(("force", "rounds"), [(False, 500), (True, 100)])
def test_cancellation_never_hits_a_later_task(start, force, rounds):
    start(num_cpus=1)
    rng = random.Random(0)

    @ray.remote(max_retries=0)
    def nap(seconds):
        time.sleep(seconds)
        return seconds

    for _ in range(rounds):
        ray.get(nap.remote(0))
        victim, later = nap.remote(rng.uniform(0, 0.001)), nap.remote(0.002)
        time.sleep(rng.uniform(0, 0.001))
        ray.cancel(victim, force=force)
        assert ray.get(later) == 0.002
