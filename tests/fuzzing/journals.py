"""The head's journal, the tables in it, and Tune's journal."""

import json
import os
import re
import tempfile
import zlib
from pathlib import Path
from types import SimpleNamespace

from fuzzing.mutation import mutate_bytes, mutate_list, mutate_tree
from fuzzing.scene import Scene, ignore
from fuzzing.target import ACCEPTED, Target
from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain
from raylite._core.wire.cursor import MalformedError
from raylite._daemon.head.journal import Journal
from raylite._daemon.head.journal_file import FileBackend
from raylite._daemon.head.resp import Keys, pack
from raylite.tune import TuneError, _pickles, analysis

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
_KEYS = Keys("head")
_BATCHES = [
    {("kv", b"a"): b"1"},
    {("kv", b"a"): None, ("nodes", b"\r\n"): b"*1\r\n$1\r\nx\r\n"},
    {("kv", b""): b"", ("kv", b"b"): b"2" * 100},
    {("nodes", b"\r\n"): None},
]


def _sealed(batch):
    return batch + pack(b"HSET", _KEYS.meta, b"crc", b"%08x" % zlib.crc32(batch))


class HeadFile(Target):
    """Every batch before the damage is loaded, and no other. Or an OSError says where those end.

    Bytes are dropped only with a report, and only if no whole batch is among them.
    """

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._path = Path(self._folder.name, "journal.aof")
        os.fsync = os.fdatasync = ignore
        commands = (b"".join(_KEYS.command(*item) for item in each.items()) for each in _BATCHES)
        self._header = _sealed(_KEYS.set_version)
        self._batches = {
            self._header: {},
            **dict(zip(map(_sealed, commands), _BATCHES, strict=True)),
        }

    def samples(self):
        return [b"".join(list(self._batches)[:count]) for count in (2, 5)]

    def run(self, data):
        expected, good = self._intact_part(data)
        self._path.write_bytes(data)
        reports = []
        backend = FileBackend(self._folder.name, "head", reports.append)
        try:
            records = backend.load()
        except OSError as error:
            assert self._path.read_bytes() == data
            assert not good or f"truncate -s {good} " in str(error)
            return str(error).replace(str(self._path), "")
        finally:
            backend.close()
        assert records == expected
        assert self._path.read_bytes() == (data[:good] or self._header)
        assert not any(batch in data[good:] for batch in self._batches)
        assert bool(reports) == (good < len(data)) or self._header.startswith(data)
        return f"{ACCEPTED} {'r' * len(records)} {'torn' * len(reports)}"

    def _intact_part(self, data):
        """It is found without parsing: only the samples' batches have a right checksum."""
        records, good = {}, 0
        while data.startswith(self._header) and (
            batch := next((each for each in self._batches if data.startswith(each, good)), None)
        ):
            records |= self._batches[batch]
            good += len(batch)
        return {entry: value for entry, value in records.items() if value is not None}, good


class HeadTables(Target):
    """An OSError that names the journal, or a head that can list its jobs and end them.

    Redis keeps no checksum of ours, so this damage can be loaded. An input is the plain form of
    (table, key, row), which takes its place in the tables of the stored fixtures.
    """

    def __init__(self):
        self._records = {}
        for name in ("journal-v1.aof", "jobs-v1.aof"):
            backend = FileBackend("", "head", ignore)
            self._records[name] = backend._replay((FIXTURES / name).read_bytes())[0]

    def samples(self):
        entries = [item for records in self._records.values() for item in records.items()]
        return [encode_plain((*entry, decode_plain(data))) for entry, data in entries]

    def mutate(self, rng, data, other):
        if rng.random() < 0.3 or (entry := self._entry(data)) is None:
            return mutate_bytes(rng, data, other)
        return encode_plain((*entry[:2], mutate_tree(rng, entry[2])))

    def run(self, data):
        if (entry := self._entry(data)) is None:
            return "no entry"
        table, key, row = entry
        choices = list(self._records.values())
        records = next((each for each in choices if (table, key) in each), choices[0])
        journal = Journal()
        for (name, field), stored in records.items():
            journal.tables.setdefault(name, {})[field] = decode_plain(stored)
        journal.tables.setdefault(table, {})[key] = row
        try:
            jobs = Scene(SimpleNamespace(), journal).head.submissions
        except OSError as error:
            assert "journal" in str(error)
            return f"{table} {error}"
        jobs.tick(1e9)
        for job in jobs.records():
            jobs.node_died(job["node_key"] or 0, "it is over")
        return f"{ACCEPTED} {table}"

    def _entry(self, data):
        try:
            match decode_plain(data):
                case str(table), bytes(key), row:
                    return table, key, row
        except MalformedError:
            pass
        return None


class Tune(Target):
    """An experiment, or a TuneError. A damaged line is named, and all before it can be read."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._path = Path(self._folder.name, "journal.jsonl")
        _pickles.Codec.decode = None  # So nothing is unpickled, and values come from their JSON.

    def samples(self):
        lines = (FIXTURES / "experiment-v1/journal.jsonl").read_bytes().splitlines(keepends=True)
        return [b"".join(each) for each in (lines, lines[:6], lines[:2] + lines[10:13])]

    def mutate(self, rng, data, other):
        lines, choice = data.splitlines(keepends=True), rng.random()
        if choice < 0.1 or not lines:
            return b"".join(mutate_list(rng, lines, other.splitlines(keepends=True)))
        at = rng.randrange(len(lines))
        try:
            changed = json.dumps(mutate_tree(rng, json.loads(lines[at]))).encode() + b"\n"
        except (ValueError, RecursionError):
            choice = 0
        lines[at] = mutate_bytes(rng, lines[at], b'[{"' + other[:99]) if choice < 0.4 else changed
        return b"".join(lines)

    def run(self, data):
        try:
            return self._load(data)
        except TuneError as error:
            text = str(error).replace(self._folder.name, "")
        if (found := re.match(r"Line (\d+) ", text)) and int(found[1]) > 2:
            self._load(b"\n".join(data.split(b"\n")[: int(found[1]) - 1]) + b"\n")
        return text

    def _load(self, data):
        self._path.write_bytes(data)
        trials = analysis.ExperimentAnalysis(self._folder.name).trials
        return " ".join([ACCEPTED, *(trial.status for trial in trials)])
