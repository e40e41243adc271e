"""Runs as a script in a host's folder, before raylite is installed, on the standard library."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import shlex
import sys
import warnings

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_OLDEST = (3, 10)


def reply(value: object) -> None:
    print(f"\nraylite-reply {json.dumps(value)}", flush=True)


def is_environment(prefix: str) -> bool:
    return any(os.path.exists(f"{prefix}/{name}") for name in ("pyvenv.cfg", "conda-meta"))


def _choose() -> None:
    """Choose this Python if it belongs to a venv or to conda, and else make a venv over it."""
    if sys.version_info < _OLDEST:
        sys.exit(
            f"{sys.executable} is Python {sys.version.split()[0]}, and raylite needs 3.10 or "
            "later. Name another as `python`, under `raylite` in the cluster's file."
        )
    python = sys.executable if is_environment(sys.prefix) else _venv()
    with open(f"{_FOLDER}/python", "w") as file:
        print(python, file=file)
    os.execv(python, [python, __file__, "describe"])


def _venv() -> str:
    prefix = f"{_FOLDER}/venv"
    python, mark = f"{prefix}/bin/python", f"{prefix}/made_from"
    base = f"{os.path.realpath(sys.executable)} {sys.version_info[:2]}"
    if os.path.exists(mark):
        with open(mark) as file:
            if file.read() == base:
                return python
    import venv

    # The system's pip saves installing another, which Debian could not without python3-venv.
    has_pip = importlib.util.find_spec("pip") is not None
    if not has_pip and importlib.util.find_spec("ensurepip") is None:
        sys.exit(
            f"{sys.executable} has no pip. Install it in initialization_commands: Debian's "
            "package is python3-pip."
        )
    venv.create(prefix, system_site_packages=True, clear=True, symlinks=True, with_pip=not has_pip)
    for name in ("pip", "pip3") if has_pip else ():
        with open(f"{prefix}/bin/{name}", "w") as file:
            print(f'#!/bin/sh\nexec {shlex.quote(python)} -m pip "$@"', file=file)
            os.fchmod(file.fileno(), 0o755)
    with open(mark, "w") as file:
        file.write(base)
    return python


def _describe() -> None:
    # A venv that was made anew has lost what the setup commands installed in the old one.
    config = f"{sys.prefix}/pyvenv.cfg"
    made_at = os.stat(config).st_mtime_ns if os.path.exists(config) else 0
    version = "{}.{}".format(*sys.version_info)
    reply(
        {
            "environment": [sys.prefix, version, made_at],
            "has_raylite": getattr(importlib.util.find_spec("raylite"), "origin", None) is not None,
        }
    )


def _tags() -> None:
    """Reply with the wheel tags that pip accepts, which depend on word size and the C library."""
    if importlib.util.find_spec("pip") is None:
        sys.exit(f"{sys.executable} has no pip. Run `python -m ensurepip` in that environment.")
    warnings.simplefilter("ignore")
    try:
        module = importlib.import_module("pip._vendor.packaging.tags")
    except ImportError:  # Some distributions remove pip's vendored copy.
        module = importlib.import_module("packaging.tags")
    reply([str(tag) for tag in module.sys_tags()])


def _pip(*arguments: str) -> None:
    """Hosts that share a home may share an environment, so installs hold a lock."""
    import fcntl

    with open(f"{sys.prefix}/.raylite-install.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.set_inheritable(lock.fileno(), True)
        os.execv(sys.executable, [sys.executable, "-m", "pip", *arguments])


def _main(action: str, *arguments: str) -> None:
    if action == "choose":
        _choose()
    elif action == "describe":
        _describe()
    elif action == "tags":
        _tags()
    elif action == "pip":
        _pip(*arguments)
    elif getattr(importlib.util.find_spec("raylite"), "origin", None) is not None:
        importlib.import_module("raylite._cli.on_host").main(_FOLDER, action, list(arguments))
    elif arguments[:1] != ("stop",) or os.path.islink(f"{_FOLDER}/session"):
        sys.exit(
            f"raylite is not installed for {sys.executable}. Name a folder that holds its wheel, "
            "with --wheels or as `wheels` under `raylite` in the cluster's file, or install it in "
            "setup_commands."
        )


if __name__ == "__main__":
    _main(*sys.argv[1:])
