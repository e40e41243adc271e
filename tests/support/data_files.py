"""Tools for the tests of raylite.data's files."""

import os

import pytest

import raylite


@pytest.fixture(scope="module")
def files_session(module_leaks_nothing):
    raylite.init("local", num_cpus=2)
    yield
    raylite.shutdown()


def put(path, content):
    """Write text or bytes, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def tree(folder):
    """Return the relative path of every file and every empty folder, hidden ones too."""
    return sorted(
        os.path.relpath(os.path.join(parent, name), folder)
        for parent, folders, files in os.walk(folder)
        for name in files or [""] * (not folders)
    )


def values(dataset, name):
    return [row[name] for row in dataset.take_all()]
