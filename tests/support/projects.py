"""Folders and wheels for runtime environments. Nothing is installed from a registry."""

import importlib
import os
import zipfile
from pathlib import Path


def write_tree(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder)


def list_tree(folder="."):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return sorted(str(path.relative_to(folder)) for path in paths if path.suffix != ".pyc")


def read_text(path):
    return Path(path).read_text()


def write_text(path, text):
    return Path(path).write_text(text)


def value_of(module, name="VALUE"):
    """Return a module's attribute, or None if the module cannot be imported."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError:
        return None


def build_wheel(folder, name, version="1.0", requires=(), source=None):
    """Build a wheel with a module that sets `VALUE = version`, and a program that prints it.

    Both are called `name`.
    """
    info = f"{name}-{version}.dist-info"
    metadata = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {x}" for x in requires)]
    files = {
        f"{name}.py": source or f"VALUE = {version!r}\ndef main(): print(VALUE)\n",
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *metadata, ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])
    os.makedirs(folder, exist_ok=True)
    path = f"{folder}/{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


def from_folder(folder, *requirements):
    return ["--no-index", f"--find-links {folder}", *requirements]
