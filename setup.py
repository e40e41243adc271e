"""Cythonizes pyx/ into raylite._core and compiles it. RAYLITE_DEBUG=1 selects the debug build.

RAYLITE_SANITIZE=address,undefined adds those sanitizers to it, for ci/sanitizers/run. Each kind of
build has its own folder under build/, so switching between them recompiles nothing.
"""

import filecmp
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SANITIZERS = os.environ.get("RAYLITE_SANITIZE", "")
DEBUG = os.environ.get("RAYLITE_DEBUG") == "1" or bool(SANITIZERS)
BUILD = Path("build", SANITIZERS.replace(",", "-") or ("debug" if DEBUG else "release"))
JOBS = len(os.sched_getaffinity(0))
INCLUDE_DIRS = ["include", "thirdparty/evloop"]
HEADERS = sorted(str(path) for folder in INCLUDE_DIRS for path in Path(folder).rglob("*.h"))
IS_ARM = sysconfig.get_platform().startswith(("linux-arm", "linux-aarch64"))
SOURCES = sorted(source for folder in ("pyx", "python") for source in Path(folder).rglob("*.pyx"))
C_SOURCES = {"node.loop": ["thirdparty/evloop/evloop.c"], "node.postmortem": ["pyx/node/crash.c"]}


def cimport_root() -> str:
    """A folder in which pyx/ appears under its import name, for `cimport` to search."""
    link = BUILD / "cimport" / "raylite" / "_core"
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.is_symlink():
        link.symlink_to(os.path.relpath("pyx", link.parent))
    return str(link.parent.parent)


def compiler_flags(name: str) -> list[str]:
    flags = ["-O0", "-g"] if DEBUG else ["-O2", "-g1"]
    if name == "node.postmortem":  # gdb learns the layouts of the daemon's records from it.
        flags += ["-g2", "-fno-eliminate-unused-debug-types"]
    if name == "raylite.rllib._kernels" and not DEBUG:  # These let its loops be vectorised.
        flags += ["-O3", "-fno-math-errno", "-fno-trapping-math"]
    if "arm" in sysconfig.get_platform():  # For a crash's backtrace. Elsewhere it is the default.
        flags.append("-funwind-tables")
    return flags + sanitizer_flags()


def linker_flags() -> list[str]:
    # Boards run kernels with pages of 16 or 64 KiB, and older linkers align 32-bit ARM code to 4.
    return (["-Wl,-z,max-page-size=65536"] if IS_ARM else []) + sanitizer_flags()


def sanitizer_flags() -> list[str]:
    return [f"-fsanitize={SANITIZERS}"] if SANITIZERS else []


def extension(source: Path) -> Extension:
    """A source in pyx/ belongs to the core. One in python/ is built where it lies."""
    name = ".".join(source.with_suffix("").parts[1:])
    return Extension(
        f"raylite._core.{name}" if source.parts[0] == "pyx" else name,
        [str(source), *C_SOURCES.get(name, [])],
        include_dirs=INCLUDE_DIRS,
        depends=HEADERS,
        define_macros=[("CYTHON_CLINE_IN_TRACEBACK", "0")],
        extra_compile_args=compiler_flags(name),
        extra_link_args=linker_flags(),
    )


class BuildCore(build_ext):
    def run(self) -> None:
        if self.inplace:  # An editable install would compile in a temporary folder.
            target = f"{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
            self.build_lib = str(BUILD / f"lib.{target}")
            self.build_temp = str(BUILD / f"temp.{target}")
        super().run()

    def build_extensions(self) -> None:
        translated = cythonize(
            self.extensions,
            build_dir=str(BUILD / "c"),
            include_path=[cimport_root()],
            nthreads=JOBS,
            force=self.force,
            annotate=DEBUG and not SANITIZERS,
            emit_linenums=True,
            compiler_directives={
                "language_level": 3,
                "auto_pickle": False,
                "boundscheck": DEBUG,
                "nonecheck": DEBUG,
                "cdivision": True,
            },
        )
        sources = {each.name: each.sources for each in translated}
        for each in self.extensions:
            each.sources = sources[each.name]
        super().build_extensions()

    def copy_extensions_to_source(self) -> None:
        """Make python/ hold exactly this build.

        setuptools copies only newer files, which would leave modules of the other kind in place.
        """
        names = [self.get_ext_filename(each.name) for each in self.extensions]
        suffix = sysconfig.get_config_var("EXT_SUFFIX")
        for placed in Path("python").rglob(f"*{suffix}"):
            if str(placed.relative_to("python")) not in names:
                placed.unlink()
        for name in names:
            built, placed = Path(self.build_lib, name), Path("python", name)
            if not (placed.exists() and filecmp.cmp(built, placed, shallow=False)):
                # Never written in place: a running process may have the old file mapped.
                os.replace(shutil.copy(built, f"{placed}.new"), placed)


if __name__ == "__main__":  # Cython's worker processes may import this file.
    setup(
        package_dir={"": "python"},
        ext_modules=[extension(source) for source in SOURCES],
        cmdclass={"build_ext": BuildCore},
        options={
            "build": {"build_base": str(BUILD)},
            "build_ext": {"parallel": JOBS},
            "egg_info": {"tag_build": "+debug" if DEBUG else ""},
        },
    )
