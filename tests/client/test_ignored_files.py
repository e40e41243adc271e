"""A folder is sent without what git ignores, wherever git has the rule from. Git is the oracle."""

import os
import random
import shutil
import subprocess

import pytest

import raylite
from raylite._client.runtime_env import archives, ignoring
from raylite._client.runtime_env.submission import Submission
from raylite.exceptions import RuntimeEnvSetupError
from support.projects import write_tree

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")
SECRETS = {"app/.env": "", "app/key.pem": "", "app/deep/token": "", "app/main.py": ""}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_CONFIG"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    write_tree(tmp_path / "home", {".gitconfig": "[user]\nname = a\nemail = a@example.com\n"})
    return tmp_path / "home"


@pytest.fixture
def top(tmp_path):
    git(tmp_path, "init", "-q", "top")
    return tmp_path / "top"


def git(folder, *arguments):
    return subprocess.check_output(["git", "-C", folder, *arguments]).decode()


def seen_by_git(folder):
    return sorted(git(folder, "ls-files", "-zco", "--exclude-standard").split("\0")[:-1])


def sent(folder):
    entries = archives.list_folder(str(folder), "", ignoring.parse([".git"]))
    return sorted(entry.name for entry in entries if not entry.name.endswith("/"))


def test_rules_from_every_source_rank_as_in_git(top, home):
    files = [f"{folder}{name}" for folder in ("", "q/", "q/r/") for name in ("a", "b.log", "C")]
    pieces = ["a", "*.log", "c", "C", "q", "r", "q/", "q/a", "**/r", "app/q", "p/app/a", "/a"]
    pieces += ["app/**/b.log", "p/*/C"]
    sources = [".gitignore", "p/.gitignore", "p/app/.gitignore", ".git/info/exclude"]
    write_tree(top / "p/app", dict.fromkeys([*files, "kept"], ""))
    chance, outcomes = random.Random(0), set()
    for case in range(40):
        git(top, "config", "core.ignoreCase", str(case % 4 == 0))
        for path in [home / ".config/git/ignore", *(top / each for each in sources)]:
            lines = [chance.choice(["", "!"]) + each for each in chance.choices(pieces, k=3)]
            write_tree(path.parent, {path.name: "\n".join(lines)})
        expected = seen_by_git(top / "p/app")
        assert sent(top / "p/app") == expected
        outcomes.add(tuple(expected))
    assert len(outcomes) > 15


@pytest.mark.parametrize("source", ["xdg", "user", "included", "repository", "emptied"])
def test_the_users_own_list_is_found_as_git_finds_it(source, top, home, monkeypatch):
    write_tree(top, SECRETS)
    write_tree(home, {".config/git/ignore": ".env", "x/git/ignore": "*.pem", "my list": "*.pem"})
    setting = '[core]\nexcludesFile = "~/my list"\n'
    if source == "xdg":
        monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "x"))
    elif source == "user":
        write_tree(home, {".gitconfig": setting})
    elif source == "included":
        write_tree(home, {".gitconfig": '[includeIf "gitdir:top/"]\npath = more', "more": setting})
    else:
        git(top, "config", "core.excludesFile", "../home/my list" * (source == "repository"))
    expected = [".env", "deep/token", *["key.pem"] * (source == "emptied"), "main.py"]
    assert sent(top / "app") == seen_by_git(top / "app") == expected


def test_a_worktree_and_a_submodule_have_their_own_rules(top, tmp_path):
    git(top, "commit", "-q", "--allow-empty", "-m", "first")
    git(top, "worktree", "add", "-q", tmp_path / "linked")
    git(tmp_path, "clone", "-q", top, "other")
    git(top, "-c", "protocol.file.allow=always", "submodule", "add", "-q", "../other", "sub")
    write_tree(top / ".git", {"info/exclude": "*.pem", "modules/sub/info/exclude": "token"})
    for folder in (tmp_path / "linked", top / "sub"):
        write_tree(folder, {**SECRETS, ".gitignore": ".*"})
        assert (folder / ".git").is_file()
        assert sent(folder / "app") == seen_by_git(folder / "app")
    assert sent(tmp_path / "linked/app") == ["deep/token", "main.py"]
    assert sent(top) == [".gitmodules", "sub/app/key.pem", "sub/app/main.py"]

    shutil.rmtree(top / ".git")  # As when only the worktree is copied into an image.
    assert sent(tmp_path / "linked/app") == ["deep/token", "key.pem", "main.py"]


def test_tracked_files_are_sent_even_from_an_ignored_folder(top):
    write_tree(top, {**SECRETS, "app/deep/é.csv": "", ".gitignore": ".env\n*.pem\ndeep/"})
    git(top, "add", "-f", "app/key.pem", "app/deep/é.csv")
    assert sent(top / "app") == seen_by_git(top / "app") == ["deep/é.csv", "key.pem", "main.py"]


@pytest.mark.parametrize("rule", ["app", "/app/", "app/*", "app/**", "app/*\n!app/.gitkeep"])
def test_a_folder_that_is_ignored_by_name_is_sent_without_dotfiles(rule, top):
    write_tree(top, {**SECRETS, ".gitignore": rule, ".git/info/exclude": "*.pem"})
    write_tree(top / "app", {".aws/config": "", "deep/.netrc": ""})
    if "!" in rule:
        write_tree(top, {"app/.gitkeep": ""})
        git(top, "add", "app/.gitkeep")
    (top / "app/run.py").symlink_to("main.py")
    (top / "app/settings").symlink_to(".env")
    assert sent(top / "app") == [*seen_by_git(top / "app"), "deep/token", "main.py", "run.py"]
    assert sent(top / "app/deep") == ["token"]


