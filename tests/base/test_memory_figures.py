import mmap
import os

import pytest

from raylite._base import memory

MIB = 1 << 20


def test_private_bytes_leave_out_shared_memory():
    before = memory.private_bytes(os.getpid())
    with mmap.mmap(-1, 64 * MIB) as shared, mmap.mmap(-1, 32 * MIB, mmap.MAP_PRIVATE) as private:
        for area in (shared, private):
            for offset in range(0, len(area), mmap.PAGESIZE):
                area[offset] = 1
        assert 24 * MIB < memory.private_bytes(os.getpid()) - before < 48 * MIB


def test_a_process_that_is_gone_uses_nothing():
    assert (memory.private_bytes(2**30), memory.cpu_seconds(2**30)) == (0, 0.0)


def test_largest_processes_have_short_printable_commands(tmp_path):
    commands = {1: b"", 2: b"/usr/bin/python\0a\nb\xff\0", 3: b"x" * 500, 4: b"small"}
    for pid, pages in {1: 10, 2: 90, 3: 50, 4: 11}.items():
        folder = tmp_path / f"proc/{pid}"
        folder.mkdir(parents=True)
        (folder / "statm").write_text(f"999 {pages} 10 0 0 0 0\n")
        (folder / "cmdline").write_bytes(commands[pid])
    assert memory.largest_processes(2, str(tmp_path)) == [
        (2, 80 * mmap.PAGESIZE, "python a b?"),
        (3, 40 * mmap.PAGESIZE, "x" * 77 + "..."),
    ]
    assert len(memory.largest_processes(9, str(tmp_path))) == 3


def test_cpu_seconds_survive_an_awkward_process_name(tmp_path):
    (tmp_path / "proc/7").mkdir(parents=True)
    (tmp_path / "proc/7/stat").write_text("7 (a) b (c) S 1 7 7 0 -1 0 5 5 5 5 200 50 9 9 20\n")
    assert memory.cpu_seconds(7, str(tmp_path)) == 250 / os.sysconf("SC_CLK_TCK")


@pytest.mark.parametrize(
    ("n", "text"),
    [(0, "0 B"), (1023, "1023 B"), (MIB - 1, "1.0 MiB"), (3 << 29, "1.5 GiB"), (2**51, "2.0 PiB")],
)
def test_format_bytes(n, text):
    assert memory.format_bytes(n) == text
