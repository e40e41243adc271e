"""Runtime environments, apart from plain `env_vars`. A program with none imports nothing here.

The submitter checks the fields (fields.py), turns local files into *packages* (archives.py), which
the head keeps, and sends the result, a *spec*, as the value of one reserved environment variable
(submission.py). So the scheduler pools workers by it, and children inherit it. On each node, a
process (setup.py) fills the cache and answers with a *layout*: the folders and the interpreter
that workers are to use (activation.py).
"""

from typing import Any

EMPTY_LAYOUT: dict[str, Any] = {
    "folder": None,  # The copy of working_dir.
    "modules": [],  # The folders to import from: that copy, and those of py_modules.
    "packages": [],  # The virtual environment's site-packages, if there is one.
    "command": None,  # What starts a template, unless that is in the node's own interpreter.
}
