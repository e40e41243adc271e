"""What a runtime_env reads where it is submitted: fields, requirements, folders and archives."""

import io
import os
import random
import shutil
import stat
import subprocess
import sys
import tarfile
import zipfile
from contextlib import ExitStack

import pytest

from raylite._client.runtime_env import archives, ignoring, requirements
from raylite._client.runtime_env.archives import PackageError
from raylite._client.runtime_env.fields import normalize
from support.projects import list_tree, write_tree


def sent(folder):
    entries = archives.list_folder(str(folder), "", ignoring.parse([".git"]))
    return sorted(entry.name for entry in entries if not entry.name.endswith("/"))


def unpacked(archive, target, excludes=()):
    with ExitStack() as cleanup, open(f"{target}.zip", "wb") as file:
        archives.pack(archives.list_archive(str(archive), ignoring.parse(excludes), cleanup), file)
    archives.unpack(f"{target}.zip", str(target))
    return target


def write_tar(path, *members):
    with tarfile.open(path, "w:gz") as archive:
        for name, kind, content in members:
            info = tarfile.TarInfo(name)
            info.type = kind
            if kind == tarfile.REGTYPE:
                info.size = len(content)
            else:
                info.linkname = content
            archive.addfile(info, io.BytesIO(content.encode()))
    return path


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"conda": "base"}, ValueError, "py_executable"),
        ({"image_uri": "some/image"}, ValueError, "label_selector"),
        ({"workingdir": "."}, ValueError, "Did you mean 'working_dir'"),
        ({"working_dir": "s3://me:secret@bucket/a.zip?key"}, ValueError, r"\*@bucket/a.zip'.*path"),
        ({"working_dir": "/absent"}, ValueError, "/absent does not exist"),
        ({"working_dir": __file__}, ValueError, r"\.zip.*another kind"),
        ({"working_dir": ["."]}, TypeError, "a path"),
        ({"py_modules": "."}, TypeError, "a list"),
        ({"py_modules": [sys]}, ValueError, "sys is not one file"),
        ({"excludes": "*.log"}, TypeError, "a list"),
        ({"pip": "numpy"}, ValueError, "numpy.*a list of names"),
        ({"pip": [1]}, TypeError, "a string"),
        ({"pip": {"pip_check": True}}, ValueError, "needs 'packages'"),
        ({"uv": {"packages": [], "pip_check": True}}, ValueError, "uv_check"),
        ({"config": {"setup_timeout_seconds": "1"}}, TypeError, "seconds"),
        ({"env_vars": {"RAYLITE_RUNTIME_ENV": ""}}, ValueError, "reserved"),
    ],
)
def test_bad_fields_are_refused_with_a_remedy(given, error, words):
    with pytest.raises(error, match=words):
        normalize(given)


def test_normal_form_is_stable(tmp_path):
    write_tree(tmp_path, {"pins.txt": "a<2"})
    given = {"pip": ["a", f"-c {tmp_path}/pins.txt"], "py_modules": [tmp_path], "uv": []}
    once = normalize(given)
    assert once["pip"] == {"packages": ["a"], "constraints": ["a<2"], "pip_check": False}
    assert normalize(once) == once


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_typed_files_are_read_with_any_line_ends_and_any_bytes_in_comments(
    tmp_path, encoding, newline
):
    def save(name, *lines):
        write_tree(tmp_path, {name: newline.join(lines).encode(encoding)})

    save("all.txt", "a==1 \\", "  --hash=x  # café", "", " -r sub/more.txt", "b @ file:///b#egg=b")
    save("sub/more.txt", "a==1   --hash=x", "c ; python_version > '3'", "--constraint=pins.txt")
    save("sub/pins.txt", "c<2")
    assert requirements.flatten("pip", str(tmp_path / "all.txt")) == (
        ["a==1   --hash=x", "c ; python_version > '3'", "b @ file:///b#egg=b"],
        ["c<2"],
    )
    save(".rayignore", "sub/", "# café", "\t", "key ", ".*")
    save("key")
    assert sent(tmp_path) == ["all.txt"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("key\n".encode("utf-16"), "line 1 of .* is not UTF-8.*Save it as UTF-8"),
        ("# a\nkey\n".encode("utf-16-le"), "line 2 of .* is not UTF-8"),
        (b"a\n" + "key\r\n".encode("utf-16-le"), "line 2 of .* is not UTF-8"),
        ("a\nclé\n".encode("cp1252"), "line 2 of .* is not UTF-8"),
        ("a\nkey\xa0\n".encode(), "line 2 of .* NO-BREAK SPACE"),
        ("a\n\ufeffkey\n".encode(), r"line 2 of .* U\+FEFF"),
        (b"a\nkey\x1a", r"line 2 of .* U\+001A"),
    ],
    ids=["utf-16", "no-bom", "appended", "latin-1", "pasted", "joined", "ctrl-z"],
)
def test_typed_files_that_would_be_misread_are_refused_by_line(tmp_path, data, cause):
    write_tree(tmp_path, {"all.txt": data, ".gitignore": data})
    with pytest.raises(ValueError, match=cause):
        requirements.flatten("pip", str(tmp_path / "all.txt"))
    with pytest.raises(ValueError, match=cause):
        sent(tmp_path)


