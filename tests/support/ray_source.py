"""Reads the public names of Ray's core from its source. Nothing of Ray's is imported or run."""

import ast
import importlib.util
import os
from functools import cache
from pathlib import Path

_MARKS = ("PublicAPI", "DeveloperAPI")
_PACKAGES = ("", "util", "experimental")  # Each of their public modules is a name too.
_NOT_API = {"core", "includes", "jars", "scripts", "setup-dev", "thirdparty_files"}
# The files that define the names which a package of Ray only re-exports.
_DEFINING_FILES = {
    "": ["_private/worker.py", "_private/state.py", "actor.py", "runtime_context.py"],
    "util": ["util/__init__.py"],
}
_CLASS_DEFINING_FILES = {
    "ObjectRef": "includes/object_ref.pyi",
    "ObjectRefGenerator": "_private/object_ref_generator.py",
    "runtime_env.RuntimeEnv": "runtime_env/runtime_env.py",
    "runtime_env.RuntimeEnvConfig": "runtime_env/runtime_env.py",
    "util.multiprocessing.Pool": "util/multiprocessing/pool.py",
}


def find():
    """Return Ray's folder: the one in $RAY_SOURCE, else this environment's, else None."""
    if given := os.environ.get("RAY_SOURCE"):
        return Path(given, "ray")
    spec = importlib.util.find_spec("ray")
    return spec and Path(spec.origin).parent


def version(root):
    return _assigned(root / "_version.py", "version")[0]


def public_names(root):
    """Map each name, without `ray.`, to its parameters if it is a function, else to None."""
    names = {}
    for package in _PACKAGES:
        for path in sorted((root / package).iterdir()):
            source = path / "__init__.py" if path.is_dir() else path
            is_module = source.suffix == ".py" and source.exists()
            if is_module and not path.stem.startswith("_") and path.stem not in _NOT_API:
                module = _join(package, path.stem)
                names[module] = None
                names.update(_marked(module, source))
        definitions = {
            node.name: node
            for file in _DEFINING_FILES.get(package, ())
            for node in _definitions(_parse(root / file))
        }
        for name in _exports(root / package / "__init__.py"):
            names[_join(package, name)] = _parameters(definitions.get(name))
    for name, file in _CLASS_DEFINING_FILES.items():
        last = name.rpartition(".")[2]
        (node,) = [each for each in _definitions(_parse(root / file)) if each.name == last]
        names.update(_with_members(name, node))
    return names


def _marked(module, source):
    names = dict.fromkeys(f"{module}.{name}" for name in _exports(source))
    for node in _definitions(_parse(source)):
        if any(mark in ast.unparse(each) for each in node.decorator_list for mark in _MARKS):
            names.update(_with_members(f"{module}.{node.name}", node))
    return names


def _with_members(name, node):
    members = _definitions(node) if isinstance(node, ast.ClassDef) else []
    return {name: _parameters(node)} | {f"{name}.{m.name}": _parameters(m) for m in members}


def _definitions(parent):
    kinds = ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
    return [n for n in parent.body if isinstance(n, kinds) and not n.name.startswith("_")]


def _parameters(node):
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        return None
    names = [each.arg for each in node.args.args + node.args.kwonlyargs]
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def _exports(source):
    names = [name for names in _assigned(source, "__all__") for name in names]
    return [name for name in names if not name.startswith("_") or name == "__version__"]


def _assigned(source, name):
    return [
        ast.literal_eval(node.value)
        for node in _parse(source).body
        if isinstance(node, (ast.Assign, ast.AugAssign))
        and ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target) == name
        and isinstance(node.value, (ast.List, ast.Constant))
    ]


def _join(package, name):
    return f"{package}.{name}" if package else name


@cache
def _parse(source):
    return ast.parse(source.read_bytes())
