import errno
import os

import pytest

from raylite._base.logfile import RotatingLog


@pytest.mark.parametrize(
    ("max_bytes", "backups", "writes", "files"),
    [
        (4, 2, [b""], {}),
        (4, 2, [b"ab", b"cd"], {"log": b"abcd"}),
        (4, 2, [b"aaa", b"bbb", b"ccc", b"dd"], {"log": b"dd", "log.1": b"ccc", "log.2": b"bbb"}),
        (4, 2, [b"0123456789"], {"log": b"89", "log.1": b"4567", "log.2": b"0123"}),
        (4, 0, [b"aaa", b"bbb"], {"log": b"bbb"}),
        (0, 2, [b"aaa", b"bbb"], {"log": b"aaabbb"}),
    ],
)
def test_logs_are_rotated_private_and_closed(tmp_path, max_bytes, backups, writes, files):
    descriptors = set(os.listdir("/proc/self/fd"))
    log = RotatingLog(f"{tmp_path}/log", max_bytes, backups)
    for data in writes:
        log.write(data)
    assert set(os.listdir("/proc/self/fd")) <= descriptors
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files
    assert all(path.stat().st_mode & 0o777 == 0o600 for path in tmp_path.iterdir())


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_raises_with_the_path(tmp_path):
    (tmp_path / "log").symlink_to("/dev/full")
    with pytest.raises(OSError) as caught:
        RotatingLog(f"{tmp_path}/log", 100, 1).write(b"x")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, f"{tmp_path}/log")