def test_requirements_files_that_cannot_be_followed_are_named(tmp_path):
    write_tree(tmp_path, {"a.txt": "-r b.txt", "b.txt": "-r a.txt", "c.txt": "-r absent.txt"})
    with pytest.raises(ValueError, match=r"a\.txt includes itself"):
        requirements.flatten("pip", str(tmp_path / "a.txt"))
    with pytest.raises(ValueError, match=r"absent\.txt.*c\.txt names it"):
        requirements.flatten("pip", str(tmp_path / "c.txt"))


@pytest.mark.parametrize(
    ("scope", "lines"),
    [
        ("machine", ["a==1.0", "b[x] == 2+cpu ; os_name=='posix'", "c==1 --hash=sha256:00"]),
        ("machine", ["--no-index", "--find-links /wheels", "-f file:///wheels", "a==1"]),
        ("session", ["a==1.0", "b"]),
        ("session", ["a==1.*"]),
        ("session", ["a>=1,<2"]),
        ("job", ["a==1", "--find-links wheels"]),
        ("job", ["-e /source"]),
        ("job", ["./source"]),
        ("job", ["a-1.0-py3-none-any.whl"]),
        ("job", ["a @ git+file:///source"]),
        ("job", ["-r ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/requirements.txt"]),
    ],
)
def test_install_is_reused_only_as_far_as_its_words_mean_the_same(scope, lines):
    assert requirements.scope(lines, ["--no-cache-dir"]) == scope


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_ignore_files_mean_what_they_mean_to_git(tmp_path):
    names = ["a", "b.log", "a b", "#c", "!d", "x1"]
    folders = ["", "p/", "p/q/", "p/q/p/", "a.d/", "a.d/a/q/"]
    files = [folder + name for folder in folders for name in names if folder + name != "a.d/a"]
    pieces = [*names, "p", "q", "*", "**", "*.log", "?", "a*", "[a-p]", "[!a]", "[]a]", "["]
    pieces += ["x[[:digit:]]", r"\#c", r"\!d", r"a\ b", "a ", "*.d", "[z-a]"]
    chance = random.Random(0)

    def line():
        body = "/".join(chance.choices(pieces, k=chance.choice([1, 1, 2, 3])))
        return chance.choice(["", "", "!", "/", "!/"]) + body + chance.choice(["", "", "/"])

    for case in range(60):
        ignores = {f"{each}.gitignore": "\n".join(line() for _ in range(6)) for each in folders[:2]}
        write_tree(tmp_path / str(case), {**dict.fromkeys(files, ""), **ignores})
    git = ["git", "-C", tmp_path]
    subprocess.run([*git, "init", "-q"], check=True)
    listed = subprocess.check_output(
        [*git, "ls-files", "-zo", "--exclude-per-directory=.gitignore"]
    )
    expected = sorted(listed.decode().split("\0")[:-1])
    assert 0 < len(expected) < 60 * len(files)
    assert sent(tmp_path) == expected


