"""The cluster's token: where it is kept, and who may read it. No message shows the token."""

from __future__ import annotations

import os
from collections.abc import Callable

from raylite._base import state
from raylite._base.text_files import hidden_problem, open_text

_MIN_BYTES = 16
_MAX_BYTES = 4096
_HOW_TO_JOIN = (
    "Copy the token file that the head named when it started, keep its mode 0600, and name it "
    "with --token-file or RAYLITE_TOKEN_FILE; or put its contents in RAYLITE_TOKEN."
)


class TokenError(ConnectionError):
    """The token is missing, weak, or open to other users."""


def head_token(root: str, token_file: str | None) -> tuple[bytes, str | None]:
    """Return the token and its file, which is made if missing. $RAYLITE_TOKEN has no file."""
    path = _choose_file(root, token_file, state.place_file)
    if path is None:
        return _from_environment(), None
    return token_in(path), path


def token_in(path: str, option: str = "--token-file") -> bytes:
    """Return the token in a file, which is made if missing. `option` names another file."""
    if not os.path.lexists(path):
        try:
            state.create_file(path, f"{os.urandom(32).hex()}\n".encode())
        except OSError as error:
            raise TokenError(
                f"Cannot create the token file {path}: {error.strerror}. Name another place "
                f"with {option}."
            ) from None
    return _read(path, option)


def join_token(root: str, token_file: str | None) -> bytes:
    path = join_token_file(root, token_file)
    if path is None:
        return _from_environment()
    if _is_missing(path):
        is_named = token_file or os.environ.get("RAYLITE_TOKEN_FILE")
        unset = "" if is_named else ", and neither RAYLITE_TOKEN_FILE nor RAYLITE_TOKEN is set"
        raise TokenError(f"Found no cluster token: there is no file {path}{unset}. {_HOW_TO_JOIN}")
    return _read(path)


def join_token_file(root: str, token_file: str | None) -> str | None:
    return _choose_file(root, token_file, state.find_file)


def _is_missing(path: str) -> bool:
    """A file in another user's closed folder counts as present, so the read names the cause."""
    try:
        os.lstat(path)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


def _choose_file(
    root: str, token_file: str | None, default: Callable[[str, str], str]
) -> str | None:
    if named := token_file or os.environ.get("RAYLITE_TOKEN_FILE"):
        return os.path.abspath(os.path.expanduser(named))
    return None if "RAYLITE_TOKEN" in os.environ else default(root, "cluster_token")


def _from_environment() -> bytes:
    text = os.environb[b"RAYLITE_TOKEN"].decode("utf-8-sig", "surrogateescape")
    return _check(text, "RAYLITE_TOKEN", "unset it")


def _read(path: str, option: str = "--token-file") -> bytes:
    try:
        with open_text(path) as file:
            info = os.fstat(file.fileno())
            text = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise TokenError(
            f"Cannot read the token file {path}: {error.strerror}. Name a file of your own, of "
            f"mode 0600, with {option}."
        ) from None
    if info.st_uid != os.geteuid():
        raise TokenError(
            f"The token file {path} belongs to user {info.st_uid}, not to you (user "
            f"{os.geteuid()}). Take it over with chown, or use a copy of your own, of mode 0600."
        )
    if info.st_mode & 0o066:
        raise TokenError(
            f"The token file {path} is open to other users (mode {info.st_mode & 0o777:04o}). "
            f"Run: chmod 600 {path}"
        )
    return _check(text, path, "remove the file")


def _check(text: str, source: str, discard: str) -> bytes:
    """Return the token in a text, without the white space around it."""
    if problem := hidden_problem(text.strip(), "\n\t"):
        raise TokenError(f"The token in {source} {problem}.")
    token, is_long = text.strip().encode(), len(text.encode()) > _MAX_BYTES
    if is_long or len(token) < _MIN_BYTES:
        problem = "too long" if is_long else "too short" if token else "empty"
        raise TokenError(
            f"The token in {source} is {problem}: it needs {_MIN_BYTES} to {_MAX_BYTES} "
            f"characters. On the head, {discard} to have one made; elsewhere, copy the head's."
        )
    return token
