"""Children that user code forks work, and harm nothing."""

import multiprocessing
import os

import numpy as np
import pytest

import raylite as ray
from api.support import Counter, call, echo
from support import leaks, wait_until


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_works_inside_a_task_and_prints_nothing(start, printed, method):
    start()

    def use_pool():
        with multiprocessing.get_context(method).Pool(2) as pool:
            answers = pool.map(abs, range(-5, 0))
            pool.map_async(__import__("time").sleep, [600, 600])  # Terminated on the way out.
        return answers

    assert ray.get(call.remote(use_pool)) == [5, 4, 3, 2, 1]
    ray.shutdown()
    assert printed.err == ""


@pytest.mark.parametrize("parent", ["driver", "task", "actor"])
def test_a_forked_child_gets_a_clear_error_and_its_exit_harms_nothing(run_script, parent):
    script = run_script(f"""
        import os, sys, warnings
        from api.support import Counter, call, echo

        def fork():
            warnings.filterwarnings("ignore", ".* is multi-threaded")  # Python's, from 3.12.
            ref, actor = ray.put(bytes(200_000)), Counter.remote()
            ray.get([actor.add.remote(), echo.remote(1)])
            if (pid := os.fork()) == 0:
                for use in (
                    lambda: ray.get(ref), lambda: ray.put(1), lambda: ray.wait([ref]),
                    lambda: echo.remote(1), actor.add.remote, Counter.remote, ref.future,
                    lambda: ray.kill(actor), lambda: ray.cancel(ref), ray.nodes,
                ):
                    try:
                        use()
                    except RuntimeError as error:
                        print(error)
                del ref, actor
                sys.exit(0)  # With exit handlers and all.
            assert os.waitpid(pid, 0)[1] == 0
            assert ray.get([ref, actor.add.remote()]) == [bytes(200_000), 2]

        ray.init(num_cpus=2)
        {{
            "driver": fork,
            "task": lambda: ray.get(call.options(max_retries=0).remote(fork)),
            "actor": lambda: ray.get(Counter.remote().call.remote(fork)),
        }}["{parent}"]()
    """)
    assert script.stdout.count("was forked from one that uses raylite") == 10
    assert script.stderr == ""


def test_a_child_that_returns_from_the_task_does_not_answer_for_its_parent(start):
    start()

    def fork_and_return():
        if pid := os.fork():
            os.waitpid(pid, 0)
        return "parent" if pid else "child"

    assert ray.get(call.options(max_retries=0).remote(fork_and_return)) == "parent"
    assert ray.get(echo.remote(1)) == 1


def test_a_forked_child_can_start_a_session_of_its_own(run_script):
    run_script("""
        import os, sys
        from api.support import echo

        first = ray.init(num_cpus=1)["session_dir"]
        ref = echo.remote(1)
        if (pid := os.fork()) == 0:
            assert ray.init(num_cpus=1)["session_dir"] != first
            sys.exit(ray.get(echo.remote(0)))
        assert os.waitpid(pid, 0)[1] == 0
        assert ray.get([ref, echo.remote(2)]) == [1, 2]
    """)


def test_views_that_a_child_inherits_stay_intact_while_the_store_churns(start, gate):
    start(object_store_memory=2**24)

    @ray.remote
    class Parent:
        def fork(self, view):
            self.child = os.fork()
            if self.child == 0:
                gate.hold()
                os._exit(0 if (view == 7).all() else 1)

        def join(self):
            return os.waitpid(self.child, 0)[1]

    parent = Parent.remote()
    ray.get(parent.fork.remote(ray.put(np.full(2**18, 7))))
    for value in range(8, 50):
        ray.get(echo.remote(ray.put(np.full(2**18, value))))
    wait_until(lambda: leaks.daemon_counts()["blobs"] == 1)
    gate.open()
    assert ray.get(parent.join.remote()) == 0


def test_a_task_can_call_a_handle_after_many_forks(start):
    start()

    def fork_often(actor, view):
        for _ in range(30):
            if (pid := os.fork()) == 0:
                os._exit(0)
            actor.add.remote()
            os.waitpid(pid, 0)
        return ray.get(actor.add.remote(0))

    assert ray.get(call.remote(fork_often, Counter.remote(), ray.put(np.ones(2**17)))) == 30