def test_gitignore_can_be_turned_off(tmp_path, monkeypatch):
    write_tree(tmp_path, {".gitignore": "a", ".rayignore": ".*", "a": "", "b": ""})
    assert sent(tmp_path) == ["b"]
    monkeypatch.setenv("RAY_RUNTIME_ENV_IGNORE_GITIGNORE", "1")
    assert sent(tmp_path) == ["a", "b"]


def test_folder_keeps_programs_and_empty_folders_and_follows_links(tmp_path):
    write_tree(tmp_path, {"outside/file": "far", "project/run": ""})
    project, copy = tmp_path / "project", tmp_path / "copy"
    (project / "run").chmod(0o755)
    (project / "empty").mkdir()
    os.mkfifo(project / "pipe")
    for name, target in {"link": "../outside", "loop": ".", "broken": "absent"}.items():
        (project / name).symlink_to(target)

    def pack():
        with open(tmp_path / "package", "w+b") as file:
            archives.pack(archives.list_folder(str(project), "", []), file)
            return archives.digest_of(file)

    digest = pack()
    os.utime(project / "run", (0, 0))
    assert pack() == digest
    archives.unpack(str(tmp_path / "package"), str(copy))
    assert list_tree(copy) == ["link/file", "run"] and (copy / "empty").is_dir()
    assert os.access(copy / "run", os.X_OK) and not os.access(copy / "link/file", os.X_OK)


@pytest.mark.parametrize("kind", ["zip", "gztar", "xztar"])
def test_archives_are_unpacked_as_they_are_but_for_excludes(tmp_path, kind):
    write_tree(tmp_path / "source", {"top/a": "text", "top/big/b": ""})
    archive = shutil.make_archive(str(tmp_path / "archive"), kind, tmp_path / "source")
    copy = unpacked(archive, tmp_path / "copy", ["big/"])
    assert list_tree(copy) == ["top/a"] and (copy / "top/a").read_text() == "text"


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{tmp}/escaped"])
def test_archive_cannot_write_outside_its_folder(tmp_path, name):
    name = name.format(tmp=tmp_path)
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr(name, "")
    for bad in (tmp_path / "bad.zip", write_tar(tmp_path / "bad.tgz", (name, tarfile.REGTYPE, ""))):
        with pytest.raises(PackageError, match=r"escaped.*outside"):
            unpacked(bad, tmp_path / "copy")
    with pytest.raises(PackageError, match="outside"):  # A node does not trust the submitter.
        archives.unpack(str(tmp_path / "bad.zip"), str(tmp_path / "copy"))
    assert not (tmp_path / "escaped").exists()


def test_links_in_archives_become_files_or_are_refused(tmp_path):
    file = "a/file", tarfile.REGTYPE, "text"
    links = ("a/soft", tarfile.SYMTYPE, "file"), ("hard", tarfile.LNKTYPE, "a/soft")
    copy = unpacked(write_tar(tmp_path / "good.tgz", file, *links), tmp_path / "copy")
    assert (copy / "hard").read_text() == "text" and not (copy / "a/soft").is_symlink()
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        link = zipfile.ZipInfo("a")
        link.external_attr = stat.S_IFLNK << 16
        archive.writestr(link, str(tmp_path))
    for bad in ("bad.zip", write_tar(tmp_path / "bad.tgz", ("a", tarfile.SYMTYPE, ".."), file)):
        with pytest.raises(PackageError, match="'a' is a link"):
            unpacked(tmp_path / bad, tmp_path / "other")


def test_size_limit_counts_unpacked_bytes_and_names_the_largest(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYLITE_PACKAGE_LIMIT_MIB", "1")
    with zipfile.ZipFile(tmp_path / "small.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, size in {"a": 1, "data/one": 1 << 19, "data/two": 1 << 20}.items():
            archive.writestr(name, bytes(size))
    largest = r"(?s)data/two.*data/one.*1\.5 MiB  data/\n.*excludes"
    with ExitStack() as cleanup, pytest.raises(PackageError, match=largest):
        archives.check_size(archives.list_archive(str(tmp_path / "small.zip"), [], cleanup))
