"""Cythonizes pyx/ into raylite._core and compiles it. RAYLITE_DEBUG=1 selects the debug build."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

DEBUG = os.environ.get("RAYLITE_DEBUG") == "1"
BUILD = Path("build", "debug" if DEBUG else "release")
JOBS = len(os.sched_getaffinity(0))
HEADERS = sorted(str(path) for path in Path("include").rglob("*.h"))
C_SOURCES = {"node.loop": ["thirdparty/evloop/evloop.c"]}


def cimport_root() -> str:
    """A folder in which pyx/ appears under its import name, for `cimport` to search."""
    link = BUILD / "cimport" / "raylite" / "_core"
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.is_symlink():
        link.symlink_to(os.path.relpath("pyx", link.parent))
    return str(link.parent.parent)


def extension(source: Path) -> Extension:
    name = ".".join(source.with_suffix("").parts[1:])
    return Extension(
        f"raylite._core.{name}",
        [str(source), *C_SOURCES.get(name, [])],
        include_dirs=["include", "thirdparty/evloop"],
        depends=HEADERS,
        define_macros=[("CYTHON_CLINE_IN_TRACEBACK", "0")],
        extra_compile_args=["-O0", "-g"] if DEBUG else ["-O2", "-g1"],
    )


setup(
    package_dir={"": "python"},
    ext_modules=cythonize(
        [extension(source) for source in sorted(Path("pyx").rglob("*.pyx"))],
        build_dir=str(BUILD / "c"),
        include_path=[cimport_root()],
        annotate=DEBUG,
        emit_linenums=True,
        compiler_directives={
            "language_level": 3,
            "auto_pickle": False,
            "boundscheck": DEBUG,
            "nonecheck": DEBUG,
            "cdivision": True,
        },
    ),
    options={"build": {"build_base": str(BUILD)}, "build_ext": {"parallel": JOBS}},
)
