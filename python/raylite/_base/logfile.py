"""Log files of bounded size."""

import os

from raylite._base.calls import call

CRASH_MARK = "*** raylite"  # Begins a daemon's crash report.
_CRASH_BYTES = 1 << 15


class RotatingLog:
    """Appends to `path`, moving a full file to `path.1`, that one to `path.2`, and so on.

    There can be thousands of logs, so none holds a descriptor between writes. A `max_bytes` of 0
    turns rotation off.
    """

    def __init__(self, path: str, max_bytes: int, backups: int) -> None:
        self.path = path
        self._max_bytes = max_bytes
        self._backups = backups

    def write(self, data: bytes) -> None:
        """Append data, which is split between files only if it is larger than a whole one."""
        rest = memoryview(data)
        try:
            while rest:
                piece = rest[: self._max_bytes or None]
                if self._max_bytes and self._size_bytes() + len(piece) > self._max_bytes:
                    self._rotate()
                fd = call(os.open, self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
                try:
                    rest = rest[call(os.write, fd, piece) :]
                finally:
                    os.close(fd)
        except OSError as error:
            error.filename = error.filename or self.path  # Says which disk is full.
            raise

    def _size_bytes(self) -> int:
        try:
            return os.stat(self.path).st_size
        except FileNotFoundError:
            return 0

    def _rotate(self) -> None:
        if not self._backups:
            os.unlink(self.path)
        for number in range(self._backups, 0, -1):
            newer = f"{self.path}.{number - 1}" if number > 1 else self.path
            if os.path.exists(newer):
                os.replace(newer, f"{self.path}.{number}")


def log_tail(path: str, size: int = 2000, heading: str = "It ends:") -> str:
    """Return the end of a log, ready to follow a sentence, or nothing if it is empty.

    A crash's report is given whole.
    """
    try:
        with open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - max(size, _CRASH_BYTES), 0))
            data = file.read()
    except OSError:
        return ""
    crash_at = (b"\n" + data).rfind(f"\n{CRASH_MARK}".encode())
    text = (data[-size:] if crash_at < 0 else data[crash_at:]).decode(errors="replace").strip()
    return f" {heading}\n{text}" if text else ""
