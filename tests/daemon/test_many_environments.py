"""Each call may have an environment of its own, and the node keeps processes for only a few."""

import os
import sys
from contextlib import suppress

import psutil
import pytest

import raylite as ray
from api.support import Counter, call
from support import wait_until

KEPT_SERVERS, KEPT_SETUPS = 8, 16


def daemon():
    return psutil.Process(ray._client.runtime.current.daemon_pid)


def count_fork_servers():
    count = 0
    for child in daemon().children():
        with suppress(psutil.NoSuchProcess):
            count += "raylite::fork-server" in child.cmdline()
    return count


def with_digits(remote, digits):
    """Python reads this variable only as it starts."""
    return remote.options(runtime_env={"env_vars": {"PYTHONINTMAXSTRDIGITS": str(digits)}})


def read_digits():
    return sys.flags.int_max_str_digits


def test_tasks_with_variables_of_their_own_leave_few_fork_servers(start):
    start()
    for digits in [*range(1000, 1000 + 3 * KEPT_SERVERS), 1000]:
        assert ray.get(with_digits(call, digits).remote(read_digits)) == digits
        assert count_fork_servers() <= 2 * KEPT_SERVERS  # Retired ones take a moment to exit.


def test_actors_outlive_their_fork_servers_and_their_deaths_are_still_explained(start):
    start()
    all_digits = list(range(1000, 1000 + 2 * KEPT_SERVERS))
    actors = [with_digits(Counter, digits).remote() for digits in all_digits]

    def parents():
        return ray.get([actor.call.remote(os.getppid) for actor in actors])

    wait_until(lambda: len(set(parents()) - {daemon().pid}) < KEPT_SERVERS)
    wait_until(lambda: count_fork_servers() <= KEPT_SERVERS)
    assert ray.get([actor.call.remote(read_digits) for actor in actors]) == all_digits
    adopted = actors[parents().index(daemon().pid)]
    with pytest.raises(ray.exceptions.ActorDiedError, match="code 7"):
        ray.get(adopted.call.remote(lambda: os._exit(7)))


def test_set_ups_that_have_no_workers_are_closed(start, tmp_path):
    def run(number):
        (module := tmp_path / str(number) / "numbered").mkdir(parents=True, exist_ok=True)
        (module / "__init__.py").write_text(f"NUMBER = {number}")
        task = ray.remote(max_calls=1, runtime_env={"py_modules": [str(module)]})
        return ray.get(task(lambda: __import__("numbered").NUMBER).remote())

    def count_locks():
        return sum(file.path.endswith(".lock") for file in daemon().open_files())

    start()
    assert run(0) == 0
    locks_of_one = count_locks()
    for number in [*range(1, KEPT_SETUPS + 8), 0]:
        assert run(number) == number
        assert count_locks() <= locks_of_one * (KEPT_SETUPS + 2)
