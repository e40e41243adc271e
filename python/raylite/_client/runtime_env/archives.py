"""Packages: a folder, a file or a user's archive, as a zip that depends on the content alone."""

from __future__ import annotations

import hashlib
import io
import os
import posixpath
import shutil
import stat
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO, NamedTuple

from raylite._base.memory import format_bytes, mebibytes_in
from raylite._client.runtime_env import ignoring
from raylite._client.runtime_env.ignoring import Pattern, as_utf8, ignoring_pattern
from raylite._client.runtime_env.repositories import OuterRules, RuleFinder

LIMIT_VARIABLE = "RAYLITE_PACKAGE_LIMIT_MIB"
_LIMIT_MIB = 512
_SHOWN = 5


class Entry(NamedTuple):
    name: str  # A folder's name ends in a slash.
    size: int = 0
    is_executable: bool = False
    open: Callable[[], IO[bytes]] = io.BytesIO
    stamp: object = None  # Changes whenever the content does.


class PackageError(Exception):
    """The message continues "Cannot send PATH: ", and ends with a remedy."""


def list_file(path: str, name: str) -> Entry:
    info = os.stat(path)
    stamp = info.st_ino, info.st_mtime_ns, info.st_ctime_ns
    is_executable = bool(info.st_mode & 0o100)
    return Entry(as_utf8(name), info.st_size, is_executable, partial(_open, path), stamp)


def list_folder(root: str, prefix: str, excludes: list[Pattern]) -> list[Entry]:
    """List what is to be sent. Links are followed, since their targets are not on other nodes."""
    uses_git = os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") != "1"
    ignore_files = [".rayignore", ".gitignore"] if uses_git else [".rayignore"]
    git, real_root = RuleFinder(), os.path.realpath(root)
    applied: dict[Pattern, None] = {}  # The patterns of git's that have left something out.

    def walk(
        folder: str, rules: dict[str, list[Pattern]], outer: OuterRules | None, parents: set[str]
    ) -> Iterator[Entry]:
        here = os.path.join(root, folder)
        if (real := os.path.realpath(here)) in parents:
            return
        if prefix + folder:
            yield Entry(as_utf8(prefix + folder))
        names = sorted(os.listdir(here))
        if uses_git and folder and (".git" in names or os.path.islink(here.rstrip("/"))):
            outer = git.rules_for(real) or outer
        rules = dict(rules)
        for name in ignore_files:
            if os.path.isfile(file := here + name):
                any_case = bool(name == ".gitignore" and outer and outer.repository.ignores_case)
                rules[name] = rules.get(name, []) + ignoring.read(file, folder, any_case)
        for name in names:
            is_folder = os.path.isdir(here + name)
            path = as_utf8(folder + name)
            last = {key: ignoring.last_match(each, path, is_folder) for key, each in rules.items()}
            own = last.pop(".gitignore", None)
            if any(each and not each.is_negated for each in last.values()):
                continue
            inner = outer.inside(name, is_folder, own is not None) if outer else None
            pattern = own if own and not own.is_negated else inner.ignored_by if inner else None
            if uses_git and (pattern := pattern or git.target_ignored_by(here + name)):
                applied[pattern] = None
            elif is_folder:
                yield from walk(f"{folder}{name}/", rules, inner, parents | {real})
            elif os.path.isfile(here + name):  # Not a socket, a pipe or a broken link.
                yield list_file(here + name, prefix + folder + name)

    outer = git.rules_for(real_root) if uses_git else None
    entries = list(walk("", {"excludes": excludes}, outer, set()))
    # A user who sends a folder that git ignores by name, such as `build/`, wants its files. A
    # pattern with no name, such as `*`, still applies: it may be all that guards a private key.
    whole = outer and (outer.matched_by or (None if _has_content(entries) else outer.catch_all))
    if whole and whole.has_name:
        git.allowed[real_root] = whole
        entries = list(walk("", {"excludes": excludes}, git.rules_for(real_root), set()))
    if applied and not _has_content(entries):
        named = ", ".join(f"{each.line!r} in {each.file}" for each in list(applied)[:_SHOWN])
        raise PackageError(
            f"git ignores its files, because of {named}. Change what git ignores, or set "
            "RAY_RUNTIME_ENV_IGNORE_GITIGNORE=1 and name any secrets in 'excludes'."
        )
    return entries


def _has_content(entries: list[Entry]) -> bool:
    """Return whether any entry is a file, other than git's own such as .gitkeep."""
    names = (posixpath.basename(entry.name) for entry in entries)
    return any(name and not name.startswith(".git") for name in names)


