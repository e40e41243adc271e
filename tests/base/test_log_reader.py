"""A log and its backups read as one stream, and no name leads out of their folder."""

import os
import random

import pytest

from raylite._base import log_reader
from raylite._base.logfile import RotatingLog


def read_on(folder, place):
    chunks, has_gap = [], False
    while True:
        data, place, skipped = log_reader.read(str(folder), "log", place)
        has_gap |= skipped
        if not data:
            return b"".join(chunks), place, has_gap
        chunks.append(data)


def test_a_reader_misses_and_repeats_nothing_across_rotations(tmp_path):
    log, chance, place = RotatingLog(str(tmp_path / "log"), 100, 3), random.Random(1), None
    for _ in range(100):
        pieces = [chance.randbytes(chance.randrange(50)) for _ in range(chance.randrange(5))]
        for piece in pieces:
            log.write(piece)
        data, place, has_gap = read_on(tmp_path, place)
        assert (data, has_gap) == (b"".join(pieces), False)


def test_a_reader_that_is_outrun_is_told_and_gets_what_is_left(tmp_path):
    log = RotatingLog(str(tmp_path / "log"), 10, 1)
    log.write(b"first")
    _, place, _ = read_on(tmp_path, None)
    for letter in b"abcd":
        log.write(bytes([letter]) * 10)
    assert read_on(tmp_path, place)[::2] == (b"c" * 10 + b"d" * 10, True)


@pytest.mark.parametrize("ending", [b"", b"\n", b"\n\n"])
def test_the_tail_is_whole_lines_whatever_files_and_blocks_they_lie_in(
    tmp_path, monkeypatch, ending
):
    monkeypatch.setattr(log_reader, "_CHUNK_BYTES", 7)
    text = b"\n".join(b"x" * (number % 9) for number in range(20)) + ending
    RotatingLog(str(tmp_path / "log"), 25, 9).write(text)
    lines = text.splitlines(keepends=True)
    for count in range(-1, 25):
        place, size = log_reader.locate(str(tmp_path), "log", count)
        expected = text if count < 0 else b"".join(lines[max(len(lines) - count, 0) :])
        assert (read_on(tmp_path, place)[0], size) == (expected, len(expected))


def test_only_regular_files_in_the_folder_itself_are_logs(tmp_path):
    folder, secret = tmp_path / "logs", tmp_path / "secret"
    (folder / "inner").mkdir(parents=True)
    secret.write_text("secret")
    (folder / "log").write_text("mine")
    for name, target in (("link", secret), ("log.1", secret), ("up", tmp_path)):
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")

    assert [name for name, _, _ in log_reader.list_files(str(folder))] == ["log"]
    assert read_on(folder, None)[0] == b"mine"
    names = "link", "up/secret", "../secret", str(secret), "inner", "pipe", "..", ".", "", "a\0"
    for name in (*names, "x" * 5000, "\ud800"):
        assert log_reader.locate(str(folder), name, -1) is None
        assert log_reader.read(str(folder), name, None)[0] == b""
