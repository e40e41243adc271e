"""What git ignores in a folder because of files outside it.

These are the .gitignore files above it, the repository's info/exclude and the user's
core.excludesFile. They are read here, so they count without git too, however they were saved. Git
is asked only for its settings and for the files that it tracks, which it never ignores.
"""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from raylite._runtime_env import ignoring
from raylite._runtime_env.ignoring import Pattern, as_utf8, is_ignored
from raylite._runtime_env.text import read_lines

_ANY_NAME = "\0" * 64  # No file has this name, so only a pattern for every name matches it.


class GitError(Exception):
    """Its text is the rest of a sentence, followed by a remedy."""


class Repository:
    def __init__(self, top: str, git_folder: str) -> None:
        self.top = top
        self._git_folder = git_folder
        self._settings = self._read_settings()
        is_set = self._settings.get("core.ignorecase", "no").lower()
        self.ignores_case = is_set not in ("no", "off", "false", "0", "")

    def patterns_above(self, parts: list[str]) -> list[Pattern]:
        """Return those for a folder, given by its path from the top. The strongest come last."""
        config = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        users = self._settings.get("core.excludesfile", f"{config}/git/ignore")
        # A linked worktree shares the info/exclude of the main one.
        shared = os.path.join(self._git_folder, _first_line(f"{self._git_folder}/commondir"))
        files = [(os.path.expanduser(users), ""), (f"{shared}/info/exclude", "")]
        for depth in range(len(parts)):
            folder = "".join(f"{part}/" for part in parts[:depth])
            files.append((f"{folder}.gitignore", folder))
        patterns = []
        for name, folder in files:
            if os.path.isfile(path := os.path.join(self.top, name)):
                patterns += ignoring.parse(read_lines(path), as_utf8(folder), self.ignores_case)
        return patterns

    @cached_property
    def tracked(self) -> set[str]:
        """The files in git's index, and the folders above them."""
        done = self._git("ls-files", "-z")
        paths: set[str] = set()
        for path in done.stdout.decode(errors="surrogateescape").split("\0") if done else ():
            while path and path not in paths:
                paths.add(path)
                path = path.rpartition("/")[0]
        return paths

    def _read_settings(self) -> dict[str, str]:
        done = self._git("config", "-z", "--get-regexp", r"^core\.(excludesfile|ignorecase)$")
        if done is None:
            return {}
        if done.returncode not in (0, 1):  # 1 means that neither is set.
            raise GitError(
                f"git cannot say what it ignores in {self.top} "
                f"({done.stderr.decode(errors='replace').strip()}). Repair git's settings, or set "
                "RAY_RUNTIME_ENV_IGNORE_GITIGNORE=1 to send what git ignores too"
            )
        lines = (each.partition("\n") for each in os.fsdecode(done.stdout).split("\0"))
        return {key: value if has_value else "true" for key, has_value, value in lines}

    def _git(self, *arguments: str) -> subprocess.CompletedProcess[bytes] | None:
        """Return None if git is not installed. core.fsmonitor would name a program to run."""
        git = ["git", "-c", "core.fsmonitor=", f"--git-dir={self._git_folder}", "--work-tree=."]
        with suppress(FileNotFoundError):
            return subprocess.run(
                [*git, *arguments], cwd=self.top, stdin=subprocess.DEVNULL, capture_output=True
            )
        return None


class OuterRules(NamedTuple):
    """The rules for one folder of a repository."""

    repository: Repository
    folder: str  # From the top: empty, or with a slash at its end.
    patterns: list[Pattern]
    is_hidden: bool = False  # The folder is ignored, and is listed only for its tracked files.

    @property
    def ignores_case(self) -> bool:
        return self.repository.ignores_case

    def ignores(self, name: str, is_folder: bool, is_taken_back: bool) -> bool:
        """`is_taken_back` means that a nearer .gitignore names it with a `!`."""
        is_matched = self._matches(name, is_folder, is_taken_back)
        return is_matched and self.folder + name not in self.repository.tracked

    def inside(self, name: str, is_taken_back: bool) -> OuterRules:
        is_hidden = self._matches(name, True, is_taken_back)
        return self._replace(folder=f"{self.folder}{name}/", is_hidden=is_hidden)

    def without_catch_alls(self) -> OuterRules:
        """Drop patterns such as `*` and `build/**`, and keep those such as `.env`."""
        probe = self.folder + _ANY_NAME
        return self._replace(patterns=[p for p in self.patterns if not p.regex.fullmatch(probe)])

    def _matches(self, name: str, is_folder: bool, is_taken_back: bool) -> bool:
        if self.is_hidden or is_taken_back:
            return self.is_hidden
        return is_ignored(self.patterns, self.folder + name, is_folder)


def rules_for(folder: str) -> OuterRules | None:
    """Return None for a folder in no repository. One that is ignored as a whole still has files."""
    top, parts = os.path.realpath(folder), list[str]()
    while (git_folder := _git_folder_of(top)) is None:
        top, name = os.path.split(top)
        # A project's patterns, such as `*.so`, are not meant for what is installed below it.
        if name in ("", "site-packages", "dist-packages"):
            return None
        parts.insert(0, name)
    repository = Repository(top, git_folder)
    patterns = repository.patterns_above(parts)
    rules = OuterRules(repository, as_utf8("".join(f"{part}/" for part in parts)), patterns)
    ancestors = (as_utf8("/".join(parts[: depth + 1])) for depth in range(len(parts)))
    is_all_ignored = any(is_ignored(patterns, each, True) for each in ancestors)
    if is_all_ignored and rules.folder.rstrip("/") not in repository.tracked:
        return rules.without_catch_alls()
    return rules


def _git_folder_of(folder: str) -> str | None:
    """In a linked worktree or a submodule, .git is a file that says where the real one is."""
    path = os.path.join(folder, ".git")
    if (line := _first_line(path)).startswith("gitdir: "):
        return os.path.join(folder, line.removeprefix("gitdir: "))
    return path if os.path.lexists(os.path.join(path, "HEAD")) else None


def _first_line(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.readline().rstrip(b"\r\n"))
