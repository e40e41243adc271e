"""Each input that once broke a parser's contract keeps it now, and the engine notices faults."""

import pytest

from fuzzing.catalog import FINDINGS

PLANTED = """
    import os, signal
    from fuzzing import engine
    from fuzzing.target import Target

    class Planted(Target):
        def samples(self):
            return [b"abcdefgh"]

        def run(self, data):
            if b"\\xff" in data:
                {fault}
            return ""

    engine._CPU_LIMIT_S = 0.2
    *_, faults = engine.fuzz(Planted(), 0, 60, True)
    ((fault, data),) = faults.items()
    print(fault, engine.shrink(Planted(), data, fault, 60))
"""


def test_the_samples_are_accepted_and_the_findings_do_no_harm(start_python):
    lines = start_python("-m", "fuzzing", "--replay").finish().stdout.splitlines()
    kept = {str(path.relative_to(FINDINGS)) for path in FINDINGS.glob("*/*")}
    assert kept and {line.partition(":")[0] for line in lines} == kept


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("raise KeyError", "KeyError at "),
        ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL"),
        ("while True: pass", "A hang"),
    ],
)
def test_the_engine_finds_and_shrinks_a_planted_fault(run_script, fault, name):
    printed = run_script(PLANTED.format(fault=fault)).stdout
    assert printed.startswith(name) and printed.endswith(" b'\\xff'\n")
