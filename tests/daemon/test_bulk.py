import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from raylite._daemon.store import bulk

PIECE = 4 << 20
DATA = os.urandom(2 * PIECE + 1_500_001)


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as server:
        reader = socket.create_connection(server.getsockname())
        source, _ = server.accept()
    with ThreadPoolExecutor() as threads, source, reader:
        yield source, reader, threads


@pytest.mark.parametrize("mode", ["wb", "ab"], ids=["spliced", "where splice is refused"])
def test_a_range_arrives_whole(ends, tmp_path, mode):
    source, reader, threads = ends
    (tmp_path / "original").write_bytes(b"before" + DATA + b"after")
    with open(tmp_path / "original", "rb") as original, open(tmp_path / "copy", mode) as copy:
        sent = threads.submit(bulk.send, source, original.fileno(), 6, len(DATA), bulk.Progress())
        bulk.receive(reader, copy.fileno(), 0, len(DATA), bulk.Progress())
        sent.result()
    assert (tmp_path / "copy").read_bytes() == DATA


@pytest.mark.parametrize("fault", ["cut short", "not confirmed", "silent", "interrupted"])
def test_a_copy_that_the_source_did_not_see_through_fails(ends, tmp_path, monkeypatch, fault):
    source, reader, threads = ends
    monkeypatch.setattr(bulk, "_READER_PATIENCE_S", 0.05 if fault == "silent" else 600)
    progress = bulk.Progress()
    source.sendall(struct.pack("<Q", 10) + bytes(10 if fault == "not confirmed" else 9))
    with open(tmp_path / "copy", "wb") as copy:
        received = threads.submit(bulk.receive, reader, copy.fileno(), 0, 10, progress)
        if fault == "interrupted":
            bulk.interrupt(reader)
        elif fault != "silent":
            source.shutdown(socket.SHUT_WR)
        with pytest.raises(TimeoutError if fault == "silent" else ConnectionError):
            received.result()
    assert progress.count == 0


def test_a_reader_keeps_only_what_the_source_has_confirmed(ends, tmp_path):
    """The later pieces stand for pages that the source has let go of, with other bytes by now."""
    source, reader, threads = ends
    progress = bulk.Progress()
    with open(tmp_path / "copy", "wb") as copy:
        received = threads.submit(bulk.receive, reader, copy.fileno(), 7, 9 * PIECE, progress)
        source.sendall(struct.pack("<Q", 9 * PIECE))
        for confirmed in (0, PIECE, 2 * PIECE, 2 * PIECE):
            source.sendall(DATA[:PIECE] + struct.pack("<Q", confirmed))
        source.shutdown(socket.SHUT_WR)
        with pytest.raises(ConnectionError):
            received.result()
    assert (progress.count, (tmp_path / "copy").stat().st_size) == (2 * PIECE, 7 + 4 * PIECE)


def test_a_source_confirms_only_the_pieces_that_were_answered(ends, tmp_path):
    source, reader, threads = ends
    progress = bulk.Progress()
    (tmp_path / "original").write_bytes(DATA)
    with open(tmp_path / "original", "rb") as original, reader.makefile("rb") as stream:
        sent = threads.submit(bulk.send, source, original.fileno(), 0, len(DATA), progress)
        assert stream.read(8) == struct.pack("<Q", len(DATA))
        for start in (0, PIECE):
            assert stream.read(PIECE + 8) == DATA[start : start + PIECE] + bytes(8)
        assert stream.read(len(DATA) - 2 * PIECE) == DATA[2 * PIECE :]
        reader.sendall(b"..")
        reader.shutdown(socket.SHUT_WR)
        with pytest.raises(ConnectionError):
            sent.result()
    assert progress.count == len(DATA)