@pytest.mark.parametrize("rule", ["app/", "/*", "*"])
def test_a_tracked_file_lets_no_ignored_dotfile_through(rule, top):
    write_tree(top, {"app/.env": "", "app/.flake8": "", "app/main.py": "", ".gitignore": rule})
    git(top, "add", "-f", "app/main.py", "app/.flake8")
    assert sent(top / "app") == seen_by_git(top / "app") == [".flake8", "main.py"]


@pytest.mark.parametrize(
    ("file", "rules", "named"),
    [
        (".gitignore", "*\n!src/\n!src/*.py", "*"),
        (".gitignore", "*\n!*/\n!*.txt", "*"),
        (".gitignore", "/*", "/*"),
        (".gitignore", "app/\n*.p*\ndeep", "app/"),
        (".git/info/exclude", "*/", "*/"),
        ("app/.gitignore", "*\n!.gitignore", "*"),
    ],
)
def test_a_folder_of_which_nothing_would_be_left_is_refused(file, rules, named, top, monkeypatch):
    write_tree(top, {**SECRETS, file: rules})
    with Submission() as submission, pytest.raises(RuntimeEnvSetupError) as caught:
        submission.merge({}, {"working_dir": str(top / "app")})
    assert f"{named!r} in {top / file}" in str(caught.value)
    assert "RAY_RUNTIME_ENV_IGNORE_GITIGNORE=1" in str(caught.value)
    monkeypatch.setenv("RAY_RUNTIME_ENV_IGNORE_GITIGNORE", "1")
    assert {".env", "main.py"} < set(sent(top / "app"))


def test_a_link_to_what_git_ignores_is_left_out(top, tmp_path, monkeypatch):
    write_tree(tmp_path, {"vault": ""})
    write_tree(top, {"secrets/id": "", "secrets/sample": "", "lib/a.py": "", "lib/key": ""})
    write_tree(top, {".gitignore": "secrets/\n.env", "lib/.gitignore": "key", "app/main.py": ""})
    git(top, "add", "-f", "secrets/sample")
    (top / ".env").symlink_to("../vault")
    links = {"conf": "../secrets/", "id": top / "secrets/id", "again": "id", "loop": "loop"}
    links |= {
        "settings": "../.env",
        "k": "../lib/key",
        "a.py": "../lib/a.py",
        "free": "../../vault",
    }
    for name, target in links.items():
        os.symlink(target, top / "app" / name)
    assert sent(top / "app") == ["a.py", "conf/sample", "free", "main.py"]
    monkeypatch.setenv("RAY_RUNTIME_ENV_IGNORE_GITIGNORE", "1")
    assert {"again", "conf/id", "id", "k", "settings"} < set(sent(top / "app"))


def test_a_list_of_what_to_keep_is_followed(top):
    write_tree(top, {**SECRETS, ".gitignore": "*\n!*/\n!*.py"})
    assert sent(top / "app") == seen_by_git(top / "app") == ["main.py"]


def test_links_get_the_rules_of_where_they_lead(top, tmp_path):
    write_tree(top, {**SECRETS, "other/run.py": "", ".gitignore": "/app/.env\n/app/deep\n*.pem"})
    (top / "other/shared").symlink_to("../app")
    (tmp_path / "shortcut").symlink_to(top / "app")
    assert sent(top / "other") == ["run.py", "shared/main.py"]
    assert sent(tmp_path / "shortcut") == ["main.py"]


def test_rules_above_count_only_in_a_repository_and_not_for_installed_packages(top, tmp_path):
    installed = ".venv/lib/python3.11/site-packages/fast"
    write_tree(top, {f"{installed}/core.so": "", ".gitignore": ".venv\n*.so"})
    write_tree(tmp_path, {"plain/a": "", "plain/b": "", ".gitignore": "a"})
    assert sent(top / installed) == ["core.so"] and sent(tmp_path / "plain") == ["a", "b"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_rules_count_without_git_and_as_windows_saves_them(encoding, top, home, monkeypatch):
    def saved(pattern):
        return f"{pattern}\r\n# café\r\n".encode(encoding)

    write_tree(top, {**SECRETS, ".gitignore": saved(".env"), ".git/info/exclude": saved("*.pem")})
    write_tree(home, {".config/git/ignore": saved("token")})
    monkeypatch.setenv("PATH", str(home))
    assert sent(top / "app") == ["main.py"]
    monkeypatch.setenv("RAY_RUNTIME_ENV_IGNORE_GITIGNORE", "1")
    assert len(sent(top / "app")) == 4


def test_nothing_is_sent_if_git_cannot_read_its_settings(top, home):
    write_tree(top, SECRETS)
    write_tree(home, {".gitconfig": "[core"})
    with Submission() as submission, pytest.raises(RuntimeEnvSetupError, match="bad config line"):
        submission.merge({}, {"working_dir": str(top / "app")})


def test_workers_get_no_ignored_file(top, start):
    write_tree(top, {**SECRETS, "app/__init__.py": "", ".gitignore": ".env\n*.pem\ndeep"})
    start(runtime_env={"working_dir": str(top / "app"), "py_modules": [str(top / "app")]})

    @raylite.remote
    def look():
        import app

        return [{*os.listdir(each)} - {"__pycache__"} for each in (".", *app.__path__)]

    assert raylite.get(look.remote()) == [{"__init__.py", "main.py"}] * 2
