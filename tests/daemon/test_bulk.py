import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from raylite._daemon.store import bulk

DATA = os.urandom(3_000_001)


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
        sent = threads.submit(bulk.send, source, original.fileno(), 6, len(DATA))
        bulk.receive(reader, copy.fileno(), 0, len(DATA))
        sent.result()
    assert (tmp_path / "copy").read_bytes() == DATA


@pytest.mark.parametrize("fault", ["cut short", "not confirmed", "silent", "interrupted"])
def test_a_copy_that_the_source_did_not_see_through_fails(ends, tmp_path, monkeypatch, fault):
    source, reader, threads = ends
    monkeypatch.setattr(bulk, "_READER_PATIENCE_S", 0.05 if fault == "silent" else 600)
    source.sendall(struct.pack("<Q", 10) + bytes(10 if fault == "not confirmed" else 9))
    with open(tmp_path / "copy", "wb") as copy:
        received = threads.submit(bulk.receive, reader, copy.fileno(), 0, 10)
        if fault == "interrupted":
            bulk.interrupt(reader)
        elif fault != "silent":
            source.shutdown(socket.SHUT_WR)
        with pytest.raises(TimeoutError if fault == "silent" else ConnectionError):
            received.result()
