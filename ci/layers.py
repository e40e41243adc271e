"""Checks raylite's imports against the contracts in pyproject.toml. `make lint` runs it.

import-linter reads only .py files, so it would miss imports by and of the compiled modules. It runs
here on a copy of the package in which each compiled module is a .py file, made of its stub and of
the imports from outside `_core` in its .pyx and .pxd files.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import grimp
from importlinter.cli import lint_imports

ROOT = Path(__file__).resolve().parent.parent
CYTHON_IMPORT = re.compile(r"^\s*(?:from|c?import) (raylite(?!\._core\b)[\w.]*)", re.MULTILINE)
# The facade loads these at first use, and they import it in turn.
LAZY_PACKAGES = "compat", "data", "rllib", "serve", "train", "tune"


def copy_as_python(package: Path) -> None:
    shutil.copytree(
        ROOT / "python/raylite", package, ignore=shutil.ignore_patterns("*.so", "*.pyc")
    )
    for stub in list(package.rglob("*.pyi")):
        stub.rename(stub.with_suffix(".py"))
    for sources, target in ((ROOT / "pyx", package / "_core"), (ROOT / "python/raylite", package)):
        for source in (*sources.rglob("*.pyx"), *sources.rglob("*.pxd")):
            with open(target / source.relative_to(sources).with_suffix(".py"), "a") as module:
                for name in CYTHON_IMPORT.findall(source.read_text()):
                    print(f"import {name}", file=module)


def cycles_through_packages() -> list[str]:
    """Find the cycles through an `__init__.py`, which the contract on siblings does not see."""
    graph = grimp.build_graph("raylite", cache_dir=None)
    for name in LAZY_PACKAGES:
        graph.remove_import(importer="raylite", imported=f"raylite.{name}")
    return [
        " -> ".join([package, *chain])
        for package in sorted(filter(graph.find_children, graph.modules))
        for imported in sorted(graph.find_modules_directly_imported_by(package))
        if (chain := graph.find_shortest_chain(imported, package))
    ]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        copy_as_python(Path(folder, "raylite"))
        sys.path.insert(0, folder)
        status = lint_imports(str(ROOT / "pyproject.toml"), no_cache=True)
        cycles = cycles_through_packages()
    for cycle in cycles:
        print(f"Import cycle: {cycle}")
    return status or bool(cycles)


if __name__ == "__main__":
    sys.exit(main())
