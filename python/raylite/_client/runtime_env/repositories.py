"""What git ignores in a folder because of files outside that folder.

These are the .gitignore files above it, the repository's info/exclude and the user's
core.excludesFile. This module reads those files itself, so they count without git too. Git is
asked only for its settings and for its tracked files, which are never ignored.
"""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

from raylite._client.runtime_env import ignoring
from raylite._client.runtime_env.ignoring import Pattern, as_utf8, ignoring_pattern

_ANY_NAME = "\0" * 64  # No file has this name, so only a pattern for every name matches it.


class GitError(Exception):
    """The message continues "Cannot send PATH: ", and ends with a remedy."""


class Repository:
    def __init__(self, top: str, git_folder: str) -> None:
        self.top = top
        self._git_folder = git_folder
        self._settings = self._read_settings()
        is_set = self._settings.get("core.ignorecase", "no").lower()
        self.ignores_case = is_set not in ("no", "off", "false", "0", "")

    def patterns_above(self, parts: list[str]) -> list[Pattern]:
        """Return the patterns for a folder, given by its path from the top, strongest last."""
        config = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        users = self._settings.get("core.excludesfile", f"{config}/git/ignore")
        # A linked worktree shares the info/exclude of the main one.
        shared = os.path.join(self._git_folder, _first_line(f"{self._git_folder}/commondir"))
        files = [(os.path.expanduser(users), ""), (os.path.join(shared, "info/exclude"), "")]
        for depth in range(len(parts)):
            folder = "".join(f"{part}/" for part in parts[:depth])
            files.append((f"{folder}.gitignore", folder))
        patterns = []
        for name, folder in files:
            if os.path.isfile(path := os.path.join(self.top, name)):
                patterns += ignoring.read(path, folder, self.ignores_case)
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
    """The rules for one file or folder of a repository."""

    repository: Repository
    path: str  # From the top: empty, or with a slash at its end.
    patterns: list[Pattern]
    matched_by: Pattern | None = None  # The pattern that matches this path or a folder above.

    @property
    def ignored_by(self) -> Pattern | None:
        if self.matched_by is None or self.path[:-1] in self.repository.tracked:
            return None
        return self.matched_by

    @property
    def catch_all(self) -> Pattern | None:
        """A pattern such as `build/*`, which ignores whatever is in this folder."""
        return ignoring_pattern(self.patterns, self.path + _ANY_NAME, False)

    def inside(self, name: str, is_folder: bool, is_taken_back: bool = False) -> OuterRules:
        """`is_taken_back` means that a nearer .gitignore has a `!` pattern for the name."""
        path, pattern = self.path + as_utf8(name), self.matched_by
        if not (pattern or is_taken_back):
            pattern = ignoring_pattern(self.patterns, path, is_folder)
        return OuterRules(self.repository, f"{path}/", self.patterns, pattern)

    def despite(self, pattern: Pattern) -> OuterRules:
        """Return rules that send a folder although `pattern` ignores it, except its dotfiles."""
        probe = self.path + _ANY_NAME
        kept = [p for p in self.patterns if not (p.has_name and p.regex.fullmatch(probe))]
        dotfiles = pattern._replace(
            regex=ignoring.parse([".*"], self.path)[0].regex, is_for_folders=False
        )
        return OuterRules(self.repository, self.path, [*kept, dotfiles])


class RuleFinder:
    """Serves one listing, and asks git about each repository once."""

    def __init__(self) -> None:
        self.allowed: dict[str, Pattern] = {}  # Folders to send despite a pattern, by real path.
        self._repository = cache(Repository)

    def rules_for(self, path: str) -> OuterRules | None:
        """Return None for a path in no repository. No folder above `path` may be a link."""
        top, parts = path, list[str]()
        while (git_folder := _git_folder_of(top)) is None:
            top, name = os.path.split(top)
            # A project's patterns, such as `*.so`, are not meant for installed packages.
            if name in ("", "site-packages", "dist-packages"):
                return None
            parts.insert(0, name)
        repository = self._repository(top, git_folder)
        rules, here = OuterRules(repository, "", repository.patterns_above(parts)), top
        for name in parts:
            here = os.path.join(here, name)
            rules = rules.inside(name, os.path.isdir(here))
            if here in self.allowed:
                rules = rules.despite(self.allowed[here])
        return rules

    def target_ignored_by(self, path: str) -> Pattern | None:
        """Return the pattern that ignores a link's target, or a link on the way to the target."""
        while os.path.islink(path) and os.path.exists(path):
            target = os.path.join(os.path.dirname(path), os.readlink(path))
            folder, name = os.path.split(target.rstrip("/") or "/")
            path = os.path.normpath(os.path.join(os.path.realpath(folder), name))
            if (rules := self.rules_for(path)) and rules.ignored_by:
                return rules.ignored_by
        return None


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
