"""Run a program that was written for Ray, with `import ray` meaning raylite.

The program runs in this process as it would under `python`, and its exit code is the command's.
"""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from raylite import compat
from raylite._base.commands import Parser

SUMMARY = (__doc__ or "").partition("\n")[0]
_USAGE = "raylite run (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]"


def main(arguments: list[str]) -> int:
    """argparse gives only the help here, since it would take the program's own flags and `--`."""
    parser = Parser(prog="raylite run", usage=_USAGE, description=__doc__)
    first, *rest = arguments or [""]
    if first in ("-h", "--help"):
        parser.parse_args([first])
    if first[:2] in ("-m", "-c"):
        if not (first[2:] or rest):
            parser.error(f"{first} needs {'a module' if first == '-m' else 'code'} after it.")
        flag, target = first[:2], first[2:] or rest.pop(0)
        if flag == "-m":
            _run([flag, *rest], os.getcwd(), partial(_run_module, target, True))
        else:
            _run([flag, *rest], "", partial(_run_source, target, "<string>"))
    elif not first or first.startswith("-"):
        got = f"{first} is no flag of this command. " if first else ""
        parser.error(f"{got}Give a script, or -m and a module, and then the program's arguments.")
    elif pkgutil.get_importer(path := os.path.abspath(first)) is not None:  # A folder or a zip.
        _run(arguments, path, partial(_run_module, "__main__", False))
    else:
        try:
            with open(path, "rb") as file:
                source = file.read()
        except OSError as error:
            hint = " For a module, use -m." if first.isidentifier() else ""
            parser.error(f"Cannot read the script {path}: {error.strerror}.{hint}")
        folder = os.path.dirname(os.path.realpath(path))
        _run(arguments, folder, partial(_run_script, source, path))
    return 0


def _run(argv: list[str], folder: str, program: Callable[[], None]) -> None:
    sys.argv[:] = argv
    # The program's folder replaces this command's own, if Python has put that first.
    has_own_folder = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    sys.path[: int(has_own_folder)] = [folder]
    compat.install()
    # Not runpy.run_path, which takes __main__ away while threads and exit handlers still need it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    try:
        program()
    except BaseException:
        sys.excepthook = partial(_report, sys.excepthook)
        raise


def _run_module(name: str, sets_argv: bool) -> None:
    runpy._run_module_as_main(name, sets_argv)  # type: ignore[attr-defined]


def _run_script(source: bytes, path: str) -> None:
    vars(sys.modules["__main__"]).update(
        __file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path)
    )
    _run_source(source, path)


def _run_source(source: str | bytes, path: str) -> None:
    exec(compile(source, path, "exec", dont_inherit=True), vars(sys.modules["__main__"]))


def _report(
    hook: Callable[..., object], kind: type, error: BaseException, trace: TracebackType | None
) -> None:
    """Leave this command's frames out of the program's traceback."""
    while trace is not None and trace.tb_frame.f_code is not _run.__code__:
        trace = trace.tb_next
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    hook(kind, error.with_traceback(trace), trace)
