import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from raylite._base.tokens import head_token, join_token

TOKEN = "0123456789abcdef-secret"


@pytest.fixture(autouse=True)
def no_token_in_the_environment(monkeypatch):
    monkeypatch.delenv("RAYLITE_TOKEN", raising=False)
    monkeypatch.delenv("RAYLITE_TOKEN_FILE", raising=False)


def write(path, data, mode=0o600):
    path.write_bytes(data)
    path.chmod(mode)
    return str(path)


def test_heads_that_start_together_make_one_private_token(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        ((token, path),) = set(pool.map(head_token, [str(tmp_path)] * 32, [None] * 32))
    assert os.listdir(tmp_path) == ["cluster_token"]
    assert os.stat(path).st_mode & 0o777 == 0o600
    assert join_token(str(tmp_path), None) == token != head_token(f"{tmp_path}/other", None)[0]


def test_a_named_file_beats_the_variable_which_beats_the_default(tmp_path, monkeypatch):
    root = str(tmp_path)
    head_token(root, None)
    monkeypatch.setenv("RAYLITE_TOKEN", f" {TOKEN}\n")
    assert head_token(root, None) == (join_token(root, None), None) == (TOKEN.encode(), None)
    monkeypatch.setenv("RAYLITE_TOKEN_FILE", f"{root}/a")
    assert head_token(root, None) == (join_token(root, None), f"{root}/a")
    assert head_token(root, f"{root}/b") == (join_token(root, f"{root}/b"), f"{root}/b")


def test_joining_makes_no_token_and_says_where_it_looked(tmp_path):
    with pytest.raises(ConnectionError, match=f"{tmp_path}/cluster_token.*RAYLITE_TOKEN.*Copy"):
        join_token(str(tmp_path), None)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_what_editors_add_is_ignored(tmp_path, encoding):
    path = write(tmp_path / "token", f" {TOKEN}\r\n".encode(encoding))
    assert join_token("", path) == TOKEN.encode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TOKEN.encode("utf-16"), "is not UTF-8.*Save it as UTF-8"),
        (TOKEN.encode("utf-16-le"), "is not UTF-8"),
        (f"{TOKEN}é".encode("latin-1"), "is not UTF-8"),
        (f"{TOKEN}\u200b".encode(), "has .* ZERO WIDTH SPACE"),
    ],
)
def test_a_token_that_is_not_what_it_seems_is_refused_and_not_shown(tmp_path, data, cause):
    with pytest.raises(ConnectionError, match=f"{tmp_path}/token {cause}") as caught:
        join_token("", write(tmp_path / "token", data))
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize("read", [head_token, join_token])
@pytest.mark.parametrize(
    ("text", "mode", "problem"),
    [
        ("\n", 0o600, "empty"),
        ("secret", 0o600, "too short"),
        (TOKEN * 999, 0o600, "too long"),
        (TOKEN, 0o640, "chmod 600"),
        (TOKEN, 0o602, "chmod 600"),
    ],
    ids=["empty", "short", "long", "readable", "writable"],
)
def test_a_weak_token_is_refused_and_not_shown(tmp_path, read, text, mode, problem):
    with pytest.raises(ConnectionError, match=problem) as caught:
        read("", write(tmp_path / "token", text.encode(), mode))
    assert "secret" not in str(caught.value)


def test_a_file_of_another_user_is_refused(tmp_path, monkeypatch):
    path = write(tmp_path / "token", TOKEN.encode())
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ConnectionError, match=r"belongs to user.*chown"):
        join_token("", path)