def list_archive(path: str, excludes: list[Pattern], cleanup: ExitStack) -> list[Entry]:
    stamp = list_file(path, "").stamp
    entries = {}
    for entry, link in (_list_zip if path.endswith(".zip") else _list_tar)(path, cleanup):
        name = _safe_name(entry.name)
        if name and not _is_excluded(name, excludes):
            entries[name] = entry._replace(name=name, stamp=stamp), link

    def resolve(name: str) -> Entry:
        entry, link = entries[name]
        for _ in range(len(entries)):
            if link is None:
                return entry._replace(name=name)
            if (target := posixpath.normpath(link)) not in entries:
                break
            entry, link = entries[target]
        raise PackageError(
            f"its entry {name!r} is a link that leads to no file in the archive. Replace the link "
            "with what it leads to, or name it in 'excludes'."
        )

    return list(map(resolve, entries))  # In archive order: a compressed tar is slow to seek in.


def check_size(entries: list[Entry]) -> None:
    total, limit = sum(entry.size for entry in entries), mebibytes_in(LIMIT_VARIABLE, _LIMIT_MIB)
    if total <= limit:
        return
    files = Counter({entry.name: entry.size for entry in entries})
    folders: Counter[str] = Counter()
    for name, size in files.items():
        if "/" in name:
            folders[name.partition("/")[0] + "/"] += size
    lines = [f"it has {format_bytes(total)}, and the limit is {format_bytes(limit)}."]
    for kind, sizes in (("files", files), ("folders", folders)):
        if largest := [
            f"  {format_bytes(n)}  {name}" for name, n in sizes.most_common(_SHOWN) if n
        ]:
            lines += [f"The largest {kind}:", *largest]
    remedy = f"Name what is not needed in 'excludes' or in a .rayignore, or raise {LIMIT_VARIABLE}."
    raise PackageError("\n".join([*lines, remedy]))


def pack(entries: list[Entry], target: IO[bytes]) -> None:
    """Write a zip with no timestamps, uncompressed. Compressing would take longer than sending."""
    with zipfile.ZipFile(target, "w") as archive:
        for entry in entries:
            if (
                not entry.name.isascii()
                and entry.name.encode(errors="replace").decode() != entry.name
            ):
                raise PackageError(
                    f"the name {entry.name!r} is not UTF-8. Rename it, or exclude it."
                )
            info = zipfile.ZipInfo(entry.name)
            info.file_size = entry.size
            info.external_attr = (0o755 if entry.is_executable else 0o644) << 16
            with entry.open() as source, archive.open(info, "w") as sink:
                shutil.copyfileobj(source, sink)


def digest_of(file: IO[bytes]) -> str:
    file.seek(0)
    digest = hashlib.sha256()
    while block := file.read(1 << 20):
        digest.update(block)
    return digest.hexdigest()[:32]


def unpack(path: str, folder: str) -> None:
    """Fill a new folder. Only files and folders are made, so no link can lead outside."""
    os.mkdir(folder)
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            target = os.path.join(os.fsencode(folder), _safe_name(info.filename).encode())
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if not info.is_dir():
                mode = 0o777 if info.external_attr >> 16 & 0o100 else 0o666
                fd = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
                with open(fd, "wb") as sink, archive.open(info) as source:
                    shutil.copyfileobj(source, sink)


def _open(path: str) -> IO[bytes]:
    return open(path, "rb")


def _safe_name(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise PackageError(
            f"its entry {name!r} would be written outside its folder. Make the archive again, "
            "from inside the folder and with relative names."
        )
    return "/".join(parts) + ("/" if parts and name.endswith("/") else "")


def _is_excluded(name: str, excludes: list[Pattern]) -> bool:
    parts = name.rstrip("/").split("/")
    return any(
        ignoring_pattern(
            excludes, "/".join(parts[:count]), count < len(parts) or name.endswith("/")
        )
        for count in range(1, len(parts) + 1)
    )


def _list_zip(path: str, cleanup: ExitStack) -> Iterator[tuple[Entry, str | None]]:
    archive = cleanup.enter_context(zipfile.ZipFile(path))
    for info in archive.infolist():
        mode, link = info.external_attr >> 16, None
        # Some of Windows's tools write their own separator.
        name = info.filename.replace("\\", "/") if info.create_system == 0 else info.filename
        if stat.S_ISLNK(mode):
            with archive.open(info) as file:
                link = posixpath.join(posixpath.dirname(name), os.fsdecode(file.read(4096)))
        yield Entry(name, info.file_size, bool(mode & 0o100), partial(archive.open, info)), link


def _list_tar(path: str, cleanup: ExitStack) -> Iterator[tuple[Entry, str | None]]:
    import tarfile

    archive = cleanup.enter_context(tarfile.open(path))  # noqa: SIM115

    def read(info: tarfile.TarInfo) -> IO[bytes]:
        return archive.extractfile(info) or io.BytesIO()

    for info in archive:
        if info.isdir():
            yield Entry(f"{info.name}/"), None
        elif info.isfile():
            yield Entry(info.name, info.size, bool(info.mode & 0o100), partial(read, info)), None
        elif info.issym() or info.islnk():
            start = posixpath.dirname(info.name) if info.issym() else ""
            yield Entry(info.name), posixpath.join(start, info.linkname)
