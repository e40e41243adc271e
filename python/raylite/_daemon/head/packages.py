"""The head's table of packages: the files of runtime environments, in chunks, by digest.

A package stays while a job that has named it is running or has a detached actor. Such an actor may
have to be constructed again on a node that has never seen the package. A client that is about to
submit a job references its packages under the name "<its own job id>/<anything>", until it releases
them or ends.
"""

from __future__ import annotations

from collections.abc import Callable

from raylite._core.scheduler.records import Member
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.head.journal import Journal
from raylite._protocol import messages, requests

_SWEEP_S = 1.0


class Packages:
    def __init__(self, journal: Journal, is_needed: Callable[[str], bool]) -> None:
        """`is_needed` says whether a job is running or has a detached actor."""
        self._journal = journal
        self._is_needed = is_needed
        self._unswept_s = 0.0
        # Each row has the number of chunks, and the ids of the jobs.
        self._rows: dict[str, tuple[int, list[str]]] = {
            key.decode(): row
            for key, row in journal.rows("packages", tuple[int, list[str]]).items()
        }
        self._chunks: dict[bytes, bytes] = journal.rows("package_chunks", bytes)

    def serve(self, dispatcher: Dispatcher[Member]) -> None:
        dispatcher.on(requests.KeepPackage, self._keep)
        dispatcher.on(requests.PutPackage, self._put)
        dispatcher.on(messages.GetPackage, self._get)

    def tick(self, elapsed_s: float) -> None:
        self._unswept_s += elapsed_s
        if self._rows and self._unswept_s >= _SWEEP_S:
            self.sweep()

    def sweep(self) -> None:
        self._unswept_s = 0.0
        for digest, (count, jobs) in list(self._rows.items()):
            if not self._living(jobs):
                del self._rows[digest]
                self._journal.delete("packages", digest.encode())
                for index in range(count):
                    self._chunks.pop(_key(digest, index), None)
                    self._journal.delete("package_chunks", _key(digest, index))
                self._journal.purge()

    def release(self, digests: list[str], holder: str) -> None:
        for digest in self._rows.keys() & digests:
            count, jobs = self._rows[digest]
            self._write(digest, count, [each for each in jobs if each != holder])

    def share(self, digests: list[str], job_id: str) -> None:
        """Keep these packages for the job `job_id` too."""
        for digest in digests:
            self._keep(None, job_id, digest)

    def _keep(self, _: Member | None, job_id: str, digest: str) -> bool:
        """Keep a package for a job too, and return whether the head has all of its chunks."""
        if digest not in self._rows:
            return False
        count, jobs = self._rows[digest]
        if job_id not in jobs:
            self._write(digest, count, [*self._living(jobs), job_id])
        return all(_key(digest, index) in self._chunks for index in range(count))

    def _write(self, digest: str, count: int, jobs: list[str]) -> None:
        self._rows[digest] = count, jobs
        self._journal.set("packages", digest.encode(), self._rows[digest])

    def _put(
        self, node: Member, job_id: str, digest: str, count: int, index: int, chunk: bytes
    ) -> None:
        self._rows.setdefault(digest, (count, []))
        self._keep(node, job_id, digest)
        self._chunks[_key(digest, index)] = chunk
        self._journal.set("package_chunks", _key(digest, index), chunk)

    def _get(self, _: Member, digest: str, index: int) -> tuple[int, bytes]:
        """Return the number of chunks, which is 0 if this one is missing, and the chunk."""
        chunk = self._chunks.get(_key(digest, index))
        return (0, b"") if chunk is None else (self._rows[digest][0], chunk)

    def _living(self, holders: list[str]) -> list[str]:
        return [each for each in holders if self._is_needed(each.partition("/")[0])]


def _key(digest: str, index: int) -> bytes:
    return f"{digest}/{index}".encode()
