"""Every line that a worker prints reaches the driver, with its name and pid."""

import ctypes
import os
import subprocess
import sys
import time

import pytest

import raylite as ray
from api.support import Counter, call
from raylite._client import service
from support import wait_until


def test_a_flood_arrives_whole_and_in_order(start, printed):
    start()

    @ray.remote
    def flood(tag):
        for index in range(20_000):
            print(tag, index, "x" * 200)

    ray.get([flood.remote(tag) for tag in "ab"])
    ray.shutdown()
    lines = [line.split() for line in printed.out.splitlines()]
    assert {line[0] for line in lines} == {"(flood"}
    for tag in "ab":
        assert [int(line[3]) for line in lines if line[2] == tag] == list(range(20_000))


def test_each_line_carries_the_name_of_the_task_that_printed_it(start, printed):
    start(num_cpus=1)
    names = ["ann", "bob", "cat"] * 100
    pid = ray.get(call.remote(os.getpid))
    ray.get([call.options(name=name).remote(print, name) for name in names])
    ray.shutdown()
    assert sorted(printed.out.splitlines()) == sorted(f"({n} pid={pid}) {n}" for n in names)


WRITERS = {
    "stderr": (lambda: print("text", file=sys.stderr), "err", "text"),
    "partial": (lambda: print("text", end=""), "out", "text"),
    "pieces": (lambda: [os.write(1, bytes([b])) for b in "téxt\n".encode()], "out", "téxt"),
    "not_utf8": (lambda: os.write(1, b"\xfftext\n"), "out", "\ufffdtext"),
    "printf": (lambda: ctypes.CDLL(None).printf(b"text\n"), "out", "text"),
    "subprocess": (lambda: subprocess.call(["echo", "text"]), "out", "text"),
    "long": (lambda: print("x" * 500_000), "out", "x" * 500_000),
}


@pytest.mark.parametrize("how", WRITERS)
def test_output_arrives_while_the_driver_does_nothing(start, printed, how):
    start()
    write, stream, text = WRITERS[how]
    actor = Counter.remote()
    pid = ray.get(actor.call.remote(os.getpid))
    actor.call.remote(write)
    assert wait_until(lambda: getattr(printed, stream)) == f"(Counter pid={pid}) {text}\n"


def test_output_just_before_a_crash_is_kept(start, printed):
    start()
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(call.options(max_retries=0).remote(lambda: (print("bye", end=""), os._exit(1))))
    wait_until(lambda: printed.out.endswith(") bye\n"))


def test_output_just_before_the_script_ends_is_printed(run_script):
    script = run_script("""
        from api.support import call
        ray.get(call.remote(lambda: print(*range(5000), sep="\\n", end="")))
    """)
    assert [line.split()[-1] for line in script.stdout.splitlines()] == list(map(str, range(5000)))


def test_a_slow_terminal_loses_no_line_and_confuses_no_name(start, monkeypatch):
    start(num_cpus=1)
    texts = []

    class Terminal:
        def write(self, text):
            if not texts:
                time.sleep(1.5)
            texts.append(text)

        def flush(self):
            pass

    monkeypatch.setattr(sys, "stdout", Terminal())
    ray.get(
        [
            call.options(name=name).remote(print, (name * 999 + "\n") * 30 + name)
            for name in "ab" * 80
        ]
    )
    ray.shutdown()
    lines = "".join(texts).splitlines()
    assert len(lines) == 160 * 31
    assert [line[:30] for line in lines if line[1] != line[-1]] == []


def test_a_closed_stdout_stops_neither_workers_nor_futures(run_script):
    run_script("""
        import sys
        from api.support import call
        sys.stdout.close()
        assert call.remote(lambda: print("x" * 10**7) or 1).future().result(60) == 1
    """)


def test_a_reader_that_pauses_at_the_end_gets_every_line():
    source = """if True:
        import sys, raylite as ray
        ray.get(ray.remote(lambda: [print(number, "x" * 90) for number in range(5000)]).remote())
        print("ending", file=sys.stderr, flush=True)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as program:
        assert program.stderr.readline() == "ending\n"
        with pytest.raises(subprocess.TimeoutExpired):
            program.wait(service._JOIN_S + 2)
        numbers = [int(line.split()[2]) for line in program.stdout]
        assert (program.wait(), program.stderr.read()) == (0, "")
    assert numbers == list(range(5000))
