"""Files that outlive a reboot: the tokens and the head's journal.

They go in the user's XDG state folder, unless the user has chosen raylite's temp folder: then they
stay there. A file that is in the default temp folder wins, and `place_file` moves it.
"""

from __future__ import annotations

import errno
import fcntl
import hmac
import os
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from raylite._base import durable
from raylite._base.cgroups import read_text
from raylite._base.notices import say
from raylite._base.sessions import is_default_root, private_folder

_JOURNAL = "journal.aof"


def find_file(root: str, name: str) -> str:
    """Return where a file is to be read. `root` is the temp folder. This changes nothing."""
    path = os.path.abspath(f"{root}/{name}")
    if is_default_root(root) and not os.path.lexists(path):
        with suppress(OSError):
            return f"{_state_folder()}/{name}"
    return path


def place_file(root: str, name: str, lasting_name: str | None = None) -> str:
    """Return where a file is, or is to be made. Say so if a reboot may remove it from there."""
    path = os.path.abspath(f"{root}/{name}")
    # A link is the user's own arrangement.
    if not is_default_root(root) or os.path.realpath(path) != f"{os.path.realpath(root)}/{name}":
        return path
    try:
        target = f"{_state_folder()}/{lasting_name or name}"
        if os.path.exists(path):
            return _move(path, target)
        if not os.path.exists(target):
            probe = f"{target}.{os.urandom(8).hex()}"
            _create_lasting(probe, b"\n")
            os.unlink(probe)
    except OSError as error:
        _warn_once(
            f"The token and the journal stay in {root}, where a reboot may remove them: "
            f"{error.strerror or error}. Set XDG_STATE_HOME to a lasting folder that you can write."
        )
        return path
    return target


def journal_folder(root: str, port: int) -> str:
    """Return the folder for the journal of this machine's head on that port."""
    name = f"head-{port}"
    if not is_default_root(root):
        return os.path.abspath(f"{root}/{name}")
    with ExitStack() as cleanup:
        with suppress(FileNotFoundError):
            lock = cleanup.enter_context(open(f"{root}/{name}/journal.lock", "r+b"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # Another head has the journal. Opening it will say so.
                return f"{root}/{name}"
        path = place_file(root, f"{name}/{_JOURNAL}", f"{name}{_machine_suffix()}/{_JOURNAL}")
    return os.path.dirname(path)


def create_file(path: str, data: bytes) -> None:
    """The file appears private, whole and durable, and of several makers the first one wins."""
    folder = os.path.dirname(path)
    os.makedirs(folder, 0o700, exist_ok=True)
    draft = f"{path}.{os.urandom(8).hex()}"
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(fd, "wb") as file:
            if os.fstat(fd).st_mode & 0o077:
                raise PermissionError(errno.EPERM, f"{folder} cannot keep a file from other users")
            file.write(data)
            file.flush()
            os.fsync(fd)
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)
    durable.sync(durable.parents(path))


def _state_folder() -> str:
    base = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(base):  # The specification says to ignore a relative one.
        home = os.path.expanduser("~")
        # Under sudo, root's folders in another user's home would lock that user out.
        if not (
            os.path.isabs(home) and os.path.isdir(home) and Path(home).stat().st_uid == os.geteuid()
        ):
            raise OSError(f"the home folder {home} is missing, or is another user's")
        base = f"{home}/.local/state"
    return os.path.realpath(f"{base}/raylite")


def _machine_suffix() -> str:
    """Machines may share a home folder. Host names change in containers, so use an id."""
    if not (machine_id := read_text("/etc/machine-id").strip()):
        return ""
    # machine-id(5) asks that the id itself is never shown.
    return "-" + hmac.digest(os.fsencode(machine_id), b"raylite", "sha256").hex()[:12]


def _create_lasting(path: str, data: bytes) -> None:
    folder = _state_folder()
    try:
        private_folder(folder)
        create_file(path, data)
    except OSError as error:
        problem = os.strerror(error.errno or 0) if error.filename else error.strerror or error
        raise OSError(f"cannot write in {folder} ({problem})") from None


def _move(path: str, target: str) -> str:
    """Return where the file is afterwards. A move that was cut short is finished the next time."""
    try:
        if os.stat(path).st_mode & 0o066:  # The file's reader will report its bad mode.
            return path
        data = Path(path).read_bytes()
    except FileNotFoundError:  # Another process has just moved it.
        return target
    if not os.path.exists(target):
        _create_lasting(target, data)
    if Path(target).read_bytes() != data:
        _warn_once(
            f"{path} is used, where a reboot may remove it, because {target} exists too and "
            "differs. Remove the one that you do not need."
        )
        return path
    Path(path).unlink(missing_ok=True)
    return target


@cache
def _warn_once(text: str) -> None:
    say(text)
