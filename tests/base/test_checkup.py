"""The doctor finds real limits and settings, and gives a remedy for each."""

import json
import os
import resource

from raylite._base import text
from raylite._base.checkup import Machine, examine
from raylite._cli import cluster_checks


def test_tight_limits_and_thread_variables_are_found(start_python, tmp_path):
    def restrict():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, 1 << 24))

    variables = {"RAYLITE_TMPDIR": str(tmp_path), "MKL_NUM_THREADS": "9999"}
    env = {**os.environ, **variables, "BLIS_NUM_THREADS": "many"}
    doctor = start_python("-m", "raylite", "doctor", "--json", preexec_fn=restrict, env=env)
    findings = json.loads(doctor.finish().stdout)["findings"]
    for cause, remedy in (
        ("100 files (RLIMIT_NOFILE)", "ulimit -n"),
        ("16.0 MiB (RLIMIT_FSIZE)", "ulimit -f"),
        ("MKL_NUM_THREADS=9999", "unset"),
        ("BLIS_NUM_THREADS='many'", "unset BLIS_NUM_THREADS"),
    ):
        (found,) = (row for row in findings if cause in row["message"])
        assert found["level"] == "warning" and remedy in found["remedy"]


def test_a_node_that_is_too_large_for_its_cgroup_is_found(tmp_path):
    files = {
        "proc/self/cgroup": "0::/box\n",
        "proc/self/mountinfo": "1 1 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
        "sys/fs/cgroup/box/cpu.max": "100000 100000",
        "sys/fs/cgroup/box/memory.max": str(100 << 20),
        "sys/fs/cgroup/box/memory.current": str(95 << 20),
        "sys/fs/cgroup/box/pids.max": "40",
        "sys/fs/cgroup/box/pids.current": "20",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    findings = examine(Machine(str(tmp_path), 8, 1 << 30, str(tmp_path)))
    for cause, remedy in (
        ("offers 8 CPUs", "--num-cpus 1"),
        ("nearly full", "MemoryMax="),
        ("may grow to 1.0 GiB", "--object-store-memory"),
        ("leaves 10 workers", "TasksMax="),
        ("/dev/shm cannot be written", "--shm-size"),
    ):
        (found,) = (each for each in findings if cause in each.message)
        assert remedy in found.remedy


def test_skew_of_versions_and_clocks_is_found():
    ours = cluster_checks.versions()
    (finding,) = cluster_checks._skew({"a": ours, "b": {**ours, "numpy": "1.0"}, "c": ours})
    assert finding.message == f"numpy is {ours['numpy']} on a, c; 1.0 on b."
    assert not list(cluster_checks._clock(105, 100, 110))
    assert "20 s behind" in next(cluster_checks._clock(80, 100, 110)).message


def test_text_for_a_terminal_is_aligned_and_harmless():
    assert text.table([("漢字", 1), ("a\n", None)], ("x", "y")) == [
        "X     Y",
        "漢字  1",
        "a\\n   -",
    ]
    shown = text.safe_in_colour("\x1b[31mred\r\x1b[2J\x1b]52;c;x\x07\n")
    assert shown == "\x1b[31mred\r\\x1b[2J\\x1b]52;c;x\\x07\n\x1b[0m"


def test_a_32_bit_python_is_noted(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.maxsize", 2**31 - 1)
    (finding,) = (each for each in examine(Machine(str(tmp_path))) if each.check == "word size")
    assert finding.level == "note" and "64-bit" in finding.remedy
